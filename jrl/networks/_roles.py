"""The container that hands networks to a loss, and the check that they are pure."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
from flax import nnx

from jrl._common.function_leaves import functions_as_structure
from jrl.batch import key_name
from jrl.networks._recurrent import Recurrent


@jax.tree_util.register_pytree_with_keys_class
class Networks:
    """An immutable pytree of networks by role, such as `actor`, `critic` or `log_alpha`.

    A network is any callable pytree: an NNX or Equinox module, or
    `jax.tree_util.Partial(apply, params)` for a Linen module or a plain function.

    Raises:
        ValueError: A network is not a pure function of its leaves, because it shares a layer with
            another, or holds an active `nnx.Dropout` or an `nnx.BatchNorm` in training mode. Or
            two memories have one name.

    Examples:
        >>> from jrl.networks import Q
        >>> nets = Networks(q=Q(4, 2, hidden=(8,), rngs=nnx.Rngs(0)))
        >>> nets.q(jax.numpy.ones((5, 4))).shape
        (5, 2)
    """

    def __init__(self, **roles: Any) -> None:
        for name, net in roles.items():
            if callable(net) and jax.tree_util.all_leaves([net]):
                raise TypeError(
                    f"'{name}' is a {type(net).__name__}, in which JAX finds no weights. Pass a "
                    "pytree, such as jax.tree_util.Partial(apply, params)."
                )
        vars(self).update(functions_as_structure(roles))
        check_pure(self)

    def replace(self, **roles: Any) -> Self:
        """Return a copy with these roles changed or added."""
        return type(self)(**vars(self) | roles)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"these networks have no '{name}', only {sorted(vars(self))}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Networks is immutable; use nets.replace({name}=...)")

    def __repr__(self) -> str:
        roles = ", ".join(f"{name}={type(net).__name__}" for name, net in vars(self).items())
        return f"Networks({roles})"

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(vars(self)))
        return [vars(self)[name] for name in names], names

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        nets, names = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, names), nets, strict=True)), names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], nets: Sequence[Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(names, nets, strict=True))
        return self


def check_pure(nets: Any) -> None:
    """Refuse the NNX habits that go silently wrong under plain JAX transforms."""
    seen: dict[int, str] = {}
    memories: dict[str, str] = {}
    for name, node in _nodes(nets, ()):
        if isinstance(node, nnx.Dropout) and not node.deterministic and node.rate > 0:
            raise ValueError(
                f"'{name}' is an active Dropout, which would draw the same mask on every call. "
                "Use jrl.networks.Dropout, or build it with deterministic=True."
            )
        if isinstance(node, nnx.BatchNorm) and not node.use_running_average:
            raise ValueError(
                f"'{name}' is a BatchNorm in training mode, whose running statistics would never "
                "move. Use jrl.networks.BatchNorm or LayerNorm, or freeze them with "
                "use_running_average=True."
            )
        holds_weights = isinstance(node, nnx.Module | nnx.Param) and jax.tree.leaves(node)
        if holds_weights and seen.setdefault(id(node), name) != name:
            raise ValueError(
                f"'{seen[id(node)]}' and '{name}' are one {type(node).__name__}, which JAX would "
                "split into two copies that drift apart. To share it, hold it once in one module "
                "that has a method for each role."
            )
        if isinstance(node, Recurrent) and memories.setdefault(node.name, name) != name:
            raise ValueError(
                f"'{memories[node.name]}' and '{name}' would both keep their memory in "
                f"'carry.{node.name}'. Give one of them another 'name'."
            )


def _nodes(node: Any, path: jax.tree_util.KeyPath) -> Iterator[tuple[str, Any]]:
    """Visit every node of a pytree, parents first, and once for each path that leads to it."""
    yield key_name(path), node
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    for keys, child in children:
        if child is not node:
            yield from _nodes(child, (*path, *keys))
