"""Gymnasium spaces as specs, and their values as flat lists of batched arrays."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from jrl import specs
from jrl.batch import Shape
from jrl.envs._host import cast
from jrl.specs import Box, Discrete, Spec


class _Leaf(NamedTuple):
    name: str
    path: tuple[Any, ...]
    spec: Box | Discrete
    declared: Box  # In the space's own dtype and numbering.
    start: np.ndarray | None
    rounds_outwards: bool  # Whether a bound lies outside the space, as where it is a single number.


class Codec:
    """Translates between the values of a space and the leaves of its spec, in pytree order.

    jrl's side has a leading env axis, JAX's dtypes, and discrete values that count from 0.
    """

    def __init__(self, space: spaces.Space, name: str) -> None:
        self.name = name
        self.leaves: list[_Leaf] = []
        self.spec = self._describe(space, name, ())
        self._structure = jax.tree.structure(self.spec)
        self._nested = isinstance(self.spec, dict | tuple)
        self._lone_choice = isinstance(space, spaces.Discrete) and not space.start

    def tree(self, leaves: Sequence[Any]) -> Any:
        """Nest leaves as the spec is."""
        return jax.tree.unflatten(self._structure, leaves) if self._nested else leaves[0]

    def stack(self, values: Sequence[Any], check: bool) -> list[np.ndarray]:
        """Copy one value from each env into batched leaves."""
        if check:
            for value in values:
                self._check(value, ())
        leaves = []
        for leaf in self.leaves:
            parts = [self._pick(leaf, value) for value in values] if leaf.path else values
            try:
                array = np.array(parts)
            except ValueError:
                shapes = [np.shape(part) for part in parts]
                raise ValueError(
                    f"'{leaf.name}' has shapes {shapes}; expected {leaf.spec.shape}"
                ) from None
            leaves.append(_admit(leaf, array))
        return leaves

    def read(self, batched: Any, num_envs: int, check: bool) -> list[np.ndarray]:
        """Copy a vector env's value into leaves."""
        if check:
            self._check(batched, (num_envs,))
        return [_admit(leaf, np.array(self._pick(leaf, batched))) for leaf in self.leaves]

    def write(self, leaves: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Copy leaves into the space's own dtypes and numbering."""
        return [_declared(*pair) for pair in zip(self.leaves, leaves, strict=True)]

    def unstack(self, leaves: Sequence[np.ndarray]) -> Iterable[Any]:
        """Give each env's value of the space. A lone discrete one is an int, the fastest to use."""
        if self._lone_choice:
            return leaves[0].tolist()
        if not self._nested:
            return _declared(self.leaves[0], leaves[0])
        return map(self.tree, zip(*self.write(leaves), strict=True))

    def _describe(self, space: spaces.Space, name: str, path: tuple[Any, ...]) -> Spec:
        if isinstance(space, spaces.Dict):
            return {k: self._describe(space[k], f"{name}.{k}", (*path, k)) for k in sorted(space)}
        if isinstance(space, spaces.Tuple):
            return tuple(self._describe(s, f"{name}.{i}", (*path, i)) for i, s in enumerate(space))
        start, dtype = getattr(space, "start", 0), np.dtype(space.dtype)
        if isinstance(space, spaces.Box):
            declared = Box(space.shape, dtype, space.low, space.high)
            spec = specs.narrowed(declared, inwards=self.name == "action")
        elif isinstance(space, spaces.Discrete):
            spec = Discrete(space.n)
        elif isinstance(space, spaces.MultiDiscrete):
            spec = Discrete(space.nvec)
        elif isinstance(space, spaces.MultiBinary):
            spec = Discrete(2, space.shape, dtype)
        else:
            raise TypeError(
                f"'{name}' has the space {space}, which is not an array of fixed shape. Use Box, "
                "Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, or wrap the env to drop it."
            )
        offset = np.asarray(start, np.int64) if np.any(start) else None
        if isinstance(spec, Discrete):
            declared = Box(spec.shape, dtype, spec.low + start, spec.high + start)
        wider = isinstance(spec, Box) and np.any(
            (spec.low < declared.low) | (spec.high > declared.high)
        )
        self.leaves.append(_Leaf(name, path, spec, declared, offset, bool(wider)))
        return spec

    def _pick(self, leaf: _Leaf, value: Any) -> Any:
        part = value
        try:
            for key in leaf.path:
                part = part[key]
        except (LookupError, TypeError):
            specs.entries(self.spec, value, self.name)  # Raises, naming the key.
            raise
        return part

    def _check(self, value: Any, batch_shape: Shape) -> None:
        entries = specs.entries(self.spec, value, self.name)
        for leaf, (name, spec, part) in zip(self.leaves, entries, strict=True):
            part = np.asarray(part)
            if isinstance(spec, Discrete) and part.dtype.kind in "iub":
                part = cast(part, leaf.declared.dtype, name)  # Gymnasium takes any integer here.
            specs.check(leaf.declared, part, batch_shape, name=name)


def _declared(leaf: _Leaf, array: np.ndarray) -> np.ndarray:
    array = (array if leaf.start is None else array + leaf.start).astype(leaf.declared.dtype)
    if leaf.rounds_outwards:
        return np.minimum(np.maximum(array, leaf.declared.low), leaf.declared.high)
    return array


def _admit(leaf: _Leaf, array: np.ndarray) -> np.ndarray:
    if array.shape[1:] != leaf.spec.shape:
        raise ValueError(f"'{leaf.name}' has shape {array.shape[1:]}; expected {leaf.spec.shape}")
    return cast(array if leaf.start is None else array - leaf.start, leaf.spec.dtype, leaf.name)
