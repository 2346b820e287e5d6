"""Twin delayed DDPG, and its offline form."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar, get
from jrl.losses._checks import checked
from jrl.losses._pieces import (
    OFF_POLICY_STATIC,
    Distance,
    Loss,
    Nets,
    Reduction,
    clear_padding,
    clipped_q,
    critic_terms,
    ensemble_q,
    summarize,
    td_target,
    valid_mean,
)
from jrl.losses._roles import (
    action_at,
    bounds,
    delayed,
    frozen,
    frozen_critic,
    stored_action,
    trainable,
)

_STATIC = (*OFF_POLICY_STATIC, "delay_actor", "scale_noise")


@checked()
@jit(static_argnames=_STATIC)
def td3(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    policy_noise: Scalar = 0.2,
    noise_clip: Scalar = 0.5,
    low: ArrayLike = -1.0,
    high: ArrayLike = 1.0,
    scale_noise: bool = False,
    delay_actor: bool = True,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """DDPG with twin critics and a smoothed target (Fujimoto et al., 2018). TorchRL: `TD3Loss`.

        a' = clip(μ̄(s') + clip(policy_noise · ε, ±noise_clip), low, high)
        loss_qvalue = Σᵢ d(Qᵢ(s, a) − y(min Q̄(s', a')))
        loss_actor = −Q₁(s, μ(s))

    To update the actor less often, give it an optimiser of its own, and call that only on the
    actor's steps. A gradient of zero is not enough, since Adam's momentum would still move it.

    Args:
        nets: `actor`, which returns the action, and `critic` (`[E, ...]`).
        targets: `critic`, and `actor` if `delay_actor`.
        batch: Transitions.
        key: Draws ε.
        low: The lower bound of the action. An actor of `jrl.networks` gives its own.
        high: The upper bound.
        scale_noise: Whether the noise is in units of half the action's range, as the authors'
            experiments have it.
    """
    batch = clear_padding(batch)
    observation, next_observation = get(batch, "observation"), get(batch, "next.observation")
    action = action_at(trainable(nets, "actor"), observation)
    actor_q = ensemble_q(frozen_critic(nets), observation, action)

    low, high = bounds(low, high, action)
    noise = policy_noise * jax.random.normal(key, action.shape, action.dtype)
    noise = jnp.clip(noise, -noise_clip, noise_clip) * ((high - low) / 2 if scale_noise else 1)
    next_actor = delayed(targets, "actor") if delay_actor else frozen(nets, "actor")
    next_action = jnp.clip(action_at(next_actor, next_observation) + noise, low, high)
    next_q = clipped_q(delayed(targets, "critic"), next_observation, next_action)
    target = td_target(batch, next_q, gamma=gamma)
    q = ensemble_q(trainable(nets, "critic"), observation, stored_action(batch, action))
    loss_qvalue, td_error = critic_terms(q, target, batch, loss_function, priority)

    return summarize(
        {"loss_actor": -actor_q[0], "loss_qvalue": loss_qvalue},
        {
            "pred_value": q,
            "state_action_value_actor": actor_q,
            "target_value": target,
            "td_error": td_error,
        },
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


@checked()
@jit(static_argnames=(*_STATIC, "scale_cloning"))
def td3_bc(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    alpha: Scalar = 2.5,
    scale_cloning: bool = False,
    policy_noise: Scalar = 0.2,
    noise_clip: Scalar = 0.5,
    low: ArrayLike = -1.0,
    high: ArrayLike = 1.0,
    scale_noise: bool = False,
    delay_actor: bool = True,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """`td3` with an actor held near the data (Fujimoto and Gu, 2021). TorchRL: `TD3BCLoss`.

        loss_actor = −lmbd · Q₁(s, μ(s)) + bc_loss
        lmbd = alpha / mean |Q₁(s, μ(s))|,  bc_loss = mean (μ(s) − a)²

    With `scale_cloning`, μ(s) − a is in units of half the action's range, as if actions lay in ±1
    like the authors'. The critics' term and the other options are as in `td3`.
    """
    _, info = td3(
        nets,
        targets,
        batch,
        key,
        gamma=gamma,
        policy_noise=policy_noise,
        noise_clip=noise_clip,
        low=low,
        high=high,
        scale_noise=scale_noise,
        delay_actor=delay_actor,
        loss_function=loss_function,
        priority=priority,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )
    batch = clear_padding(batch)
    # `td3` has made this call too, and XLA computes it once.
    action = action_at(trainable(nets, "actor"), get(batch, "observation"))
    low, high = bounds(low, high, action)
    miss = (action - get(batch, "action")) / ((high - low) / 2 if scale_cloning else 1)
    bc_loss = valid_mean(jnp.mean(miss**2, -1), batch)
    actor_q = info["state_action_value_actor"] = info["state_action_value_actor"][0]
    size = valid_mean(jnp.abs(actor_q), batch)
    lmbd = alpha / jnp.where(size == 0, 1, size)
    bc_term = bc_loss
    if reduction != "mean":  # Every sample carries the batch's mean, as in TorchRL.
        each = jnp.broadcast_to(bc_loss, actor_q.shape)
        bc_term, _ = summarize({"bc_loss": each}, {}, batch, reduction=reduction)
    loss_actor = lmbd * info["loss_actor"] + bc_term
    info |= {"loss_actor": loss_actor, "bc_loss": stop_gradient(bc_loss), "lmbd": lmbd}
    return loss_actor + info["loss_qvalue"], info
