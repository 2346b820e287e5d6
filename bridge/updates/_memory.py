"""The value in the graph of every tensor, through views and writes in place.

A view records nothing. Each storage has one current value, and a tensor is read from that by its
shape, strides and offset. So every kind of view, and every write through one, works alike.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bridge.data._memory import as_numpy
from bridge.updates._graph import Node, NotReplayableError, current_line
from jrl._aten.graph import Constant

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


@dataclasses.dataclass(eq=False)
class Block:
    """One storage.

    Attributes:
        tensor: All of it, flat.
        views: The current value of each view that has been read or written.
        start: The program's input for it, if it was there before the call.
        before: A copy from before the call, if the call has written to it.
    """

    tensor: Tensor
    views: dict[Geometry, Node]
    start: Node | None = None
    before: Tensor | None = None


class Memory:
    """The blocks that a call has touched. It keeps them alive, so that no address is used twice."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}

    def outside(self) -> Iterator[Block]:
        """The blocks that were there before the call."""
        return (block for block in self._blocks.values() if block.start is not None)

    def is_outside(self, tensor: Tensor) -> bool:
        block = self._blocks.get(storage_id(tensor))
        return block is None or block.start is not None

    def is_written(self, tensor: Tensor) -> bool:
        """Whether the call has written to a tensor that was there before it."""
        block = self._blocks.get(storage_id(tensor))
        return block is not None and block.before is not None

    def read(self, tensor: Tensor) -> Node:
        if not tensor.numel():
            return cast(Node("zeros", (tuple(tensor.shape),)), tensor.dtype)
        block, view = self._block(tensor), _geometry(tensor)
        if view not in block.views:
            block.views[view] = Node("read_view", (self._flat(block), *view), current_line())
        return block.views[view]

    def define(self, tensor: Tensor, value: Node) -> None:
        """Give a new tensor its value. Any other memory in its storage is 0, as in the graph."""
        storage, flat = storage_id(tensor), whole(tensor)
        if tensor.numel() < len(flat):
            view = viewer(tensor)(flat)
            values = view.clone()
            flat.zero_()
            view.copy_(values)
        self._blocks[storage] = Block(flat, {_geometry(tensor): value})

    def define_constant(self, tensor: Tensor) -> None:
        constant = Constant.of(as_numpy(tensor.cpu().contiguous()))
        self.define(tensor, Node("clone", (constant,)))

    def before_write(self, tensor: Tensor) -> None:
        if tensor.numel() and (block := self._block(tensor)).start and block.before is None:
            block.before = block.tensor.clone()

    def write(self, tensor: Tensor, value: Node) -> None:
        if not tensor.numel():
            return
        if storage_id(tensor) not in self._blocks:  # An empty `out=`, which the call has resized.
            self.define(tensor, value)
            return
        block, view = self._block(tensor), _geometry(tensor)
        views = {view: value}
        if tensor.numel() < len(block.tensor) or 0 in tensor.stride():
            changed = Node("write_view", (self._flat(block), value, *view[1:]), current_line())
            views[_geometry(block.tensor)] = changed
        block.views = views

    def _block(self, tensor: Tensor) -> Block:
        if (block := self._blocks.get(storage_id(tensor))) is None:
            flat, start = whole(tensor), Node()
            block = Block(flat, {_geometry(flat): start}, start)
            self._blocks[storage_id(tensor)] = block
        same_size = block.tensor.nbytes == tensor.untyped_storage().nbytes()
        if block.tensor.dtype != tensor.dtype or not same_size:
            raise NotReplayableError(
                f"resizes a tensor, or views it as another dtype, before {current_line()}"
            )
        return block

    def _flat(self, block: Block) -> Node:
        if (all_of_it := _geometry(block.tensor)) not in block.views:
            view, value = next(iter(block.views.items()))
            blank = Node("full", (all_of_it[0], 0, dtype_name(block.tensor.dtype)))
            block.views[all_of_it] = Node("write_view", (blank, value, *view[1:]))
        return block.views[all_of_it]


def storage_id(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
        raise NotReplayableError(f"uses a sparse, nested or complex tensor at {current_line()}")
    return tensor.untyped_storage()._cdata


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cast(value: Any, dtype: torch.dtype) -> Node:
    return Node("astype", (value, dtype_name(dtype)))


def is_dense(tensor: Tensor) -> bool:
    return 0 not in tensor.stride() and len(span(tensor)) == tensor.numel()


def span(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first value to its last, flat."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def viewer(view: Tensor, offset: int | None = None) -> Callable[[Tensor], Tensor]:
    """A function that takes the same view of other memory, counted from a tensor's first value."""
    shape, strides, start = _geometry(view)
    start, has_history = start if offset is None else offset, view.requires_grad

    def of(base: Tensor) -> Tensor:
        base = base.detach() if base.requires_grad and not has_history else base
        return base.as_strided(shape, strides, base.storage_offset() + start)

    return of


def view_of_flat(values: Node, like: Tensor) -> Node:
    return Node("read_view", (values, *_geometry(like)))


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's storage, flat."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
