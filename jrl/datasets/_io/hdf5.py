"""HDF5 files, with sizes checked first and no way out of the file."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jrl._common.extras import require
from jrl.batch import Shape
from jrl.datasets._errors import DatasetError, blame
from jrl.datasets._io.files import check_claim, head, reserve
from jrl.datasets._io.on_disk import OnDisk, by_piece, is_large
from jrl.datasets._io.source import Columns

SIGNATURE = b"\x89HDF\r\n\x1a\n"

_DEEPEST = 16


class Node:
    """A group or an array. It uses h5py's low-level calls, which cost half as much per array."""

    def __init__(self, name: str, handle: Any, file_size: int) -> None:
        self.name, self._handle, self._file_size = name, handle, file_size
        self._h5py = require("h5py", "datasets")
        self.is_group = isinstance(handle, self._h5py.h5g.GroupID)

    def names(self) -> list[str]:
        if not self.is_group:
            raise ValueError(f"'{self.name}' is not a group")
        return [name.decode() for name in self._handle]

    def child(self, name: str) -> "Node":
        """Open a member. A link can lead to another file, so it is not followed."""
        first, _, rest = name.partition("/")
        if rest:
            return self.child(first).child(rest)
        key = name.encode()
        if not self.is_group or not self._handle.links.exists(key):
            raise ValueError(f"'{self.name}' has no '{name}'")
        own = self._handle.links.get_info(key).type == self._h5py.h5l.TYPE_HARD
        handle = self._h5py.h5o.open(self._handle, key) if own else None
        path = f"{self.name}/{name}".removeprefix("/")
        if path.count("/") > _DEEPEST:
            raise ValueError(f"its groups are nested without end: '{path}'")
        return Node(path, handle, self._file_size)

    def walk(self) -> Iterator["Node"]:
        """Each member that is no group, at any depth."""
        for child in map(self.child, self.names()):
            yield from child.walk() if child.is_group else [child]

    def stored_shape(self) -> Shape | None:
        """None for a group or a link."""
        return getattr(self._handle, "shape", None)

    @property
    def dtype(self) -> np.dtype:
        return self._handle.dtype

    def shape(self) -> Shape:
        """That of an array whose values are inside the file."""
        if self._handle is None:
            raise ValueError(f"'{self.name}' is a link, which could lead outside the file")
        if (shape := self.stored_shape()) is None:
            raise ValueError(f"'{self.name}' is not an array")
        storage = self._handle.get_create_plist()
        if storage.get_external_count() or storage.get_layout() == self._h5py.h5d.VIRTUAL:
            raise ValueError(f"'{self.name}' keeps its values outside the file")
        return shape

    def read_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        """Rows of the array, one at a time: a selection of many costs HDF5 far more."""
        self.shape()
        array = self._h5py.Dataset(self._handle, readonly=True)
        return [array[row] for row in rows.tolist()]

    def read(self) -> Any:
        """The array, or a group's nested dict of them."""
        h5py, handle = self._h5py, self._handle
        if self.is_group:
            return {name: self.child(name).read() for name in self.names()}
        shape, dtype = self.shape(), self.dtype
        size = math.prod(shape) * dtype.itemsize
        if size > self._file_size:
            written = handle.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
            packed = written and handle.get_create_plist().get_nfilters() > 0
            check_claim(size, self._file_size, packed=packed, what=f"the header of '{self.name}'")
        reserve(size, f"The array '{self.name}' of shape {shape}")
        array = np.zeros(shape, dtype)
        if size:
            handle.read(h5py.h5s.ALL, h5py.h5s.ALL, array, h5py.h5t.py_create(dtype))
        return array


class Flat(Columns):
    """A file of columns. Given its `path`, it leaves images there."""

    def __init__(self, root: Node, path: Path | None = None) -> None:
        self._path = path
        self._nodes = {node.name: node for node in root.walk()}

    def names(self) -> list[str]:
        return list(self._nodes)

    def shape(self, name: str) -> Shape | None:
        return self._nodes[name].stored_shape()

    def read(self, name: str) -> Any:
        node = self._nodes[name]
        if self._path is not None and is_large(node.shape()[1:]):
            return on_disk(self._path, node, {node.name: node.shape()[0]}, name)
        return node.read()


def on_disk(path: Path, first: Node, lengths: dict[str, int], name: str) -> OnDisk:
    """The arrays of these names and lengths as one column, which opens the file for each batch."""
    read = functools.partial(_read_rows, path, [*lengths], np.array([*lengths.values()]))
    return OnDisk(read, (sum(lengths.values()), *first.shape()[1:]), first.dtype, path, name)


def _read_rows(path: Path, names: list[str], lengths: np.ndarray, rows: np.ndarray) -> np.ndarray:
    with open_hdf5(path) as root:
        pieces = (root.child(names[i]).read_rows(own) for i, own in by_piece(rows, lengths))
        return np.stack([row for piece in pieces for row in piece])


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Node]:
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
        yield Node("", root["/"].id, path.stat().st_size)
