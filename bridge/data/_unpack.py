"""TensorDicts of every kind become plain trees of tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_non_tensor,
    is_tensorclass,
)

ARRAYS = (torch.Tensor, np.ndarray, np.generic, jax.Array)
_LEFT_OUT: Any = object()


def join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def same_sequence(like: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple, as `like` is."""
    if hasattr(like, "_fields"):
        return type(like)(*items)
    return items if isinstance(like, list) else tuple(items)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """Apply `function(name, array)` over a plain tree. Unlike `jax.tree.map`, keep key order."""
    if type(tree) is dict:
        prefix = join(name, "")
        return {
            key: function(f"{prefix}{key}", node)
            if type(node) is torch.Tensor
            else map_leaves(function, node, f"{prefix}{key}")
            for key, node in tree.items()
        }
    if isinstance(tree, ARRAYS):
        return function(name or "data", tree)
    if isinstance(tree, list | tuple):
        nodes = [map_leaves(function, node, join(name, i)) for i, node in enumerate(tree)]
        return same_sequence(tree, nodes)
    return tree


def holds_arrays(value: Any) -> bool:
    """Whether anything in `value` crosses to JAX. An empty container does; a string does not."""
    return Unpacker().unpack(value) is not _LEFT_OUT


class Unpacker:
    """Takes one value apart, without copying or detaching tensors except to stack them.

    Attributes:
        left_out: The names of the entries that are not arrays.
        stacked: The names of the lazy stacks whose members were copied into one.
    """

    def __init__(self) -> None:
        self.left_out: dict[str, None] = {}
        self.stacked: dict[str, None] = {}
        self._irregular = 0  # Counts tensors that lack the batch axes, and so cannot be stacked.

    def __call__(self, data: Any) -> Any:
        tree = self.unpack(data)
        if tree is _LEFT_OUT:
            raise TypeError(
                "expected a tensor, a TensorDict, a tensorclass, or a dict, list or tuple of them; "
                f"found no tensor in this {type(data).__name__}"
            )
        return tree

    def describe_left_out(self) -> str:
        return "left out non-tensor entries: " + ", ".join(f"'{name}'" for name in self.left_out)

    def unpack(self, value: Any, name: str = "") -> Any:
        if type(value) is TensorDict or type(value) is dict:
            return self._mapping(value, name)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if is_non_tensor(value):  # These are tensorclasses and lazy stacks too.
            return _LEFT_OUT
        if is_tensorclass(value):
            self.left_out.update({join(name, key): None for key in value._non_tensordict})
            return self.unpack(value._tensordict, name)
        if isinstance(value, LazyStackedTensorDict):
            return self._lazy_stack(value, name)
        if isinstance(value, TensorDictBase | Mapping):
            return self._mapping(value, name)
        if isinstance(value, list | tuple):
            return self._sequence(value, name)
        if isinstance(value, np.ndarray | np.generic):
            return _LEFT_OUT if value.dtype.kind in "OSUTMm" else value
        if value is None or isinstance(value, jax.Array | int | float | complex):
            return value
        return _LEFT_OUT

    def _mapping(self, mapping: Any, name: str) -> dict[Any, Any]:
        tree = {}
        for key, value in mapping.items():
            if type(value) is not torch.Tensor or value.is_nested:
                value = self.unpack(value, join(name, key))
                if value is _LEFT_OUT:
                    self.left_out[join(name, key)] = None
                    continue
            tree[key] = value
        return tree

    def _sequence(self, sequence: list[Any] | tuple[Any, ...], name: str) -> Any:
        nodes = [self.unpack(item, join(name, i)) for i, item in enumerate(sequence)]
        missing = [i for i, node in enumerate(nodes) if node is _LEFT_OUT]
        if missing and len(missing) == len(nodes):
            return _LEFT_OUT
        for i in missing:
            nodes[i] = self.left_out[join(name, i)] = None  # The others keep their positions.
        return same_sequence(sequence, nodes)

    def _tensor(self, tensor: Any) -> Any:
        if isinstance(tensor, UnbatchedTensor):
            self._irregular += 1
            return tensor._base_tensor()
        if not tensor.is_nested:
            return tensor
        self._irregular += 1
        if tensor.layout is not torch.jagged:
            return tensor.unbind()
        parts = {"values": tensor.values(), "offsets": tensor.offsets()}
        return parts if tensor.lengths() is None else parts | {"lengths": tensor.lengths()}

    def _lazy_stack(self, stack: LazyStackedTensorDict, name: str) -> Any:
        """One dict if the members are alike, else a tuple. Their own `keys()` would drop some."""
        members, alike = self.members(stack, name)
        if not alike:
            return _Members(members, stack.stack_dim)
        self.stacked[name or "data"] = None
        return _stack(members, stack.stack_dim)

    def members(self, stack: LazyStackedTensorDict, name: str = "") -> tuple[list[Any], bool]:
        """The members of a stack, unpacked, and whether they are alike."""
        irregular = self._irregular
        members = [self.unpack(member, name) for member in stack.tensordicts]
        if not members or self._irregular != irregular:
            return members, False
        first = _signature(members[0])
        return members, all(_signature(member) == first for member in members[1:])


class _Members(tuple):
    """The members of a lazy stack that stay apart. Their tensors lack the batch axis `axis`."""

    axis: int

    def __new__(cls, members: Any, axis: int) -> "_Members":
        self = super().__new__(cls, members)
        self.axis = axis
        return self


def _signature(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _signature(value) for key, value in node.items()}
    if isinstance(node, _Members):
        return node.axis, [_signature(member) for member in node]
    return node.shape, node.dtype, node.device


def _stack(nodes: Any, axis: int) -> Any:
    first = nodes[0]
    if isinstance(first, dict):
        return {key: _stack([node[key] for node in nodes], axis) for key in first}
    if isinstance(first, _Members):
        before = first.axis < axis
        members = [_stack(column, axis - before) for column in zip(*nodes, strict=True)]
        return _Members(members, first.axis + (not before))
    return torch.stack(nodes, axis)
