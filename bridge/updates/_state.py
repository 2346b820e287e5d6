"""The Python state that a function can read, and a quick test that none of it has changed.

The walk starts from the function and the global variables of the code that it has run. It follows
every item of a dict or a list, and those attributes whose names occur in that code.

Each slot that it finds is taken to be fixed, and is compared by identity before each call. A slot
that is seen to change, and holds only tensors and Python values, becomes a variable: an input of
the programs, which they may also write.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from bridge.updates._graph import LIBRARIES
from bridge.updates._numbers import NUMBER_TYPES, Number, replace_numbers, value_of
from bridge.updates._trees import objects, split
from bridge.updates._watcher import PURE_MODULES, Watcher

_ATOMS = NUMBER_TYPES | {bool, str, bytes, type(None), Number}
# What the libraries derive from their other attributes, and renew as they please.
_CACHES = {"_cache", "_last_op", "_last_op_queue", "_lock_parents_weakrefs", "_lock_recursion"}
_CACHES |= {"_flat_weight_refs", "_flat_weights"}
_MOST_ARRAY_BYTES = 2**20
_MISSING = object()
_DATA_POINTER, _TENSOR_FORM = Tensor.data_ptr, operator.attrgetter("requires_grad", "shape")


class Slot(NamedTuple):
    """A place that holds a value: an item, an attribute, or a variable of a closure."""

    owner: Any
    key: Any
    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None]
    name: str

    def get(self) -> Any:
        return self.read(self.owner, self.key)

    def set(self, value: Any) -> None:
        self.write(self.owner, self.key, value)

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.owner), self.key if type(self.key) in (str, int) else id(self.key)


@dataclasses.dataclass
class Change:
    """Something that is no longer as the walk found it. `slot` is set if it could be a variable."""

    name: str
    slot: Slot | None = None


class State:
    """One walk.

    Attributes:
        variables: The slots that are inputs.
        schedulers: Those that the function can reach.
        obstacle: Something within reach whose changes cannot be seen, as a reason to refuse.
    """

    def __init__(
        self, roots: Iterable[tuple[str, Any]], watcher: Watcher, changing: dict[Any, Slot]
    ) -> None:
        self.variables: list[Slot] = []
        self.schedulers: list[LRScheduler] = []
        self.obstacle: str | None = None
        self._codes, self._changing = set(watcher.codes), changing
        self._names, self._library_names = set(watcher.names), set(watcher.library_names)
        self._fragments = set(watcher.fragments)
        self._fixed: dict[Any, tuple[Slot, Any]] = {}
        self._containers: list[tuple[str, Any, Callable[[], Any]]] = []
        self._tensors: dict[str, Tensor] = {}
        self._summaries: list[tuple[str, Callable[[], Any]]] = []
        self._generators = [("NumPy's global generator", lambda: np.random.get_state(False))]  # noqa: NPY002
        self._reached: dict[int, Any] = {}
        self._pending = collections.deque(roots)
        for code, variables in watcher.codes.items():
            for name in code.co_names:
                if name in variables:
                    self._visit(_item(variables, name, name))
        while self._pending:
            name, value = self._pending.popleft()
            if type(value) not in _ATOMS and id(value) not in self._reached:
                self._reached[id(value)] = value
                self._enter(name, value)
        self._remember()

    def is_unchanged(self) -> bool:
        """It runs before every call, so each loop is inside a C function."""
        try:
            return (
                [*map(len, self._sized)] == self._lengths
                and all(
                    all(map(operator.is_, map(read, owners, keys), values))
                    for read, owners, keys, values in self._groups
                )
                and [*map(_DATA_POINTER, self._tensor_list)] == self._pointers
                and [*map(_TENSOR_FORM, self._tensor_list)] == self._forms
                and [summary() for _, summary in self._summaries] == self._summarised
            )
        except (AttributeError, ValueError):
            return False

    def changes(self) -> Iterator[Change]:
        for slot, before in self._fixed.values():
            if (now := _read(slot)) is not before:
                yield Change(
                    slot.name, slot if self._is_data(before) and self._is_data(now) else None
                )
        for (name, _, keys), before in zip(self._containers, self._keys, strict=True):
            if keys() != before:
                yield Change(name)
        described = zip(self._tensors.items(), self._pointers, self._forms, strict=True)
        for (name, tensor), pointer, form in described:
            if (tensor.data_ptr(), _TENSOR_FORM(tensor)) != (pointer, form):
                yield Change(f"{name}.data")
        for (name, summary), before in zip(self._summaries, self._summarised, strict=True):
            if summary() != before:
                yield Change(name)

    def generator_states(self) -> dict[str, str]:
        """Those of NumPy's generators. The script may draw from them, but the function may not."""
        with np.printoptions(threshold=2**20):
            return {name: repr(state()) for name, state in self._generators}

    def covers(self, other: "State") -> bool:
        """Whether this walk has found every slot that the other has."""
        known = self._fixed.keys() | {slot.identity for slot in self.variables}
        return other._fixed.keys() | {slot.identity for slot in other.variables} <= known

    def has_variables_of(self, other: "State") -> bool:
        return [x.identity for x in self.variables] == [x.identity for x in other.variables]

    def holds(self, value: Any) -> bool:
        return id(value) in self._reached

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors

    def _is_data(self, value: Any) -> bool:
        """Whether a program could take a copy of it: no other slot shares its tensors' memory."""
        structure, leaves = split(value)
        own = {id(x) for x in leaves}
        others = {_memory(x) for x in self._tensors.values() if id(x) not in own}
        is_shared = any(_memory(x) in others for x in leaves if isinstance(x, Tensor) and x.numel())
        return not (any(objects(structure)) or is_shared)

    def _remember(self) -> None:
        groups = collections.defaultdict(list)
        for slot, value in self._fixed.values():
            groups[slot.read].append((slot.owner, slot.key, value))
        self._groups = [(read, *zip(*rows, strict=True)) for read, rows in groups.items()]
        self._sized = [container for _, container, _ in self._containers]
        self._lengths = [*map(len, self._sized)]
        self._keys = [keys() for *_, keys in self._containers]
        self._tensor_list = list(self._tensors.values())
        self._pointers = [*map(_DATA_POINTER, self._tensor_list)]
        self._forms = [*map(_TENSOR_FORM, self._tensor_list)]
        self._summarised = [summary() for _, summary in self._summaries]

    def _visit(self, slot: Slot) -> None:
        if (value := _read(slot)) is _MISSING or slot.identity in self._fixed:
            return
        if type(value) in (Number, tuple) and any(type(x) is Number for x in split(value)[1]):
            slot.set(value := replace_numbers(value_of, value))  # A recording has left them here.
        if slot.identity not in self._changing:
            self._fixed[slot.identity] = slot, value
            self._pending.append((slot.name, value))
        elif all(slot.identity != known.identity for known in self.variables):
            self.variables.append(slot)
            self._pending.extend(objects(split(value)[0], slot.name))

    def _enter(self, name: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Tensor):
            self._enter_tensor(name, value)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value)
        elif isinstance(value, type):
            for base in value.__mro__:
                if not _is_library(base):
                    for key in self._attributes(base, vars(base)):
                        self._visit(Slot(base, key, _class_attribute, setattr, f"{name}.{key}"))
        elif isinstance(value, types.ModuleType):
            if value.__name__.partition(".")[0] not in LIBRARIES:
                self._enter_attributes(name, value, vars(value))
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            self._generators.append((f"`{name}`", _state_of(value)))
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_ARRAY_BYTES:
                self._cannot_follow(name, "a large NumPy array", "Make it a tensor")
            else:
                self._summaries.append((name, value.tobytes))
        elif isinstance(value, weakref.ref):
            self._pending.append((name, value()))
        elif not isinstance(value, logging.Logger):
            self._enter_contents(name, value)
            self._enter_attributes(name, value, getattr(value, "__dict__", None))
            self._pending.append((kind.__name__, kind))

    def _enter_contents(self, name: str, value: Any) -> None:
        """What an object holds apart from its attributes."""
        if isinstance(value, dict):
            self._containers.append((name, value, lambda: [*map(_key_identity, value)]))
            is_namespace = name.endswith(("._modules", "._parameters", "._buffers"))
            for key in list(value):
                label = (
                    f"{name.rpartition('.')[0]}.{key}" if is_namespace else _item_name(name, key)
                )
                self._visit(_item(value, key, label))
        elif isinstance(value, list):
            self._containers.append((name, value, value.__len__))
            for index in range(len(value)):
                self._visit(
                    Slot(value, index, operator.getitem, operator.setitem, f"{name}[{index}]")
                )
        elif isinstance(value, tuple | frozenset | set | collections.deque):
            self._pending.extend((f"{name}[{index}]", x) for index, x in enumerate(value))
            if isinstance(value, set | collections.deque):
                self._summaries.append((name, lambda: [*map(id, value)]))
        elif isinstance(value, _WRAPPERS):
            self._pending.extend((name, x) for x in gc.get_referents(value) if not _is_module(x))
            if isinstance(value, types.MethodType):
                self._pending.append((type(value.__self__).__name__, value.__self__))
        elif isinstance(value, Iterator):
            self._cannot_follow(name, "an iterator", "Take its values outside, and pass them in")
        elif _is_opaque(value):
            self._cannot_follow(name, "an object of compiled code", "Use it outside the function")

    def _enter_attributes(self, name: str, owner: Any, attributes: Any) -> None:
        if isinstance(owner, Optimizer):
            rates = (_item(group, "lr", f"{name}'s lr") for group in owner.param_groups)
            self._changing |= {x.identity: x for x in rates if not isinstance(x.get(), Tensor)}
        if isinstance(owner, LRScheduler):
            self.schedulers.append(owner)
            own = (_item(attributes, key, f"{name}.{key}") for key in attributes)
            self._changing |= {x.identity: x for x in own if _holds_only_numbers(x.get())}
        if isinstance(attributes, dict):
            self._containers.append(
                (name, attributes, lambda: {*self._attributes(owner, attributes)})
            )
            for key in self._attributes(owner, attributes):
                self._visit(_item(attributes, key, f"{name}.{key}"))
        for base in type(owner).__mro__:
            if "__slots__" in vars(base):
                members = {
                    k: x for k, x in vars(base).items() if type(x) is types.MemberDescriptorType
                }
                for key in self._attributes(owner, members):
                    self._visit(Slot(owner, key, getattr, setattr, f"{name}.{key}"))

    def _attributes(self, owner: Any, attributes: Any) -> list[str]:
        """The names that the function may read. A user's plain values count under any name."""
        names, kind = self._names, type(owner)
        if isinstance(owner, TensorDict):
            return ["_tensordict"]
        bases = (owner if isinstance(owner, type) else kind).__mro__
        has_library_code = any(_is_library(x) and x.__module__ not in _PLAIN_BASES for x in bases)
        others = self._library_names if has_library_code else ()
        is_users = not _is_library(bases[0]) or kind.__name__.endswith(("Namespace", "module"))
        is_open = is_users and not isinstance(owner, type | types.ModuleType | torch.nn.Module)
        is_open = is_open and not names.isdisjoint(("vars", "__dict__", "asdict"))
        return [
            key
            for key, value in list(attributes.items())
            if key not in _CACHES
            and key not in _NEVER_READ
            and (
                is_open
                or key in names
                or key in others
                or (is_users and any(part in key for part in self._fragments))
                or (is_users and type(value) in _ATOMS)
                or (isinstance(owner, type) and getattr(value, "__code__", None) in self._codes)
            )
        ]

    def _enter_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        is_library = str(function.__globals__.get("__name__")).partition(".")[0] in LIBRARIES
        if is_library or code in self._codes:  # A library's may wrap the user's.
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._visit(Slot(cell, "cell_contents", getattr, setattr, name))
            defaults = function.__defaults__ or ()
            names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            self._pending.extend(zip(names, defaults, strict=False))
            self._pending.extend((function.__kwdefaults__ or {}).items())
        if not is_library:
            self._enter_attributes(function.__name__, function, vars(function))

    def _enter_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            return
        if tensor.layout != torch.strided:
            self._cannot_follow(name, "a sparse tensor", "Make it dense")
            return
        self._tensors[name if name not in self._tensors else f"{name} ({id(tensor)})"] = tensor
        if tensor.requires_grad and tensor.is_leaf:
            for key in ("grad", "_backward_hooks", "_post_accumulate_grad_hooks"):
                self._visit(Slot(tensor, key, getattr, setattr, f"{name}.{key}"))

    def _cannot_follow(self, name: str, what: str, advice: str) -> None:
        self.obstacle = self.obstacle or f"uses `{name}`, which is {what}. {advice}"


_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MappingProxyType, functools.partial),
    *(property, staticmethod, classmethod, weakref.ProxyType, weakref.CallableProxyType),
)
_PLAIN_BASES = {"builtins", "abc", "typing"}
_NEVER_READ = {
    "__doc__",
    "__module__",
    "__builtins__",
    "__dict__",
    "__weakref__",
    "__loader__",
    "__spec__",
}


def _item(owner: dict[Any, Any], key: Any, name: str) -> Slot:
    return Slot(owner, key, dict.get, operator.setitem, name)


def _item_name(name: str, key: Any) -> str:
    return f"{name}[{key!r}]" if type(key) in _ATOMS else f"{name}[...]"


def _key_identity(key: Any) -> Any:
    return key if type(key) in _ATOMS else id(key)


def _class_attribute(owner: type, key: str) -> Any:
    return vars(owner).get(key)


def _read(slot: Slot) -> Any:
    with contextlib.suppress(AttributeError, IndexError, ValueError):  # The last is an empty cell.
        return slot.get()
    return _MISSING


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _state_of(generator: Any) -> Callable[[], Any]:
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    return lambda: bits.state


def _holds_only_numbers(value: Any) -> bool:
    values = value if type(value) is list else [value]
    return bool(values) and all(type(x) in NUMBER_TYPES for x in values)


def _is_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType)


def _is_library(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in LIBRARIES


def _is_opaque(value: Any) -> bool:
    """Whether its class is bound from C++, and belongs to none of the harmless modules."""
    is_bound = type(type(value)).__name__.startswith(("pybind11", "nb_type"))
    return is_bound and type(value).__module__.partition(".")[0] not in PURE_MODULES
