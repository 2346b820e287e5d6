"""Soft actor-critic, for continuous and for discrete actions."""

import math

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar, get
from jrl.distributions import pick
from jrl.losses._checks import checked
from jrl.losses._pieces import (
    OFF_POLICY_STATIC,
    Distance,
    Loss,
    Nets,
    Reduction,
    check_ensemble,
    clear_padding,
    clipped_q,
    critic_terms,
    ensemble_q,
    summarize,
    td_target,
    temperature,
    valid_mean,
)
from jrl.losses._roles import (
    action_index,
    categorical_at,
    delayed,
    frozen,
    policy_at,
    sample_actions,
    stored_action,
    trainable,
)
from jrl.losses._soft_actor import PerDimension, soft_actor


@checked()
@jit(static_argnames=(*OFF_POLICY_STATIC, "fixed_alpha"))
def sac(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    target_entropy: Scalar | PerDimension | None = None,
    fixed_alpha: bool = False,
    min_alpha: Scalar | None = None,
    max_alpha: Scalar | None = None,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l1",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Soft actor-critic with a tuned temperature (Haarnoja et al., 2018). TorchRL: `SACLoss`.

        loss_qvalue = Σᵢ d(Qᵢ(s, a) − y(min Q̄(s', a') − α log π(a'|s'))),  a' ~ π(·|s')
        loss_actor = α log π(ã|s) − min Q(s, ã),  ã ~ π(·|s)
        loss_alpha = −log α · (log π(ã|s) + target_entropy)

    Args:
        nets: `actor`, `critic` (`[E, ...]`) and `log_alpha`.
        targets: `critic`.
        batch: Transitions.
        key: Split in two, to draw a' and ã.
        target_entropy: By default, minus the size of the action's last axis.

    Examples:
        >>> import jrl
        >>> from flax import nnx
        >>> from jrl.networks import Critic, Ensemble, TanhGaussianActor
        >>> small = {"hidden": (8,), "rngs": nnx.Rngs(0)}
        >>> critic = Ensemble([Critic(3, 1, **small) for _ in range(2)])
        >>> nets = jrl.Networks(actor=TanhGaussianActor(3, 1, **small), critic=critic, log_alpha=0.)
        >>> s, zeros = jax.numpy.ones((4, 3)), jax.numpy.zeros((4, 1))
        >>> after = {"observation": s, "reward": zeros, "terminated": zeros}
        >>> batch = {"observation": s, "action": zeros, "next": after}
        >>> total, info = sac(nets, jrl.Networks(critic=critic), batch, jax.random.key(0))
        >>> sorted(info)
        ['alpha', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue', 'td_error']
    """
    batch, (next_key, key) = clear_padding(batch), jax.random.split(key)
    actor = soft_actor(nets, batch, key, target_entropy, fixed_alpha, min_alpha, max_alpha)

    next_action, next_log_prob = sample_actions(
        policy_at(frozen(nets, "actor"), batch, "next."), next_key
    )
    next_q = clipped_q(delayed(targets, "critic"), get(batch, "next.observation"), next_action)
    target = td_target(batch, next_q - actor.alpha * next_log_prob, gamma=gamma)
    action = stored_action(batch, actor.action)
    q = ensemble_q(trainable(nets, "critic"), get(batch, "observation"), action)
    loss_qvalue, td_error = critic_terms(q, target, batch, loss_function, priority)
    return actor.complete(loss_qvalue, {"td_error": td_error}, batch, normalize_weights, reduction)


@checked("actor")
@jit(static_argnames=(*OFF_POLICY_STATIC, "fixed_alpha"))
def discrete_sac(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    target_entropy: Scalar | None = None,
    target_entropy_weight: Scalar = 0.98,
    fixed_alpha: bool = False,
    min_alpha: Scalar | None = None,
    max_alpha: Scalar | None = None,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l1",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """SAC with exact sums over the actions (Christodoulou, 2019). TorchRL: `DiscreteSACLoss`.

        loss_qvalue = Σᵢ d(Qᵢ(s, a) − y(E_π[min Q̄(s', ·)] + α H(s')))
        loss_actor = −E_π[min Q(s, ·)] − α H(s)
        loss_alpha = log α · (H(s) − target_entropy)

    Args:
        nets: `actor` (categorical), `critic` (observation -> `[E, ..., n_actions]`), `log_alpha`.
        targets: `critic`.
        batch: Transitions, optionally with `action_mask` and `next.action_mask`.
        target_entropy: By default, `target_entropy_weight` · ln n, for a state's n legal actions.
    """
    batch = clear_padding(batch)
    policy = categorical_at(trainable(nets, "actor"), batch)
    shape, entropy = policy.logits.shape, policy.entropy()
    if target_entropy is None:  # A target above the greatest entropy would make α grow for ever.
        greatest: Scalar = math.log(shape[-1])
        if "action_mask" in batch:
            greatest = jnp.log(jnp.sum(policy.logits != -jnp.inf, -1, dtype=entropy.dtype))
        target_entropy = target_entropy_weight * greatest
    alpha, loss_alpha = temperature(
        trainable(nets, "log_alpha"),
        entropy,
        target_entropy,
        fixed_alpha=fixed_alpha,
        min_alpha=min_alpha,
        max_alpha=max_alpha,
    )
    q = check_ensemble(trainable(nets, "critic")(get(batch, "observation")), shape)
    loss_actor = -policy.expectation(stop_gradient(q).min(0)) - alpha * entropy

    next_policy = categorical_at(frozen(nets, "actor"), batch, "next.")
    next_q = check_ensemble(delayed(targets, "critic")(get(batch, "next.observation")), shape)
    next_value = next_policy.expectation(next_q.min(0)) + alpha * next_policy.entropy()
    target = td_target(batch, next_value, gamma=gamma)
    chosen = pick(q, action_index(batch, shape))
    loss_qvalue, td_error = critic_terms(chosen, target, batch, loss_function, priority)

    return summarize(
        {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha},
        {"alpha": alpha, "entropy": valid_mean(entropy, batch), "td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )
