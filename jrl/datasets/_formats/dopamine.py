"""The files of Dopamine's replay checkpoints, under each of the names that they have on disk."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jrl.batch import get
from jrl.datasets._columns import values
from jrl.datasets._errors import DatasetError, blame
from jrl.datasets._formats import tensordict
from jrl.datasets._io import frame_cache
from jrl.datasets._io.files import listing, natural_order
from jrl.datasets._io.npy import read_packed
from jrl.datasets._options import Options

_COLUMNS = ("observation", "action", "reward", "terminal")
# Dopamine's `$store$_action_ckpt.7.gz`, SGI's `action_7.gz` and d4rl-atari's `7/action.gz`.
_NAME = re.compile(
    r"(?:[$_]store[$_]_)?(observation|action|reward|terminal|add_count|invalid_range)"
    r"(?:_ckpt\.(\d+)|_(\d+))?\.gz"
)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One checkpoint: its gzipped columns, or none if `folder` is TorchRL's unpacked copy."""

    folder: Path
    run: Path
    number: int
    files: Mapping[str, Path]

    @property
    def game(self) -> Path:
        run = self.run.parent if self.run.name.lower() == "replay_logs" else self.run
        return run.parent if run.name.isdecimal() else run


@dataclasses.dataclass
class Rows:
    """Rows of a checkpoint. `blank` frames are all zero, and `invalid` is `invalid_range`."""

    frames: np.ndarray
    blank: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    invalid: np.ndarray

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: slice | tuple[slice, int]) -> "Rows":
        return Rows(*(column[index] for column in vars(self).values()))


def is_column(path: Path) -> bool:
    """Whether a file's name is that of a checkpoint's."""
    return bool(_NAME.fullmatch(name := path.name.lower()) or re.search(r"_ckpt\.\d+\.gz$", name))


def find(folder: Path) -> list[Checkpoint]:
    """The checkpoints in one folder. Other files, pickled ones among them, are never opened."""
    files = listing(folder)
    own_number = int(folder.name) if folder.name.isdecimal() else None
    if {"add_count.memmap", "data", tensordict.NODE} <= files.keys():
        return [Checkpoint(folder, folder.parent, own_number or 0, {})]
    found: dict[tuple[Path, int], dict[str, Path]] = {}
    for name, path in files.items():
        if match := _NAME.fullmatch(name):
            if number := match[2] or match[3]:
                place = (folder, int(number))
            else:
                place = (folder, 0) if own_number is None else (folder.parent, own_number)
            found.setdefault(place, {})[match[1]] = path
    return [Checkpoint(folder, run, number, columns) for (run, number), columns in found.items()]


def read(sets: list[Checkpoint], options: Options) -> list[tuple[Checkpoint, Rows, int | None]]:
    """Each chosen checkpoint in order, with its rows as stored and its `add_count`, if any."""
    if options.checkpoints is not None:
        numbers = sorted({s.number for s in sets})
        if not options.checkpoints or not set(options.checkpoints) <= set(numbers):
            raise ValueError(f"it has the checkpoints {numbers}, not {list(options.checkpoints)}")
        sets = [s for s in sets if s.number in options.checkpoints]
    sets = sorted(sets, key=lambda s: (natural_order(s.run), s.number))
    small = [_small_columns(s) for s in sets]
    packed = [s.files["observation"] for s in sets if s.files]
    unpacked = iter(frame_cache.unpack(packed, options.cache, options.progress))
    checkpoints = []
    for files, (columns, add_count) in zip(sets, small, strict=True):
        frames, blank = next(unpacked) if files.files else _torchrl_frames(files, columns)
        checkpoints.append((files, Rows(frames, blank, **columns), add_count))
    return checkpoints


def _small_columns(files: Checkpoint) -> tuple[dict[str, np.ndarray], int | None]:
    """Read and check all but the frames, so that a fault shows before the long unpacking."""
    place = f"{files.folder}: checkpoint {files.number}"
    if files.files:
        if missing := [name for name in _COLUMNS if name not in files.files]:
            raise DatasetError(f"{place}: the files of {', '.join(missing)} are missing")
        shape = frame_cache.frames_header(files.files["observation"]).shape[:-2]
        stored = {}
        for name in files.files.keys() - {"observation"}:
            with frame_cache.open_gzip(files.files[name]) as stream:
                stored[name] = read_packed(stream, files.files[name].stat().st_size)
    else:
        keys = {"action": "data.action", "reward": "data.next.reward", "add_count": "add_count"}
        keys["terminal"] = "data.next.terminated"
        with blame(place, KeyError, AttributeError):
            tree = tensordict.read_tree(files.folder)[0]
            stored = {name: get(tree, key) for name, key in keys.items()}
            stored |= {name: tree[name] for name in tree.keys() & {"invalid_range"}}
            shape = (get(tree, "data.observation").shape[0] - 1,)

    columns, add_count = {"invalid": np.zeros(shape, bool)}, None
    for name, column in stored.items():
        with blame(files.files.get(name, place)):
            column = values.native(column, name)
            if name == "add_count":
                if column.size != 1 or not column.item() >= 0:
                    raise ValueError(f"expected one count; got {column}")
                add_count = int(column.item())
            elif name == "invalid_range":
                columns["invalid"][np.isin(np.arange(shape[0]), column)] = True
            elif column.shape in (shape, (*shape, 1)):
                columns[name] = column.reshape(shape)
            else:
                raise ValueError(
                    f"the columns differ in length: '{name}' has shape {column.shape}, "
                    f"but there are {shape} frames"
                )
    if "reward" in files.files:
        with blame(files.files["reward"]):  # Rows that were never written hold anything.
            written = columns["reward"][: -1 if add_count is None else add_count]
            values.scalars(written.ravel(), "reward")
    return columns, add_count


def _torchrl_frames(
    files: Checkpoint, columns: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """TorchRL unpacks only the published data, where the blank frames are those after an end."""
    frames = get(tensordict.read_tree(files.folder)[0], "data.observation")[:-1]
    ends = columns["terminal"] != 0
    return frames, np.roll(ends, 1) | np.roll(ends, 2) | np.roll(ends, 3)
