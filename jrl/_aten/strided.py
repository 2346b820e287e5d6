"""torch's views, which are a shape, strides and an offset into flat memory, as JAX's operations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sizes = Sequence[int]


class _Block(NamedTuple):
    """A view as a slice of the memory, once that is reshaped to `grid`.

    Attributes:
        axes: The view's axes that move through memory, from the longest stride to the shortest.
    """

    axes: list[int]
    grid: list[int]
    start: list[int]
    extent: list[int]


def read_view(memory: Array, shape: Sizes, strides: Sizes, offset: int) -> Array:
    if (block := _block(len(memory), shape, strides, offset)) is None:
        return memory[_places(shape, strides, offset)]
    stop = np.add(block.start, block.extent).tolist()
    part = lax.slice(memory.reshape(block.grid), block.start, stop)
    part = part.reshape([shape[axis] for axis in block.axes]).transpose(np.argsort(block.axes))
    return lax.broadcast_in_dim(part, shape, sorted(block.axes))


def write_view(memory: Array, value: Array, strides: Sizes, offset: int) -> Array:
    if (block := _block(len(memory), value.shape, strides, offset)) is None:
        return memory.at[_places(value.shape, strides, offset)].set(value)
    part = value[tuple(slice(None) if axis in block.axes else 0 for axis in range(value.ndim))]
    part = part.transpose(np.argsort(np.argsort(block.axes))).reshape(block.extent)
    if part.size == memory.size:
        return part.reshape(-1)
    return overlay(memory.reshape(block.grid), part, block.start).reshape(-1)


def overlay(x: Array, part: Array, start: Sizes, steps: Sizes | None = None) -> Array:
    """`x`, with `part` in place of the slice from `start`.

    It is no `dynamic_update_slice`, since XLA runs that in place. JAX 0.11.2 to 0.12.1 does so on
    a CPU even where `part` is computed from `x`, and then reads what it has overwritten.
    """
    axes = zip(x.shape, part.shape, start, steps or [1] * x.ndim, strict=True)
    pads = [(first, n - first - (k - 1) * step - 1, step - 1) for n, k, first, step in axes]
    inside = lax.pad(jnp.ones(part.shape, bool), False, pads)
    return jnp.where(inside, lax.pad(part.astype(x.dtype), jnp.zeros((), x.dtype), pads), x)


def _block(length: int, shape: Sizes, strides: Sizes, offset: int) -> _Block | None:
    """None where the strides do not divide each other, or the view overlaps itself."""
    moving = (axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis])
    axes = sorted(moving, key=lambda axis: -strides[axis])
    spans, steps = [length, *(strides[axis] for axis in axes)], [*(strides[x] for x in axes), 1]
    grid = [span // step for span, step in zip(spans, steps, strict=True)]
    if math.prod(grid) != length:
        return None
    start = [int(index) for index in np.unravel_index(offset, grid)]
    extent = [*(shape[axis] for axis in axes), 1]
    return _Block(axes, grid, start, extent) if np.all(np.add(start, extent) <= grid) else None


def _places(shape: Sizes, strides: Sizes, offset: int) -> Array:
    indices = jnp.indices(shape, sparse=True)
    return sum((i * stride for i, stride in zip(indices, strides, strict=True)), jnp.array(offset))
