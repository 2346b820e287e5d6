"""Which leaves of the networks are trained, and by which optimiser."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jrl.batch import key_name
from jrl.losses import Nets

Params: TypeAlias = dict[str, dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class ByRole:
    """A hashable dict of optimisers."""

    pairs: tuple[tuple[str, optax.GradientTransformation], ...]

    @classmethod
    def of(cls, optimizers: Mapping[str, optax.GradientTransformation]) -> Self:
        return cls(tuple(optimizers.items()))

    def for_role(self, role: str) -> optax.GradientTransformation:
        if role not in (optimizers := dict(self.pairs)):
            raise ValueError(f"'optimizer' has none for '{role}', only for {sorted(optimizers)}")
        return optimizers[role]

    def check(self, roles: Collection[str]) -> None:
        for role in dict(self.pairs).keys() - roles:
            raise ValueError(f"'optimizer' has one for '{role}'; the roles are {sorted(roles)}")


def trainable(nets: Nets) -> Params:
    """The weights that an agent trains, by role and then by name, as its optimisers see them.

    Where `nets` is one module, each of its attributes counts as a role.

    Examples:
        >>> from jrl.networks import Networks, Value
        >>> nets = Networks(value=Value(3, hidden=(), rngs=nnx.Rngs(0)))
        >>> list(trainable(nets)["value"])
        ['value.mlp.layers.0.bias', 'value.mlp.layers.0.kernel']
    """
    params: Params = {}
    for role, name, leaf in _labelled(nets):
        if role is not None:
            params.setdefault(role, {})[name] = leaf
    return params


def with_trainable(nets: Nets, params: Params) -> Nets:
    """Put the weights of some roles back, as `trainable` gave them."""
    leaves = [params[role][name] if role in params else x for role, name, x in _labelled(nets)]
    return jax.tree.unflatten(jax.tree.structure(nets), leaves)


def _labelled(nets: Nets) -> Iterator[tuple[str | None, str, Any]]:
    """Each leaf with its name and role. A statistic or a counter has no role."""
    for path, node in jax.tree.leaves_with_path(nets, lambda x: isinstance(x, nnx.Variable)):
        is_weight = isinstance(node, nnx.Param) or not isinstance(node, nnx.Variable)
        leaves = jax.tree.leaves_with_path(node)
        for inner, leaf in leaves:
            trained = is_weight and jnp.issubdtype(leaf.dtype, jnp.floating)
            name = key_name(path + inner if len(leaves) > 1 else path)
            yield key_name(path[:1]) if trained else None, name, leaf
