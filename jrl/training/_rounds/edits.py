"""Noticing that the user has edited an agent's code, or a value that it reads.

JAX finds a compiled program by a class or a function, whatever that reads when it is traced.
"""

import dis
import functools
import gc
import hashlib
import io
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jrl._common.flat import Flat
from jrl._common.pytrees import JITTED
from jrl.envs.adapters import within

_LIBRARIES = sys.stdlib_module_names | {"flax", "jax", "jaxlib", "numpy", "optax", "torch"}
_LIBRARIES |= {"tensordict", "torchrl"}
_ATOMS = (bool, int, float, complex, str, bytes, type(None))
_BOOKKEEPING = {"__annotations_cache__", "__slotnames__", "_abc_impl"}
_OPAQUE = (jax.Array, types.CodeType, logging.Logger, io.IOBase)
_MOST_OBJECTS = 100_000


class Snapshot:
    """All that an agent's classes and functions can reach. It errs towards seeing an edit.

    Attributes:
        places: The contents of each object and variable, in which other objects are their ids.
        objects: Those objects, so that their ids stay theirs.
    """

    def __init__(self, agent: Any = None) -> None:
        self.places: dict[Any, Any] = {}
        self.objects: dict[int, Any] = {}
        structure = Flat.of(agent).structure
        self._pending = [*structure.static, *_node_data(structure.treedef)]
        self._names: set[str] = set()
        self._modules: list[types.ModuleType] = []
        while self._pending:
            try:
                self._enter(self._pending.pop())
            except Exception:  # A proxy can raise at any look, and may have changed.
                self.places["a proxy"] = object()
            if len(self.objects) > _MOST_OBJECTS:
                self.places["the rest"] = object()
                break
            if not self._pending:  # Of a module, only what some code names.
                for module in self._modules:
                    self._read(vars(module), self._names)

    def is_outdated_by(self, later: "Snapshot") -> bool:
        return any(self.places.get(place, now) != now for place, now in later.places.items())

    def update(self, other: "Snapshot") -> None:
        self.places |= other.places
        self.objects |= other.objects

    def clear(self) -> None:
        self.places, self.objects = {}, {}

    def _hold(self, place: Any, *values: Any) -> None:
        if place not in self.places:
            self.places[place] = [repr(x) if type(x) in _ATOMS else id(x) for x in values]
            self._pending += values

    def _read(self, variables: dict[str, Any], names: set[str]) -> None:
        for name in names & variables.keys():
            self._hold((id(variables), name), variables[name])

    def _enter(self, value: Any) -> None:
        if type(value) in _ATOMS or id(value) in self.objects:
            return
        self.objects[place := id(value)] = value
        if isinstance(value, types.ModuleType):
            self._modules += [value] * (not _is_library(value.__name__))
        elif isinstance(value, type):
            if not _is_library(value.__module__):
                own = [x for name, x in vars(value).items() if name not in _BOOKKEEPING]
                self._hold(place, *value.__bases__, *own)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value)
        elif isinstance(value, JITTED | functools._lru_cache_wrapper):
            self._hold(place, vars(value)["__wrapped__"])
        elif isinstance(value, np.ndarray):
            self.places[place] = hashlib.sha256(np.asarray(value).tobytes()).digest()
        elif isinstance(value, dict):
            self._hold(place, *value, *value.values())
        elif not isinstance(value, _OPAQUE):
            getattr(value, "__dict__", None)  # Python makes that dict on demand.
            self._hold(place, *gc.get_referents(value))

    def _enter_function(self, function: types.FunctionType) -> None:
        cells = function.__closure__ or ()  # That of a library may hold the user's.
        self._hold(id(function), function.__code__, *cells)
        module = function.__globals__.get("__name__", "")
        if _is_library(module) or module.startswith("jrl."):
            return
        self._hold((id(function), "defaults"), function.__defaults__, function.__kwdefaults__)
        codes = [*within(function.__code__)]
        names = {x for code in codes for x in code.co_names + code.co_consts if type(x) is str}
        self._names |= names
        steps = [step for code in codes for step in dis.get_instructions(code)]
        self._read(function.__globals__, {x.argval for x in steps if x.opname == "LOAD_GLOBAL"})
        self._pending += [sys.modules.get(name) for name in names]  # It may import them.


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _node_data(treedef: Any) -> Iterator[Any]:
    """The class of each node of a pytree, and what the node holds beside its children."""
    yield from jax.tree.leaves(treedef.node_data(), lambda x: type(x) not in (tuple, list))
    for child in treedef.children():
        yield from _node_data(child)
