"""The Python state that the programs were recorded with, and a quick test that it is unchanged.

Each slot is at first taken to be fixed, and is compared by identity before every call. A slot that
is seen to change, and holds only tensors and Python's own values, becomes a variable: an input of
the programs, which they may also write.
"""

import collections
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from bridge.updates._trees import objects, split
from bridge.updates._walk import Slot, Walk

_FORM = operator.attrgetter("requires_grad", "shape")


class Change(NamedTuple):
    """Something that is no longer as it was found. `slot` is set if it could be a variable."""

    name: str
    slot: Slot | None = None


class State:
    """What a walk has found, as it is now."""

    def __init__(self, found: Walk) -> None:
        self.found, self.variables = found, list(found.variables.values())
        groups = collections.defaultdict(list)
        for slot, value in found.fixed.values():
            groups[slot.read].append((slot.owner, slot.key, value))
        self._groups: list[Any] = [
            (read, *zip(*rows, strict=True)) for read, rows in groups.items()
        ]
        self._containers = [container for _, container, _ in found.containers]
        self._lengths = [*map(len, self._containers)]
        self._keys = [keys() for *_, keys in found.containers]
        self._tensors = [tensor for _, tensor in found.tensors]
        self._tensor_ids = {*map(id, self._tensors)}
        self._pointers = [*map(Tensor.data_ptr, self._tensors)]
        self._forms = [*map(_FORM, self._tensors)]
        self._summaries = [summary() for _, summary in found.summaries]

    def is_unchanged(self) -> bool:
        """It runs before every call, so the long loops are inside C functions."""
        try:
            return (
                [*map(len, self._containers)] == self._lengths
                and all(
                    all(map(operator.is_, map(read, owners, keys), values))
                    for read, owners, keys, values in self._groups
                )
                and [*map(Tensor.data_ptr, self._tensors)] == self._pointers
                and [*map(_FORM, self._tensors)] == self._forms
                and [summary() for _, summary in self.found.summaries] == self._summaries
            )
        except (AttributeError, ValueError):  # An attribute or a variable has been deleted.
            return False

    def changes(self) -> Iterator[Change]:
        found = self.found
        for slot, before in found.fixed.values():
            if (now := slot.get()) is not before:
                is_data = self._is_data(before) and self._is_data(now)
                yield Change(slot.name, slot if is_data else None)
        for (name, _, keys), before in zip(found.containers, self._keys, strict=True):
            if keys() != before:
                yield Change(name)
        for (name, x), *before in zip(found.tensors, self._pointers, self._forms, strict=True):
            if [x.data_ptr(), _FORM(x)] != before:
                yield Change(f"{name}.data")
        for (name, summary), before in zip(found.summaries, self._summaries, strict=True):
            if summary() != before:
                yield Change(name)

    def repeats(self, inputs: list[Any]) -> tuple[Any, ...]:
        """Which of a call's tensors are the very same as each other, or as one of the state's."""
        ids = [id(x) for x in inputs if isinstance(x, Tensor)]
        if len(distinct := set(ids)) == len(ids) and distinct.isdisjoint(self._tensor_ids):
            return ()
        return tuple((x,) if x in self._tensor_ids else ids.index(x) for x in ids)

    def generator_states(self) -> dict[str, str]:
        """Those of NumPy's generators. The script may draw from them, but the function may not."""
        with np.printoptions(threshold=2**20):
            return {name: repr(state()) for name, state in self.found.generators.items()}

    def covers(self, other: "State") -> bool:
        """Whether it has every slot that the other has."""
        ours, theirs = ({*x.found.fixed, *x.found.variables} for x in (self, other))
        return theirs <= ours

    def has_variables_of(self, other: "State") -> bool:
        return [*self.found.variables] == [*other.found.variables]

    def _is_data(self, value: Any) -> bool:
        """Whether a program could take a copy of it: no other slot shares its tensors' memory."""
        structure, leaves = split(value)
        own = {id(x): x for x in leaves if isinstance(x, Tensor) and x.numel()}
        others = {_memory(x) for x in self._tensors if id(x) not in own} if own else set()
        return not any(objects(structure)) and others.isdisjoint(map(_memory, own.values()))


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
