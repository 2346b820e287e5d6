"""The settings of a simulator on the host, read from the objects that it is built of.

Their attributes are settings, but for state, which their code writes during an episode or takes
from a clock, and for the names of folders.
"""

import contextlib
import datetime
import dis
import enum
import functools
import inspect
import itertools
import os
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from jrl.envs._code import within
from jrl.envs._describe import stable
from jrl.envs._gymnasium.wrappers import is_passive

_SCALARS = (bool, int, float, str, enum.Enum, np.generic, os.PathLike, type(None))
_CONTAINERS = (tuple, list, dict, set, frozenset, np.ndarray, datetime.date)
_FUNCTIONS = (types.FunctionType, functools.partial)
# jrl seeds an env itself, and how it is drawn or where it runs changes nothing that a policy meets.
_IRRELEVANT = re.compile(
    r"[._](seed|render_mode|metadata|device|port|training|verbose)(\.|$)|\._(ezpickle|constructor)_"
)
_PLAYS = re.compile(r"_?(reset|step|render|close|seed|call)$")
_VARIES = {"monotonic", "now", "perf_counter", "time", "time_ns", "empty", "getpid", "today"}
_MOST_ITEMS, _DEEPEST = 4096, 3
_WRITES = {"STORE_SUBSCR", "STORE_SLICE", "add", "append", "clear", "extend", "fill", "insert"}
_WRITES |= {"pop", "remove", "setdefault", "shuffle", "update"}


class _Uses(NamedTuple):
    """What the methods of a class do with names of attributes."""

    named: set[str]
    constant: set[str]  # Assigned by a constructor alone.
    assigned: set[str]  # By any other method.
    state: set[str]
    written_into: set[str]


def settings_in(*parts: Any) -> dict[str, Any]:
    """The settings of these objects and of the envs inside them, by `Class.attribute`."""
    found: dict[str, Any] = {}
    classes: list[str] = []
    for part in _with_inner(parts, set()):
        only_steps = isinstance(part, SyncVectorEnv | AsyncVectorEnv)
        if only_steps or is_passive(part) or type(part).__module__.startswith("jrl."):
            continue
        uses, name = _uses(part.__class__), type(part).__name__
        classes.append(name)
        name += f" {classes.count(name)}" if classes.count(name) > 1 else ""
        if type(part).__module__.startswith("gymnasium.") and "_saved_kwargs" in vars(part):
            found |= {f"{name}.{k}": _plain(x) for k, x in vars(part)["_saved_kwargs"].items()}
            continue
        for key, value in (_constants(part.__class__) | vars(part)).items():
            is_state = key in uses.state or (key.startswith("_") and key not in uses.constant)
            is_state |= key in uses.written_into and not isinstance(value, _SCALARS)
            if not (is_state or _is_env(value)):
                found |= _entries(f"{name}.{key}", value, uses)
    found = {name: x for name, x in found.items() if not _IRRELEVANT.search(name)}
    return found | ({"classes": classes} if classes else {})


def settings_anew(
    makers: Iterable[Callable[[], Any]], read: Callable[[Any], Any] = lambda x: [settings_in(x)]
) -> list[dict[str, Any]]:
    """Those of a twin from each maker."""
    found = []
    for make in makers:
        with contextlib.closing(make()) as twin:
            found += read(twin)
    return found


def settings_later(*given: Any) -> Callable[[], list[dict[str, Any]]]:
    """`settings_anew` for envs in other processes, once a run's directory asks for them."""
    return functools.cache(functools.partial(settings_anew, *given))


def settings_of_vector(env: Any) -> Callable[[], list[dict[str, Any]]]:
    """Those of a Gymnasium `VectorEnv`'s wrappers, and of each env inside it."""
    core = env.unwrapped
    found = [*map(settings_in, [env, *core.envs] if isinstance(core, SyncVectorEnv) else [env])]
    later = settings_later(core.env_fns if isinstance(core, AsyncVectorEnv) else ())
    return lambda: found + later()


def _constants(kind: type) -> dict[str, Any]:
    """The plain values that a class defines, or inherits."""
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    return {name: x for name, x in members.items() if isinstance(x, _SCALARS + _CONTAINERS)}


def _entries(name: str, value: Any, uses: _Uses) -> dict[str, Any]:
    """Of a script's options only those count that the code names, so that the others may change."""
    if isinstance(value, EnvSpec):
        return {f"{name}.{key}": _plain(x) for key, x in value.kwargs.items()}
    if isinstance(value, Mapping) and (named := uses.named.intersection(value.keys())):
        return {f"{name}.{key}": _plain(value[key]) for key in named}
    if isinstance(value, _SCALARS + _CONTAINERS + _FUNCTIONS) or _is_table(value):
        return {name: _plain(value)}
    own = getattr(value, "__dict__", {})
    keys = uses.named.intersection(own) - uses.assigned - uses.state
    keys = keys and keys - _uses(value.__class__).assigned
    return {f"{name}.{key}": _plain(own[key]) for key in keys if isinstance(own[key], _SCALARS)}


def _plain(value: Any, depth: int = _DEEPEST) -> Any:
    """Of a large table an even spread. Of a path only a file's name: a folder is for its output."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.sep in value):
        # `Path.is_file` raises for a long text.
        return Path(value).name if os.path.isfile(value) else "a path"  # noqa: PTH113
    if _is_table(value):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return [*value.shape, stable(value.flat[:: value.size // _MOST_ITEMS + 1])]
    if isinstance(value, set | frozenset | datetime.date):
        return str(value) if isinstance(value, datetime.date) else stable(value)
    if isinstance(value, tuple | list | dict) and depth:
        items = [*value.items()] if isinstance(value, dict) else value
        deeper = depth if isinstance(value, tuple) else depth - 1  # A tuple cannot hold itself.
        return [_plain(x, deeper) for x in items[:: len(items) // _MOST_ITEMS + 1]]
    return stable(value) if isinstance(value, _SCALARS + _FUNCTIONS) else type(value).__name__


def _is_table(value: Any) -> bool:
    return type(value).__name__ in ("DataFrame", "Series") and hasattr(value, "__array__")


def _is_env(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "step") and hasattr(kind, "reset") and hasattr(value, "__dict__")


def _with_inner(parts: Any, seen: set[int]) -> Iterator[Any]:
    for part in parts:
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            inner = [x for key, x in vars(part).items() if _is_env(x) and key != "_parent"]
            yield from _with_inner(inner, seen)


@functools.lru_cache(maxsize=256)
def _uses(kind: type) -> _Uses:
    lines: dict[str, list[list[dis.Instruction]]] = {}
    for name, method in (x for base in kind.__mro__ for x in vars(base).items()):
        functions = (method.fget, method.fset) if isinstance(method, property) else (method,)
        for function in filter(inspect.isfunction, functions):
            lines.setdefault(name, []).extend(_statements(inspect.unwrap(function)))
    names = {method: _names(itertools.chain(*found)) for method, found in lines.items()}
    playing = {*filter(_PLAYS.match, lines)}
    while more := {x for method in playing for x in names[method] & lines.keys()} - playing:
        playing |= more
    uses = _Uses(set().union(*names.values()), set(), set(), set(), set())
    for method, line in ((name, x) for name, found in lines.items() for x in found):
        stored, read = _names(line, "STORE_ATTR"), _names(line, "LOAD_")
        plays = method in playing and method != "__init__"
        (uses.constant if method == "__init__" else uses.assigned).update(stored)
        if plays:
            uses.state.update(stored)
        elif _VARIES & read:  # In `self.size, self.goal = size, random()`, the size is a setting.
            uses.state.update(x for x in stored if len(stored) == 1 or x.lstrip("_") not in read)
        if plays and _WRITES & (read | {step.opname for step in line}):
            uses.written_into.update(read)
    return uses._replace(constant=uses.constant - uses.assigned)


def _statements(function: Any) -> Iterator[list[dis.Instruction]]:
    """Its instructions, cut where one that stores or drops a result ends a line."""
    for code in within(getattr(function, "__code__", None)):
        found: list[dis.Instruction] = []
        for _, line in itertools.groupby(dis.get_instructions(code), _line_of):
            found += line
            if any(step.opname.startswith(("STORE_", "POP_", "RETURN_")) for step in found):
                yield found
                found = []


def _line_of(step: dis.Instruction) -> int | None:
    return step.positions and step.positions.lineno


def _names(steps: Any, operation: str = "") -> set[str]:
    values = jax.tree.leaves([x.argval for x in steps if x.opname.startswith(operation)])
    return {x for x in values if isinstance(x, str)}
