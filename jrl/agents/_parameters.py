"""Which leaves of the networks are trained, and by which optimiser."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jrl.batch import key_name
from jrl.losses._pieces import Nets

Params: TypeAlias = dict[str, list[jax.Array]]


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


def trainable(nets: Nets) -> Params:
    """The trained leaves of each role, or of each attribute where `nets` is one module."""
    params: Params = {}
    for role, leaf in _labelled(nets):
        if role is not None:
            params.setdefault(role, []).append(leaf)
    return params


def insert(nets: Nets, params: Params) -> Nets:
    """Put the trained leaves of some roles back."""
    new = {role: iter(leaves) for role, leaves in params.items()}
    leaves = [next(new[role]) if role in new else leaf for role, leaf in _labelled(nets)]
    return jax.tree.unflatten(jax.tree.structure(nets), leaves)


def _labelled(nets: Nets) -> Iterator[tuple[str | None, Any]]:
    """Each leaf with its role, or with None if it is a statistic or a counter."""
    for path, node in jax.tree.leaves_with_path(nets, lambda x: isinstance(x, nnx.Variable)):
        is_weight = isinstance(node, nnx.Param) or not isinstance(node, nnx.Variable)
        for leaf in jax.tree.leaves(node):
            trained = is_weight and jnp.issubdtype(leaf.dtype, jnp.floating)
            yield key_name(path[:1]) if trained else None, leaf
