"""The formats that `load` reads. A new one is a module here, and a row in `FORMATS`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jrl.datasets._columns.steps import Steps
from jrl.datasets._formats import (
    arrays,
    atari,
    lerobot,
    minari,
    robomimic,
    tables,
    tensordict,
    unsupported,
    zarr,
)
from jrl.datasets._io.source import Columns
from jrl.datasets._options import FOR_COLUMNS, Options


class Format(NamedTuple):
    """How to recognise a kind of file or folder, and how to read it.

    Attributes:
        read: Gives named `Columns`, whose roles and episodes `load` then finds, or finished
            `Steps`. Files that must stay open meanwhile go on the stack.
        options: Which it takes of `FOR_COLUMNS`, `split` and `checkpoints`.
        parts: A pattern for the paths inside its folder that stand for the whole dataset.
    """

    name: str
    detect: Callable[[Path, Options], bool]
    read: Callable[[Path, Options, contextlib.ExitStack], Columns | Steps]
    options: tuple[str, ...] = FOR_COLUMNS
    parts: str = ""


# The first that detects a path reads it.
FORMATS = (
    Format("Zarr", zarr.detect, zarr.read, parts=zarr.PARTS),
    Format("LeRobot", lerobot.detect, lerobot.read, parts=lerobot.PARTS),
    Format("Atari DQN Replay", atari.detect, atari.read, ("checkpoints",), atari.PARTS),
    Format("Minari", minari.detect, minari.read, (), minari.PARTS),
    Format("TensorDict", tensordict.detect, tensordict.read, parts=tensordict.PARTS),
    Format(".npy", arrays.detect_folder, arrays.read_folder, parts=arrays.PARTS),
    Format(".npz", arrays.detect_npz, arrays.read_npz),
    Format("Parquet", tables.detect_arrow, tables.read_arrow),
    Format("robomimic", robomimic.detect, robomimic.read, (*FOR_COLUMNS, "split")),
    Format("", unsupported.detect, unsupported.read),
    Format("HDF5", arrays.detect_hdf5, arrays.read_hdf5),
    Format("CSV", tables.detect_csv, tables.read_csv),
)
