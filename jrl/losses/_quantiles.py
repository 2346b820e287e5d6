"""Losses on quantiles of the return: quantile DQN, and truncated quantile critics."""

import jax
import jax.numpy as jnp

from jrl._common.counts import check_count
from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar, get
from jrl.distributions import pick
from jrl.losses._checks import checked
from jrl.losses._pieces import (
    Loss,
    Nets,
    Reduction,
    clear_padding,
    one_array,
    summarize,
)
from jrl.losses._regression import regress
from jrl.losses._roles import (
    action_index,
    delayed,
    frozen,
    frozen_critic,
    legal_choice,
    policy_at,
    q_values,
    sample_actions,
    stored_action,
    trainable,
)
from jrl.losses._soft_actor import PerDimension, soft_actor

_STATIC = ("normalize_weights", "reduction")


@checked("q")
@jit(static_argnames=(*_STATIC, "double_dqn"))
def quantile_dqn(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    double_dqn: bool = False,
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Q-learning on N quantiles θ of the return (Dabney et al., 2018).

        loss = Σᵢ meanⱼ ρᵢ(y(θ̄ⱼ(s', a*)) − θᵢ(s, a)),  a* = the legal action with the best mean θ̄
        ρᵢ(u) = |τᵢ − [u < 0]| Huber(u),  τᵢ = (i + ½) / N

    `td_error` is the mean of |u| over all pairs.

    Args:
        nets: `q`, observation -> `[..., n_quantiles, n_actions]`.
        targets: `q`.
        batch: Transitions, optionally with `next.action_mask`.
        double_dqn: Whether the online network chooses a*.
    """
    batch = clear_padding(batch)
    every = q_values(nets, batch)
    samples, reward_shape = every.shape[:-2], jnp.shape(get(batch, "next.reward"))
    if every.ndim < 2 or reward_shape not in (samples, (*samples, 1)):
        raise ValueError(
            f"'q' returned shape {every.shape} and 'next.reward' has {reward_shape}; "
            "expected [..., n_quantiles, n_actions] and [...]"
        )
    quantiles = pick(every, action_index(batch, (*samples, every.shape[-1]))[..., None])

    next_observation = get(batch, "next.observation")
    next_every = delayed(targets, "q")(next_observation)
    chooser = frozen(nets, "q")(next_observation) if double_dqn else next_every
    best = legal_choice(chooser.mean(-2), batch, "next.").mode()
    loss, td_error = regress(quantiles[None], pick(next_every, best[..., None]), batch, gamma)
    return summarize(
        {"loss": quantiles.shape[-1] * loss},
        {"td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


@checked()
@jit(static_argnames=(*_STATIC, "top_quantiles_to_drop_per_net", "fixed_alpha"))
def tqc(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    top_quantiles_to_drop_per_net: int = 2,
    target_entropy: Scalar | PerDimension | None = None,
    fixed_alpha: bool = False,
    min_alpha: Scalar | None = None,
    max_alpha: Scalar | None = None,
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """SAC with truncated quantile critics (Kuznetsov et al., 2020). TorchRL: `TQCLoss`.

        zⱼ = the quantiles of all E target critics at (s', a'), without the highest E · k
        loss_qvalue = Σₑ meanᵢⱼ ρᵢ(y(zⱼ − α log π(a'|s')) − θₑᵢ(s, a)),  ρ as in `quantile_dqn`
        loss_actor = α log π(ã|s) − meanₑᵢ θₑᵢ(s, ã)

    a', ã and `loss_alpha` are those of `sac`.

    Args:
        nets: `actor`, `critic` (`[E, ..., n_quantiles]`) and `log_alpha`.
        targets: `critic`.
        batch: Transitions.
        key: Split in two, to draw a' and ã.
        top_quantiles_to_drop_per_net: k.
        target_entropy: By default, minus the size of the action's last axis.
    """
    dropped = check_count(top_quantiles_to_drop_per_net, "top_quantiles_to_drop_per_net", 0)
    batch, (next_key, key) = clear_padding(batch), jax.random.split(key)
    next_action, next_log_prob = sample_actions(
        policy_at(frozen(nets, "actor"), batch, "next."), next_key
    )
    next_quantiles = delayed(targets, "critic")(get(batch, "next.observation"), next_action)
    next_quantiles = one_array(next_quantiles, "critic")
    if next_quantiles.shape[1:-1] != next_log_prob.shape or next_quantiles.ndim < 2:
        raise ValueError(
            f"'critic' returned shape {next_quantiles.shape}; "
            f"expected an ensemble axis, then {next_log_prob.shape}, then the quantiles"
        )
    critics, each = len(next_quantiles), next_quantiles.shape[-1]
    if dropped >= each:
        raise ValueError(f"'top_quantiles_to_drop_per_net' is {dropped}, with {each} quantiles")
    pooled = jnp.moveaxis(next_quantiles, 0, -2).reshape(*next_log_prob.shape, critics * each)
    highest = jax.lax.top_k(pooled, critics * dropped)[1]  # The order of the rest does not matter.
    kept = jnp.put_along_axis(jnp.ones(pooled.shape, bool), highest, False, -1, inplace=False)

    judge = frozen_critic(nets)
    tuning = target_entropy, fixed_alpha, min_alpha, max_alpha
    actor = soft_actor(
        nets, batch, key, *tuning, critic=lambda s, a: judge(s, a).mean(-1), combine=jnp.mean
    )
    action = stored_action(batch, actor.action)
    quantiles = trainable(nets, "critic")(get(batch, "observation"), action)
    next_values = pooled - actor.alpha * next_log_prob[..., None]
    loss_qvalue, td_error = regress(quantiles, next_values, batch, gamma, kept)
    return actor.complete(loss_qvalue, {"td_error": td_error}, batch, normalize_weights, reduction)
