"""Watching a call's Python side: the code that runs, and effects that no program can repeat."""

import contextlib
import dataclasses
import dis
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from tensordict.utils import _ContextManager

from bridge.updates._graph import current_line, is_library, is_own, package_of

# The modules whose C functions only compute, or change objects that the walk can see.
PURE_MODULES = {
    *("builtins", "math", "cmath", "itertools", "sys", "re", "gc", "collections", "functools"),
    *("_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_operator"),
    *("_thread", "_warnings", "_weakref", "_sre", "_struct", "_typing", "_imp", "types", "weakref"),
    *("numpy", "optree", "tensordict", "torch"),
}
_IMPURE = {"print", "input", "breakpoint", "start_new_thread", "start_joinable_thread"}
_IMPURE_IN_TORCH = {
    **dict.fromkeys(
        ("numpy", "tolist", "apply_", "_to_dlpack", "_to_dlpack_versioned"),
        "Keep the values in tensors, or return them",
    ),
    **dict.fromkeys(("manual_seed", "seed"), "Seed it outside the function"),
}
# These read files and clocks for their own ends, once.
_QUIET = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "warnings"}
_QUIET |= {"_py_warnings"}


@dataclasses.dataclass
class Code:
    """What has run.

    Attributes:
        globals: For the user's code, which is all that is not a library's, its global variables.
        names: The attribute names and the strings in the user's code.
        fragments: The strings from which the user's code may have put a name together.
        library_names: The names and the strings in the libraries' code.
    """

    globals: dict[CodeType, dict[str, Any]] = dataclasses.field(default_factory=dict)
    names: set[str] = dataclasses.field(default_factory=set)
    fragments: set[str] = dataclasses.field(default_factory=set)
    library_names: set[str] = dataclasses.field(default_factory=set)

    def copy(self) -> "Code":
        return Code(*(part.copy() for part in vars(self).values()))


class Watcher:
    """A profiler for the calls that run in torch.

    Attributes:
        modes: The global modes of tensordict and TorchRL that were read, such as the exploration's.
        effect: The first thing in the last call that a program cannot repeat.
        has_rewound: Whether that call set a generator's state, as gradient checkpointing does.
    """

    def __init__(self) -> None:
        self.code, self.modes = Code(), list[Any]()
        self.effect: str | None = None
        self.has_rewound = False
        self._seen: dict[int, CodeType] = {}

    @contextlib.contextmanager
    def watching(self, is_paused: Callable[[], object]) -> Iterator[None]:
        self.effect, earlier, collects = None, sys.getprofile(), gc.isenabled()
        self._is_paused, self.has_rewound = is_paused, False
        gc.disable()  # A collection runs callbacks and finalisers, which are not the function's.
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            if collects:
                gc.enable()

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in self._seen and not self._is_paused():
                self._enter(frame)
        elif event == "c_call" and not self._is_paused():
            if callee is getattr or callee is hasattr:
                self._note_computed_name(frame)
            elif callee.__name__ == "set_state":
                self.has_rewound = True
            elif self.effect is None and (advice := _advice_on(callee)) and _matters(frame):
                self.effect = f"calls `{callee.__name__}` at {current_line()}. {advice}"

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if package_of(frame) == "jax":
            self.effect = self.effect or f"calls JAX at {current_line()}. Use torch's operations"
            return
        self._seen[id(code)] = code
        if is_own(frame) or code.co_name == "<module>" or package_of(frame) == "jrl":
            return
        if is_library(package_of(frame)):
            self.code.library_names.update(code.co_names, _strings(code.co_consts))
        else:
            self.code.names.update(code.co_names, _strings(code.co_consts))
            self.code.globals[code] = frame.f_globals
        used = (frame.f_globals.get(name) for name in code.co_names)
        self.modes += [x for x in used if isinstance(x, _ContextManager) and x not in self.modes]

    def _note_computed_name(self, frame: FrameType) -> None:
        if is_library(package_of(frame)):
            self.code.library_names.update(_strings(frame.f_locals.values()))
        elif not is_own(frame):
            self.code.fragments.update(
                _strings([*frame.f_locals.values(), *frame.f_code.co_consts])
            )


@functools.lru_cache(4096)
def imported_by(code: CodeType) -> list[str]:
    """The modules that the code imports while it runs."""
    return [x.argval for x in dis.get_instructions(code) if x.opname == "IMPORT_NAME"]


def _strings(values: Iterable[Any]) -> list[str]:
    return [x for x in values if type(x) is str and x]


def _advice_on(callee: Any) -> str | None:
    """What to do about a C function, unless it is harmless."""
    name, owner = callee.__name__, callee.__self__
    module = callee.__module__
    if module is None:  # A method. Its module is that of the class that defines it.
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((x for x in classes if _is_compiled(vars(x).get(name))), object).__module__
    package = module.partition(".")[0]
    if name in _IMPURE or (package not in PURE_MODULES and name not in ("fspath", "getpid")):
        return "A program would not repeat that, so do it outside the function"
    return _IMPURE_IN_TORCH.get(name) if package == "torch" else None


def _is_compiled(attribute: Any) -> bool:
    return attribute is not None and not isinstance(attribute, FunctionType | classmethod)


def _matters(frame: FrameType | None) -> bool:
    """Whether a C call is the function's own, and not part of an import, a warning or recording."""
    if frame is not None and is_own(frame):
        return False
    while frame is not None and frame.f_code.co_name != "_run_in_torch":
        if package_of(frame) in _QUIET:
            return False
        frame = frame.f_back
    return True
