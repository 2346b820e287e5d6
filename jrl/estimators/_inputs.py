"""Checks and casts that all estimators share."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_FLAGS = ("done", "terminated")
_COEFFICIENTS = ("gamma", "lmbda", "rho_thresh", "c_thresh")


def prepare(differentiable: bool, **named: ArrayLike) -> list[jax.Array]:
    """Check the arguments against the shape of `reward`, and return them in order, cast.

    Flags become bool, and all else the dtype to accumulate in.
    """
    arrays = {name: jnp.asarray(value) for name, value in named.items()}
    shape = arrays["reward"].shape
    for name, array in arrays.items():
        if array.shape != shape and (array.ndim or name not in _COEFFICIENTS):
            or_scalar = ", or a scalar" if name in _COEFFICIENTS else ""
            raise ValueError(
                f"'{name}' has shape {array.shape}; expected {shape}, like 'reward'{or_scalar}"
            )
    data = [array for name, array in arrays.items() if name not in _FLAGS + _COEFFICIENTS]
    dtype = jnp.result_type(jnp.float32, *data)
    cast = [x.astype(bool if name in _FLAGS else dtype) for name, x in arrays.items()]
    return cast if differentiable else jax.lax.stop_gradient(cast)


def resolve_axis(time_axis: int | None, shape: tuple[int, ...]) -> int:
    """Return the time axis of `shape`, counted from the front."""
    if time_axis is None and len(shape) > 1:
        raise ValueError(
            f"'time_axis' is required for input of shape {shape}: "
            "0 for jrl's [T, N], -2 for TorchRL's [B, T, 1]"
        )
    axis = time_axis or 0
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"'time_axis' is {axis}, which input of shape {shape} does not have")
    return axis % len(shape)
