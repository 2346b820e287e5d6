"""What a call leaves behind in Python: its result, and what it stored in its inputs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bridge.updates._trees import Structure, build, contents, is_leaf, split


@dataclasses.dataclass(frozen=True)
class Outcome:
    """
    Attributes:
        structure: That of a list: the result, and then the value of each store.
        stores: The position of a container among the inputs, and the key that is written.
        removals: The same for keys that are deleted.
    """

    structure: Structure
    stores: tuple[tuple[int, Any], ...]
    removals: tuple[tuple[int, Any], ...]

    def apply(self, leaves: Iterator[Any], inputs: Sequence[Any]) -> Any:
        """Make the stores in the inputs, and return the result."""
        result, *values = build(self.structure, leaves, inputs)
        for (position, key), value in zip(self.stores, values, strict=True):
            contents(inputs[position])[key] = value
        for position, key in self.removals:
            del contents(inputs[position])[key]
        return result


class Containers:
    """The containers among a call's inputs, as they were before it."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        held = ((i, contents(x)) for i, x in enumerate(inputs) if not is_leaf(x))
        self._before = [(i, x, x.copy()) for i, x in held if isinstance(x, dict | list)]

    def outcome(self, result: Any, inputs: Mapping[int, int]) -> tuple[Outcome, list[Any]]:
        """The outcome, and the tensors and numbers in it."""
        stores: dict[tuple[int, Any], Any] = {}
        removals: list[tuple[int, Any]] = []
        whole = []
        for position, now, before in self._before:
            if isinstance(now, list) and len(now) != len(before):
                whole.append(((position, slice(None)), list(now)))
                continue
            if isinstance(now, list):
                now, before = dict(enumerate(now)), dict(enumerate(before))
            changed = (key for key in now if key not in before or now[key] is not before[key])
            stores |= {(position, key): now[key] for key in changed}
            removals += [(position, key) for key in before if key not in now]
        pairs = [*stores.items(), *whole]
        structure, leaves = split([result, *(value for _, value in pairs)], inputs)
        return Outcome(structure, tuple(place for place, _ in pairs), tuple(removals)), leaves
