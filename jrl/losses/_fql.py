"""Flow Q-learning."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jrl._common.pytrees import jit
from jrl._common.ranges import check_choice
from jrl.batch import Batch, Scalar, get
from jrl.losses._checks import checked
from jrl.losses._cloning import flow_error, sample_flow
from jrl.losses._pieces import (
    OFF_POLICY_STATIC,
    Distance,
    Loss,
    Nets,
    Reduction,
    batch_mean,
    clear_padding,
    critic_terms,
    ensemble_q,
    summarize,
    td_target,
)
from jrl.losses._roles import bounds, delayed, frozen, frozen_critic, trainable

Aggregation: TypeAlias = Literal["mean", "min"]


@checked()
@jit(static_argnames=(*OFF_POLICY_STATIC, "num_steps", "q_aggregation", "normalize_q_loss"))
def fql(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    key: jax.Array,
    *,
    gamma: Scalar = 0.99,
    alpha: Scalar = 10.0,
    num_steps: int = 10,
    q_aggregation: Aggregation = "mean",
    normalize_q_loss: bool = False,
    low: ArrayLike = -1.0,
    high: ArrayLike = 1.0,
    loss_function: Distance = "l2",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Flow Q-learning (Park et al., 2025). TorchRL: `FQLLoss`.

    A flow clones the data. An actor that maps noise z to an action in one step seeks a high Q,
    while it stays close to the action f(s, z) that the flow makes of the same noise.

        loss_flow   = that of `flow_matching`
        loss_actor  = α mean (μ(s, z) − f(s, z))² − meanᵢ Qᵢ(s, μ(s, z))
        loss_qvalue = meanᵢ d(Qᵢ(s, a) − y(Q̄(s', μ(s', z'))))

    Args:
        nets: `flow`, as for `flow_matching`; `actor`, called as `(observation, noise)`; `critic`.
        targets: `critic`.
        batch: Transitions.
        key: Draws the noise.
        alpha: The weight of staying close to the data.
        num_steps: The flow's Euler steps.
        q_aggregation: Whether Q̄ is the `"mean"` or the `"min"` of the ensemble.
        normalize_q_loss: Whether the actor's Q is divided by the batch's mean |Q|, so that α does
            not depend on the rewards' scale.
        low: The action's lower bound. The flow's action is clipped, and so is what a critic sees.
        high: Its upper bound.
    """
    check_choice(q_aggregation, "q_aggregation", Aggregation)
    batch, (flow_key, actor_key, next_key) = clear_padding(batch), jax.random.split(key, 3)
    observation, next_observation = get(batch, "observation"), get(batch, "next.observation")
    loss_flow = flow_error(trainable(nets, "flow"), batch, flow_key)

    stored = get(batch, "action")
    limits = bounds(low, high, stored)
    noise = jax.random.normal(actor_key, stored.shape, stored.dtype)
    cloned = sample_flow(frozen(nets, "flow"), observation, noise, num_steps=num_steps)
    action = trainable(nets, "actor")(observation, noise)
    distillation = jnp.square(action - jnp.clip(stop_gradient(cloned), *limits)).mean(-1)
    q_loss = -ensemble_q(frozen_critic(nets), observation, jnp.clip(action, *limits)).mean(0)
    if normalize_q_loss:
        scale = batch_mean(stop_gradient(abs(q_loss)), batch)
        q_loss /= jnp.maximum(scale, jnp.finfo(q_loss.dtype).eps)

    noise = jax.random.normal(next_key, stored.shape, stored.dtype)
    next_action = jnp.clip(frozen(nets, "actor")(next_observation, noise), *limits)
    next_q = ensemble_q(delayed(targets, "critic"), next_observation, next_action)
    target = td_target(batch, getattr(next_q, q_aggregation)(0), gamma=gamma)
    q = ensemble_q(trainable(nets, "critic"), observation, stored)
    summed, td_error = critic_terms(q, target, batch, loss_function, priority)

    loss_actor = alpha * distillation + q_loss
    diagnostics = {"distillation_loss": distillation, "q_loss": q_loss, "target_value": target}
    return summarize(
        {"loss_flow": loss_flow, "loss_actor": loss_actor, "loss_qvalue": summed / len(q)},
        diagnostics | {"td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )
