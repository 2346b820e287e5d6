"""Deep Q-learning, on expected returns and on their distribution."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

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
    clear_padding,
    critic_terms,
    on_valid,
    read,
    summarize,
    td_target,
    valid_mean,
)
from jrl.losses._roles import (
    action_index,
    at_action,
    delayed,
    frozen,
    legal_choice,
    q_values,
)


@checked("q")
@jit(static_argnames=(*OFF_POLICY_STATIC, "double_dqn"))
def dqn(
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
    """Q-learning with a target network (Mnih et al., 2015). TorchRL: `DQNLoss`.

        loss = d(Q(s, a) − y(Q̄(s', a*))),  a* = the legal action with the greatest Q̄(s', ·)

    Args:
        nets: `q`, observation -> `[..., n_actions]`.
        targets: `q`.
        batch: Transitions, optionally with `next.action_mask`.
        double_dqn: Whether the online network chooses a* (van Hasselt et al., 2016).

    Examples:
        >>> import jrl
        >>> nets = jrl.Networks(q=jax.tree_util.Partial(jnp.multiply, jnp.array([5.0, 1.0])))
        >>> s = jnp.ones((1, 2))
        >>> after = {"observation": s, "reward": jnp.zeros(1), "terminated": jnp.zeros(1)}
        >>> batch = {"observation": s, "action": jnp.array([1]), "next": after}
        >>> float(dqn(nets, nets, batch, gamma=1.0)[0])
        16.0
    """
    batch = clear_padding(batch)
    q = at_action(q_values(nets, batch), batch)
    target = td_target(batch, best_next_q(nets, targets, batch, double_dqn), gamma=gamma)
    loss, td_error = critic_terms(q[None], target, batch, loss_function, priority)
    return summarize(
        {"loss": loss},
        {"td_error": td_error},
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


@checked("q")
@jit(static_argnames=("double_dqn", "normalize_weights", "reduction"))
def distributional_dqn(
    nets: Nets,
    targets: Nets,
    batch: Batch,
    *,
    support: ArrayLike,
    gamma: Scalar = 0.99,
    double_dqn: bool = True,
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Categorical Q-learning (Bellemare et al., 2017). TorchRL: `DistributionalDQNLoss`.

        m = p̄(s', a*), with each atom z moved to y(z) and shared between its two neighbours,
        loss = td_error = −Σᵢ mᵢ log pᵢ(s, a)

    `info["outside_support"]` is the share of samples whose mean y(z) lies outside the support.

    Args:
        nets: `q`, observation -> logits or log-probabilities `[..., n_atoms, n_actions]`.
        targets: `q`.
        batch: Transitions, optionally with `next.action_mask`.
        support: The returns that the atoms stand for, `[n_atoms]`, increasing.
        double_dqn: Whether the online network chooses a*, as in Rainbow. False is C51.
    """
    batch, atoms = clear_padding(batch), jnp.asarray(support)
    logits = q_values(nets, batch)
    if atoms.shape != logits.shape[-2:-1] or atoms.size < 2:
        raise ValueError(
            f"'support' has shape {atoms.shape} and 'q' returned {logits.shape}; "
            "expected [n_atoms] and [..., n_atoms, n_actions], with at least two atoms"
        )
    samples, n_actions = logits.shape[:-2], logits.shape[-1]
    action = action_index(batch, (*samples, n_actions))
    log_p = jax.nn.log_softmax(pick(logits, action[..., None]))

    next_observation = get(batch, "next.observation")
    next_logits = delayed(targets, "q")(next_observation)
    chooser = frozen(nets, "q")(next_observation) if double_dqn else next_logits
    best = _greedy(jnp.sum(jax.nn.softmax(chooser, -2) * atoms[:, None], -2), batch)
    next_p = jax.nn.softmax(pick(next_logits, best[..., None]))
    # After a termination all atoms move to r, so any finite distribution gives the same result.
    next_p = jnp.where(read(batch, "next.terminated", samples)[..., None], 1 / len(atoms), next_p)

    def move(atom: jax.Array) -> jax.Array:
        return td_target(batch, jnp.full(samples, atom, next_p.dtype), gamma=gamma)

    moved = jax.vmap(move, out_axes=-1)(atoms)
    mass = categorical_projection(jax.lax.stop_gradient(next_p), moved, atoms)
    target, rounding = jnp.sum(next_p * moved, -1), 1e-5 * (atoms[-1] - atoms[0])
    outside = (target < atoms[0] - rounding) | (target > atoms[-1] + rounding)
    loss = -jnp.sum(mass * log_p, -1)
    return summarize(
        {"loss": loss},
        {
            "td_error": on_valid(loss, batch),
            "outside_support": valid_mean(outside.astype(loss.dtype), batch),
        },
        batch,
        normalize_weights=normalize_weights,
        reduction=reduction,
    )


def best_next_q(nets: Nets, targets: Nets, batch: Batch, double_dqn: bool) -> jax.Array:
    """Q̄(s', a*), at the best legal action."""
    next_observation = get(batch, "next.observation")
    next_q = delayed(targets, "q")(next_observation)
    chooser = frozen(nets, "q")(next_observation) if double_dqn else next_q
    return pick(next_q, _greedy(chooser, batch))


def _greedy(next_q: jax.Array, batch: Batch) -> jax.Array:
    return legal_choice(next_q, batch, "next.").mode()


def categorical_projection(probs: jax.Array, positions: jax.Array, support: ArrayLike) -> jax.Array:
    """Share the mass at each position between the two nearest atoms (Bellemare et al., 2017).

    The nearer atom gets more, so that the mean is kept. Mass outside the support goes to its ends.

    Args:
        probs: The masses, `[..., n]`.
        positions: Where they lie, `[..., n]`.
        support: The atoms, `[n_atoms]`, at any spacing. Unless they increase, the result is NaN.

    Returns:
        The mass at each atom, `[..., n_atoms]`.

    Examples:
        >>> categorical_projection(jnp.array([0.5, 0.5]), jnp.array([0.25, 9]), [0, 1, 2]).tolist()
        [0.375, 0.125, 0.5]
    """
    atoms = jnp.asarray(support)
    if probs.shape != positions.shape or not probs.ndim or atoms.ndim != 1 or atoms.size < 2:
        raise ValueError(
            f"'probs', 'positions' and 'support' have shapes {probs.shape}, {positions.shape} and "
            f"{atoms.shape}; expected [..., n] twice, and [n_atoms] with at least two atoms"
        )
    gaps = jnp.diff(atoms)
    below, above = jnp.append(gaps[0], gaps), jnp.append(gaps, gaps[-1])
    offset = jnp.clip(positions, atoms[0], atoms[-1])[..., None] - atoms
    share = jnp.maximum(1 - jnp.maximum(offset / above, -offset / below), 0)
    return jnp.where(jnp.all(gaps > 0), jnp.sum(probs[..., None] * share, -2), jnp.nan)
