"""Looking at files and folders: names in either case, failed downloads, JSON and memory maps."""

import contextlib
import json
import math
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jrl._common.files import format_bytes, require_memory
from jrl.batch import Shape
from jrl.datasets._errors import DatasetError, blame

# Deflate, which gzip, zip and HDF5 use, cannot pack more bytes than this into one.
DEFLATE_LIMIT = 1032
# How far below a folder to look, and in how many folders at most.
_DEPTH, _FOLDERS = 6, 5000


def reserve(size: int, what: str, advice: str = "") -> None:
    """Raise `MemoryError` unless this much is free. For small sizes, asking costs too much."""
    if size > 2**24:
        require_memory(size, what, advice)


def listing(folder: Path) -> dict[str, Path]:
    """A folder's entries by lower-case name, in natural order, without hidden ones."""
    entries = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    return {p.name.lower(): p for p in sorted(entries, key=lambda p: natural_order(p.name))}


def walk(top: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each readable folder from `top` down, with its subfolders. Clear those to skip them."""
    queue = [(top, 0)]
    for folder, depth in queue:
        if len(queue) > _FOLDERS:
            raise DatasetError(f"{top}: too many folders to search. Name the dataset's own.")
        with contextlib.suppress(PermissionError):
            inner = [path for path in listing(folder).values() if path.is_dir()]
            yield folder, inner
            queue += [(path, depth + 1) for path in inner if depth < _DEPTH]


def natural_order(name: object) -> list[Any]:
    """A sort key that puts `episode_2` before `episode_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def head(path: Path) -> bytes:
    """The first bytes of a file that should hold data, and is not what a failed download leaves."""
    if not path.is_file():
        raise DatasetError(f"{path}: the file is missing. The download may be incomplete.")
    with path.open("rb") as file:
        start = file.read(512)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise DatasetError(f"{path}: the file is empty. Download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise DatasetError(f"{path}: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        raise DatasetError(
            f"{path}: this is an HTML or XML page, not the data. "
            "The download probably met an error or a log-in page."
        )
    return start


def starts_with(path: Path, *signatures: bytes) -> bool:
    return path.is_file() and head(path).startswith(signatures)


def check_claim(claimed: int, held: int, *, packed: bool, what: str = "its header") -> None:
    """Refuse a size that `held` bytes cannot provide, before anything is allocated for it."""
    if claimed > held * (DEFLATE_LIMIT if packed else 1):
        raise ValueError(
            f"{what} claims {format_bytes(claimed)}, more than the file's {format_bytes(held)} "
            "can hold. The file is cut off or damaged."
        )


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object."""
    head(path)
    with blame(f"{path}: cut off, or not JSON in Unicode", RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise DatasetError(f"{path}: expected a JSON object, found {type(content).__name__}")
    return content


def whole_number(value: Any, name: str) -> int:
    """Check a count that was read from JSON."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"'{name}' is {value!r}; expected a whole number, 0 or more")
    return value


def as_shape(value: Any, name: str) -> Shape:
    """Check a shape that was read from JSON."""
    if not isinstance(value, list):
        raise ValueError(f"'{name}' is {value!r}; expected a list of sizes")
    return tuple(whole_number(size, name) for size in value)


def map_file(path: Path, dtype: np.dtype, shape: Shape, offset: int = 0) -> np.ndarray:
    """Map C-ordered values, read-only."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    check_claim(offset + size, path.stat().st_size, packed=False)
    return np.asarray(np.memmap(path, np.uint8, "r"))[offset:][:size].view(dtype).reshape(shape)


def by_reference(array: Any) -> Any:
    """Have a view from `map_file` pickled as its place in the file, for worker processes."""
    whole = array
    while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
        whole = whole.base
    if not isinstance(whole, np.memmap) or whole.mode != "r" or not array.size:
        return array
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _Reference(whole.filename, array.shape, array.dtype, offset, array.strides)


class _Reference:
    def __init__(self, *place: Any) -> None:
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _remap, self.place


def _remap(path: Path, shape: Shape, dtype: np.dtype, offset: int, strides: Shape) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)
