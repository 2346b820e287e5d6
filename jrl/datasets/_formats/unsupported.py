"""What to tell someone whose data is whole, but of a kind that jrl does not read."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from jrl.datasets._io import hdf5, npy
from jrl.datasets._io.files import head, listing
from jrl.datasets._options import Options

_CONVERT = (
    "{}, which jrl does not read. Read it with {}, and pass a dict of arrays: load({{'observations"
    "': ..., 'actions': ..., 'rewards': ..., 'terminals': ..., 'timeouts': ...}})."
)
_UNPACK = "{}. Unpack it, and load what it holds."
_RLDS = _CONVERT.format("RLDS, or other TFRecord data", "TensorFlow Datasets")
_SPREADSHEET = "a spreadsheet. Save it as CSV, and load that with columns=."
_PICKLE = "a pickle, which jrl never loads"
_BY_CONTENT = {
    rb"\x1f\x8b": _UNPACK.format("compressed with gzip"),
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": _UNPACK.format("a compressed file"),
    rb"(?s).{257}ustar": _UNPACK.format("a tar archive"),
    rb"\xd0\xcf\x11\xe0": _SPREADSHEET,
    rb"\x80": _PICKLE,
    rb"\x93NUMPY": "a single NumPy array. A dataset needs observations.npy, actions.npy and "
    "terminals.npy in one folder, or in one .npz file.",
}
_BY_NAME = {
    r"\.(json|jsonl|ndjson)$": _CONVERT.format("JSON", "json or pandas"),
    r"\.mat$": _CONVERT.format("a MATLAB file", "SciPy"),
    r"\.(tfrecords?|array_record)(-\d+-of-\d+)?$": _RLDS,
    r"\.(bag|mcap|db3)$": _CONVERT.format("a ROS bag", "rosbags"),
}


def detect(path: Path, options: Options) -> bool:
    return describe(path) is not None


def read(path: Path, options: Options, stack: ExitStack) -> NoReturn:
    raise ValueError(f"this is {describe(path)}")


def describe(path: Path) -> str | None:
    """What a file or a folder is and how to load it, or None if it is unknown."""
    if path.is_dir():
        files = listing(path).keys()
        if {"dataset_info.json", "state.json"} <= files:
            return _CONVERT.format("a Hugging Face dataset", "datasets.load_from_disk")
        return _RLDS if {"dataset_info.json", "features.json"} <= files else None
    if (start := head(path)).startswith(hdf5.SIGNATURE):
        return None
    if start.startswith(b"PK\x03\x04"):
        names = {name.rpartition("/")[2] for name in npy.zip_members(path)}
        if names & {"workbook.xml", "content.xml"}:
            return _SPREADSHEET
        is_torch = "data.pkl" in names
        return f"from torch.save, and so {_PICKLE}" if is_torch else _UNPACK.format("a zip archive")
    found = [path.suffix.lower() == ".json" and describe(path.parent)]
    found += [kind for pattern, kind in _BY_NAME.items() if re.search(pattern, path.name.lower())]
    found += [kind for pattern, kind in _BY_CONTENT.items() if re.match(pattern, start)]
    return next((kind for kind in found if kind), None)
