"""Checks for room in memory and on disk, and writes that a crash cannot leave half done."""

import contextlib
import errno
import glob
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_SCRATCH = ".jrl-scratch"


def format_bytes(count: float) -> str:
    """Spell a size for a message.

    Examples:
        >>> format_bytes(7_056_000_000)
        '7.06 GB'
    """
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def free_memory() -> int | None:
    """The bytes of RAM that this process can still take, or None if the system does not say."""
    bounds = [
        _number("/proc/meminfo", r"MemAvailable:\s*(\d+) kB", scale=1024),
        _cgroup_room("/sys/fs/cgroup", "memory.max", "anon"),
        _cgroup_room("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
        _room_under_limit("address space", "VmSize"),
        _room_under_limit("data size", "VmData"),
    ]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((bound for bound in bounds if bound is not None), default=None)


def require_memory(count: int, what: str, advice: str = "") -> None:
    """Raise `MemoryError` unless `count` bytes of RAM are free. `what` opens the message."""
    free = free_memory()
    if free is not None and count > free:
        raise MemoryError(
            f"{what} needs {format_bytes(count)} of memory, "
            f"but only {format_bytes(free)} is free. {advice}".strip()
        )


def require_disk(path: Path, count: int, what: str) -> None:
    """Raise `OSError` unless `count` bytes are free at `path`, which need not exist yet."""
    path = path.absolute()
    free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
    if count > free:
        raise OSError(
            errno.ENOSPC,
            f"{what} needs {format_bytes(count)} of disk, but only {format_bytes(free)} is free",
            str(path),
        )


@contextlib.contextmanager
def publish(path: Path) -> Iterator[Path]:
    """Yield a place at which to make a file or a folder, and move it to `path` once it is whole.

    If the body raises or the process dies, `path` stays as it was, and the next call for the same
    `path` clears what was left behind. A file replaces an earlier file. A folder never replaces one
    that has contents: of two processes that build the same folder, the first to finish wins.

    Examples:
        >>> path = Path(tempfile.mkdtemp()) / "note.txt"
        >>> with publish(path) as draft:
        ...     _ = draft.write_text("whole")
        ...     path.exists()
        False
        >>> path.read_text()
        'whole'
        >>> shutil.rmtree(path.parent)
    """
    with scratch(path.parent, f".{path.name}.") as staging:
        draft = staging / path.name
        yield draft
        for part in (*draft.rglob("*"), draft):
            _sync(part)
        try:
            draft.replace(path)
        except OSError:
            if not (draft.is_dir() and path.is_dir() and any(path.iterdir())):
                raise
        _sync(path.parent)


@contextlib.contextmanager
def scratch(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a private folder, and remove it afterwards, along with any that dead processes left."""
    parent.mkdir(parents=True, exist_ok=True)
    # A live owner holds the lock of its folder, and has taken it before it makes `contents`.
    for other in parent.glob(f"{glob.escape(prefix)}*{_SCRATCH}/contents"):
        with lock(other.with_name("lock"), wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(other.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(_SCRATCH, prefix, parent.absolute()))
    try:
        with lock(folder / "lock", wait=False):
            (folder / "contents").mkdir()
            yield folder / "contents"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def lock(file: Path, *, wait: bool) -> Iterator[bool]:
    """Hold a lock until exit or death. Yields False if it is taken, or if there are no locks."""
    with contextlib.ExitStack() as stack:
        held = filelock.FileLock(file, blocking=wait, thread_local=False)
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(held)
        yield held.is_locked


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a ZIP file as jrl writes them: uncompressed, so it cannot unpack to more than it is."""
    with zipfile.ZipFile(path) as archive:
        unpacked, size = sum(x.file_size for x in archive.infolist()), path.stat().st_size
        if unpacked > size:
            raise ValueError(f"its {format_bytes(size)} would unpack to {format_bytes(unpacked)}")
        yield archive


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync.
            raise
    finally:
        os.close(descriptor)


def _cgroup_room(folder: str, limit_file: str, used_key: str) -> int | None:
    """A container's limit less its anonymous memory: the page cache gives way when asked."""
    limit = _number(f"{folder}/{limit_file}", r"^(\d+)")
    used = _number(f"{folder}/memory.stat", rf"^{used_key} (\d+)")
    return None if limit is None else limit - (used or 0)


def _room_under_limit(resource: str, used_key: str) -> int | None:
    """What a `ulimit` leaves."""
    limit = _number("/proc/self/limits", rf"^Max {resource} +(\d+)")
    used = _number("/proc/self/status", rf"^{used_key}:\s*(\d+) kB", scale=1024)
    return None if limit is None else max(limit - (used or 0), 0)


def _number(file: str, pattern: str, scale: int = 1) -> int | None:
    try:
        found = re.search(pattern, Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) * scale if found else None
