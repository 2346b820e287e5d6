"""The ATen operations behind torch's layers. Arguments come in the order of ATen's schemas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jrl.networks import convolve

Sizes = Sequence[int]


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.inner(x.reshape(-1, x.shape[-1]), weight)  # One batch axis spares XLA transposes.
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], *weight.shape[:-1])


def embedding(weight: Array, index: Array, padding: int, by_frequency: bool, _: bool) -> Array:
    """An index that is out of range, for which torch would raise, gives NaN."""
    if by_frequency:
        raise NotImplementedError("scale_grad_by_freq=True")
    rows = weight.at[index].get(mode="fill", wrap_negative_indices=False)
    if padding < 0:
        return rows
    return jnp.where((index == padding)[..., None], lax.stop_gradient(rows), rows)


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Array:
    """It runs with the channels last, where XLA is fastest."""
    rank = weight.ndim - 2
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    pads: Any = padding.upper() if isinstance(padding, str) else _both_sides(padding, rank)
    dtype = jnp.result_type(x, weight)
    images = jnp.moveaxis(x.reshape(-1, *x.shape[-rank - 1 :]), 1, -1).astype(dtype)
    kernel = jnp.moveaxis(weight, (0, 1), (-1, -2)).astype(dtype)
    if rank == 2 and groups == 1 and dilation == (1, 1):
        y = convolve(images, kernel, strides=stride, padding=pads)
    else:
        axes = "DHW"[-rank:]
        layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        y = lax.conv_general_dilated(images, kernel, stride, pads, None, dilation, layout, groups)
    y = jnp.moveaxis(y if bias is None else y + bias, -1, 1)
    return y.reshape(*x.shape[: -rank - 1], *y.shape[1:])


def max_pool(
    rank: int, x: Array, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> Array:
    if set(dilation) != {1}:
        raise NotImplementedError(f"dilation={dilation}")
    window, strides, pads = windows(x, rank, size, stride, padding, ceil)
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, pads)


def average_pool(
    rank: int,
    x: Array,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Array:
    window, strides, pads = windows(x, rank, size, stride, padding, ceil)
    total = lax.reduce_window(x, 0.0, lax.add, window, strides, pads)
    if divisor:
        return total / divisor
    for axis in range(-rank, 0):
        before = pads[axis][0]
        starts = np.arange(total.shape[axis]) * strides[axis] - before
        reach = before if count_padding else 0
        count = np.minimum(starts + window[axis], x.shape[axis] + reach) - starts.clip(-reach)
        total /= count.reshape(-1, *[1] * (-axis - 1)).astype(x.dtype)
    return total


def adaptive_pool(reduce: Callable[..., Array], x: Array, sizes: Sizes) -> Array:
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        spans = [(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]
        x = jnp.stack([reduce(lax.slice_in_dim(x, *span, 1, axis), axis) for span in spans], axis)
    return x


def layer_norm(
    x: Array, shape: Sizes, weight: Array | None, bias: Array | None, eps: float, _: bool
) -> Array:
    return _affine(_standardize(x, range(-len(shape), 0), eps), weight, bias)


def rms_norm(x: Array, shape: Sizes, weight: Array | None, eps: float | None) -> Array:
    power = jnp.mean(x**2, tuple(range(-len(shape), 0)), keepdims=True)
    return _affine(x * lax.rsqrt(power + (jnp.finfo(x.dtype).eps if eps is None else eps)), weight)


def group_norm(
    x: Array, groups: int, weight: Array | None, bias: Array | None, eps: float, _: bool
) -> Array:
    y = _standardize(x.reshape(len(x), groups, -1), [-1], eps).reshape(x.shape)
    return _affine(y, per_channel(weight, x), per_channel(bias, x))


def batch_norm(x: Array, *arguments: Any) -> Array:
    *vectors, training, _, eps, _ = arguments
    if training:
        raise NotImplementedError("the statistics of the batch")
    weight, bias, mean, variance = (per_channel(vector, x) for vector in vectors)
    return _affine((x - mean) * lax.rsqrt(variance + eps), weight, bias)


def instance_norm(x: Array, *arguments: Any) -> Array:
    weight, bias, _, _, own_statistics, _, eps, _ = arguments
    if own_statistics:
        return group_norm(x, x.shape[1], weight, bias, eps, False)
    return batch_norm(x, *arguments)


def dropout(x: Array, rate: float, training: bool) -> Array:
    if training and rate > 0:
        raise NotImplementedError("training=True")
    return x


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout_rate: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Array:
    if grouped:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    # A query that may see no key gives zeros.
    blind = jnp.all(scores == -jnp.inf, -1, keepdims=True)
    weights = jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, scores)))
    return dropout(weights, dropout_rate, True) @ value


def per_channel(vector: Any, x: Array) -> Any:
    """Line a vector up with the second axis of `x`."""
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def _standardize(x: Array, axes: Sizes, eps: float) -> Array:
    centred = x - x.mean(tuple(axes), keepdims=True)
    return centred * lax.rsqrt(jnp.mean(centred**2, tuple(axes), keepdims=True) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def windows(
    x: Array, rank: int, size: Sizes, stride: Sizes, padding: Sizes, ceil: bool
) -> tuple[Sizes, Sizes, list[tuple[int, int]]]:
    """The window, strides and padding of a pooling, for all axes."""
    size, stride = _per_axis(size, rank), _per_axis(stride or size, rank)
    pads = []
    for length, k, s, p in zip(
        x.shape[-rank:], size, stride, _per_axis(padding, rank), strict=True
    ):
        last_start = math.ceil((length + 2 * p - k) / s) * s
        overhangs = ceil and last_start < length + p
        pads.append((p, last_start + k - length - p if overhangs else p))
    others = x.ndim - rank
    return (1,) * others + size, (1,) * others + stride, [(0, 0)] * others + pads


def _per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


def _both_sides(padding: Sizes, rank: int) -> tuple[tuple[int, int], ...]:
    return tuple((p, p) for p in _per_axis(padding, rank))
