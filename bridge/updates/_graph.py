"""A graph while it is recorded, and the line of code that each of its steps came from."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from jrl._aten.graph import Graph, Step, Value

# Code whose global variables and classes are taken to stay as they are.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "tensordict", "torch", "torchrl"}

_OWN_FOLDER = str(Path(__file__).parent)
_ORDER = itertools.count()


class NotReplayableError(Exception):
    """The call did what a program cannot repeat. The message continues "the function ..."."""


@dataclasses.dataclass(eq=False)
class Node:
    """One of `jrl._aten`'s operations on earlier nodes or, with no operation, an input."""

    operation: str | None = None
    arguments: tuple[Any, ...] = ()
    origin: str = ""
    order: int = dataclasses.field(default_factory=_ORDER.__next__)


def finish(outputs: Sequence[Node]) -> tuple[Graph, list[Node]]:
    """The graph of the steps that the outputs need, and the inputs that it reads."""
    needed, pending = set(outputs), list(outputs)
    while pending:
        fresh = set(_nodes_in(pending.pop().arguments)) - needed
        needed |= fresh
        pending += fresh
    ordered = sorted(needed, key=lambda node: (node.operation is not None, node.order))
    values = {node: Value(index) for index, node in enumerate(ordered)}

    def numbered(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(numbered, argument))
        return values[argument] if isinstance(argument, Node) else argument

    steps = tuple(
        Step(x.operation, numbered(x.arguments), x.origin) for x in ordered if x.operation
    )
    inputs = [node for node in ordered if node.operation is None]
    return Graph(steps, numbered(tuple(outputs)), one_row=False), inputs


def _nodes_in(arguments: tuple[Any, ...]) -> Iterator[Node]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _nodes_in(argument)
        elif isinstance(argument, Node):
            yield argument


def is_library(module: object) -> bool:
    """By a module's name. Code without one is what a library has generated."""
    return module is None or str(module).partition(".")[0] in _LIBRARIES


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "builtins")).partition(".")[0]


def is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OWN_FOLDER)


def current_line() -> str:
    """The user's line that is running, and the line of TorchRL below it if there is one."""
    frame: FrameType | None = sys._getframe(1)
    below = ""
    while frame is not None:
        if not is_own(frame):
            if not is_library(package := package_of(frame)):
                return f"{frame.f_code.co_filename}:{frame.f_lineno}{below}"
            if package == "torchrl" and not below:
                below = f" (in {frame.f_code.co_filename}:{frame.f_lineno})"
        frame = frame.f_back
    return below
