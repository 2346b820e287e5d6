"""Host memory, seen as a tensor or as a NumPy array."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

# XLA's CPU back end adopts a buffer that starts at a multiple of this, and copies any other.
ALIGNMENT = 64
# Below this size, a second copy costs less than aligning the first.
SMALL = 1 << 15

# NumPy has no such dtypes of its own, so they cross as integers of the same width.
_FOREIGN = {
    getattr(torch, name): np.dtype(getattr(jnp, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
}
_FOREIGN_IN_TORCH = {dtype: torch_dtype for torch_dtype, dtype in _FOREIGN.items()}


def torch_has(dtype: np.dtype) -> bool:
    return (dtype.kind in "biufc" and dtype.char not in "gG") or dtype in _FOREIGN_IN_TORCH


def jax_has(dtype: np.dtype) -> bool:
    return dtype.type not in (np.void, np.longdouble, np.clongdouble)


def native(array: np.ndarray) -> np.ndarray:
    """The same values in this machine's byte order, the only one that JAX and torch read."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class _Capsule:
    """Offers a tensor to NumPy at a third of the cost of `Tensor.__dlpack__`."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: object) -> Any:
        return to_dlpack(self.tensor)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A read-only view of a CPU tensor. `tensor.numpy()` would make it unresizable for good."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError(f"a {type(tensor).__name__} does not hold its values as plain memory")
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_conj().resolve_neg()
    dtype = _FOREIGN.get(tensor.dtype)
    if dtype is None:
        return np.from_dlpack(_Capsule(tensor))
    bits = tensor.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return np.from_dlpack(_Capsule(bits)).view(dtype)


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """View a writable array."""
    dtype = _FOREIGN_IN_TORCH.get(array.dtype)
    if dtype is None:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def private_copy(array: np.ndarray) -> np.ndarray:
    """Copy now, into contiguous memory that XLA can adopt.

    NumPy allocates it, because it asks for huge pages: large copies take a quarter of torch's time.
    """
    if array.nbytes < SMALL:
        return array.copy()
    raw = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    np.copyto(copy, array)
    return copy
