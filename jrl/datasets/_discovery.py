"""Finding the one dataset that a path stands for."""

import contextlib
import errno
import os
import re
from pathlib import Path

from jrl.datasets._columns import roles
from jrl.datasets._errors import DatasetError, blame
from jrl.datasets._formats import FORMATS, Format, arrays, atari, minari
from jrl.datasets._io.files import listing, walk
from jrl.datasets._io.source import Columns
from jrl.datasets._options import Options

_ARRAYS = (*arrays.HDF5_SUFFIXES, ".npz", ".zarr.zip")
_TABLES = (".csv", ".tsv", ".parquet")
_KNOWN = ", ".join(format.name for format in FORMATS if format.name)
# How many folders above a path its dataset's own may be.
_LEVELS = 4


def locate(source: str | os.PathLike[str], options: Options) -> tuple[Format, Path]:
    """Find the dataset that a path is a part of, is itself or, failing those, holds."""
    path = _existing(source)
    stands_alone = (
        path.name.lower().endswith((*_ARRAYS, ".csv"))
        and path.name.lower() not in minari.MAIN_FILES
    )
    for folder in () if stands_alone else reversed(path.parents[:_LEVELS]):
        # A nested TensorDict may have any name, and is known by its `meta.json`.
        inner = path / "meta.json" if (path / "meta.json").exists() else path
        part = inner.relative_to(folder).as_posix().lower()
        for format in (x for x in FORMATS if re.fullmatch(x.parts, part)):
            with contextlib.suppress(PermissionError):
                if format.detect(folder, options):
                    return format, folder
    if own := _format_of(path, options):
        return own, path
    if path.is_file():
        raise DatasetError(f"{path}: cut off, or in no format that jrl reads ({_KNOWN})")
    found = _below(path, options)
    if len(found) > 1:
        names = roles.some([str(place.relative_to(path)) for place in found])
        raise DatasetError(f"{path} holds several datasets. Name one: {names}")
    if not found:
        names = roles.some([entry.name for entry in listing(path).values()])
        raise DatasetError(f"{path}: found no dataset here, among {names}. jrl reads {_KNOWN}.")
    place, own = found.popitem()
    return (own, place) if own else locate(place, options)


def _existing(source: str | os.PathLike[str]) -> Path:
    name = os.fspath(source)
    if "atari-replay-datasets" in name and not Path(name).expanduser().exists():
        raise DatasetError(
            f"{name}: the public bucket of the Atari DQN Replay dataset has been closed since "
            "April 2025. Give the path of a local copy, or of your mirror mounted as a folder."
        )
    if re.match(r"\w\w+://", name):
        raise DatasetError(f"{name}: jrl downloads nothing. Fetch or mount it, and give that path.")
    places = [Path(name).expanduser()]
    if minari.DATASET_ID.fullmatch(name):
        places.append(minari.root() / name)
    for place in places:
        if place.exists():
            # Links are not followed: in a store such as Hugging Face's, only they have names.
            return Path(os.path.abspath(place))  # noqa: PTH100
    also = f", and no Minari dataset of that id in {minari.root()}" if len(places) > 1 else ""
    raise FileNotFoundError(errno.ENOENT, f"No such file or folder{also}", name)


def _format_of(path: Path, options: Options) -> Format | None:
    with blame(path):
        return next((format for format in FORMATS if format.detect(path, options)), None)


def _below(top: Path, options: Options) -> dict[Path, Format | None]:
    """The datasets inside a folder. Files that may be something else count only without those."""
    found: dict[Path, Format | None] = {}
    files: list[Path] = []
    for folder, inner in walk(top):
        if format := _format_of(folder, options):
            inner.clear()
            # The runs and checkpoints of one Atari game make one dataset.
            is_atari = format.read is atari.read
            found[max(atari.game_of(folder), top) if is_atari else folder] = format
        else:
            files += [path for path in listing(folder).values() if path.is_file()]
    loose = [path for path in files if path.name.lower().endswith(_ARRAYS)]
    tables = [path for path in files if path.name.lower().endswith(_TABLES)]
    found |= dict.fromkeys(path for path in loose if _is_dataset(path, options))
    return found or dict.fromkeys(loose + tables)


def _is_dataset(path: Path, options: Options) -> bool:
    """Whether a file has observations and actions, unlike a network's weights beside it."""
    if (format := _format_of(path, options)) is None:
        return True  # It is cut off, and may be the one that was meant.
    with blame(path), contextlib.ExitStack() as stack:
        columns = format.read(path, options, stack)
        if not isinstance(columns, Columns) or columns.lengths is not None:
            return True
        return arrays.has_roles(columns.names(), options)
