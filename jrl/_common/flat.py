"""A pytree, flattened once. Flattening NNX modules for each jitted call costs more than a step."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np

from jrl._common.pytrees import pytree

NUMBERS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, bool, int, float)


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All of a pytree but its numbers. Equal structures are one object, so they compare at once."""

    treedef: Any
    static: tuple[Any, ...]  # Leaves that are not numbers, such as functions; None for the rest.

    def unflatten(self, numbers: Iterable[Any]) -> Any:
        numbers = iter(numbers)
        return self.treedef.unflatten([next(numbers) if x is None else x for x in self.static])


_structure = functools.lru_cache(maxsize=1024)(Structure)


@pytree
@dataclasses.dataclass(frozen=True)
class Flat:
    """A pytree's numbers, which are traced, and the rest of it, which is compiled in.

    Examples:
        >>> flat = Flat.of({"scale": 2.0, "function": abs})
        >>> flat.leaves, flat.tree["function"] is abs
        ([2.0], True)
    """

    leaves: list[Any]
    structure: Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> Self:
        if isinstance(tree, cls):
            return tree
        leaves, treedef = jax.tree.flatten(tree)
        static = tuple(None if isinstance(leaf, NUMBERS) else leaf for leaf in leaves)
        return cls([x for x in leaves if isinstance(x, NUMBERS)], _structure(treedef, static))

    @property
    def tree(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def on_device(self) -> "Flat":
        """With every number a JAX array, so that no call has to upload it."""
        arrays = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in self.leaves]
        return Flat(arrays, self.structure)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.tree(*arguments, **keywords)

    def __hash__(self) -> int:
        """One without numbers, such as a spec's, can be a static argument."""
        return hash((*self.leaves, self.structure))
