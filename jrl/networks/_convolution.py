"""A 2-D convolution that is fast on a CPU too.

Inside a `scan`, XLA's CPU compiler computes a convolution's gradient with a plain loop, about ten
times slower than outside one. As a product of image patches and the kernel it is fast in both, as
long as the patches stay in the cache. So a CPU takes a few images at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jrl.networks._precision import ComputeDtype, is_mixed

Padding: TypeAlias = str | Sequence[tuple[int, int]]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_SLICE_ELEMENTS = 8 * 84 * 84 * 4  # Eight Atari frames.
_RESULT = "convolution"


def convolve(
    images: jax.Array,
    kernel: jax.Array,
    *,
    strides: Sequence[int] = (1, 1),
    padding: Padding = "VALID",
    compute_dtype: ComputeDtype = "float32",
) -> jax.Array:
    """Slide a kernel over images, as `jax.lax.conv_general_dilated` does on an accelerator.

    Args:
        images: `[batch, height, width, channels]`.
        kernel: `[kernel height, kernel width, channels, features]`.
        strides: The steps down and across.
        padding: `"VALID"`, `"SAME"`, or the zeros `(before, after)` for the height and the width.
        compute_dtype: See `with_compute_dtype`.

    Examples:
        >>> convolve(jnp.ones((5, 9, 9, 4)), jnp.ones((3, 3, 4, 16)), strides=(2, 2)).shape
        (5, 4, 4, 16)
    """
    if images.ndim != 4 or kernel.ndim != 4 or images.shape[3] != kernel.shape[2]:
        raise ValueError(
            f"'images' and 'kernel' have shapes {images.shape} and {kernel.shape}; expected "
            "[batch, height, width, channels] and [height, width, channels, features]"
        )
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(images.shape[1:3], kernel.shape[:2], strides, padding)
    dtype, pairs = jnp.result_type(images, kernel), tuple(map(tuple, padding))
    options = tuple(strides), pairs, is_mixed(compute_dtype)
    return _convolve(images.astype(dtype), kernel.astype(dtype), options)


class Conv(nnx.Conv):
    """`nnx.Conv`, with its arguments and weights, whose gradient is fast on a CPU inside `train`.

    The gain is for 2-D convolutions without dilation or groups. See `convolve`.

    Examples:
        >>> Conv(4, 16, (3, 3), rngs=nnx.Rngs(0))(jnp.ones((5, 10, 10, 4))).shape
        (5, 10, 10, 16)
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, conv_general_dilated=layer_convolution, **keywords)


def layer_convolution(
    images: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Padding,
    *,
    compute_dtype: ComputeDtype = "float32",
    **options: Any,
) -> jax.Array:
    """An `nnx.Conv`'s `conv_general_dilated`."""
    spread = {*options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]}
    exact = options.get("precision") or options.get("preferred_element_type")
    if images.ndim == 4 and spread == {1} and not exact:
        return convolve(
            images, kernel, strides=strides, padding=padding, compute_dtype=compute_dtype
        )
    return _native(images, kernel, strides, padding, is_mixed(compute_dtype), **options)


mixed_layer_convolution = functools.partial(layer_convolution, compute_dtype="bfloat16")


def in_slices(layers: Callable[[jax.Array], jax.Array], images: jax.Array) -> jax.Array:
    """`layers(images)`, for layers that treat each image apart. A CPU takes a slice at a time.

    The gradient then keeps only the convolutions' results, and computes the rest again.
    """
    size = max(_SLICE_ELEMENTS // max(math.prod(images.shape[1:]), 1), 1)
    if len(images) <= size or any(jax.typeof(images).sharding.spec):
        return layers(images)
    count = math.ceil(len(images) / size)
    spare = -len(images) % count
    policy = jax.checkpoint_policies.save_only_these_names(_RESULT)

    def sliced(images: jax.Array) -> jax.Array:
        slices = jnp.pad(images, [(0, spare), (0, 0), (0, 0), (0, 0)])
        slices = slices.reshape(count, -1, *images.shape[1:])
        results = lax.map(jax.checkpoint(layers, prevent_cse=False, policy=policy), slices)
        return results.reshape(-1, *results.shape[2:])[: len(images)]

    return lax.platform_dependent(images, cpu=sliced, default=layers)


@jax.jit(static_argnums=2)
def _convolve(images: jax.Array, kernel: jax.Array, options: Any) -> jax.Array:
    strides, padding, mixed = options

    def native(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return _native(images, kernel, *options, dimension_numbers=_LAYOUT)

    def on_cpu(images: jax.Array, kernel: jax.Array) -> jax.Array:
        if mixed:  # Converting the images would cost more than a bfloat16 product saves.
            images, kernel = images.astype(jnp.float32), kernel.astype(jnp.float32)

        def by_patches(images: jax.Array) -> jax.Array:
            patches = _patches(images, kernel.shape[:2], strides, padding)
            result = patches.reshape(-1, patches.shape[3]) @ kernel.reshape(-1, kernel.shape[3])
            return result.reshape(*patches.shape[:3], -1)

        return checkpoint_name(in_slices(by_patches, images), _RESULT)

    if not jax.eval_shape(native, images, kernel).size:
        return native(images, kernel)
    return lax.platform_dependent(images, kernel, cpu=on_cpu, default=native)


def _native(
    images: jax.Array, kernel: jax.Array, strides: Any, padding: Any, mixed: bool, **options: Any
) -> jax.Array:
    if mixed:
        images, kernel = images.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    result = lax.conv_general_dilated(images, kernel, strides, padding, **options)
    return result.astype(jnp.float32) if mixed else result


def _patches(images: jax.Array, window: Any, strides: Any, padding: Any) -> jax.Array:
    """What the window sees at each place: `[batch, rows, columns, window height · width · C]`.

    The image is first cut into cells of one stride, so that each slice copies long runs.
    """
    places, cells, pads = [], [], []
    for side, size, stride, (before, after) in zip(
        images.shape[1:3], window, strides, padding, strict=True
    ):
        places.append((before + side + after - size) // stride + 1)
        cells.append(places[-1] + (size - 1) // stride)
        pads.append((before, cells[-1] * stride - side - before, 0))
    images = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *pads, (0, 0, 0)])
    run = math.gcd(window[1], strides[1])
    down, across = strides[0], strides[1] // run
    grid = images.reshape(len(images), cells[0], down, cells[1], across, -1)

    def at(i: int, j: int) -> jax.Array:
        (top, row), (left, column) = divmod(i, down), divmod(j, across)
        return grid[:, top : top + places[0], row, left : left + places[1], column]

    lines = [jnp.stack([at(i, j) for j in range(window[1] // run)], 3) for i in range(window[0])]
    return jnp.stack(lines, 3).reshape(len(images), *places, -1)
