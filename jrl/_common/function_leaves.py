"""Networks that hold functions among their leaves, as Equinox's `MLP` holds its activation."""

from typing import Any

import jax
from jax.tree_util import Partial


def functions_as_structure(tree: Any) -> Any:
    """The pytree with a `Partial` for each function in it, which is called alike but is no leaf.

    `jit`, `grad` and optimisers then see only arrays. A tree without such leaves is returned as is.
    """
    leaves, structure = jax.tree.flatten(tree)
    if not any(map(callable, leaves)):
        return tree
    return jax.tree.unflatten(
        structure, [Partial(leaf) if callable(leaf) else leaf for leaf in leaves]
    )
