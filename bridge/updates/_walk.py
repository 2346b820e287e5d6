"""Finding the Python state that a function can read.

The walk starts from the function and from the global variables of the code that it has run. It
follows every item of a dict or a list, and those attributes that this code may name.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import logging
import operator
import sys
import types
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictParams
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bridge.updates._graph import is_library
from bridge.updates._numbers import NUMBER_TYPES, Number, replace_numbers, value_of
from bridge.updates._trees import objects, split
from bridge.updates._watcher import PURE_MODULES, Watcher, imported_by

MISSING = object()

_ATOMS = NUMBER_TYPES | {bool, str, bytes, type(None), Number}
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MappingProxyType, functools.partial),
    *(property, staticmethod, classmethod, weakref.ProxyType, weakref.CallableProxyType),
    *(KeysView, ValuesView, ItemsView),
)
# Python's own bookkeeping, and what the libraries derive from other attributes and renew at will.
_IGNORED = {
    *("__builtins__", "__dict__", "__doc__", "__loader__", "__module__", "__spec__", "__weakref__"),
    *("_cache", "_last_op", "_last_op_queue", "_lock_parents_weakrefs", "_lock_recursion"),
    *("_flat_weight_refs", "_flat_weights"),
}
_GLOBAL_HOOKS = {
    name.strip("_"): hooks
    for owner in (nn.Module, Optimizer)
    for name, hooks in vars(sys.modules[owner.__module__]).items()
    if name.startswith("_global_") and name.endswith("_hooks")
}
_MOST_ARRAY_BYTES = 2**20


class Slot(NamedTuple):
    """A place that holds a value: an item, an attribute, or a variable of a closure."""

    owner: Any
    key: Any
    name: str
    read: Callable[[Any, Any], Any] = dict.get
    write: Callable[[Any, Any, Any], None] = operator.setitem

    def get(self) -> Any:
        with contextlib.suppress(AttributeError, IndexError, ValueError):  # Or an empty cell.
            return self.read(self.owner, self.key)
        return MISSING

    def set(self, value: Any) -> None:
        self.write(self.owner, self.key, value)

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.owner), _identity(self.key)


class Walk:
    """All that was found, with the names by which messages call it.

    Args:
        roots: Objects to start from, with their names.
        watcher: It knows the code.
        changing: The slots that are variables, by identity. The walk adds learning rates and the
            numbers of schedulers, which are sure to change.

    Attributes:
        code: What the walk knew of it.
        fixed: The other slots, each with its value.
        containers: Each with a function that lists the keys that matter.
        summaries: For mutable objects without slots, a function whose result shows any change.
        generators: For each of NumPy's, a function that gives its state.
        obstacle: Something within reach whose changes cannot be seen, as a reason to refuse.
    """

    def __init__(
        self, roots: Iterable[tuple[str, Any]], watcher: Watcher, changing: dict[Any, Slot]
    ) -> None:
        self.fixed: dict[Any, tuple[Slot, Any]] = {}
        self.variables: dict[Any, Slot] = {}
        self.containers: list[tuple[str, Any, Callable[[], Any]]] = []
        self.summaries: list[tuple[str, Callable[[], Any]]] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.generators = dict[str, Callable[[], Any]]()
        self.generators["NumPy's global generator"] = np.random.get_state
        self.schedulers: list[LRScheduler] = []
        self.obstacle: str | None = None
        self.reached: dict[int, Any] = {}
        self.code, self._changing = watcher.code.copy(), changing
        self._pending = collections.deque(roots)
        self._pending += [(f"torch's {name}", x) for name, x in _GLOBAL_HOOKS.items()]
        for code, variables in self.code.globals.items():
            self._enter_code(code, variables)
        while self._pending:
            name, value = self._pending.popleft()
            if type(value) not in _ATOMS and id(value) not in self.reached:
                self.reached[id(value)] = value
                self._enter(name, value)

    def _visit(self, slot: Slot) -> None:
        if (value := slot.get()) is MISSING or slot.identity in self.fixed:
            return
        if type(value) in (Number, tuple) and any(type(x) is Number for x in split(value)[1]):
            slot.set(value := replace_numbers(value_of, value))  # A recording has left them here.
        if slot.identity in self._changing:
            self.variables.setdefault(slot.identity, slot)
            self._pending.extend(objects(split(value)[0], slot.name))
        else:
            self.fixed[slot.identity] = slot, value
            self._pending.append((slot.name, value))

    def _enter_code(self, code: types.CodeType, variables: dict[str, Any]) -> None:
        names = list(code.co_names)
        if "globals" in names:
            names += [k for k, x in variables.items() if type(x) in _ATOMS or k in code.co_consts]
        for name in filter(variables.__contains__, names):
            self._visit(Slot(variables, name, name))
        for name in imported_by(code):
            package = variables.get("__package__") or ""
            candidates = (name, name.partition(".")[0], package, f"{package}.{name}")
            self._pending += [(x, sys.modules.get(x)) for x in candidates]

    def _enter(self, name: str, value: Any) -> None:
        match value:
            case Tensor():
                self._enter_tensor(name, value)
            case types.FunctionType():
                self._enter_function(value)
            case type():
                for base in (x for x in value.__mro__ if not is_library(x.__module__)):
                    self._enter_class(base)
            case types.ModuleType():
                if not is_library(value.__name__):
                    self._enter_attributes(name, value)
            case np.random.Generator():
                self.generators[f"`{name}`"] = lambda: value.bit_generator.state
            case np.random.RandomState():
                self.generators[f"`{name}`"] = value.get_state
            case np.ndarray() if value.nbytes > _MOST_ARRAY_BYTES or value.dtype.hasobject:
                self._cannot_follow(name, "a NumPy array, large or of objects", "Make it a tensor")
            case np.ndarray():
                self.summaries.append((name, value.tobytes))
            case contextvars.ContextVar():
                self.summaries.append((name, lambda: _identity(value.get(None))))
                self._pending.append((name, value.get(None)))
            case weakref.ref():
                self._pending.append((name, value()))
            case logging.Logger():
                # Its attributes lead to every other logger. The watcher sees what it writes.
                self.summaries.append((name, value.getEffectiveLevel))
            case _:
                self._mark_changing(name, value)
                self._enter_contents(name, value)
                self._enter_attributes(name, value)
                self._pending.append((type(value).__name__, type(value)))

    def _mark_changing(self, name: str, value: Any) -> None:
        slots = []
        if isinstance(value, Optimizer):
            slots = [Slot(group, "lr", f"{name}'s lr") for group in value.param_groups]
        elif isinstance(value, LRScheduler):
            self.schedulers.append(value)
            slots = [Slot(vars(value), key, f"{name}.{key}") for key in vars(value)]
        self._changing |= {x.identity: x for x in slots if _holds_only_numbers(x.get())}

    def _enter_contents(self, name: str, value: Any) -> None:
        """What an object holds apart from its attributes."""
        if isinstance(value, dict):
            self.containers.append((name, value, lambda: [*map(_identity, value)]))
            if len(value) > 1 and "._" not in name:  # The order, unless it is a library's own.
                self.summaries.append((name, lambda: [*map(id, value)]))
            for key in list(value):
                self._visit(Slot(value, key, _item_name(name, key)))
        elif isinstance(value, list):
            self.containers.append((name, value, value.__len__))
            for index in range(len(value)):
                self._visit(Slot(value, index, f"{name}[{index}]", operator.getitem))
        elif isinstance(value, tuple | frozenset | set | collections.deque):
            self._pending.extend((f"{name}[{index}]", x) for index, x in enumerate(value))
            for index, x in enumerate(list(value) if isinstance(value, collections.deque) else ()):
                value[index] = value_of(x)  # type: ignore[index]
            if isinstance(value, set | collections.deque):
                self.summaries.append((name, lambda: [*map(_identity, value)]))
        elif isinstance(value, _WRAPPERS):
            self._pending.extend((name, x) for x in gc.get_referents(value))
        elif isinstance(value, functools._lru_cache_wrapper):
            self.summaries.append((name, lambda: value.cache_info().currsize))
        elif _has_bytes(value):
            self.summaries.append((name, lambda: bytes(memoryview(value))))
        elif isinstance(value, Iterator):
            self._cannot_follow(name, "an iterator", "Take its values outside, and pass them in")
        elif _is_bound_from_cpp(type(value)):
            self._cannot_follow(name, "an object of compiled code", "Use it outside the function")

    def _enter_attributes(self, name: str, owner: Any) -> None:
        if isinstance(attributes := getattr(owner, "__dict__", None), dict):
            self.containers.append((name, attributes, lambda: {*self._readable(owner, attributes)}))
            for key in self._readable(owner, attributes):
                if key == "_param_td" and type(attributes[key]) is TensorDict:
                    self._enter_parameters(name, attributes)
                else:
                    self._visit(Slot(attributes, key, f"{name}.{key}"))
        for base in (x for x in type(owner).__mro__ if "__slots__" in vars(x)):
            for key in self._readable(owner, vars(base)):
                if type(vars(base)[key]) is types.MemberDescriptorType:
                    self._visit(Slot(owner, key, f"{name}.{key}", getattr, setattr))

    def _enter_parameters(self, name: str, attributes: dict[str, Any]) -> None:
        """A functional call gives a `TensorDictParams` new TensorDicts of the same tensors."""
        self._pending += _entries(attributes["_param_td"], name)
        self.summaries.append((name, lambda: _ids(attributes["_param_td"])))

    def _enter_class(self, kind: type) -> None:
        attributes = vars(kind)
        self.containers.append(
            (kind.__name__, attributes, lambda: self._readable(kind, attributes))
        )
        for key in self._readable(kind, attributes):
            self._visit(Slot(kind, key, f"{kind.__name__}.{key}", _class_attribute, setattr))

    def _enter_function(self, function: types.FunctionType) -> None:
        code, is_users = function.__code__, not is_library(function.__globals__.get("__name__"))
        if code in self.code.globals or not is_users:  # A library's may wrap the user's.
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._visit(Slot(cell, "cell_contents", name, getattr, setattr))
            parameters = reversed(code.co_varnames[: code.co_argcount])
            self._pending.extend(
                zip(parameters, reversed(function.__defaults__ or ()), strict=False)
            )
            self._pending.extend((function.__kwdefaults__ or {}).items())
        if is_users:
            self._enter_attributes(function.__name__, function)
        if code in self.code.globals:
            for key in ("__code__", "__defaults__", "__kwdefaults__"):
                self._visit(Slot(function, key, f"{function.__name__}.{key}", getattr, setattr))

    def _enter_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            return
        if tensor.layout != torch.strided:
            self._cannot_follow(name, "a sparse tensor", "Make it dense")
            return
        self.tensors.append((name, tensor))
        if vars(tensor):
            self._enter_attributes(name, tensor)
        if tensor.requires_grad and tensor.is_leaf:
            for key in ("grad", "_backward_hooks", "_post_accumulate_grad_hooks"):
                self._visit(Slot(tensor, key, f"{name}.{key}", getattr, setattr))

    def _readable(self, owner: Any, attributes: Mapping[str, Any]) -> list[str]:
        """The attributes that the code may read. Too many cost time, and too few would be wrong."""
        if isinstance(owner, TensorDict):
            return [key for key in attributes if key == "_tensordict"]
        code, kind = self.code, owner if isinstance(owner, type) else type(owner)
        packages = {x.__module__ for x in kind.__mro__} - {"abc", "builtins", "typing"}
        by_libraries = code.library_names if any(map(is_library, packages)) else ()
        is_users = not is_library(kind.__module__) or kind.__name__.endswith(
            ("Namespace", "module")
        )
        is_record = is_users and not isinstance(owner, type | types.ModuleType | nn.Module)
        reads_all = is_record and not code.names.isdisjoint(("vars", "__dict__", "asdict"))

        def may_be_read(key: str, value: Any) -> bool:
            if key in code.names or key in by_libraries or reads_all:
                return True
            # Python calls methods such as `__call__` without naming them.
            has_run = type(value) is types.FunctionType and value.__code__ in code.globals
            is_composed = any(fragment in key for fragment in code.fragments)
            return is_users and (type(value) in _ATOMS or has_run or is_composed)

        return [k for k, x in list(attributes.items()) if k not in _IGNORED and may_be_read(k, x)]

    def _cannot_follow(self, name: str, what: str, advice: str) -> None:
        self.obstacle = self.obstacle or f"uses `{name}`, which is {what}. {advice}"


def _identity(key: Any) -> Any:
    return key if type(key) in _ATOMS else id(key)


def _items(value: Any) -> dict[str, Any] | None:
    value = value._param_td if type(value) is TensorDictParams else value
    return value._tensordict if type(value) is TensorDict else None


def _entries(value: Any, name: str) -> list[tuple[str, Any]]:
    if (items := _items(value)) is None:
        return [(name, value)]
    return [x for key, part in items.items() for x in _entries(part, f"{name}.{key}")]


def _ids(value: Any) -> Any:
    items = _items(value)
    return id(value) if items is None else {key: _ids(part) for key, part in items.items()}


def _item_name(name: str, key: Any) -> str:
    owner, _, attribute = name.rpartition(".")
    if attribute in ("_modules", "_parameters", "_buffers"):
        return f"{owner}.{key}"
    return f"{name}[{key!r}]" if type(key) in _ATOMS else f"{name}[...]"


def _class_attribute(owner: type, key: str) -> Any:
    return vars(owner).get(key)


def _holds_only_numbers(value: Any) -> bool:
    values = value if type(value) is list else [value]
    return bool(values) and all(type(x) in NUMBER_TYPES for x in values)


def _has_bytes(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError), memoryview(value) as view:
        return not view.readonly
    return False


def _is_bound_from_cpp(kind: type) -> bool:
    is_bound = type(kind).__name__.startswith(("pybind11", "nb_type"))
    return is_bound and kind.__module__.partition(".")[0] not in PURE_MODULES
