"""Pytrees that `jit` tells apart by their class.

Under `jax.tree_util.register_dataclass`, two classes with fields of one kind have equal structures.
Where their hashes nearly meet too, as 1 pair in 50 do by chance, `jit` of JAX 0.10 runs the program
of one for the other. `pytree` keeps jrl's own classes from that, and `jit` the user's networks.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type[Any])
JITTED = type(jax.jit(abs))


def pytree(cls: Class) -> Class:
    """Register a dataclass. Fields with `metadata={"static": True}` are its structure."""
    fields = dataclasses.fields(cls)
    for field in fields:
        if not field.init:
            raise ValueError(
                f"'{field.name}' of {cls.__name__} has init=False, so a copy would lose it. "
                "Make it a property."
            )
    static = [field.name for field in fields if field.metadata.get("static")]
    traced = [field.name for field in fields if field.name not in static]
    names, keys = static + traced, [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, x) for x in traced], tuple([getattr(self, x) for x in static])

    def flatten_with_keys(self: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, structure = flatten(self)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: Any, children: Iterable[Any]) -> Any:
        return cls(**dict(zip(names, (*structure, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def jit(*, static_argnames: str | Collection[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit`, for a function that takes the user's networks. Static arguments are keywords."""
    static = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)

    def decorate(function: Callable[..., Any]) -> Any:
        jitted = jax.jit(function, static_argnames=static)
        if jax.__version_info__ >= (0, 11):
            return jitted

        @functools.wraps(jitted, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            kwargs = {name: x if name in static else _Hashed(x) for name, x in kwargs.items()}
            return jitted(*map(_Hashed, args), **kwargs)

        return call

    return decorate


def jitted_in(function: Any) -> Any:
    """The result of `jax.jit` that a function is or wraps, or else None."""
    inner = inspect.unwrap(function, stop=lambda x: type(x) is JITTED)
    return inner if type(inner) is JITTED else None


@jax.tree_util.register_pytree_node_class
class _Hashed:
    """A pytree whose whole hash, which does depend on its classes, is part of its structure.

    Unflattening gives the pytree itself, so the jitted function never sees this class.
    """

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    def tree_flatten(self) -> tuple[list[Any], tuple[int, Any]]:
        leaves, structure = jax.tree.flatten(self.tree)
        return leaves, (hash(structure), structure)

    @classmethod
    def tree_unflatten(cls, hashed: tuple[int, Any], leaves: Iterable[Any]) -> Any:
        return hashed[1].unflatten(leaves)
