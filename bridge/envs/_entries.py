"""TorchRL's specs as flat lists of entries, each of which reads and writes its own tensor."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torchrl import data

from bridge.data._memory import as_numpy
from jrl import specs
from jrl.batch import Shape
from jrl.envs.adapters import Key, cast
from jrl.specs import Box, Discrete

RAW_REWARD = "raw_reward"
# What StepCounter, RewardSum, InitTracker and TrajCounter add. A policy is not meant to see it.
_BOOKKEEPING = ("step_count", "episode_reward", "is_init", "traj_count", RAW_REWARD)


class Member(NamedTuple):
    """A step of a path that picks one agent of a lazy stack. `axis` counts after the envs'."""

    axis: int
    number: int

    def __str__(self) -> str:
        return str(self.number)


Path = tuple[str | Member, ...]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One tensor of an env's TensorDicts. Shapes leave out the env's batch axes.

    Attributes:
        path: Where it is.
        group_shapes: The batch size of each TensorDict on the way there, below the root.
        declared: The tensor, as TorchRL's spec has it.
        torch_dtype: Its dtype in torch.
        spec: Its value in jrl.
        one_hot: The widths of the one-hot codes along its last axis, if it holds any.
    """

    path: Path
    group_shapes: tuple[Shape, ...]
    declared: Box
    torch_dtype: torch.dtype
    spec: Box | Discrete
    one_hot: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def key(self) -> tuple[str, ...]:
        """Its nested key, which the members of a lazy stack share."""
        return tuple(step for step in self.path if isinstance(step, str))

    def read(self, td: Any, batch: Shape, check: bool) -> np.ndarray:
        """Copy the value out of `td`, as `[N, ...]`."""
        for step in self.path:
            if isinstance(step, Member):
                td = td[(slice(None),) * (len(batch) + step.axis) + (step.number,)]
            elif (td := td.get(step, None)) is None:
                raise ValueError(f"'{self.name}' is missing; expected {self.declared}")
        if check and td.dtype != self.torch_dtype:
            raise ValueError(f"'{self.name}' has dtype {td.dtype}; expected {self.torch_dtype}")
        array = _numpy(td)
        if check:
            specs.check(self.declared, array, batch, name=self.name)
        elif array.shape != (shape := batch + self.declared.shape):
            raise ValueError(f"'{self.name}' has shape {array.shape}; expected {shape}")
        if self.one_hot:
            codes = np.split(array, np.cumsum(self.one_hot)[:-1], -1)
            array = np.stack([code.argmax(-1) for code in codes], -1)
        value = cast(array, self.spec.dtype, self.name)
        return (array.copy() if value is array else value).reshape(-1, *self.spec.shape)

    def write(self, td: Any, batch: Shape, value: np.ndarray) -> None:
        """Put a copy of `value`, `[N, ...]`, into `td`."""
        if self.one_hot:
            value = value.reshape(-1, len(self.one_hot))
            if ((value < 0) | (value >= self.one_hot)).any():
                raise ValueError(f"'{self.name}' holds {value.ravel()}; expected {self.spec}")
            codes = [value[:, i, None] == np.arange(n) for i, n in enumerate(self.one_hot)]
            value = np.concatenate(codes, -1)
        array = value.astype(self.declared.dtype).reshape(batch + self.declared.shape)
        if array.dtype.kind == "f" and array.dtype != self.spec.dtype:
            array = array.clip(self.declared.low, self.declared.high)  # Narrowing rounds bounds.
        self._put(td, 0, batch, torch.from_numpy(array).to(self.torch_dtype))

    def _put(self, td: Any, depth: int, batch: Shape, tensor: torch.Tensor) -> Any:
        step = self.path[depth]
        if isinstance(step, Member):
            axis = len(batch) + step.axis
            if not (isinstance(td, LazyStackedTensorDict) and td.stack_dim == axis):
                td = LazyStackedTensorDict(*td.unbind(axis), stack_dim=axis)
            td.tensordicts[step.number] = self._put(
                td.tensordicts[step.number], depth + 1, batch, tensor
            )
            return td
        if depth == len(self.path) - 1:
            return td.set(step, tensor)
        group = td.get(step, None)
        if group is None:
            group = TensorDict(batch_size=batch + self.group_shapes[depth], device=td.device)
        return td.set(step, self._put(group, depth + 1, batch, tensor))


class Tree:
    """Entries, nested as jrl shows them."""

    def __init__(self, found: list[Entry], unwrap: bool) -> None:
        tree = nest([entry.path for entry in found], found)
        while unwrap and isinstance(tree, dict) and len(tree) == 1:
            (tree,) = tree.values()
        self.entries, self.structure = jax.tree.flatten(tree)
        self.spec = jax.tree.unflatten(self.structure, [entry.spec for entry in self.entries])

    def read(self, td: Any, batch: Shape, check: bool) -> Any:
        """Copy the values out of `td`, each `[N, ...]`."""
        return jax.tree.unflatten(self.structure, [e.read(td, batch, check) for e in self.entries])


def as_path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def entries(spec: Any, ndim: int, path: Path = (), shapes: tuple[Shape, ...] = ()) -> list[Entry]:
    """List the tensors that a TorchRL spec describes. Its first `ndim` axes are the envs'."""
    name = ".".join(map(str, path))
    if isinstance(spec, data.Stacked | data.StackedComposite) and spec.dim < ndim:
        first, *others = (entries(part, ndim - 1, path, shapes) for part in spec.unbind(spec.dim))
        if any(other != first for other in others):
            raise ValueError(
                f"the envs of this batch have different specs for '{name or 'their data'}'. "
                "Convert each kind of env by itself."
            )
        return first
    if isinstance(spec, data.NonTensor):
        warnings.warn(f"'{name}' is not a tensor, so it is left out", stacklevel=2)
        return []
    if not isinstance(spec, data.Composite):
        # An empty tensor is TorchRL's stand-in for a key that this agent does not have.
        return [] if 0 in spec.shape else [_entry(spec, ndim, path, shapes, name)]
    shapes = (*shapes, tuple(spec.shape[ndim:])) if path else ()
    stacks = [spec] if isinstance(spec, data.StackedComposite) else spec.values()
    for stack in stacks:
        lazy = stack is spec or isinstance(stack, data.Stacked)
        if lazy and ndim <= stack.dim < spec.ndim:
            parts = {Member(stack.dim - ndim, i): s for i, s in enumerate(spec.unbind(stack.dim))}
            break
    else:
        parts = {key: part for key, part in spec.items() if part is not None}
    return [e for key, part in parts.items() for e in entries(part, ndim, (*path, key), shapes)]


def action_entries(spec: Any, ndim: int) -> list[Entry]:
    """`entries` whose bounds round inwards, so that an action within them is within TorchRL's."""
    return [
        dataclasses.replace(entry, spec=specs.narrowed(entry.declared, inwards=True))
        if isinstance(entry.spec, Box)
        else entry
        for entry in entries(spec, ndim)
    ]


def split_observed(
    found: list[Entry], keys: Sequence[Key] | None
) -> tuple[list[Entry], list[Entry]]:
    """Tell the entries that the policy sees from the others."""
    if keys is None:
        seen = [entry for entry in found if entry.path[-1] not in _BOOKKEEPING]
    else:
        seen = []
        for key in [keys] if isinstance(keys, str) else keys:
            prefix = as_path(key)
            under = [entry for entry in found if entry.key[: len(prefix)] == prefix]
            if not under:
                raise KeyError(
                    f"the env has no observation {key!r}: it has {[e.name for e in found]}"
                )
            seen += [entry for entry in under if entry not in seen]
    return seen, [entry for entry in found if entry not in seen]


def nest(paths: Sequence[Path], leaves: Sequence[Any]) -> Any:
    """Arrange leaves by their paths: keys as dicts, and a lazy stack's members as a tuple."""
    if list(paths) == [()]:
        return leaves[0]
    parts = {}
    for head in dict.fromkeys(path[0] for path in paths):
        below = [(p[1:], leaf) for p, leaf in zip(paths, leaves, strict=True) if p[0] == head]
        parts[head] = nest(*zip(*below, strict=True))
    members = {head.number: part for head, part in parts.items() if isinstance(head, Member)}
    if members and len(members) == len(parts):
        return tuple(members.get(i, {}) for i in range(max(members) + 1))
    return {str(head): part for head, part in parts.items()}


def _entry(spec: Any, ndim: int, path: Path, shapes: tuple[Shape, ...], name: str) -> Entry:
    shape, dtype = tuple(spec.shape[ndim:]), _numpy(torch.empty(0, dtype=spec.dtype)).dtype
    if -1 in shape:
        raise ValueError(f"'{name}' has shape {shape}; jrl needs sizes that do not vary")

    def per_env(tensor: torch.Tensor) -> np.ndarray:
        return _numpy(tensor.expand(spec.shape)).reshape(-1, *shape)

    if isinstance(spec, data.OneHot):
        several = isinstance(spec, data.MultiOneHot)
        widths = tuple(map(int, spec.nvec)) if several else shape[-1:]
        value = Discrete(widths, (*shape[:-1], len(widths))) if several else None
        value = value or Discrete(widths[0], shape[:-1])
        return Entry(path, shapes, Box(shape, dtype, 0, 1), spec.dtype, value, widths)
    if isinstance(spec, data.Categorical):
        n = per_env(spec.nvec).max(0) if isinstance(spec, data.MultiCategorical) else spec.space.n
        value = Discrete(n, shape, dtype if dtype in (bool, np.int8) else np.int32)
        return Entry(path, shapes, Box(shape, dtype, 0, value.high), spec.dtype, value)
    if isinstance(spec, data.Bounded):
        box = Box(shape, dtype, per_env(spec.space.low).min(0), per_env(spec.space.high).max(0))
    elif isinstance(spec, data.Unbounded):
        box = Box(shape, dtype)
    else:
        raise TypeError(f"'{name}' has a {type(spec).__name__} spec, which jrl cannot describe")
    return Entry(path, shapes, box, spec.dtype, specs.narrowed(box))


def _numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return as_numpy(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
