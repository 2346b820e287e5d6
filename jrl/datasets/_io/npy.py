"""NumPy's `.npy` and `.npz` files, with sizes checked first and nothing unpickled."""

import contextlib
import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jrl.batch import Shape
from jrl.datasets._errors import blame
from jrl.datasets._io.files import check_claim, head, listing, map_file, reserve, starts_with
from jrl.datasets._io.source import Columns

_PIECE_BYTES = 2**22
_LONGEST_HEADER = 10_000


class Header(NamedTuple):
    """What a `.npy` stream says of itself. `size` and `offset` are the values', in bytes."""

    shape: Shape
    dtype: np.dtype
    fortran: bool
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(stream: Any) -> Header:
    """Read the start of a `.npy` stream."""
    formats = np.lib.format
    try:
        version = formats.read_magic(stream)
        old = version == (1, 0)
        prefix = stream.read(2 if old else 4)
        text = stream.read(min(int.from_bytes(prefix, "little"), _LONGEST_HEADER))
        read = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, fortran, dtype = read(io.BytesIO(prefix + text))
    except (ValueError, TypeError, SyntaxError, IndexError, tokenize.TokenError) as error:
        raise ValueError(f"it is cut off, or not a NumPy array: {error}") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which jrl never loads")
    if min(shape, default=0) < 0 or dtype.shape or not dtype.itemsize:
        raise ValueError(f"its header is damaged: shape {shape}, dtype {dtype}")
    return Header(shape, dtype, fortran, formats.MAGIC_LEN + len(prefix) + len(text))


def read_pieces(stream: Any, size: int, piece: int = _PIECE_BYTES) -> Iterator[bytes]:
    """Read `size` bytes a piece at a time, and then the end, where packed streams check a sum."""
    for start in range(0, size, piece):
        wanted = min(piece, size - start)
        data = stream.read(wanted)
        if len(data) < wanted:
            raise ValueError(
                f"it is cut off: its header claims {size:,} bytes, "
                f"but it ends after {start + len(data):,}"
            )
        yield data
    if stream.read(1):
        raise ValueError(f"it is damaged: it holds more than the {size:,} bytes in its header")


def read_packed(stream: Any, packed_size: int) -> np.ndarray:
    """Read a whole `.npy` stream that is being unpacked from `packed_size` bytes."""
    header = read_header(stream)
    check_claim(header.size, packed_size, packed=True)
    reserve(header.size, f"An array of shape {header.shape}")
    data, start = np.empty(header.size, np.uint8), 0
    for piece in read_pieces(stream, header.size):
        data[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
        start += len(piece)
    return data.view(header.dtype).reshape(header.shape, order="F" if header.fortran else "C")


def map_npy(path: Path) -> np.ndarray:
    """Map a `.npy` file, read-only."""
    head(path)
    with blame(path), path.open("rb") as file:
        shape, dtype, fortran, offset = read_header(file)
        if fortran:
            return map_file(path, dtype, shape[::-1], offset).T
        return map_file(path, dtype, shape, offset)


class Folder(Columns):
    """The `.npy` files of a folder. One that is not asked for is never opened."""

    def __init__(self, folder: Path) -> None:
        self._paths = {x[:-4]: path for x, path in listing(folder).items() if x.endswith(".npy")}

    def names(self) -> list[str]:
        return list(self._paths)

    def read(self, name: str) -> np.ndarray:
        return map_npy(self._paths[name])


class Archive(Columns):
    """The arrays of a `.npz` file, each read when asked for."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path, self._archive = path, archive
        self._members = {
            m.filename[:-4]: m for m in archive.infolist() if m.filename[-4:] == ".npy"
        }

    def names(self) -> list[str]:
        return list(self._members)

    def shape(self, name: str) -> Shape | None:
        with self._open(name) as stream, contextlib.suppress(ValueError):
            return read_header(stream).shape
        return None

    def read(self, name: str) -> np.ndarray:
        with self._open(name) as stream:
            held = min(self._members[name].compress_size, self._path.stat().st_size)
            return read_packed(stream, held)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        faults = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
        with (
            blame(f"{self._path}: '{name}'", *faults),
            self._archive.open(self._members[name]) as stream,
        ):
            yield stream


def open_zip(path: Path) -> zipfile.ZipFile:
    with blame(f"{path}: the archive is cut off or damaged", zipfile.BadZipFile, RuntimeError):
        return zipfile.ZipFile(path)


def zip_members(path: Path) -> list[str]:
    """The names of the files in a zip archive, and none for any other path."""
    if not starts_with(path, b"PK\x03\x04"):
        return []
    with open_zip(path) as archive:
        return archive.namelist()
