"""ATen's operations in JAX, by name, or by name and overload where the overloads differ.

Each takes the arguments of its schema in order, less those that choose a dtype, a device or a
memory layout. Where a function has a kink, its slope there is torch's.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jrl._aten import layers, strided
from jrl._aten.training import TRAINING

Axes = int | tuple[int, ...] | None


def _clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    x = x if low is None else jnp.where((x < low) | (low != low), low, x)
    return x if high is None else jnp.where((x > high) | (high != high), high, x)


def _hardtanh(x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _leaky_relu(x: Array, slope: Any) -> Array:
    return jnp.where(x > 0, x, slope * x)


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def _divide(x: Any, y: Any, rounding: str | None = None) -> Array:
    if rounding == "trunc":
        return jnp.trunc(x / y).astype(jnp.result_type(x, y))
    return jnp.floor_divide(x, y) if rounding else jnp.true_divide(x, y)


def _scaled(y: Any, alpha: float) -> Any:
    return y if not isinstance(alpha, Array) and alpha == 1 else alpha * y


def _add_product(bias: Array, x: Array, y: Array, beta: Any, alpha: Any) -> Array:
    product = _scaled(x @ y, alpha)
    return product if not isinstance(beta, Array) and beta == 0 else _scaled(bias, beta) + product


def _astype(x: Any, name: str) -> Array:
    x, dtype = jnp.asarray(x), jax.dtypes.canonicalize_dtype(jnp.dtype(name))
    if x.dtype == bool and jnp.issubdtype(dtype, jnp.floating):
        # XLA turns a product with converted flags into a choice, in which 0 · NaN would be 0.
        return jnp.where(x, jnp.ones((), dtype), jnp.zeros((), dtype))
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
        # NaN becomes no valid index, and narrow integers wrap around.
        wide = x.astype(dtype if dtype.itemsize >= 4 else jnp.int32)
        x = jnp.where(jnp.isfinite(x), wide, jnp.iinfo(wide.dtype).min)
    return jnp.asarray(x, dtype)


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    """No axes mean all of them."""
    return lambda x, axes=None, keep=False: reduce(x, None if axes == () else axes, keepdims=keep)


def _extreme(find: Callable[..., Array], x: Array, axis: int, keep: bool = False) -> Any:
    """The value and its index. Of equal values, the first gets the gradient."""
    index = find(x, axis, keepdims=True)
    both = jnp.take_along_axis(x, index, axis), index
    return both if keep else tuple(part.squeeze(axis) for part in both)


def _variance(x: Array, axes: Axes, correction: float | None, keep: bool) -> Array:
    lost = 1 if correction is None else float(correction)
    return jnp.var(x, None if axes == () else axes, correction=lost, keepdims=keep)


def _root(x: Array, order: float) -> Array:
    """It has no slope at 0, as torch's norms have none."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / order))


def _norm(x: Array, order: Any, axes: Axes, keep: bool) -> Array:
    if not 0 < order < math.inf:
        return jnp.linalg.vector_norm(x, axis=axes, keepdims=keep, ord=order)
    return _root(_reduction(jnp.sum)((x * jnp.sign(x)) ** order, axes, keep), order)


def _flatten(x: Array, first: int, last: int) -> Array:
    first, last = first % x.ndim, last % x.ndim + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:])


def _unflatten(x: Array, axis: int, sizes: Sequence[int]) -> Array:
    return x.reshape(*x.shape[: axis % x.ndim], *sizes, *x.shape[axis % x.ndim + 1 :])


def _expand(x: Array, sizes: Sequence[int], _: bool = False) -> Array:
    shape = [x.shape[axis] if n == -1 else n for axis, n in enumerate(sizes, -len(sizes))]
    return jnp.broadcast_to(x, shape)


def _along(x: Array, axis: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (axis % x.ndim) + (index,)


def _split(x: Array, sizes: int | Sequence[int], axis: int) -> list[Array]:
    if isinstance(sizes, int):
        return jnp.split(x, list(range(sizes, x.shape[axis], sizes)), axis)
    return jnp.split(x, np.cumsum(sizes)[:-1], axis)


def _concatenate(parts: Sequence[Array], axis: int) -> Array:
    return jnp.concatenate([part for part in parts if part.shape != (0,)], axis)


def _indices(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool) -> Array:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == bool and values.size == 1 and not accumulate:
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return jnp.where(mask, values.reshape(()), x)
    place = x.at[_indices(indices)]
    return place.add(values) if accumulate else place.set(values)


def _gather(x: Array, axis: int, index: Array, _: bool) -> Array:
    """torch reads only as much of the other axes as the index has."""
    spans = (slice(None if i == axis % x.ndim else n) for i, n in enumerate(index.shape))
    return jnp.take_along_axis(x[tuple(spans)], index, axis)


def _scatter(x: Array, axis: int, index: Array, values: Any, how: str = "set") -> Array:
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    values = values[tuple(map(slice, index.shape))] if jnp.ndim(values) else values
    return getattr(x.at[tuple(places)], how)(values)


def _masked_scatter(x: Array, mask: Array, values: Array) -> Array:
    mask = jnp.broadcast_to(mask, x.shape)
    places = jnp.cumsum(mask).reshape(x.shape) - 1
    return jnp.where(mask, values.ravel()[places], x) if values.size else x


def _masked_values(x: Array, mask: Array, shape: Sequence[int]) -> Array:
    """Those under the mask, and then zeros."""
    mask = jnp.broadcast_to(mask, x.shape)
    places = jnp.flatnonzero(mask, size=math.prod(shape), fill_value=x.size)
    return x.ravel().at[places].get(mode="fill", fill_value=0).reshape(shape)


def _slice_scatter(x: Array, part: Array, axis: int, *span: Any) -> Array:
    start, steps = [0] * x.ndim, [1] * x.ndim
    start[axis], _, steps[axis] = slice(*span).indices(x.shape[axis])
    return strided.overlay(x, part, start, steps) if part.size else x


def _sort(x: Array, axis: int, descending: bool) -> tuple[Array, Array]:
    order = jnp.argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, order, axis), order


def _median(x: Array, axis: int, keep: bool) -> list[Array]:
    """The lower of two middle values. NaN sorts last, and wins."""
    place = jnp.where(jnp.isnan(x).any(axis, keepdims=True), -1, (x.shape[axis] - 1) // 2)
    both = [jnp.take_along_axis(part, place, axis) for part in _sort(x, axis, False)]
    return both if keep else [part.squeeze(axis) for part in both]


def _top(x: Array, count: int, axis: int, largest: bool, _: bool) -> list[Array]:
    return [part[_along(x, axis, slice(count))] for part in _sort(x, axis, largest)]


def _search(edges: Array, x: Any, _: bool, right: bool, side: str | None, order: Any) -> Array:
    if order is not None:
        raise NotImplementedError("a 'sorter'")
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], jnp.expand_dims(x, -1)
    return jnp.sum(~(edges > x if right or side == "right" else edges >= x), -1)


def _solve_triangular(a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unit)


def _cholesky_solve(x: Array, factor: Array, upper: bool) -> Array:
    lower = factor.mT if upper else factor
    halfway = _solve_triangular(lower, x, False, True, False)
    return _solve_triangular(lower.mT, halfway, True, True, False)


def _cholesky(x: Array, upper: bool, _: bool) -> tuple[Array, Array]:
    """The factor, and whether it failed."""
    factor = jnp.linalg.cholesky(x, upper=upper, symmetrize_input=False)
    return factor, jnp.isnan(factor).any((-2, -1))


def _pad(x: Array, sizes: Sequence[int], mode: str, value: float | None) -> Array:
    pairs = list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value or 0, x.dtype), [(*pair, 0) for pair in pairs])
    return jnp.pad(x, pairs, {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode])


def _one_hot(index: Array, classes: int) -> Array:
    if classes < 0:
        raise NotImplementedError("no 'num_classes'")
    return jax.nn.one_hot(index, classes, dtype=int)


_AS_IN_NUMPY = (
    "acos asin atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh "
    "cumprod cumsum dot exp exp2 expm1 flip floor floor_divide fmax fmin fmod isfinite "
    "isinf isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor "
    "matmul maximum minimum moveaxis reciprocal remainder reshape sin sinh sqrt square stack tan "
    "tanh tile tril triu trunc where"
)

ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{name: getattr(operator, name) for name in ("floordiv", "mod", "mul", "neg", "pow")},
    "__and__": jnp.bitwise_and,
    "__or__": jnp.bitwise_or,
    "abs": lambda x: x * jnp.sign(x),
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "addmm": _add_product,
    "bmm": jnp.matmul,
    "clamp": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "clamp_min": _clamp,
    "clip": _clamp,
    "digamma": lax.digamma,
    "cholesky_solve": _cholesky_solve,
    "div": _divide,
    "einsum": lambda equation, operands, _: jnp.einsum(equation, *operands),
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "_linalg_eigh": lambda x, half, _: tuple(jnp.linalg.eigh(x, half, symmetrize_input=False)),
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
    "logit": lambda x, eps: jax.scipy.special.logit(x if eps is None else _clamp(x, eps, 1 - eps)),
    "max.other": jnp.maximum,
    "min.other": jnp.minimum,
    "mm": jnp.matmul,
    "polygamma": lambda order, x: lax.polygamma(jnp.asarray(order, x.dtype), x),
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "rsqrt": lax.rsqrt,
    "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
    "sign": lambda x: jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "truediv": operator.truediv,
}

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "elu": _elu,
    "gelu": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
    "glu": jax.nn.glu,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "log_sigmoid": jax.nn.log_sigmoid,
    "log_softmax": jax.nn.log_softmax,
    "mish": jax.nn.mish,
    "prelu": lambda x, slope: _leaky_relu(x, layers.per_channel(slope, x)),
    "relu": jax.nn.relu,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805, 1),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softmax": jax.nn.softmax,
    "softplus": _softplus,
}

LAYERS: dict[str, Callable[..., Any]] = {
    **{f"conv{n}d": layers.convolution for n in (1, 2, 3)},
    **{f"max_pool{n}d": partial(layers.max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": partial(layers.average_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": partial(layers.adaptive_pool, jnp.mean) for n in (1, 2, 3)},
    # Their second result, the indices, is left out.
    **{
        f"adaptive_max_pool{n}d": lambda x, sizes: [layers.adaptive_pool(jnp.max, x, sizes)]
        for n in (1, 2, 3)
    },
    **dict.fromkeys(("alpha_dropout", "dropout", "feature_dropout"), layers.dropout),
    "batch_norm": layers.batch_norm,
    "embedding": layers.embedding,
    "group_norm": layers.group_norm,
    "instance_norm": layers.instance_norm,
    "layer_norm": layers.layer_norm,
    "linear": layers.linear,
    "rms_norm": layers.rms_norm,
    "scaled_dot_product_attention": layers.attention,
}

REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: _reduction(getattr(jnp, name))
        for name in ("all", "amax", "amin", "any", "argmax", "argmin", "mean", "prod", "sum")
    },
    "_is_all_true": jnp.all,
    "_is_any_true": jnp.any,
    "linalg_vector_norm": _norm,
    "logsumexp": _reduction(jax.nn.logsumexp),
    "max.default": jnp.max,
    "max.dim": partial(_extreme, jnp.argmax),
    "median.default": lambda x: _median(x.ravel(), 0, False)[0],
    "median.dim": _median,
    "min.default": jnp.min,
    "min.dim": partial(_extreme, jnp.argmin),
    "std.correction": lambda *arguments: _root(_variance(*arguments), 2),
    "std.dim": lambda *arguments: _root(_variance(*arguments), 2),
    "var.correction": _variance,
    "var.dim": _variance,
    "var_mean": lambda x, axes, correction, keep: (
        _variance(x, axes, correction, keep),
        _reduction(jnp.mean)(x, axes, keep),
    ),
}

SHAPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_unsafe_view", "view.default"), jnp.reshape),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenate),
    "broadcast_tensors": lambda parts: jnp.broadcast_arrays(*parts),
    "chunk": lambda x, count, axis: _split(x, math.ceil(x.shape[axis] / count), axis),
    "constant_pad_nd": lambda x, sizes, value: _pad(x, sizes, "constant", value),
    "expand": _expand,
    "expand_as": lambda x, other: jnp.broadcast_to(x, other.shape),
    "flatten": _flatten,
    "movedim": jnp.moveaxis,
    "pad": _pad,
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "squeeze": jnp.squeeze,
    "sym_size": lambda x, axis: x.shape[axis],
    "t": jnp.transpose,
    "transpose": jnp.swapaxes,
    "unbind": lambda x, axis: jnp.unstack(x, axis=axis),
    "unflatten": _unflatten,
    "unsqueeze": jnp.expand_dims,
}

INDEXING: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "getitem": operator.getitem,
    "index": lambda x, indices: x[_indices(indices)],
    "index_put": _index_put,
    "index_select": lambda x, axis, index: jnp.take(x, index.reshape(-1), axis),
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x),
    "masked_scatter": _masked_scatter,
    "masked_scatter_backward": _masked_values,
    "nonzero_static": lambda x, count, fill: jnp.argwhere(x, size=count, fill_value=fill),
    "one_hot": _one_hot,
    "read_view": strided.read_view,
    "scatter.src": _scatter,
    "scatter.value": _scatter,
    "scatter_add": partial(_scatter, how="add"),
    "searchsorted": _search,
    "select": lambda x, axis, index: x[_along(x, axis, index)],
    "select_scatter": lambda x, part, axis, index: x.at[_along(x, axis, index)].set(part),
    "slice": lambda x, axis, *span: x[_along(x, axis, slice(*span))],
    "slice_scatter": _slice_scatter,
    "sort.default": _sort,
    "sort.stable": lambda x, _, axis, descending: _sort(x, axis, descending),
    "topk": _top,
    "write_view": strided.write_view,
}

# A step of `astype` follows those that choose a dtype.
CREATION: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_to_copy", "alias", "clone", "contiguous"), lambda x: x),
    **dict.fromkeys(("lift_fresh_copy", "to", "type_as"), lambda x, *_: x),
    **dict.fromkeys(("_local_scalar_dense", "item"), lambda x: lax.stop_gradient(x).reshape(())),
    **dict.fromkeys(("empty", "zeros"), jnp.zeros),
    "arange": jnp.arange,
    "astype": _astype,
    "copy": lambda x, source: jnp.broadcast_to(source, x.shape).astype(x.dtype),
    "detach": lax.stop_gradient,
    "fill": lambda x, value: jnp.full(x.shape, value, x.dtype),
    "full": jnp.full,
    "full_like": lambda x, value: jnp.full(x.shape, value),
    "ones": jnp.ones,
    "ones_like": jnp.ones_like,
    "scalar_tensor": jnp.asarray,
    **dict.fromkeys(("empty_like", "zero", "zeros_like"), jnp.zeros_like),
    **dict.fromkeys(("new_empty", "new_empty_strided"), lambda _, shape, *__: jnp.zeros(shape)),
    "empty_strided": lambda shape, _: jnp.zeros(shape),
}

OPERATIONS = ARITHMETIC | ACTIVATIONS | LAYERS | REDUCTIONS | SHAPES | INDEXING | CREATION
OPERATIONS |= TRAINING
