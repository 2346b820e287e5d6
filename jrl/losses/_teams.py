"""Losses for teams of agents. Their per-agent entries have a last axis of `n_agents`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jrl._common.pytrees import jit
from jrl.batch import Batch, Scalar, Shape, get, padding_mask, per_sample
from jrl.distributions import Categorical, masked, pick
from jrl.losses._checks import checked
from jrl.losses._on_policy import ON_POLICY_STATIC, advantage_of, value_term
from jrl.losses._pieces import (
    OFF_POLICY_STATIC,
    Distance,
    Loss,
    Nets,
    Reduction,
    clear_padding,
    critic_terms,
    one_array,
    read,
    summarize,
    td_target,
)
from jrl.losses._ppo import clipped_loss, log_ratio_of, value_clip
from jrl.losses._roles import at_action, delayed, frozen, policy_at, trainable


@checked()
@jit(static_argnames=(*ON_POLICY_STATIC, "value_while_absent"))
def mappo(
    nets: Nets,
    batch: Batch,
    key: jax.Array | None = None,
    *,
    clip_epsilon: Scalar | tuple[Scalar, Scalar] = 0.2,
    entropy_bonus: bool = True,
    entropy_coeff: Scalar = 0.01,
    samples_mc_entropy: int = 1,
    critic_coeff: Scalar | None = 1.0,
    clip_value: Scalar | bool | None = None,
    normalize_advantage: bool = True,
    value_while_absent: bool = False,
    loss_function: Distance = "smooth_l1",
    reduction: Reduction = "mean",
) -> Loss:
    """`ppo` for each agent of a team (Yu et al., 2022). TorchRL: `MAPPOLoss` and `IPPOLoss`.

    Each agent has its own ratio, advantage and value, and the terms are means over samples and
    agents. It is MAPPO if `value` reads the global state, and IPPO if it reads each agent's own
    observation (de Witt et al., 2020). The options not named here are those of `ppo`.

    Args:
        nets: `actor`, whose distribution scores actions as `[..., n_agents]`, such as a `PerAgent`
            or a `Categorical` with an agent axis; and `value`, which gives `[..., n_agents]`.
        batch: As for `ppo`, with `[..., n_agents]` for `action_log_prob`, `advantage` and
            `value_target`. Optionally `active`, of that shape: false where an agent did not act.
        normalize_advantage: Whether to standardise each agent's advantages, apart from the others'.
        value_while_absent: Whether `value` learns also where an agent is not `active`. It must if
            an agent that has left still earns the team's reward.

    Examples:
        >>> import jrl
        >>> nets = jrl.Networks(actor=jax.tree_util.Partial(Categorical))
        >>> batch = {
        ...     "observation": jnp.log(jnp.array([[[0.9, 0.1], [0.5, 0.5]]])),
        ...     "action": jnp.array([[0, 0]]),
        ...     "action_log_prob": jnp.log(jnp.full((1, 2), 0.5)),
        ...     "advantage": jnp.ones((1, 2)),
        ... }
        >>> round(float(mappo(nets, batch, critic_coeff=None)[1]["loss_objective"]), 4)
        -1.1
    """
    batch = clear_padding(batch)
    policy = policy_at(trainable(nets, "actor"), batch)
    shape = jax.eval_shape(lambda: policy.log_prob(policy.mode())).shape
    if len(shape) < 2:
        raise ValueError(f"'actor' scores actions as {shape}; expected [..., n_agents]")
    present, acting = _with_masks(batch, shape)
    advantage = stop_gradient(read(batch, "advantage", shape))
    if normalize_advantage:
        columns = {"advantage": advantage} | {k: acting[k] for k in acting.keys() & {"mask"}}
        advantage = jax.vmap(lambda own: advantage_of(own, shape[:-1], True), -1, -1)(columns)
    if "mask" in acting:
        advantage = jnp.where(acting["mask"], advantage, 0)
    total, info = clipped_loss(
        nets,
        policy,
        log_ratio_of(policy, acting),
        advantage,
        acting,
        key,
        clip_epsilon=clip_epsilon,
        entropy_coeff=entropy_coeff if entropy_bonus else None,
        samples_mc_entropy=samples_mc_entropy,
        critic_coeff=None,
        clip_value=None,
        loss_function=loss_function,
        reduction=reduction,
    )
    if critic_coeff is None:
        return total, info
    judged = present if value_while_absent else acting
    if "mask" in judged:
        targets = jnp.where(judged["mask"], read(batch, "value_target", shape), 0)
        judged = judged | {"value_target": targets}
    loss, fit = value_term(nets, judged, shape, value_clip(clip_value, clip_epsilon), loss_function)
    terms = {"loss_critic": critic_coeff * loss}
    critic, more = summarize(terms, fit, judged, weighted=False, reduction=reduction)
    return total + critic, info | more


def _with_masks(batch: Batch, shape: Shape) -> tuple[Batch, Batch]:
    """The batch with a `mask` for each agent: of the real samples, and of those where it acted."""
    real = padding_mask(batch)
    present = {k: x for k, x in batch.items() if k not in ("collector", "shifted_valid")}
    if real is not None:
        present["mask"] = jnp.broadcast_to(per_sample(real, shape[:-1], "mask")[..., None], shape)
    if "active" not in batch:
        return present, present
    active = read(batch, "active", shape).astype(bool)
    return present, present | {"mask": active & present.get("mask", True)}


@checked()
@jit(static_argnames=(*OFF_POLICY_STATIC, "double_dqn"))
def qmix(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    gamma: Scalar = 0.99,
    double_dqn: bool = False,
    loss_function: Distance = "l2",
    priority: Distance = "l2",
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Q-learning on a mix of the agents' values (Rashid et al., 2018). TorchRL: `QMixerLoss`.

        loss = d(M(Qᵢ(oᵢ, aᵢ), s) − y(M̄(Q̄ᵢ(oᵢ', aᵢ*), s'))),  aᵢ* = agent i's best legal action

    With a mixer that adds, this is VDN (Sunehag et al., 2018).

    Args:
        nets: `q`, observation -> `[..., n_agents, n_actions]`, or a dict of `[..., n_actions]` by
            agent name; and `mixer`, (values `[..., n_agents]`, observation) -> `[...]`.
        targets: `q` and `mixer`.
        batch: Transitions with the team's reward and flags. `action` and any `next.action_mask`
            are nested as the result of `q` is.
        double_dqn: Whether the online network chooses a*.

    Examples:
        >>> import jrl
        >>> q = jax.tree_util.Partial(jnp.multiply, jnp.array([5.0, 1.0]))
        >>> nets = jrl.Networks(q=q, mixer=jrl.networks.VDNMixer())
        >>> s = jnp.ones((1, 3, 2))
        >>> after = {"observation": s, "reward": jnp.zeros(1), "terminated": jnp.zeros(1)}
        >>> batch = {"observation": s, "action": jnp.array([[0, 0, 1]]), "next": after}
        >>> float(qmix(nets, nets, batch, gamma=1.0)[0])
        16.0
    """
    batch = clear_padding(batch)
    seen, following = get(batch, "observation"), get(batch, "next.observation")
    chosen = _each(_taken, trainable(nets, "q")(seen), get(batch, "action"))
    q = _mix(trainable(nets, "mixer"), chosen, seen)

    next_q = delayed(targets, "q")(following)
    chooser = frozen(nets, "q")(following) if double_dqn else next_q
    key = "next.action_mask"
    mask = get(batch, key) if "action_mask" in batch else get(batch, key, None)
    best = _mix(delayed(targets, "mixer"), _each(_best, next_q, chooser, mask), following)
    target = td_target(batch, best, gamma=gamma)
    loss, td_error = critic_terms(q[None], target, batch, loss_function, priority)
    return summarize(
        {"loss": loss},
        {"td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


def _taken(q: jax.Array, action: jax.Array) -> jax.Array:
    return at_action(q, {"action": action})


def _best(q: jax.Array, chooser: jax.Array, mask: Any) -> jax.Array:
    return pick(q, masked(Categorical(chooser), mask, name="next.action_mask").mode())


def _each(function: Any, q: Any, *others: Any) -> jax.Array:
    """Apply a function to each agent's entries, which gives `[..., n_agents]`."""
    if not isinstance(q, Mapping):
        return function(one_array(q, "q"), *others)
    for other in others:
        if other is not None and (not isinstance(other, Mapping) or other.keys() != q.keys()):
            raise ValueError(
                f"'q' has the agents {sorted(q)}, so 'action' and 'next.action_mask' must be dicts "
                f"of those; got {jax.tree.map(jnp.shape, other)}"
            )
    return jnp.stack([function(q[n], *(x and x[n] for x in others)) for n in sorted(q)], -1)


def _mix(mixer: Any, values: jax.Array, observation: Any) -> jax.Array:
    return per_sample(mixer(values, observation), values.shape[:-1], "the result of 'mixer'")
