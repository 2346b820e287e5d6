"""CrossQ: SAC with batch norm in place of target networks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jrl._common.pytrees import jit
from jrl.batch import Batch, History, Scalar, align, get, padding_mask, per_sample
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
    td_target,
)
from jrl.losses._roles import (
    frozen,
    frozen_critic,
    policy_at,
    sample_actions,
    stored_action,
    trainable,
)
from jrl.losses._soft_actor import PerDimension, soft_actor


@checked()
@jit(static_argnames=(*OFF_POLICY_STATIC, "fixed_alpha"))
def crossq(
    nets: Nets,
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
    """SAC without target networks (Bhatt et al., 2024). TorchRL: `CrossQLoss`.

        loss_qvalue = Σᵢ d(Qᵢ(s, a) − y(min Q(s', a') − α log π(a'|s'))),  a' ~ π(·|s')

    (s, a) and (s', a') go through the critics as one batch, so batch norm sees their mixture.
    `loss_actor` and `loss_alpha` are those of `sac`. That pass of the critics, and the actor's at
    s, use the network's `call_and_update` if it has one. All others use the running statistics.
    In the statistics, padding is replaced by the real samples in turn.

    Args:
        nets: `actor`, `critic` (`[E, ...]`) and `log_alpha`, without memory.
        batch: Transitions.
        key: Split in two, to draw a' and ã.
        target_entropy: By default, minus the size of the action's last axis.

    Returns:
        The total, and `info`. Pass its `"statistics"` to `jrl.networks.with_statistics`.
    """
    if isinstance(get(batch, "observation"), History):
        raise ValueError("CrossQ joins s and s' in one batch, so its networks can have no memory")
    batch, (next_key, key) = _without_void_successors(clear_padding(batch)), jax.random.split(key)
    batch = _with_real_samples_as_padding(batch)
    online_actor = _Updating(trainable(nets, "actor"))
    next_action, next_log_prob = stop_gradient(
        sample_actions(policy_at(frozen(nets, "actor"), batch, "next."), next_key)
    )
    now = get(batch, "observation"), stored_action(batch, next_action)
    both = jax.tree.map(_join, now, (get(batch, "next.observation"), next_action))
    critic = _Updating(trainable(nets, "critic"))
    q, next_q = jnp.split(check_ensemble(critic(*both), both[1].shape[:-1]), 2, 1)

    moved = critic.updated or frozen_critic(nets)
    tuning = target_entropy, fixed_alpha, min_alpha, max_alpha
    actor = soft_actor(nets, batch, key, *tuning, actor=online_actor, critic=moved)
    target = td_target(batch, next_q.min(0) - actor.alpha * next_log_prob, gamma=gamma)
    loss_qvalue, td_error = critic_terms(q, target, batch, loss_function, priority)
    statistics = {"actor": online_actor.updated, "critic": critic.updated}
    diagnostics: dict[str, Any] = {"td_error": td_error, "statistics": statistics}
    return actor.complete(loss_qvalue, diagnostics, batch, normalize_weights, reduction)


class _Updating:
    """Calls a network on the batch's own statistics, and keeps the updated network."""

    def __init__(self, net: Any) -> None:
        self.net, self.updated = net, None

    def __call__(self, *inputs: Any) -> Any:
        if not hasattr(self.net, "call_and_update"):
            return self.net(*inputs)
        result, updated = self.net.call_and_update(*inputs)
        self.updated = stop_gradient(updated)
        return result


def _join(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.concatenate([first, second])


def _without_void_successors(batch: Batch) -> Batch:
    """A terminal successor may hold NaN, which the statistics would spread. s then stands in."""
    terminated = jnp.asarray(get(batch, "next.terminated"), bool)

    def mend(now: jax.Array, after: jax.Array) -> jax.Array:
        ended = align(terminated, after, "next.terminated", "next.observation")
        return jnp.where(ended & ~jnp.isfinite(after), now, after)

    successor = jax.tree.map(mend, get(batch, "observation"), get(batch, "next.observation"))
    return batch | {"next": batch["next"] | {"observation": successor}}


def _with_real_samples_as_padding(batch: Batch) -> Batch:
    """Rows of zeros would pull the statistics away from the data's. The mask stays as it is."""
    if (mask := padding_mask(batch)) is None:
        return batch
    shape = get(batch, "action").shape[:-1]
    real = per_sample(mask, shape, "mask").ravel()
    turn = (jnp.cumsum(~real) - 1) % jnp.maximum(real.sum(), 1)
    rows = jnp.where(real, jnp.arange(real.size), jnp.argsort(~real)[turn])

    def fill(x: jax.Array) -> jax.Array:
        return x.reshape(-1, *x.shape[len(shape) :])[rows].reshape(x.shape)

    now = jax.tree.map(fill, {key: get(batch, key) for key in ("observation", "action")})
    successor = jax.tree.map(fill, get(batch, "next.observation"))
    return batch | now | {"next": batch["next"] | {"observation": successor}}
