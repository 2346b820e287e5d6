"""Plain trees of arrays become TensorDicts, with what a template knows and a dict cannot hold."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    TensorDict,
    TensorDictBase,
    TensorDictParams,
    TypedTensorDict,
    UnbatchedTensor,
    is_non_tensor,
    is_tensorclass,
)

from bridge.data._exports import Exporter
from bridge.data._unpack import ARRAYS, Unpacker, holds_arrays, join, same_sequence


class Pick(NamedTuple):
    """Selects one member of a lazy stack that crossed as one array per key."""

    axis: int
    member: int
    members: int


class Place(NamedTuple):
    """Where a value goes.

    Attributes:
        name: Its dotted key.
        batch_size: That of the TensorDict around it; at the top, the one asked for, if any.
        like_ndim: How many of the template's leading axes `batch_size` stands for. None at the
            top, where there is no TensorDict around it.
        picks: One for each such stack around it, outermost first.
    """

    name: str
    batch_size: tuple[int, ...] | None
    like_ndim: int | None = None
    picks: tuple[Pick, ...] = ()

    def at(self, key: object) -> "Place":
        return Place(join(self.name, key), self.batch_size, self.like_ndim, self.picks)

    def batch_size_of(self, like: Any) -> tuple[int, ...]:
        """The batch size here of a collection whose template is `like`."""
        if like is None:
            return self.batch_size or ()
        if self.batch_size is None:
            return like.batch_size
        if self.like_ndim is None:
            return self.batch_size
        return (*self.batch_size, *like.batch_size[self.like_ndim :])

    @property
    def label(self) -> str:
        return self.name or "data"


class Packer:
    """Builds the torch side of one tree."""

    def __init__(self, exporter: Exporter, device: torch.device | None) -> None:
        self._exporter, self._device = exporter, device
        self._stacks: dict[tuple[str, int], torch.Tensor] = {}

    def pack(self, value: Any, like: Any, place: Place) -> Any:
        if type(value) is dict and type(like) is TensorDict:
            return self._tensordict(value, like, place)
        if isinstance(value, ARRAYS):
            return self._leaf(value, like, place)
        if like is None:
            return self._container(value, like, place)
        if isinstance(like, torch.Tensor) and like.is_nested:
            return self._nested_tensor(value, like, place)
        if is_non_tensor(like) or not isinstance(value, Mapping | list | tuple):
            return self._container(value, None, place)
        if is_tensorclass(like):
            return self._tensorclass(value, like, place)
        if isinstance(like, LazyStackedTensorDict):
            return self._lazy_stack(value, like, place)
        if isinstance(like, TensorDictBase):
            return _rewrap(self._container(value, like, place), like)
        if isinstance(like, Mapping) and isinstance(value, Mapping):
            return self._dict(value, like, place)
        return self._container(value, like if isinstance(like, list | tuple) else None, place)

    def _leaf(self, array: Any, like: Any, place: Place) -> Any:
        if isinstance(like, np.ndarray | np.generic):
            same_kind = np.can_cast(array.dtype, like.dtype) and array.dtype.kind == like.dtype.kind
            return np.array(array, like.dtype if same_kind else None)
        device, dtype = self._device, None
        if isinstance(like, torch.Tensor):
            device, dtype = device or like.device, like.dtype
        if not place.picks:
            tensor = self._exporter.tensor(array, place.label, device, dtype)
        else:
            key = place.name, id(array)
            if key not in self._stacks:
                self._stacks[key] = self._exporter.tensor(array, place.label, device, dtype)
            tensor = _picked(self._stacks[key], place)
        return UnbatchedTensor(tensor) if isinstance(like, UnbatchedTensor) else tensor

    def _container(self, value: Any, like: Any, place: Place) -> Any:
        inside = place.like_ndim is not None
        if isinstance(value, Mapping):
            return self._tensordict(value, like if isinstance(like, Mapping) else None, place)
        if inside and isinstance(value, int | float | complex):
            return self._leaf(torch.tensor(value) if like is None else np.array(value), like, place)
        if not isinstance(value, list | tuple) or (inside and not holds_arrays(value)):
            if any(isinstance(leaf, ARRAYS) for leaf in jax.tree.leaves(value)):
                raise TypeError(
                    f"'{place.label}' is a {type(value).__name__}; only arrays in dicts, lists "
                    "and tuples can cross to torch"
                )
            return NonTensorData(value, batch_size=place.batch_size) if inside else value
        if not inside and not isinstance(like, Mapping):
            return self._sequence(value, like, place)
        if like is None and value and all(isinstance(item, Mapping) for item in value):
            members = [self.pack(item, None, place.at(i)) for i, item in enumerate(value)]
            return LazyStackedTensorDict(*members, stack_dim=len(place.batch_size or ()))
        return self._tensordict({str(i): item for i, item in enumerate(value)}, like, place)

    def _tensordict(self, value: Mapping[Any, Any], like: Any, place: Place) -> TensorDict:
        batch_size = place.batch_size_of(like)
        templates = {} if like is None else dict(like.items())
        like_ndim = (place.like_ndim or 0) if like is None else like.ndim
        inner = Place(place.name, batch_size, like_ndim, place.picks)
        entries, prefix = {}, join(place.name, "")
        export, device, whole = self._exporter.tensor, self._device, not place.picks
        for key, template in templates.items():
            item = value.get(key)
            if whole and type(template) is torch.Tensor and isinstance(item, jax.Array):
                entries[key] = export(item, prefix + key, device or template.device, template.dtype)
            elif key in value:
                entries[key] = self.pack(item, template, inner.at(key))
            elif is_non_tensor(template):
                entries[key] = _non_tensor(template, inner.at(key))
        for key in itertools.filterfalse(templates.__contains__, value):
            if not isinstance(key, str):
                raise TypeError(f"'{place.label}' has the key {key!r}, which is not a string")
            entries[key] = self.pack(value[key], None, inner.at(key))
        try:
            if like is None:
                return TensorDict(entries, batch_size, device)
            names = _aligned(like.names, len(batch_size))
            return TensorDict(
                entries, batch_size, device or like.device, names, lock=like.is_locked
            )
        except RuntimeError:
            _check_batch_size(entries, batch_size, place.name)
            raise

    def _dict(self, value: Mapping[Any, Any], like: Mapping[Any, Any], place: Place) -> Any:
        result = copy.copy(like) if isinstance(like, dict) else dict(like)
        for key, template in like.items():
            if key not in value and holds_arrays(template):
                del result[key]
        for key, node in value.items():
            template = like.get(key, {} if isinstance(node, Mapping) else None)
            result[key] = self.pack(node, template, place.at(key))
        return result

    def _sequence(self, value: Any, like: Any, place: Place) -> Any:
        templates = [None] * len(value) if like is None else like
        _check_length(len(value), len(templates), place)
        items = [
            template
            if item is None and not holds_arrays(template)
            else self.pack(item, template, place.at(i))
            for i, (item, template) in enumerate(zip(value, templates, strict=True))
        ]
        return same_sequence(value if like is None else like, items)

    def _tensorclass(self, value: Any, like: Any, place: Place) -> Any:
        fields = self.pack(value, like._tensordict, place)
        if new := [key for key in fields.keys() if key not in like.__expected_keys__]:  # noqa: SIM118
            raise ValueError(
                f"'{join(place.name, new[0])}' is not a field of {type(like).__name__}. "
                "Add the field, or pass a plain TensorDict as `like`."
            )
        others = {key: item for key, item in like._non_tensordict.items() if key not in value}
        return type(like)._from_tensordict(fields, others)

    def _lazy_stack(self, value: Any, like: LazyStackedTensorDict, place: Place) -> Any:
        templates, batch_size = like.tensordicts, place.batch_size_of(like)
        if not templates:
            return like.clone()
        axis = like.stack_dim + len(batch_size) - like.ndim  # Axes come and go at the front.
        if axis < 0 or batch_size[axis] != len(templates):
            raise ValueError(
                f"'{place.label}' is a lazy stack of {len(templates)} in `like`, which does not "
                f"fit batch size {list(batch_size)}. Pass like.contiguous() instead."
            )
        # A tuple holds this stack's members, unless they are alike and stacks themselves.
        as_one = isinstance(value, Mapping) or (
            isinstance(templates[0], LazyStackedTensorDict) and Unpacker().members(like)[1]
        )
        if not as_one:
            _check_length(len(value), len(templates), place)
        members = []
        for i, template in enumerate(templates):
            # Members may differ in batch size too, and the stack's then holds -1.
            rest = batch_size[:axis] + batch_size[axis + 1 :]
            size = tuple(template.batch_size) if batch_size == like.batch_size else rest
            if as_one:
                picks = (*place.picks, Pick(axis, i, len(templates)))
                item, inner = value, Place(place.name, size, template.ndim, picks)
            else:
                picks = _without_axis(place.picks, axis)
                item, inner = value[i], Place(join(place.name, i), size, template.ndim, picks)
            members.append(self.pack(item, template, inner))
        stack = LazyStackedTensorDict(*members, stack_dim=axis, stack_dim_name=like._td_dim_name)
        return stack.lock_() if like.is_locked else stack

    def _nested_tensor(self, value: Any, like: Any, place: Place) -> torch.Tensor:
        def part(key: Any, template: torch.Tensor) -> torch.Tensor:
            return self._leaf(value[key], template, Place(join(place.name, key), None))

        if like.layout is not torch.jagged:
            rows = [part(i, like) for i in range(len(value))]
            return torch.nested.as_nested_tensor(rows)
        if not isinstance(value, Mapping) or not {"values", "offsets"} <= value.keys():
            raise ValueError(f"'{place.label}' is jagged in `like`: it needs values and offsets")
        index: dict[str, Any] = {}
        for key, old in (("offsets", like.offsets()), ("lengths", like.lengths())):
            if key in value:
                new = part(key, like.offsets())
                # torch compares ragged sizes by the identity of these tensors.
                same = old is not None and old.device == new.device and torch.equal(old, new)
                index[key] = old if same else new
        values = part("values", like)
        return torch.nested.nested_tensor_from_jagged(values, **index, jagged_dim=like._ragged_idx)


def _rewrap(tensordict: TensorDict, like: TensorDictBase) -> TensorDictBase:
    """Restore the classes that wrap a TensorDict. Views and file-backed kinds stay plain."""
    if isinstance(like, TypedTensorDict):
        return type(like).from_tensordict(tensordict)
    if isinstance(like, TensorDictParams):
        return TensorDictParams(tensordict.unlock_(), lock=like.is_locked)
    return tensordict


def _non_tensor(like: Any, place: Place) -> Any:
    batch_size = place.batch_size_of(like)
    if batch_size == like.batch_size:
        return like.copy()
    if isinstance(like, LazyStackedTensorDict):
        raise ValueError(
            f"'{place.name}' holds one object per sample in `like`, which does not fit batch size "
            f"{list(batch_size)}. Exclude it from `like`."
        )
    return type(like)(data=like.data, batch_size=batch_size)


def _aligned(names: list[str | None], ndim: int) -> list[str | None] | None:
    """The last `ndim` names: axes come and go at the front."""
    return ([None] * ndim + names)[len(names) :] if any(names) else None


def _picked(stacked: torch.Tensor, place: Place) -> torch.Tensor:
    tensor = stacked
    for axis, member, members in place.picks:
        if tensor.shape[axis : axis + 1] != (members,):
            raise ValueError(
                f"'{place.name}' has shape {list(stacked.shape)}, which does not fit a lazy stack "
                f"of {members} in `like`"
            )
        tensor = tensor.select(axis, member)
    return tensor


def _without_axis(picks: tuple[Pick, ...], absent: int) -> tuple[Pick, ...]:
    """Renumber `picks` for tensors that lack the axis which is `absent` after the last pick."""
    result: list[Pick] = []
    for pick in reversed(picks):
        result.insert(0, pick._replace(axis=pick.axis - (absent < pick.axis)))
        absent += absent >= pick.axis
    return tuple(result)


def _check_batch_size(entries: dict[str, Any], batch_size: tuple[int, ...], name: str) -> None:
    for key, entry in entries.items():
        if not isinstance(entry, UnbatchedTensor) and entry.shape[: len(batch_size)] != batch_size:
            raise ValueError(
                f"'{join(name, key)}' has shape {list(entry.shape)}, which does not start with the "
                f"batch size {list(batch_size)}. Pass the batch's own as `batch_size`."
            ) from None


def _check_length(length: int, expected: int, place: Place) -> None:
    if length != expected:
        raise ValueError(f"'{place.label}' has {length} members, but {expected} in `like`")
