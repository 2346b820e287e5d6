"""Means, deviations and ranges of a dataset's columns."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Statistics(NamedTuple):
    """Figures for each entry of a column, over all transitions, nested as that column is.

    It is a pytree, so a policy can carry it into `jit`.
    """

    mean: Any
    std: Any
    min: Any
    max: Any

    def normalize(self, value: Any, *, eps: float = 1e-3) -> Any:
        """(value - mean) / (std + eps). Leaves that are not floats, such as pixels, stay."""

        def scale(x: Any, mean: Any, std: Any) -> Any:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            return ((x - mean) / (std + eps)).astype(x.dtype)

        return jax.tree.map(scale, value, self.mean, self.std)


def summarize(chunks: Iterable[Any]) -> Statistics:
    """Merge the chunks' moments in float64, by the pairwise update of Chan, Golub and LeVeque."""
    total: list[_Moments] = []
    for chunk in chunks:
        leaves, structure = jax.tree.flatten(chunk)
        parts = [_moments(leaf) for leaf in leaves]
        total = [_merge(*pair) for pair in zip(total, parts, strict=True)] if total else parts
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    figures = [(m.mean, np.sqrt(m.squares / m.size), m.min, m.max) for m in total]
    fields = zip(*figures, strict=True)
    return Statistics(
        *(jax.tree.unflatten(structure, [np.asarray(x, dtype) for x in f]) for f in fields)
    )


class _Moments(NamedTuple):
    size: int
    mean: np.ndarray
    squares: np.ndarray  # Σ (x - mean)²
    min: np.ndarray
    max: np.ndarray


def _moments(rows: np.ndarray) -> _Moments:
    rows = rows.astype(np.float64)
    mean = rows.mean(0)
    return _Moments(len(rows), mean, np.square(rows - mean).sum(0), rows.min(0), rows.max(0))


def _merge(a: _Moments, b: _Moments) -> _Moments:
    size, shift = a.size + b.size, b.mean - a.mean
    return _Moments(
        size,
        a.mean + shift * b.size / size,
        a.squares + b.squares + np.square(shift) * a.size * b.size / size,
        np.minimum(a.min, b.min),
        np.maximum(a.max, b.max),
    )
