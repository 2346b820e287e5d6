"""Mixed precision: products of bfloat16 numbers, between float32 weights and results."""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jrl._common.ranges import check_choice

ComputeDtype: TypeAlias = Literal["float32", "bfloat16"]


def is_mixed(compute_dtype: ComputeDtype) -> bool:
    """Whether it asks for bfloat16. An unknown name raises."""
    check_choice(compute_dtype, "compute_dtype", ComputeDtype)
    return compute_dtype == "bfloat16"


def mixed_dot(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """`x @ kernel` in bfloat16, summed in float32. It can be an `nnx.Linear`'s `dot_general`."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return _product(rows, kernel.astype(jnp.float32)).reshape(*x.shape[:-1], kernel.shape[-1])


# JAX's own gradient would multiply in float32, and then round the weights' gradient to bfloat16.
@jax.custom_vjp
def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _forward(x, kernel)[0]


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return _matmul(x, kernel), (x, kernel)


def _backward(saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel), gradient = saved, gradient.astype(jnp.bfloat16)
    return _matmul(gradient, kernel.T), _matmul(x.T, gradient)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


_product.defvjp(_forward, _backward)
