"""Deep deterministic policy gradient."""

from typing import Any

import jax

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar, get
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
    one_array,
    summarize,
    td_target,
)
from jrl.losses._roles import (
    action_at,
    delayed,
    frozen,
    frozen_critic,
    stored_action,
    trainable,
)


@checked()
@jit(static_argnames=(*OFF_POLICY_STATIC, "delay_actor"))
def ddpg(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    delay_actor: bool = False,
    loss_function: Distance = "l2",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Deterministic policy gradient (Lillicrap et al., 2016). TorchRL: `DDPGLoss`.

        loss_value = d(Q(s, a) − y(Q̄(s', μ(s'))))
        loss_actor = −Q(s, μ(s))

    Args:
        nets: `actor`, which returns the action, and `critic`, `[...]` or `[E, ...]`. An
            ensemble's members share their least estimate as the target, and the first one
            guides the actor.
        targets: `critic`, and `actor` if `delay_actor`.
        batch: Transitions.
        delay_actor: Whether the target actor chooses the next action, as in the paper.
    """
    batch = clear_padding(batch)
    observation, next_observation = get(batch, "observation"), get(batch, "next.observation")
    action = action_at(trainable(nets, "actor"), observation)
    loss_actor = -_q(frozen_critic(nets), observation, action)[0]

    next_actor = delayed(targets, "actor") if delay_actor else frozen(nets, "actor")
    next_action = action_at(next_actor, next_observation)
    next_q = _q(delayed(targets, "critic"), next_observation, next_action).min(0)
    target = td_target(batch, next_q, gamma=gamma)
    q = _q(trainable(nets, "critic"), observation, stored_action(batch, action))
    loss_value, td_error = critic_terms(q, target, batch, loss_function, priority)

    return summarize(
        {"loss_actor": loss_actor, "loss_value": loss_value},
        {"pred_value": q[0], "target_value": target, "td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


def _q(critic: Any, observation: Any, action: jax.Array) -> jax.Array:
    """Q with an ensemble axis, whether or not the critic has one."""
    q, shape = one_array(critic(observation, action), "critic"), action.shape[:-1]
    return check_ensemble(q[None] if q.shape in (shape, (*shape, 1)) else q, shape)
