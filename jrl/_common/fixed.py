"""Arrays that belong to a pytree's structure, where no optimiser can reach them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_static
class Fixed:
    """Stands in for an array, and is no leaf. A gradient of zero would not stop weight decay."""

    def __init__(self, array: Any) -> None:
        self._array = np.array(array)
        self.shape, self.dtype = self._array.shape, self._array.dtype

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self._array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype)

    def __getitem__(self, index: Any) -> jax.Array:
        return jnp.asarray(self._array)[index]

    def __float__(self) -> float:
        return float(self._array.item())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fixed) or (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return self is other or self._array.tobytes() == other._array.tobytes()

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"Fixed({self._array!r})"


def as_leaves(tree: Any) -> Any:
    """The pytree with an ordinary array for each `Fixed`."""

    def is_fixed(node: Any) -> bool:
        return isinstance(node, Fixed)

    return jax.tree.map(lambda x: jnp.asarray(x) if is_fixed(x) else x, tree, is_leaf=is_fixed)
