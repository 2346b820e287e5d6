"""LeRobot's datasets, versions 2 and 3: Parquet for the numbers, and MP4 or images for cameras."""

import dataclasses
import functools
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jrl.batch import Shape
from jrl.datasets._errors import DatasetError, blame
from jrl.datasets._io import video
from jrl.datasets._io.arrow import ArrowTable
from jrl.datasets._io.files import head, natural_order, read_json
from jrl.datasets._io.on_disk import OnDisk
from jrl.datasets._options import Options

PARTS = r"(meta|data|videos)(/.*)?"

_INFO = "meta/info.json"
_FAULTS = (LookupError, TypeError, ArithmeticError, AttributeError)
_DEPTH_CODES = 2**12


def detect(path: Path, options: Options) -> bool:
    return (path / _INFO).is_file()


def read(path: Path, options: Options, stack: ExitStack) -> "_Features":
    return _Features(path)


class _Clip(NamedTuple):
    """An episode's part of a video file, in seconds. `stop` is None if it has the whole file."""

    path: Path
    start: float = 0.0
    stop: float | None = None


class _Features(ArrowTable):
    """The features, by their names in `meta/info.json`."""

    is_table = False
    lengths: np.ndarray
    lengths_from = "the episodes in meta"

    def __init__(self, folder: Path) -> None:
        self._folder, self._info = folder, read_json(folder / _INFO)
        with blame(f"{folder / _INFO}: not as LeRobot writes it", *_FAULTS):
            version, self._fps = str(self._info["codebase_version"]), float(self._info["fps"])
            if not 0 < self._fps < np.inf:
                raise ValueError(f"'fps' is {self._fps}")
            features = dict(self._info["features"])
            self._videos = [name for name in features if features[name]["dtype"] == "video"]
            self._cameras = {
                name: (feature.get("video_info") or {}) | (feature.get("info") or {})
                for name, feature in features.items()
            }
        if not version.startswith(("v2.", "v3.")):
            raise ValueError(f"this is LeRobot {version}, and jrl reads versions 2 and 3")
        with blame(f"{folder / 'meta'}: not as LeRobot writes it", *_FAULTS):
            self._episodes = (self._read_v2 if version < "v3" else self._read_v3)()
            self.lengths = np.array([episode["length"] for episode in self._episodes], int)
            paths = list(dict.fromkeys(episode["data"] for episode in self._episodes))
            numbers = [episode["episode_index"] for episode in self._episodes]
        if not paths:
            raise ValueError("it holds no episode")
        if version >= "v3":  # The listed files can be stale, and LeRobot itself reads them all.
            paths = sorted(folder.glob("data/*/[!.]*.parquet"), key=natural_order) or paths
        super().__init__(paths)
        if absent := [x for x in features if x.startswith("observation") and x not in self.names()]:
            raise ValueError(f"'{absent[0]}' is in {_INFO}, but it is no video and not in 'data'")
        if not np.array_equal(self._numbers("episode_index"), np.repeat(numbers, self.lengths)):
            raise ValueError(
                "the rows in 'data' are not those of the episodes that 'meta' lists. The download "
                "or the recording may be incomplete."
            )
        if "frame_index" in self.names():
            skips = np.diff(self._numbers("frame_index")) != 1
            if (skips := skips & (np.diff(np.repeat(numbers, self.lengths)) == 0)).any():
                raise ValueError(f"'frame_index' does not count on in row {skips.argmax() + 1:,}")
        # `next.done` marks where the recording stops, which is no true ending.
        self.roles = {"observation": "observation", "action": "action"}
        self.roles |= {"reward": "next.reward"} if "next.reward" in features else {}

    def names(self) -> list[str]:
        return [*dict.fromkeys(super().names() + self._videos)]

    def shape(self, name: str) -> Shape | None:
        return None if name in self._videos else super().shape(name)

    def read(self, name: str) -> Any:
        camera = self._cameras.get(name, {})
        is_depth = camera.get("is_depth_map") or camera.get("video.is_depth_map")
        if name in self._videos:
            return self._video(name, self._depths(name, camera) if is_depth else None)
        column = super().read(name)
        if is_depth and isinstance(column, OnDisk):
            scale = 1000 if camera.get("depth_unit") == "m" else 1
            read = functools.partial(_read_scaled, column.read, scale)
            return dataclasses.replace(column, read=read, stored_dtype=np.dtype(np.float32))
        # The writer stores a vector with one entry as a bare number.
        is_state = name.startswith("observation") and len(column.shape) == 1
        return column[:, None] if is_state else column

    def _numbers(self, name: str) -> np.ndarray:
        if name not in super().names():
            raise ValueError(f"'data' has no column '{name}'")
        return super().read(name).ravel()

    def _depths(self, name: str, camera: dict[str, Any]) -> np.ndarray:
        """The millimetres that each 12-bit code of a depth video stands for."""
        with blame(f"{self._folder / _INFO}: the depth scale of '{name}' is incomplete", *_FAULTS):
            near, far, shift = (camera[f"video.{x}"] for x in ("depth_min", "depth_max", "shift"))
            if not camera["video.use_log"]:
                return np.rint(1000 * np.linspace(near, far, _DEPTH_CODES)).astype(np.float32)
            metres = np.geomspace(near + shift, far + shift, _DEPTH_CODES) - shift
            return np.rint(1000 * metres).astype(np.float32)

    def _video(self, name: str, depths: np.ndarray | None) -> OnDisk:
        """An episode's row i is its frame i. Its timestamp may have drifted from that."""
        clips: list[_Clip] = [episode[name] for episode in self._episodes]
        firsts = np.cumsum(self.lengths) - self.lengths
        frames = np.arange(self.lengths.sum()) - np.repeat(firsts, self.lengths)
        has_drifted = np.abs(self._numbers("timestamp") * self._fps - frames) >= 0.5
        stops: dict[Path, float] = {}
        for number in np.argsort([clip.start for clip in clips], kind="stable").tolist():
            (path, start, stop), length = clips[number], self.lengths[number]
            if path not in stops:
                head(path)
            episode = f"episode {self._episodes[number]['episode_index']} of '{name}'"
            if start < stops.get(path, 0) - 0.5 / self._fps:
                raise DatasetError(f"{path}: 'meta' places {episode} on another episode's frames")
            stops[path] = start + length / self._fps
            drifted = has_drifted[firsts[number] :][:length].any()
            if stop is not None or drifted:
                count = video.count_frames(path) if stop is None else (stop - start) * self._fps
                if round(count) < length or (drifted and round(count) > length):
                    raise DatasetError(
                        f"{path}: {episode} has {round(count):,} frames for {length:,} rows, so "
                        "they cannot be paired. To leave the camera out, choose the 'observation' "
                        "in columns=."
                    )
        times = frames / self._fps + np.repeat([clip.start for clip in clips], self.lengths)
        paths = [clip.path for clip in clips]
        read = functools.partial(_read_video, paths, self.lengths, times, self._fps, depths)
        first = read(np.zeros(1, int))
        return OnDisk(read, (len(times), *first.shape[1:]), first.dtype, self._folder, name)

    def _read_v2(self) -> list[dict[str, Any]]:
        """An episode has files of its own."""
        head(path := self._folder / "meta/episodes.jsonl")
        episodes = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        for episode in episodes:
            number = episode["episode_index"]
            place = {"episode_index": number, "episode_chunk": number // self._info["chunks_size"]}
            episode["data"] = self._path("data_path", **place)
            for key in self._videos:
                episode[key] = _Clip(self._path("video_path", video_key=key, **place))
        if len(episodes) < self._info.get("total_episodes", 0):
            raise DatasetError(f"{path}: it lists fewer episodes than {_INFO} counts")
        return sorted(episodes, key=lambda episode: episode["episode_index"])

    def _read_v3(self) -> list[dict[str, Any]]:
        """Episodes share files, and a table says where each is."""
        paths = sorted((self._folder / "meta/episodes").glob("*/[!.]*.parquet"), key=natural_order)
        if not paths:
            raise DatasetError(f"{self._folder / 'meta/episodes'}: the files are missing")
        table = ArrowTable(paths)

        def files(template: str, prefix: str, **more: str) -> list[Path]:
            places = (table.read(f"{prefix}/{x}_index").tolist() for x in ("chunk", "file"))
            pairs = zip(*places, strict=True)
            return [self._path(template, chunk_index=c, file_index=f, **more) for c, f in pairs]

        columns = {key: table.read(key).tolist() for key in ("episode_index", "length")}
        columns["data"] = files("data_path", "data")
        for key in self._videos:
            times = (table.read(f"videos/{key}/{x}_timestamp").tolist() for x in ("from", "to"))
            columns[key] = map(_Clip, files("video_path", f"videos/{key}", video_key=key), *times)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _path(self, template: str, **place: Any) -> Path:
        path = Path(self._info[template].format(**place))
        if path.is_absolute() or ".." in path.parts:
            raise DatasetError(f"{self._folder / _INFO}: '{template}' leads outside the dataset")
        return self._folder / path


def _read_scaled(read: Callable, scale: int, rows: np.ndarray) -> np.ndarray:
    return read(rows).astype(np.float32) * scale


def _read_video(
    paths: list[Path],
    lengths: np.ndarray,
    times: np.ndarray,
    fps: float,
    depths: np.ndarray | None,
    rows: np.ndarray,
) -> np.ndarray:
    """Open each file once. `paths` and `lengths` are by episode, and `times` by row."""
    by_file: dict[Path, list[int]] = {}
    for row, episode in enumerate(np.cumsum(lengths).searchsorted(rows, "right").tolist()):
        by_file.setdefault(paths[episode], []).append(row)
    frames: dict[int, np.ndarray] = {}
    for path, places in by_file.items():
        places.sort(key=lambda place: times[rows[place]])
        found = video.read_frames(path, times[rows[places]], fps, depth=depths is not None)
        frames.update(zip(places, found, strict=True))
    images = np.stack([frames[place] for place in range(len(rows))])
    return images if depths is None else depths[images[..., None]]
