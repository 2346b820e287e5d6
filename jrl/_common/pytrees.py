"""Dataclasses as pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

Class = TypeVar("Class", bound=type[Any])


def pytree(cls: Class) -> Class:
    """Register a dataclass. Fields with `metadata={"static": True}` are its structure.

    It stands in for `jax.tree_util.register_dataclass`, under which two classes with fields of one
    kind have equal structures. Where their hashes meet too, as 1 pair in 50 do by chance, `jit` of
    JAX 0.10 runs the program of one for the other.
    """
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
