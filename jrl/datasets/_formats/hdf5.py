"""HDF5 files, with sizes checked first and no way out of the file."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jrl._extras import require
from jrl._files import require_memory
from jrl.batch import Shape
from jrl.datasets._disk import check_claim, head
from jrl.datasets._errors import DatasetError, blame

SIGNATURE = b"\x89HDF\r\n\x1a\n"

# Asking the system for its free memory costs more than reading a small array.
_SMALL_BYTES = 2**24
_DEEPEST = 16


class _Link(NamedTuple):
    name: str


class File:
    """The arrays of an HDF5 file by path, such as `infos/qpos`, each read when asked for."""

    def __init__(self, path: Path, root: Any) -> None:
        self._h5py, self._size = require("h5py", "datasets"), path.stat().st_size
        self.root = root

    def children(self, group: Any) -> dict[str, Any]:
        """Open a group's members."""
        return {name: self.child(group, name) for name in group}

    def child(self, group: Any, name: str) -> Any:
        """Open a member. A link can lead to another file, so it is not followed."""
        if not isinstance(name, str) or not group.id.links.exists(name.encode()):
            raise ValueError(f"'{group.name}' has no {name!r}")
        if group.id.links.get_info(name.encode()).type != self._h5py.h5l.TYPE_HARD:
            return _Link(name)
        return group[name]

    def is_group(self, node: Any) -> bool:
        return isinstance(node, self._h5py.Group)

    def walk(self, group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Each member that is no group, at any depth, with its path."""
        if prefix.count("/") > _DEEPEST:
            raise ValueError(f"its groups are nested without end: '{prefix}'")
        for name, node in self.children(group).items():
            if self.is_group(node):
                yield from self.walk(node, f"{prefix}{name}/")
            else:
                yield prefix + name, node

    def read(self, node: Any) -> np.ndarray:
        if isinstance(node, _Link):
            raise ValueError(f"'{node.name}' is a link, which could lead outside the file")
        if not isinstance(node, self._h5py.Dataset) or node.shape is None:
            raise ValueError(f"'{node.name}' is not an array")
        if node.external or node.is_virtual:
            raise ValueError(f"'{node.name}' keeps its values outside the file")
        size = math.prod(node.shape) * node.dtype.itemsize
        if size > self._size:
            written = node.id.get_space_status() == self._h5py.h5d.SPACE_STATUS_ALLOCATED
            packed = written and node.id.get_create_plist().get_nfilters() > 0
            check_claim(size, self._size, packed=packed, what=f"the header of '{node.name}'")
        if size > _SMALL_BYTES:
            require_memory(size, f"'{node.name}' in {self.root.filename}")
        return np.asarray(node[()])


class Flat:
    """A file of columns, with the calls of an `.npz` archive."""

    def __init__(self, file: File) -> None:
        self._file, self._nodes = file, dict(file.walk(file.root))

    def names(self) -> list[str]:
        return list(self._nodes)

    def describe(self, name: str) -> tuple[Shape, np.dtype] | None:
        node = self._nodes[name]
        return None if getattr(node, "shape", None) is None else (node.shape, node.dtype)

    def read(self, name: str) -> np.ndarray:
        return self._file.read(self._nodes[name])


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[File]:
    """Open a file without locking it, which a read-only or network drive may not allow."""
    head(path)
    h5py = require("h5py", "datasets")
    try:
        root = h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            cause = "cut off" if "truncated" in str(error) else "damaged, or not HDF5"
            raise DatasetError(f"{path}: the file is {cause}: {error}") from error
        root = h5py.File(path, "r")  # This process has it open already, with a lock.
    with root, blame(path, OSError, KeyError, RuntimeError, TypeError):
        yield File(path, root)
