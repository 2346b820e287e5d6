"""Many small arrays as one, since each transfer to or from a device has a fixed cost."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.device_memory import default_device
from jrl._common.pytrees import pytree

_WORD = 4


class Packing(NamedTuple):
    """A pytree's structure, and each leaf's shape, dtype, and first and last word."""

    treedef: Any
    fields: tuple[tuple[tuple[int, ...], np.dtype, int, int], ...]

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, treedef = jax.tree.flatten(tree)
        fields, end = [], 0
        for leaf in leaves:
            shape, dtype = leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)
            start, end = end, end + -(-math.prod(shape) * dtype.itemsize // _WORD)
            fields.append((shape, dtype, start, end))
        return cls(treedef, tuple(fields))

    @property
    def nbytes(self) -> int:
        return self.fields[-1][-1] * _WORD


@pytree
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree of arrays as one array of 32-bit words."""

    words: Any
    packing: Packing = dataclasses.field(metadata={"static": True})


def is_worth_packing(weights: list[jax.Array]) -> bool:
    """Whether a call with these runs on an accelerator. A CPU transfers nothing."""
    devices = weights[0].devices() if weights else [default_device()]
    return any(device.platform != "cpu" for device in devices)


def pack_on_host(tree: Any, packing: Packing) -> Packed:
    """Pack NumPy arrays, to pass them into a jitted function."""
    pieces = []
    leaves = packing.treedef.flatten_up_to(tree)
    for leaf, (shape, dtype, start, end) in zip(leaves, packing.fields, strict=True):
        array = np.asarray(leaf, dtype)
        if array.shape != shape:
            raise ValueError(f"an array's shape changed from {shape} to {array.shape}")
        pieces.append(array.tobytes().ljust((end - start) * _WORD, b"\0"))
    return Packed(np.frombuffer(b"".join(pieces), np.uint32), packing)


def unpack_on_device(packed: Packed) -> Any:
    return packed.packing.treedef.unflatten(
        packed.words[start:end].view(dtype)[: math.prod(shape)].reshape(shape)
        for shape, dtype, start, end in packed.packing.fields
    )


def pack_on_device(tree: Any) -> Packed:
    """Pack the results of a jitted function, inside it."""

    def words(leaf: jax.Array) -> jax.Array:
        missing = -leaf.size % max(_WORD // leaf.dtype.itemsize, 1)
        return jnp.pad(leaf.reshape(-1), (0, missing)).view(np.uint32)

    tree = jax.tree.map(jnp.asarray, tree)
    return Packed(jnp.concatenate([*map(words, jax.tree.leaves(tree))]), Packing.of(tree))


def unpack_on_host(packed: Packed) -> Any:
    words, (treedef, fields) = np.asarray(packed.words), packed.packing
    return treedef.unflatten(
        [np.ndarray(shape, dtype, words, start * _WORD) for shape, dtype, start, _ in fields]
    )
