"""The pieces that losses are made of."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jrl._common.ranges import check_choice, check_range
from jrl.batch import Batch, Scalar, Shape, align, get, padding_mask, per_sample
from jrl.estimators import td0

Nets: TypeAlias = Any
Info: TypeAlias = dict[str, jax.Array]
Loss: TypeAlias = tuple[jax.Array, Info]
Distance: TypeAlias = Literal["l1", "l2", "smooth_l1"]
Reduction: TypeAlias = Literal["mean", "sum", "none"]

OFF_POLICY_STATIC = ("loss_function", "priority", "normalize_weights", "reduction")


def td_target(batch: Batch, next_value: jax.Array, *, gamma: Scalar = 0.99) -> jax.Array:
    """y = r + γⁿ (1 − terminated) `next_value`, with no gradient. n is `steps_to_next_obs` or 1.

    Examples:
        >>> batch = {"next": {"reward": jnp.ones((2, 1)), "terminated": jnp.array([0, 1])}}
        >>> td_target(batch, jnp.full(2, 10.0), gamma=0.5).tolist()
        [6.0, 1.0]
    """
    check_range(gamma, "gamma", 0, 1)
    shape = next_value.shape
    reward, terminated = read(batch, "next.reward", shape), read(batch, "next.terminated", shape)
    return td0(reward, next_value, terminated, gamma=discount(batch, gamma, shape))


def distance(error: jax.Array, loss_function: Distance = "l2") -> jax.Array:
    """|x| (`"l1"`), x² (`"l2"`), or x²/2 within ±1 and |x| − ½ beyond (`"smooth_l1"`)."""
    check_choice(loss_function, "loss_function", Distance)
    if loss_function == "l2":
        return jnp.square(error)
    size = error * jnp.sign(error)  # Unlike `abs`, it has no slope at 0.
    return size if loss_function == "l1" else jnp.where(size < 1, 0.5 * error**2, size - 0.5)


def batch_mean(
    values: jax.Array, batch: Batch, *, weighted: bool = True, normalize_weights: bool = True
) -> jax.Array:
    """Average one number per sample, under the batch's `mask` and `priority_weight`.

    Args:
        values: One number per sample. Those on padding are never read.
        batch: Gives the mask and weights, if it has any. All padding gives a mean of 0.
        weighted: Whether `priority_weight` applies.
        normalize_weights: Whether to divide by the weights' sum, or by the number of samples.

    Examples:
        >>> batch = {"priority_weight": jnp.array([1.0, 0.25])}
        >>> round(float(batch_mean(jnp.array([1.0, 4.0]), batch)), 4)
        1.6
    """
    weighted = weighted and "priority_weight" in batch
    if not weighted and padding_mask(batch) is None:
        return jnp.mean(values)
    ones = jnp.ones(values.shape, jnp.result_type(values, jnp.float32))
    weight = stop_gradient(read(batch, "priority_weight", values.shape)) if weighted else ones
    weight = on_valid(weight, batch)
    count = jnp.sum(weight if normalize_weights else on_valid(ones, batch))
    return jnp.sum(weight * on_valid(values, batch)) / jnp.where(count == 0, 1, count)


def clear_padding(batch: Batch) -> Batch:
    """Zero the samples where `mask` is false. Call it before any network sees the batch.

    Masking a loss is not enough: NaN in an unused input still reaches the weights' gradient.
    TorchRL's `collector.mask` and `shifted_valid` count too, and join the result's `mask`. A dict
    of masks, as `Dataset.windows` gives, clears each of its keys by that key's own mask.
    """
    if isinstance(masks := batch.get("mask"), Mapping):
        return batch | {key: _cleared(get(batch, key), masks[key], key) for key in masks}
    mask = padding_mask(batch)
    if mask is None:
        return batch

    def clear(leaf: jax.Array) -> jax.Array:
        try:
            return jnp.where(align(mask, leaf, "mask", ""), leaf, jnp.zeros_like(leaf))
        except ValueError:  # Not one entry per sample. A loss that reads it will refuse it by name.
            return leaf

    return {**jax.tree.map(clear, batch), "mask": mask}


def _cleared(entry: Any, mask: jax.Array, key: str) -> Any:
    def clear(leaf: jax.Array) -> jax.Array:
        real = align(jnp.asarray(mask, bool), leaf, f"mask.{key}", key)
        return jnp.where(real, leaf, jnp.zeros_like(leaf))

    return jax.tree.map(clear, entry)


def clipped_q(critic: Callable[..., jax.Array], observation: Any, action: jax.Array) -> jax.Array:
    """The least of an ensemble's estimates of Q(s, a) (Fujimoto et al., 2018)."""
    return ensemble_q(critic, observation, action).min(0)


def temperature(
    log_alpha: jax.Array,
    entropy: jax.Array,
    target_entropy: Scalar,
    *,
    fixed_alpha: bool = False,
    min_alpha: Scalar | None = None,
    max_alpha: Scalar | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The entropy weight α, and the loss that tunes it (Haarnoja et al., 2018).

        loss = log α · (entropy − target_entropy), which trains log α alone

    Args:
        log_alpha: A scalar.
        entropy: The policy's entropy, or −log π of a sample, for each sample.
        target_entropy: What α steers the entropy to.
        fixed_alpha: Whether log α gets no gradient.
        min_alpha: The least α that is read.
        max_alpha: The greatest. Gradients pass through both limits, so α can come back.

    Returns:
        α, with no gradient, and the loss of each sample.
    """
    check_range(target_entropy, "target_entropy", ends="()")
    check_range(min_alpha, "min_alpha", 0, ends="[)")
    check_range(max_alpha, "max_alpha", 0, ends="(]")
    log_alpha = limit_log_alpha(log_alpha, fixed_alpha, min_alpha, max_alpha)
    return stop_gradient(jnp.exp(log_alpha)), log_alpha * stop_gradient(entropy - target_entropy)


def limit_log_alpha(
    log_alpha: jax.Array, fixed: bool, low: Scalar | None, high: Scalar | None
) -> jax.Array:
    log_alpha = per_sample(log_alpha, (), "log_alpha")
    limited = jnp.clip(log_alpha, *(x if x is None else jnp.log(x) for x in (low, high)))
    return stop_gradient(limited) + (0 if fixed else log_alpha - stop_gradient(log_alpha))


def critic_terms(
    q: jax.Array, target: jax.Array, batch: Batch, loss_function: Distance, priority: Distance
) -> tuple[jax.Array, jax.Array]:
    """For each sample, Σᵢ d(Qᵢ − y) and the priority. `q` is `[E, ...]`."""
    check_choice(priority, "priority", Distance)
    error = q - per_sample(target, q.shape[1:], "the TD target")
    td_error = on_valid(distance(stop_gradient(error), priority).max(0), batch)
    return distance(error, loss_function).sum(0), td_error


def summarize(
    terms: Info,
    diagnostics: Info,
    batch: Batch,
    *,
    weighted: bool = True,
    normalize_weights: bool = True,
    reduction: Reduction = "mean",
) -> Loss:
    """Reduce each per-sample term and add them up. The diagnostics join `info` as constants."""
    check_choice(reduction, "reduction", Reduction)

    def reduce(term: jax.Array) -> jax.Array:
        if reduction == "mean":
            return batch_mean(term, batch, weighted=weighted, normalize_weights=normalize_weights)
        if weighted and "priority_weight" in batch:
            term *= stop_gradient(read(batch, "priority_weight", term.shape))
        return on_valid(term, batch).sum() if reduction == "sum" else on_valid(term, batch)

    reduced = {name: reduce(term) for name, term in terms.items()}
    return jnp.asarray(sum(reduced.values())), reduced | stop_gradient(diagnostics)


def valid_mean(values: jax.Array, batch: Batch) -> jax.Array:
    """The plain mean over the samples that are not padding."""
    return batch_mean(values, batch, weighted=False)


def on_valid(values: jax.Array, batch: Batch, fill: float = 0) -> jax.Array:
    """Replace the numbers of padded samples."""
    mask = padding_mask(batch)
    if mask is None:
        return values
    return jnp.where(per_sample(mask, values.shape, "mask"), values, fill)


def read(batch: Batch, key: str, shape: Shape) -> jax.Array:
    """Read one number per sample."""
    return per_sample(get(batch, key), shape, key)


def discount(batch: Batch, gamma: Scalar, shape: Shape) -> jax.Array:
    """γⁿ for each sample, or the scalar γ."""
    gamma = per_sample(gamma, shape, "gamma") if jnp.ndim(gamma) else jnp.asarray(gamma)
    if "steps_to_next_obs" not in batch:
        return gamma
    return gamma ** read(batch, "steps_to_next_obs", shape)


def ensemble_q(critic: Callable[..., jax.Array], observation: Any, action: jax.Array) -> jax.Array:
    """Every member's Q(s, a), `[E, ...]`."""
    return check_ensemble(critic(observation, action), action.shape[:-1])


def check_ensemble(q: jax.Array, shape: Shape) -> jax.Array:
    """`[E, *shape]`, from that or from torch's `[E, *shape, 1]`."""
    q = one_array(q, "critic")
    if q.shape[1:] == (*shape, 1):
        return q[..., 0]
    if q.ndim != len(shape) + 1 or q.shape[1:] != shape:
        raise ValueError(
            f"'critic' returned shape {q.shape}; expected an ensemble axis, then {shape}"
        )
    return q


def one_array(result: Any, role: str) -> jax.Array:
    """What a role returned, unless that is a container, such as the tuple of two critics."""
    if isinstance(result, tuple | list | Mapping):
        advice = ". Join an ensemble's values with jnp.stack." if role == "critic" else ""
        raise TypeError(f"'{role}' returned a {type(result).__name__}; expected one array{advice}")
    return result
