"""Running sums, means and variances that stay right in float32, in NumPy or JAX."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrl._common.pytrees import pytree
from jrl.batch import Shape
from jrl.specs import Spec

EPSILON = 1e-8


def add(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Add a term to a sum, and carry what rounding lost over to the next (Kahan, 1965)."""
    term = term - error
    result = total + term
    return result, (result - total) - term


class Moments(NamedTuple):
    """The mean and variance of `count` samples."""

    mean: Any
    variance: Any
    count: Any


class RunningMoments(NamedTuple):
    """`Moments` with the rounding error of each. Without it, they stall after 2²⁴ samples."""

    mean: Any
    variance: Any
    count: Any
    mean_error: Any
    variance_error: Any
    count_error: Any


@pytree
@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Fixed statistics, as a policy holds them: `Moments` or None for each leaf it observes."""

    moments: tuple[Moments | None, ...]
    clip: float = dataclasses.field(metadata={"static": True})


def prior(shape: Shape, xp: Any) -> RunningMoments:
    """A standard normal with no weight, which the first samples replace."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    values, shapes = (0, 1, 0, 0, 0, 0), (shape, shape, ()) * 2
    return RunningMoments(*(xp.full(*pair, dtype) for pair in zip(shapes, values, strict=True)))


def priors(spec: Spec, xp: Any) -> tuple[RunningMoments | None, ...]:
    """For each leaf of an observation, a prior if it holds floats and is not an action mask."""

    def is_mask(path: jax.tree_util.KeyPath) -> bool:
        return jax.tree_util.DictKey("action_mask") in path

    return tuple(
        prior(leaf.shape, xp) if leaf.dtype.kind == "f" and not is_mask(path) else None
        for path, leaf in jax.tree.leaves_with_path(spec)
    )


def include(moments: RunningMoments, samples: Any, real: Any = None) -> RunningMoments:
    """Merge in samples `[N, ...]`, or those that are `real` (Chan et al., 1979)."""
    # Sums of deviations lose far less to rounding than sums of large samples would.
    deviations = samples.astype(moments.mean.dtype, copy=False) - moments.mean
    if real is None:
        size = len(deviations)
        shift = deviations.sum(0) / size
        squares = ((deviations - shift) ** 2).sum(0)
    else:
        size = real.sum(dtype=deviations.dtype)
        shift = jnp.sum(deviations, 0, where=real) / jnp.maximum(size, 1)
        squares = jnp.sum((deviations - shift) ** 2, 0, where=real)
    count, count_error = add(moments.count, moments.count_error, size)
    total = count if real is None else jnp.maximum(count, 1)
    new, old = size / total, moments.count / total
    mean, mean_error = add(moments.mean, moments.mean_error, new * shift)
    change = squares / total + new * (old * shift**2 - moments.variance)
    variance, variance_error = add(moments.variance, moments.variance_error, change)
    return RunningMoments(mean, variance, count, mean_error, variance_error, count_error)


def standardize(observation: Any, moments: tuple[Any, ...], clip: Any, xp: Any) -> Any:
    """clip((o - mean) / sqrt(variance + ε), ±clip) for each leaf that has moments."""

    def scale(x: Any, m: Moments) -> Any:
        z = (x - m.mean) / xp.sqrt(m.variance + EPSILON)
        return xp.minimum(xp.maximum(z, -clip), clip).astype(x.dtype, copy=False)

    leaves, structure = jax.tree.flatten(observation)
    pairs = zip(leaves, moments, strict=True)
    return jax.tree.unflatten(structure, [x if m is None else scale(x, m) for x, m in pairs])


def standardize_batch(batch: dict[str, Any], moments: tuple[Any, ...], clip: Any) -> dict[str, Any]:
    """`standardize` a batch's observations, and their successors if it has them."""
    batch = batch | {"observation": standardize(batch["observation"], moments, clip, jnp)}
    if "observation" in batch.get("next", ()):
        return batch | {"next": standardize_batch(batch["next"], moments, clip)}
    return batch
