"""The actor's and the temperature's terms, which SAC and its descendants share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jrl._common.pytrees import pytree
from jrl.batch import Batch, Scalar, get
from jrl.distributions import Distribution
from jrl.losses._pieces import (
    Info,
    Loss,
    Nets,
    Reduction,
    ensemble_q,
    limit_log_alpha,
    summarize,
    valid_mean,
)
from jrl.losses._roles import frozen_critic, policy_at, sample_actions, trainable


@pytree
@dataclasses.dataclass(frozen=True)
class PerDimension:
    """A `target_entropy` that is multiplied by the size of a continuous action.

    The default is `PerDimension(-1.0)`. RLPD's is `PerDimension(-0.5)`.
    """

    entropy: Scalar


class SoftActor(NamedTuple):
    """π(·|s), a sample ã of it, α with no gradient, and each sample's terms."""

    policy: Distribution
    action: jax.Array
    alpha: jax.Array
    loss_actor: jax.Array
    loss_alpha: jax.Array
    diagnostics: Info

    def complete(
        self,
        loss_qvalue: jax.Array,
        diagnostics: Info,
        batch: Batch,
        normalize_weights: bool,
        reduction: Reduction,
    ) -> Loss:
        """The whole loss, given the critics' term and diagnostics."""
        return summarize(
            {
                "loss_actor": self.loss_actor,
                "loss_qvalue": loss_qvalue,
                "loss_alpha": self.loss_alpha,
            },
            self.diagnostics | diagnostics,
            batch,
            normalize_weights=normalize_weights,
            reduction=reduction,
        )


def soft_actor(
    nets: Nets,
    batch: Batch,
    key: jax.Array,
    target_entropy: Scalar | PerDimension | None,
    fixed_alpha: bool,
    min_alpha: Scalar | None,
    max_alpha: Scalar | None,
    *,
    actor: Callable[[Any], Any] | None = None,
    critic: Callable[..., jax.Array] | None = None,
    combine: Callable[..., jax.Array] = jnp.min,
    in_log_space: bool = True,
) -> SoftActor:
    """Draw ã ~ π(·|s), and score it. `actor` and `critic` stand in for those of `nets`.

    loss_actor = α log π(ã|s) − combineᵢ Qᵢ(s, ã)
    loss_alpha = −log α · (log π(ã|s) + target_entropy),  or with α unless `in_log_space`
    """
    policy = policy_at(actor or trainable(nets, "actor"), batch)
    action, log_prob = sample_actions(policy, key)
    log_alpha = limit_log_alpha(trainable(nets, "log_alpha"), fixed_alpha, min_alpha, max_alpha)
    alpha = stop_gradient(jnp.exp(log_alpha))
    if isinstance(target_entropy, PerDimension):
        target_entropy = target_entropy.entropy * action.shape[-1]
    target_entropy = -action.shape[-1] if target_entropy is None else target_entropy
    surplus = stop_gradient(-log_prob - target_entropy)
    q = ensemble_q(critic or frozen_critic(nets), get(batch, "observation"), action)
    return SoftActor(
        policy,
        action,
        alpha,
        loss_actor=alpha * log_prob - combine(q, 0),
        loss_alpha=(log_alpha if in_log_space else jnp.exp(log_alpha)) * surplus,
        diagnostics={"alpha": alpha, "entropy": -valid_mean(log_prob, batch)},
    )
