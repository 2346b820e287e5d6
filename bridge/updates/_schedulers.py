"""A scheduler's step inside the function. It runs in Python at each call, so any schedule works."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from bridge.updates._graph import Node
from bridge.updates._numbers import Numbers, pinned, value_of
from bridge.updates._trees import Structure, build, split
from bridge.updates._walk import Slot


@contextlib.contextmanager
def steps_on_tape(
    schedulers: Sequence[LRScheduler], variables: Sequence[Slot], numbers: Numbers
) -> Iterator[None]:
    """Within the block, each scheduler's `step` is recorded whole, and not line by line."""
    running: list[LRScheduler] = []

    def step(scheduler: LRScheduler, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        rates = [group["lr"] for group in scheduler.optimizer.param_groups]
        if running or args or kwargs or not _holds_python_numbers(rates):
            own(*args, **kwargs)
            return
        running.append(scheduler)  # It may step others.
        try:
            _record(own, [x for x in variables if _holds_python_numbers(x.get())], numbers)
        finally:
            running.pop()

    with contextlib.ExitStack() as stack:
        for scheduler in schedulers:
            replacement = functools.partial(step, scheduler, scheduler.step)
            stack.enter_context(mock.patch.object(scheduler, "step", replacement))
        yield


def _record(step: Callable[[], None], slots: Sequence[Slot], numbers: Numbers) -> None:
    """The tape gets `step` as a pure function, from the slots' numbers to their next values."""
    structure, leaves = split([slot.get() for slot in slots])

    def assign(values: Sequence[Any]) -> None:
        for slot, value in zip(slots, values, strict=True):
            slot.set(value)

    def next_values(*leaves: Any) -> tuple[Structure, list[Any]]:
        saved = [slot.get() for slot in slots]
        try:
            assign(build(structure, iter(leaves)))
            step()
            return split([slot.get() for slot in slots])
        finally:
            assign(saved)

    item = functools.partial(numbers.apply, operator.getitem)
    both = numbers.apply(next_values, *leaves)
    after, values = pinned(item(both, 0)), item(both, 1)
    assign(build(after, (item(values, index) for index in range(len(value_of(values))))))


def _holds_python_numbers(value: Any) -> bool:
    _, leaves = split(value)
    from_tensors = (isinstance(getattr(x, "source", x), Tensor | Node) for x in leaves)
    return bool(leaves) and not any(from_tensors)
