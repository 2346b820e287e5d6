"""When to give up on a function, and what to tell its author."""

import collections
import re
from collections.abc import Sequence

from bridge.updates._numbers import Condition
from bridge.updates._state import Change

# Within `_WINDOW` calls, how often one cause may keep a call from becoming a program, and how often
# one cause may need a new program. Optimisers and lazy modules do the former as they start.
_WINDOW, _MOST_FAILURES, _MOST_MISSES = 100, 3, 10

_PADS_EPISODES = re.compile(r"torchrl.(objectives.value|modules.tensordict_module.rnn)")
_PADDING = (
    "TorchRL pads each episode there. Give its estimators vectorized=False, and its recurrent "
    "modules recurrent_backend='scan', recurrent_recompute='full'"
)


class Refusals:
    """A call that no program fits has run in torch, and is right. It is an error if that recurs.

    Attributes:
        calls: How many there have been.
    """

    def __init__(self, name: str) -> None:
        self.name, self.calls = name, 0
        self._recent = collections.deque[tuple[int, str]]()

    def error(self, failure: str) -> ValueError:
        advice = f" {_PADDING}." if _PADS_EPISODES.search(failure) else ""
        return ValueError(f"bridge.jit cannot compile `{self.name}`: it {failure}.{advice}")

    def note_failure(self, failure: str) -> None:
        """The call did what no program can repeat."""
        if self._count(failure) >= _MOST_FAILURES:
            raise self.error(failure)

    def note_miss(self, cause: str) -> None:
        """The call needed a new program."""
        if self._count(cause) >= _MOST_MISSES:
            raise ValueError(f"bridge.jit records `{self.name}` again and again, because {cause}.")

    def _count(self, cause: str) -> int:
        self._recent.append((self.calls, cause))
        while self._recent[0][0] <= self.calls - _WINDOW:
            self._recent.popleft()
        return sum(known == cause for _, known in self._recent)


def unmet_condition(condition: Condition) -> str:
    advice = "Keep it in a tensor and choose with torch.where, or compute it outside and pass it in"
    advice = _PADDING if _PADS_EPISODES.search(condition.line) else advice
    return f"the value that it needs at {condition.line} keeps changing. {advice}"


def inexact_condition(condition: Condition) -> str:
    """For a condition that the program does not meet on the very inputs that it was recorded on."""
    if isinstance(condition.expected, float):
        return (
            f"needs the exact value of a computed tensor at {condition.line}. Return the tensor "
            "or its `item()`, and use the value outside the function"
        )
    return f"takes another branch at {condition.line} than its program. Run it in torch"


def new_input(name: str) -> str:
    return (
        f"`{name}` keeps changing its shape or its identity. Pass torch tensors of a few shapes, "
        "numbers and flags, and leave out what the function does not read"
    )


def changed_by_script(changes: Sequence[Change]) -> str | None:
    name = _first_fixed(changes)
    return name and (
        f"`{name}` keeps changing between calls. Keep what the function reads in tensors and "
        "numbers, apart from what it does not read"
    )


def changed_by_function(changes: Sequence[Change]) -> str | None:
    name = _first_fixed(changes)
    if name and name.endswith(".data"):
        return f"replaces `{name}`. Write into it instead, with `copy_`"
    return name and f"changes `{name}`. Return the values, and store them outside the function"


def _first_fixed(changes: Sequence[Change]) -> str | None:
    return next((change.name for change in changes if change.slot is None), None)
