"""Diffusion Policy's replay buffers: Zarr arrays in `data`, cut by `meta/episode_ends`."""

import contextlib
import functools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np

from jrl._common.extras import require
from jrl.batch import Shape
from jrl.datasets._columns import roles, values
from jrl.datasets._errors import blame
from jrl.datasets._io.files import reserve
from jrl.datasets._io.npy import zip_members
from jrl.datasets._io.on_disk import OnDisk, is_large
from jrl.datasets._io.source import Columns
from jrl.datasets._options import Options

PARTS = r"(data|meta)(/.*)?|\.z[a-z]+|zarr\.json"

_GROUP_FILES = (".zgroup", "zarr.json")
_ENDS = "meta/episode_ends"
_FAULTS = (OSError, KeyError, TypeError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error)


def detect(path: Path, options: Options) -> bool:
    return any((path / name).is_file() for name in _GROUP_FILES) or _root_in(path) is not None


def read(path: Path, options: Options, stack: contextlib.ExitStack) -> Columns:
    place = path, _root_in(path) or ""
    return _ReplayBuffer(place, stack.enter_context(_open_group(*place)), options.columns)


def _root_in(path: Path) -> str | None:
    """Where in a zip archive its store is: at the top, or in the folder that was zipped."""
    groups = [x.parent for x in map(PurePosixPath, zip_members(path)) if x.name in _GROUP_FILES]
    depth = min((len(group.parts) for group in groups), default=None)
    roots = sorted({"/".join(group.parts) for group in groups if len(group.parts) == depth})
    if len(roots) > 1:
        raise ValueError(f"it holds several Zarr stores, {roots}. Unpack it, and name one.")
    return roots[0] if roots else None


class _ReplayBuffer(Columns):
    """The arrays in `data`. All that have no other role make up the observation."""

    lengths_from = _ENDS

    def __init__(self, place: tuple[Path, str], group: Any, given: Mapping[str, Any]) -> None:
        if _ENDS not in group or "data" not in group:
            raise ValueError(
                f"this Zarr store lacks 'data' or '{_ENDS}', which a replay buffer has. Read it "
                "with zarr, and pass a dict of arrays."
            )
        self._place, self._group = place, group
        self._arrays = dict(sorted(_arrays_in(group["data"])))
        ends = values.scalars(_whole(group[_ENDS], _ENDS), _ENDS).astype(np.int64)
        self.lengths = np.diff(ends, prepend=0)
        if not len(ends) or (self.lengths < 0).any():
            raise ValueError(f"'{_ENDS}' is {ends[:8].tolist()}; expected increasing row numbers")
        found = {name: roles.conventional(name) for name in self._arrays}
        if "observation" not in (*found.values(), *given):
            taken = jax.tree.leaves([roles.resolve(x, self.names()) for x in given.values()])
            rest = [x for x in found if found[x] in (None, *roles.ORDERING) and x not in taken]
            rest = [x for x in rest if values.is_numeric(np.dtype(self._arrays[x].dtype))]
            tree: dict[str, Any] = {}
            for name in rest:
                if not (name.startswith("next_") and name[5:] in rest):
                    roles.put(tree, name.split("/"), name)
            self.roles = {"observation": tree if len(tree) > 1 else next(iter(tree), None)}

    def names(self) -> list[str]:
        return list(self._arrays)

    def shape(self, name: str) -> Shape:
        return self._arrays[name].shape

    def read(self, name: str) -> Any:
        array, key = self._arrays[name], f"data/{name}"
        if not is_large(array.shape[1:]):
            return _whole(array, key)
        _check_codecs(array, key)
        read = functools.partial(_read_rows, self._place, key)
        return OnDisk(read, array.shape, np.dtype(array.dtype), self._place[0], key)


@contextlib.contextmanager
def _open_group(path: Path, root: str) -> Iterator[Any]:
    """Open a folder, or the folder `root` of a zip archive, to read."""
    zarr = require("zarr", "zarr")
    with blame(path, *_FAULTS):
        kind = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
        with kind(path, read_only=True) as store:
            yield zarr.open_group(store, path=root, mode="r", use_consolidated=False)


def _arrays_in(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, member in group.members():
        if hasattr(member, "members"):
            yield from _arrays_in(member, f"{prefix}{name}/")
        else:
            yield prefix + name, member


def _check_codecs(array: Any, key: str) -> None:
    """A store chooses its own codecs, and one of those that Zarr knows is pickle."""
    codecs = (array.filters, array.compressors, array.serializer)
    if "pickle" in repr(codecs).lower():
        raise ValueError(f"'{key}' holds pickled objects, which jrl never loads")


def _whole(array: Any, key: str) -> np.ndarray:
    _check_codecs(array, key)
    reserve(math.prod(array.shape) * np.dtype(array.dtype).itemsize, f"The array '{key}'")
    return np.asarray(array[...])


def _read_rows(place: tuple[Path, str], key: str, rows: np.ndarray) -> np.ndarray:
    with _open_group(*place) as group:
        _check_codecs(array := group[key], key)
        return np.asarray(array.oindex[rows])
