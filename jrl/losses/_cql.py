"""Conservative Q-learning, for continuous and for discrete actions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jrl._common.counts import check_count
from jrl._common.pytrees import jit
from jrl._common.ranges import FINITE, POSITIVE
from jrl.batch import Batch, History, Scalar, get, per_sample
from jrl.distributions import Distribution
from jrl.losses._checks import checked
from jrl.losses._dqn import best_next_q
from jrl.losses._pieces import (
    OFF_POLICY_STATIC,
    Distance,
    Info,
    Loss,
    Nets,
    Reduction,
    clear_padding,
    critic_terms,
    ensemble_q,
    read,
    summarize,
    td_target,
    valid_mean,
)
from jrl.losses._roles import (
    at_action,
    bounds,
    delayed,
    frozen,
    legal_choice,
    policy_at,
    q_values,
    sample_actions,
    stored_action,
    stored_log_prob,
    trainable,
)
from jrl.losses._soft_actor import PerDimension, soft_actor

_MAX_ALPHA_PRIME = 1e6
_STATIC = ("num_random", "max_q_backup", "deterministic_backup", "with_lagrange", "fixed_alpha")


@checked(temperature=POSITIVE, low=FINITE, high=FINITE)
@jit(static_argnames=(*OFF_POLICY_STATIC, *_STATIC, "calibrate"))
def cql(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    min_q_weight: Scalar = 1.0,
    temperature: Scalar = 1.0,
    num_random: int = 10,
    low: ArrayLike = -1.0,
    high: ArrayLike = 1.0,
    max_q_backup: bool = False,
    deterministic_backup: bool = True,
    with_lagrange: bool = False,
    lagrange_thresh: Scalar = 0.0,
    bc_warmup: bool | jax.Array = False,
    calibrate: bool = False,
    target_entropy: Scalar | PerDimension | None = None,
    fixed_alpha: bool = False,
    min_alpha: Scalar | None = None,
    max_alpha: Scalar | None = None,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """SAC that pushes Q down away from the data (Kumar et al., 2020). TorchRL: `CQLLoss`.

        loss_qvalue = Σᵢ d(Qᵢ(s, a) − y(min Q̄(s', a'))),  a' ~ π(·|s')
        loss_cql = Σᵢ cᵢ,  cᵢ = w [T logsumexpₖ((Qᵢ(s, aₖ) − log p(aₖ)) / T) − Qᵢ(s, a)]
        loss_actor_bc = α log π(â|s) − log π(a|s),  â ~ π(·|s)

    The candidates aₖ are K each from the uniform distribution, π(·|s) and π(·|s'). `loss_actor`
    and `loss_alpha` are those of `sac`. The total has one of the two actor terms, never both.

    Args:
        nets: `actor`, `critic` (`[E, ...]`), `log_alpha`, and `log_alpha_prime` if needed.
        targets: `critic`.
        batch: Transitions.
        key: Split in six, to draw a', the three sets of candidates, â and the actor's ã.
        min_q_weight: w.
        temperature: T.
        num_random: K.
        low: The lower bound of the uniform candidates. An actor of `jrl.networks` gives its own.
        high: Their upper bound.
        max_q_backup: Whether each target critic gives its best of K draws of a'.
        deterministic_backup: If False, the target has SAC's entropy term, unless `max_q_backup`.
        with_lagrange: Whether α' = exp(`log_alpha_prime`) is tuned to hold c at a threshold κ:
            loss_cql = α' Σᵢ (cᵢ − κ),  loss_alpha_prime = −α' meanᵢ (cᵢ − κ).
        lagrange_thresh: κ.
        bc_warmup: Whether the total has `loss_actor_bc` for `loss_actor`. It is traced, so
            `step < warmup_steps` compiles once.
        calibrate: Cal-QL (Nakamoto et al., 2023): in c, Q of the policy's candidates is at least
            the batch's `reward_to_go`, so it is never pushed below what the data earned from s.
        target_entropy: By default, minus the size of the action's last axis.
    """
    check_count(num_random, "num_random")
    batch, keys = clear_padding(batch), jax.random.split(key, 6)
    actor = soft_actor(nets, batch, keys[5], target_entropy, fixed_alpha, min_alpha, max_alpha)
    policy, alpha = actor.policy, actor.alpha
    loss_actor_bc = alpha * sample_actions(policy, keys[4])[1] - stored_log_prob(policy, batch)

    next_policy = policy_at(frozen(nets, "actor"), batch, "next.")
    next_action, next_log_prob = sample_actions(
        next_policy, keys[0], (num_random if max_q_backup else 1,)
    )
    next_q = _q_of_each(delayed(targets, "critic"), get(batch, "next.observation"), next_action)
    next_value = next_q.max(1).min(0)
    if not (deterministic_backup or max_q_backup):
        next_value -= alpha * next_log_prob[0]
    target = td_target(batch, next_value, gamma=gamma)

    candidates, log_density = stop_gradient(
        _candidates(policy, next_policy, batch, keys[1:4], num_random, low, high)
    )
    actions = jnp.concatenate([stored_action(batch, actor.action)[None], candidates])
    every_q = _q_of_each(trainable(nets, "critic"), get(batch, "observation"), actions)
    q, candidate_q = every_q[:, 0], every_q[:, 1:]
    loss_qvalue, td_error = critic_terms(q, target, batch, loss_function, priority)
    if calibrate:
        floor = stop_gradient(read(batch, "reward_to_go", q.shape[1:]))
        uniform_q, policy_q = jnp.split(candidate_q, [num_random], 1)
        candidate_q = jnp.concatenate([uniform_q, jnp.where(policy_q < floor, floor, policy_q)], 1)
    soft_max = temperature * jax.nn.logsumexp((candidate_q - log_density) / temperature, 1)
    gap = min_q_weight * (soft_max - q)

    terms = {"loss_qvalue": loss_qvalue, "loss_alpha": actor.loss_alpha}
    terms |= _lagrange(nets, gap - lagrange_thresh) if with_lagrange else {"loss_cql": gap.sum(0)}
    diagnostics = actor.diagnostics | {"td_error": td_error}
    total, info = summarize(
        terms, diagnostics, batch, normalize_weights=normalize_weights, reduction=reduction
    )
    actor_terms = {"loss_actor": actor.loss_actor, "loss_actor_bc": loss_actor_bc}
    info |= summarize(
        actor_terms, {}, batch, normalize_weights=normalize_weights, reduction=reduction
    )[1]
    return total + jnp.where(bc_warmup, info["loss_actor_bc"], info["loss_actor"]), info


@checked("q")
@jit(static_argnames=(*OFF_POLICY_STATIC, "double_dqn"))
def discrete_cql(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    min_q_weight: Scalar = 1.0,
    double_dqn: bool = False,
    loss_function: Distance = "l2",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """DQN that pushes Q down away from the data (Kumar et al., 2020). TorchRL: `DiscreteCQLLoss`.

        loss_qvalue = ½ d(Q(s, a) − y(max Q̄(s', ·)))
        loss_cql = w [logsumexp Q(s, ·) − Q(s, a)]

    Args:
        nets: `q`, observation -> `[..., n_actions]`.
        targets: `q`.
        batch: Transitions, optionally with `action_mask` and `next.action_mask`.
        min_q_weight: w.
        double_dqn: Whether the online network chooses the next action.
    """
    batch = clear_padding(batch)
    every_q = q_values(nets, batch)
    q = at_action(every_q, batch)
    target = td_target(batch, best_next_q(nets, targets, batch, double_dqn), gamma=gamma)
    loss_qvalue, td_error = critic_terms(q[None], target, batch, loss_function, priority)
    legal_q = legal_choice(every_q, batch).logits
    loss_cql = min_q_weight * (jax.nn.logsumexp(legal_q, -1) - q)
    return summarize(
        {"loss_qvalue": 0.5 * loss_qvalue, "loss_cql": loss_cql},
        {
            "pred_value": valid_mean(every_q.mean(-1), batch),
            "target_value": valid_mean(target, batch),
            "td_error": td_error,
        },
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


def _candidates(
    policy: Distribution,
    next_policy: Distribution,
    batch: Batch,
    keys: jax.Array,
    count: int,
    low: ArrayLike,
    high: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """Actions `[3 · count, ..., action_size]`, and the log-density that each was drawn with."""
    here, here_density = sample_actions(policy, keys[1], (count,))
    there, there_density = sample_actions(next_policy, keys[2], (count,))
    # A terminal successor may hold NaN. The draws at s then stand in for those at s'.
    terminated = read(batch, "next.terminated", here.shape[1:-1]).astype(bool)
    void = terminated & ~jnp.isfinite(there_density + there.sum(-1))
    there = jnp.where(void[..., None], here, there)
    there_density = jnp.where(void, here_density, there_density)

    low, high = bounds(low, high, here)
    uniform = jax.random.uniform(keys[0], here.shape, here.dtype, low, high)
    uniform_density = jnp.full_like(here_density, -jnp.log(high - low).sum())
    return (
        jnp.concatenate([uniform, here, there]),
        jnp.concatenate([uniform_density, here_density, there_density]),
    )


def _q_of_each(critic: Any, observation: Any, actions: jax.Array) -> jax.Array:
    """Q of `[K, ...]` actions in each state, `[E, K, ...]`, in one call."""
    small = all(x.ndim <= actions.ndim - 1 for x in jax.tree.leaves(observation))
    if small and not isinstance(observation, History):
        repeated = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (len(actions), *x.shape)), observation
        )
        return ensemble_q(critic, repeated, actions)
    # Images and histories are not repeated: under `vmap`, what depends on them alone runs once.
    return jax.vmap(lambda action: ensemble_q(critic, observation, action), out_axes=1)(actions)


def _lagrange(nets: Nets, excess: jax.Array) -> Info:
    log_alpha_prime = per_sample(trainable(nets, "log_alpha_prime"), (), "log_alpha_prime")
    alpha_prime = jnp.minimum(jnp.exp(log_alpha_prime), _MAX_ALPHA_PRIME)
    return {
        "loss_cql": stop_gradient(alpha_prime) * excess.sum(0),
        "loss_alpha_prime": -alpha_prime * stop_gradient(excess).mean(0),
    }
