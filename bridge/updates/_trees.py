"""Nested values, split into a hashable structure and the tensors and numbers inside them."""

import dataclasses
import enum
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorDataBase, TensorDict, is_tensorclass

from bridge.updates._numbers import NUMBER_TYPES, Number

# A tuple that starts with its kind:
#   ("tensor", shape, strides, dtype, device, requires_grad)    ("number", type)
#   ("constant", type, value)                                   ("object", Identity)
#   ("container", type, details, keys, structures)              ("input", position)
Structure: TypeAlias = tuple[Any, ...]

_CONSTANTS = (bool, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, np.bool_)
_NO_INPUTS: Mapping[int, int] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """Holds an object, such as a module, and equals only a holder of that very object."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def flatten(value: Any, parts: list[Any], inputs: Mapping[int, int] = _NO_INPUTS) -> Structure:
    """Append each container, tensor and number to `parts`, and return the structure.

    Args:
        value: Anything.
        parts: Gets a container before its contents.
        inputs: The position among a call's inputs, by `id`, of objects to refer to and not copy.
    """
    kind = type(value)
    if inputs and id(value) in inputs:
        return "input", inputs[id(value)]
    if isinstance(value, torch.Tensor):
        # A parameter may be trained, and a copy would lack a tensor's attributes.
        if (
            (value.requires_grad and value.is_leaf)
            or value.layout is not torch.strided
            or (value.__dict__ and kind is torch.Tensor)
        ):
            return "object", Identity(value)
        parts.append(value)
        return "tensor", value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if kind in NUMBER_TYPES or kind is Number:
        parts.append(value)
        return "number", value.__class__
    if (items := contents(value)) is not None:
        parts.append(value)
        details = None
        if kind is TensorDict:
            names = value._td_dim_names
            details = value.batch_size, value.device, names and tuple(names), value.is_locked
        keys, values = (tuple(items), items.values()) if isinstance(items, dict) else (None, items)
        return "container", kind, details, keys, tuple([flatten(x, parts, inputs) for x in values])
    if isinstance(value, _CONSTANTS):
        return "constant", kind, value
    if kind is NonTensorData and isinstance(value.data, (*_CONSTANTS, int, float)):
        return "constant", kind, (value.data, value.batch_size)
    return "object", Identity(value)


def contents(value: Any) -> Any:
    """The dict, list or tuple in which a container keeps its values. None for anything else."""
    kind = type(value)
    if kind is TensorDict:
        return value._tensordict
    if kind in (tuple, list, torch.Size) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return value
    if kind is dict:
        return value if all(isinstance(key, str | int | tuple) for key in value) else None
    if kind is types.SimpleNamespace or "__dataclass_fields__" in vars(kind):
        items = getattr(value, "__dict__", None)
        is_batch = items and all(isinstance(x, torch.Tensor | None) for x in items.values())
        is_batch = is_batch or (is_tensorclass(kind) and not isinstance(value, NonTensorDataBase))
        return items if is_batch else None
    return None


def build(structure: Structure, leaves: Iterator[Any], inputs: Any = ()) -> Any:
    """The inverse of `flatten`, from the tensors and numbers in their order."""
    match structure[0]:
        case "tensor" | "number":
            return next(leaves)
        case "input":
            return inputs[structure[1]]
        case "object":
            return structure[1].value
        case "constant" if structure[1] is NonTensorData:
            return NonTensorData(data=structure[2][0], batch_size=structure[2][1])
        case "constant":
            return structure[2]
    _, kind, details, keys, structures = structure
    values = [build(part, leaves, inputs) for part in structures]
    if keys is None:
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    items = dict(zip(keys, values, strict=True))
    if kind is TensorDict:
        batch_size, device, names, lock = details
        names = names and list(names)
        return kind._new_unsafe(items, batch_size, device, names, lock=lock, nested=False)
    if kind is dict:
        return items
    made = kind.__new__(kind)
    vars(made).update(items)
    return made


def is_leaf(part: Any) -> bool:
    return isinstance(part, torch.Tensor) or type(part) in NUMBER_TYPES or type(part) is Number


def split(value: Any, inputs: Mapping[int, int] = _NO_INPUTS) -> tuple[Structure, list[Any]]:
    """The structure, and the tensors and numbers alone."""
    parts: list[Any] = []
    return flatten(value, parts, inputs), [*filter(is_leaf, parts)]


def nodes(structure: Structure, name: str = "") -> Iterator[tuple[str, Structure]]:
    """Every structure within one, with its name, each container before its contents."""
    yield name, structure
    if structure[0] == "container":
        *_, keys, structures = structure
        for key, part in zip(keys or range(len(structures)), structures, strict=True):
            yield from nodes(part, f"{name}[{key!r}]")


def objects(structure: Structure, name: str = "") -> Iterator[tuple[str, Any]]:
    """What a structure holds by identity, with names."""
    return ((place, x[1].value) for place, x in nodes(structure, name) if x[0] == "object")
