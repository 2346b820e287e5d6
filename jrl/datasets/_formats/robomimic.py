"""The HDF5 files of robomimic and Isaac Lab: a group `data/demo_N` for each episode."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jrl.batch import Shape
from jrl.datasets._columns import roles
from jrl.datasets._io import hdf5
from jrl.datasets._io.files import natural_order, reserve, starts_with
from jrl.datasets._io.on_disk import is_large
from jrl.datasets._io.source import Columns
from jrl.datasets._options import Options

_DEMO = re.compile(r"demo_\d+")


def detect(path: Path, options: Options) -> bool:
    if not starts_with(path, hdf5.SIGNATURE):
        return False
    with hdf5.open_hdf5(path) as root:
        has_data = "data" in root.names() and root.child("data").is_group
        return has_data and any(map(_DEMO.fullmatch, root.child("data").names()))


def read(path: Path, options: Options, stack: ExitStack) -> Columns:
    return _Demos(path, stack.enter_context(hdf5.open_hdf5(path)), options)


class _Demos(Columns):
    """The arrays of all demos end to end, by their names within a demo, such as `obs/object`."""

    lengths: np.ndarray
    lengths_from = "the demos"

    def __init__(self, path: Path, root: hdf5.Node, options: Options) -> None:
        self._path, self._data = path, root.child("data")
        demos = [name for name in self._data.names() if _DEMO.fullmatch(name)]
        demos = demos if options.split is None else _members(root, options.split, demos)
        self._demos = sorted(demos, key=natural_order)
        first = self._data.child(self._demos[0])
        self._columns = {node.name[len(first.name) + 1 :]: node for node in first.walk()}
        found = set(map(roles.conventional, self._columns)) | options.columns.keys()
        # A file as it was recorded has only the simulator's states.
        defaults = {} if "observation" in found else {"observation": "states"}
        is_solved = "dones" in self._columns and not options.columns.keys() & set(roles.FLAGS)
        self.roles = defaults | ({"terminated": "dones"} if is_solved else {})
        chosen, _ = roles.assign(self.names(), {**self.roles, **options.columns})
        action = jax.tree.leaves(chosen["action"])[0]
        self.lengths = np.array([(*node.shape(), 0)[0] for node in self._each(action)])

    def names(self) -> list[str]:
        return list(self._columns)

    def shape(self, name: str) -> Shape | None:
        try:
            return sum(x.shape()[0] for x in self._checked(name)), *self._columns[name].shape()[1:]
        except ValueError:
            return None

    def read(self, name: str) -> Any:
        first, row_shape = self._columns[name], self._columns[name].shape()[1:]
        if is_large(row_shape):
            pairs = zip(self._checked(name), self.lengths.tolist(), strict=True)
            return hdf5.on_disk(self._path, first, {node.name: n for node, n in pairs}, name)
        size = self.lengths.sum() * np.prod(row_shape) * first.dtype.itemsize
        reserve(int(size), f"The column '{name}'")
        return np.concatenate([node.read() for node in self._checked(name)])

    def _each(self, name: str) -> Iterator[hdf5.Node]:
        """One demo's array after another, since HDF5 takes much memory for each that is open."""
        return (self._data.child(f"{demo}/{name}") for demo in self._demos)

    def _checked(self, name: str) -> Iterator[hdf5.Node]:
        row_shape = self._columns[name].shape()[1:]
        for node, length in zip(self._each(name), self.lengths.tolist(), strict=True):
            if node.shape() != (expected := (length, *row_shape)):
                raise ValueError(f"'{node.name}' has shape {node.shape()}; expected {expected}")
            yield node


def _members(root: hdf5.Node, split: str, demos: list[str]) -> list[str]:
    splits = root.child("mask").names() if "mask" in root.names() else []
    if split not in splits:
        raise ValueError(f"it has no split '{split}', only {splits}")
    listed = root.child(f"mask/{split}").read().ravel().tolist()
    members = {x.decode() if isinstance(x, bytes) else str(x) for x in listed}
    if missing := sorted(members - set(demos)):
        raise ValueError(f"the split '{split}' lists '{missing[0]}', which is not in the file")
    if not members:
        raise ValueError(f"the split '{split}' is empty")
    return list(members)
