"""The ATen operations of backward passes and optimisers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jrl._aten import layers
from jrl._aten.layers import Sizes


def convolution(x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    """The general form, behind every convolution layer."""
    stride, padding, dilation, transposed, output_padding, groups = options
    if not transposed:
        return layers.convolution(x, weight, bias, stride, padding, dilation, groups)
    sides = [
        (n - 1) * s - 2 * p + d * (k - 1) + extra + 1
        for n, k, s, p, d, extra in zip(
            x.shape[2:], weight.shape[2:], stride, padding, dilation, output_padding, strict=True
        )
    ]
    result = jnp.zeros((len(x), weight.shape[1] * groups, *sides), x.dtype)
    y = _pull_back(layers.convolution)(x, result, weight, None, stride, padding, dilation, groups)
    return y if bias is None else y + layers.per_channel(bias, y)


def convolution_backward(
    grad: Array, x: Array, weight: Array, _: Sizes | None, *options: Any
) -> tuple[Array, Array, Array]:
    pull = jax.vjp(lambda x, weight: convolution(x, weight, None, *options[:-1]), x, weight)[1]
    of_x, of_weight = pull(grad)
    return of_x, of_weight, grad.sum((0, *range(2, grad.ndim)))


def max_pool_with_indices(
    x: Array, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> tuple[Array, Array]:
    """Each index counts along the flattened image. Of equal values, the first is taken."""
    if set(dilation) != {1}:
        raise NotImplementedError(f"dilation={dilation}")

    def larger(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | jnp.isnan(a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    count = x.shape[-2] * x.shape[-1]
    places = jnp.broadcast_to(jnp.arange(count).reshape(x.shape[-2:]), x.shape)
    start = jnp.array(-jnp.inf, x.dtype), jnp.array(count, places.dtype)
    windows = layers.windows(x, 2, size, stride, padding, ceil)
    return lax.reduce_window((x, places), start, larger, *windows)


def max_pool_backward(grad: Array, x: Array, *options: Any) -> Array:
    def of_image(grad: Array, places: Array) -> Array:
        return jnp.zeros(x.shape[-2] * x.shape[-1], x.dtype).at[places].add(grad)

    images = (part.reshape(-1, grad.shape[-2] * grad.shape[-1]) for part in (grad, options[-1]))
    return jax.vmap(of_image)(*images).reshape(x.shape)


def _pull_back(function: Callable[..., Array]) -> Callable[..., Array]:
    """`(grad, x, *options)` -> the gradient of `function(x, *options)`."""
    return lambda grad, x, *options: jax.vjp(lambda x: function(x, *options), x)[1](grad)[0]


def _adam(decoupled: bool) -> Callable[..., Any]:
    """One weight's part of the fused step. It returns what the step may write, in order."""

    def step(
        weight: Array, given: Array, mean: Array, power: Array, peak: Any, count: Array, *rest: Any
    ) -> tuple[Any, ...]:
        rate, beta1, beta2, decay, eps, amsgrad, maximize, *scaling = rest
        grad, scalar = _gradient(given, maximize, scaling), lambda x: jnp.asarray(x, weight.dtype)
        if decoupled:
            weight = weight * scalar(1 - rate * decay)
        elif isinstance(decay, Array) or decay:
            grad = grad + scalar(decay) * weight
        mean = mean + scalar(1 - beta1) * (grad - mean)
        power = scalar(beta2) * power + scalar(1 - beta2) * grad * grad
        peak = jnp.maximum(peak, power) if amsgrad else None
        count = count.astype(float)
        spread = jnp.sqrt(power if peak is None else peak) / scalar(jnp.sqrt(1 - beta2**count))
        change = scalar(rate / (1 - beta1**count)) * mean / (spread + scalar(eps))
        return weight - change, None, mean, power, peak

    return step


def _sgd(weight: Array, given: Array, velocity: Any, *options: Any) -> tuple[Any, ...]:
    decay, momentum, rate, dampening, nesterov, maximize, is_first, *scaling = options
    grad = _gradient(given, maximize, scaling) + decay * weight
    if velocity is not None:
        velocity = grad if is_first else momentum * velocity + (1 - dampening) * grad
        grad = grad + momentum * velocity if nesterov else velocity
    return weight - rate * grad, None, velocity


def _gradient(grad: Array, maximize: bool, scaling: list[Array | None]) -> Array:
    if any(part is not None for part in scaling):
        raise NotImplementedError("a GradScaler")
    return -grad if maximize else grad


def _lerp(start: Array, end: Array, weight: Any) -> Array:
    """It is exact at both ends."""
    gap = end - start
    return jnp.where(abs(weight) < 0.5, start + weight * gap, end - (1 - weight) * gap)


TRAINING: dict[str, Callable[..., Any]] = {
    "_adaptive_avg_pool2d": lambda x, sizes: layers.adaptive_pool(jnp.mean, x, sizes),
    "_adaptive_avg_pool2d_backward": lambda grad, x: _pull_back(
        lambda x: layers.adaptive_pool(jnp.mean, x, grad.shape[-2:])
    )(grad, x),
    "_fused_adam": _adam(decoupled=False),
    "_fused_adamw": _adam(decoupled=True),
    "_fused_sgd": _sgd,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "avg_pool2d_backward": _pull_back(lambda *given: layers.average_pool(2, *given)),
    "convolution": convolution,
    "convolution_backward": convolution_backward,
    "lerp": _lerp,
    "max_pool2d_with_indices": max_pool_with_indices,
    "max_pool2d_with_indices_backward": max_pool_backward,
    "threshold_backward": lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad),
}
