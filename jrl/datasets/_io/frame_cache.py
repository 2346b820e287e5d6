"""Gzipped frames, unpacked once into files that can be mapped.

An entry is a folder, `frames-v1/<fingerprint>/`, with

    frames.npy   the array, byte for byte as it was packed
    blank.npy    whether each frame is all zero
    source.txt   the file that it came from
"""

import contextlib
import gzip
import hashlib
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jrl._common.files import lock, publish, require_disk
from jrl.datasets._errors import DatasetError, blame
from jrl.datasets._io.files import check_claim, head
from jrl.datasets._io.npy import Header, map_npy, read_header, read_pieces

_VERSION = 1
_PIECE_BYTES = 2**20
# How much of each end of a file its fingerprint covers. The end holds gzip's sum of all the data.
_FINGERPRINT_BYTES = 2**20
# How far to unpack a file whose last bytes look wrong, before calling it cut off.
_PROBE_BYTES = 2**28


def default_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jrl"
    return Path(os.environ.get("JRL_CACHE") or base).expanduser()


@contextlib.contextmanager
def open_gzip(path: Path) -> Iterator[Any]:
    """Open a gzipped file, or one that a browser unpacked on the way and left its name."""
    opener: Any = gzip.open if _is_gzip(path) else open
    try:
        with blame(path, gzip.BadGzipFile, zlib.error), opener(path, "rb") as stream:
            yield stream
    except EOFError as error:
        raise DatasetError(f"{path}: the file is cut off. Download it again.") from error


def frames_header(source: Path) -> Header:
    """The checked header of frames, `[T, height, width]` or `[T, envs, height, width]`."""
    with open_gzip(source) as stream:
        header = read_header(stream)
        shape, dtype, fortran, _ = header
        if dtype != np.uint8 or len(shape) not in (3, 4) or fortran or not header.size:
            raise ValueError(f"expected uint8 frames in C order; got {dtype}{list(shape)}")
        check_claim(header.size, source.stat().st_size, packed=_is_gzip(source))
    return header


class Entry:
    """The place in the cache for one file of frames."""

    def __init__(self, source: Path, cache: Path) -> None:
        self.source = source
        self.header = frames_header(source)
        self.folder = cache / f"frames-v{_VERSION}" / _fingerprint(source)
        self.arrays = self._open()
        if self.arrays is None and _is_gzip(source):
            with open_gzip(source):
                _check_end(source, self.header)

    def fill(self, bar: tqdm, needed: int) -> None:
        """Unpack the source, or wait for the process that does. `needed` bytes must be free."""
        turn = self.folder.parent / ".locks" / f"{self.folder.name}.lock"
        turn.parent.mkdir(parents=True, exist_ok=True)
        # Where a file system has no locks, each process unpacks, and the first to finish wins.
        with lock(turn, wait=True):
            if self._open() is None:
                with publish(self.folder) as draft:  # This clears what a killed process left.
                    require_disk(draft, needed, "Unpacking the frames (see `cache`, `checkpoints`)")
                    draft.mkdir()
                    self._unpack(draft, bar)
            else:
                bar.update(self.header.size)
        self.arrays = self._open()

    def clear_older(self) -> None:
        """Remove what earlier contents of the source left, and this entry if it is damaged."""
        for note in self.folder.parent.glob("*/source.txt"):
            with contextlib.suppress(OSError):
                if note.parent == self.folder:
                    stale = self._open() is None
                else:
                    stale = note.read_bytes() == bytes(self.source.resolve())
                if stale:
                    shutil.rmtree(note.parent)

    def _open(self) -> tuple[np.ndarray, np.ndarray] | None:
        with contextlib.suppress(DatasetError, OSError):
            frames, blank = (map_npy(self.folder / name) for name in ("frames.npy", "blank.npy"))
            if frames.shape == self.header.shape and blank.shape == frames.shape[:-2]:
                return frames, blank
        return None

    def _unpack(self, folder: Path, bar: tqdm) -> None:
        shape = self.header.shape
        pixels, blank = math.prod(shape[-2:]), []
        with open_gzip(self.source) as stream, (folder / "frames.npy").open("wb") as file:
            file.write(stream.read(self.header.offset))
            for piece in read_pieces(stream, self.header.size, -(-_PIECE_BYTES // pixels) * pixels):
                file.write(piece)
                blank.append(np.frombuffer(piece, np.uint8).reshape(-1, pixels).max(1) == 0)
                bar.update(len(piece))
        np.save(folder / "blank.npy", np.concatenate(blank).reshape(shape[:-2]))
        (folder / "source.txt").write_bytes(bytes(self.source.resolve()))


def unpack(
    sources: list[Path], cache: Path | None, progress: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Map each file's frames and blank flags. All checks come before the first is unpacked."""
    cache = cache or default_folder()
    entries = [Entry(source, cache) for source in sources]
    if missing := [entry for entry in entries if entry.arrays is None]:
        for entry in missing:
            entry.clear_older()
        size = sum(entry.header.size for entry in missing)
        with tqdm(
            desc="Unpacking frames", total=size, unit="B", unit_scale=True, disable=not progress
        ) as bar:
            for entry in missing:
                entry.fill(bar, size)
                size -= entry.header.size
    for entry in entries:
        if entry.arrays is None:
            raise DatasetError(f"{entry.folder}: this entry of the cache is damaged. Remove it.")
    return [entry.arrays for entry in entries if entry.arrays]


def _is_gzip(path: Path) -> bool:
    return head(path).startswith(b"\x1f\x8b")


def _fingerprint(path: Path) -> str:
    """Name a file by its contents, so that moving it keeps its entry and changing it does not."""
    status = path.stat()
    digest = hashlib.sha256(str(status.st_size).encode())
    with path.open("rb") as file:
        digest.update(file.read(_FINGERPRINT_BYTES))
        file.seek(max(0, status.st_size - _FINGERPRINT_BYTES))
        digest.update(file.read())
    if status.st_size > 2 * _FINGERPRINT_BYTES:  # Not every byte was read.
        digest.update(str(status.st_mtime_ns).encode())
    return digest.hexdigest()[:32]


def _check_end(path: Path, header: Header) -> None:
    """Notice a cut-off download at once: gzip ends with the data's size, modulo 2³².

    A file of several gzip members ends with the size of the last, so it passes if the first ends.
    """
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") == (header.offset + header.size) % 2**32:
            return
        file.seek(0)
        member, size = zlib.decompressobj(zlib.MAX_WBITS | 16), 0
        while not member.eof:
            if size > _PROBE_BYTES or not (packed := file.read(2**12)):
                raise EOFError
            size += len(member.decompress(packed))
