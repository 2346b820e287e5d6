"""Implicit Q-learning, for continuous and for discrete actions."""

import math
from collections.abc import Callable
from typing import Any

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
    critic_terms,
    ensemble_q,
    summarize,
    td_target,
    valid_mean,
)
from jrl.losses._roles import (
    action_index,
    categorical_at,
    delayed,
    frozen,
    policy_at,
    state_value,
    stored_log_prob,
    trainable,
)

_MAX_WEIGHT = 100.0


@checked()
@jit(static_argnames=OFF_POLICY_STATIC)
def iql(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    expectile: Scalar = 0.5,
    temperature: Scalar = 1.0,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Offline RL that never scores an unseen action (Kostrikov et al., 2022). TorchRL: `IQLLoss`.

    With u = min Q̄(s, a) − V(s):

        loss_value = |expectile − [u ≤ 0]| u²
        loss_qvalue = Σᵢ d(Qᵢ(s, a) − y(V(s')))
        loss_actor = −min(exp(temperature · u), 100) log π(a|s)

    Args:
        nets: `actor`, `critic` (`[E, ...]`) and `value`.
        targets: `critic`.
        batch: Transitions.
        expectile: 0.5 evaluates the data's policy, and values towards 1 improve on it.
        temperature: The paper's β. It multiplies u.
    """
    batch = clear_padding(batch)
    log_prob = stored_log_prob(policy_at(trainable(nets, "actor"), batch), batch)

    def q_of(critic: Any) -> jax.Array:
        return ensemble_q(critic, get(batch, "observation"), get(batch, "action"))

    options = (gamma, expectile, temperature, loss_function, priority, normalize_weights, reduction)
    return _iql(nets, targets, batch, log_prob, q_of, *options)


@checked("actor")
@jit(static_argnames=OFF_POLICY_STATIC)
def discrete_iql(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    expectile: Scalar = 0.5,
    temperature: Scalar = 1.0,
    loss_function: Distance = "smooth_l1",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """`iql` with a critic that scores every action at once. TorchRL: `DiscreteIQLLoss`.

    Args:
        nets: `actor` (categorical), `critic` (observation -> `[E, ..., n_actions]`) and `value`.
        targets: `critic`.
        batch: Transitions, optionally with `action_mask`.
    """
    batch = clear_padding(batch)
    policy = categorical_at(trainable(nets, "actor"), batch)
    shape = policy.logits.shape

    def q_of(critic: Any) -> jax.Array:
        every_q = check_ensemble(critic(get(batch, "observation")), shape)
        return pick(every_q, action_index(batch, shape))

    options = (gamma, expectile, temperature, loss_function, priority, normalize_weights, reduction)
    return _iql(nets, targets, batch, stored_log_prob(policy, batch), q_of, *options)


def _iql(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    log_prob: jax.Array,
    q_of: Callable[[Any], jax.Array],
    gamma: Scalar,
    expectile: Scalar,
    temperature: Scalar,
    loss_function: Distance,
    priority: Distance,
    normalize_weights: bool,
    reduction: Reduction,
) -> Loss:
    shape = log_prob.shape
    value = state_value(trainable(nets, "value"), get(batch, "observation"), shape)
    u = stop_gradient(check_ensemble(q_of(delayed(targets, "critic")), shape)).min(0) - value
    loss_value = jnp.where(u > 0, expectile, 1 - expectile) * u**2
    weight = jnp.exp(jnp.minimum(temperature * stop_gradient(u), math.log(_MAX_WEIGHT)))

    next_value = state_value(frozen(nets, "value"), get(batch, "next.observation"), shape)
    target = td_target(batch, next_value, gamma=gamma)
    q = q_of(trainable(nets, "critic"))
    loss_qvalue, td_error = critic_terms(q, target, batch, loss_function, priority)

    return summarize(
        {"loss_actor": -weight * log_prob, "loss_qvalue": loss_qvalue, "loss_value": loss_value},
        {"entropy": -valid_mean(log_prob, batch), "td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )
