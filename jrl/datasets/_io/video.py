"""Frames of an MP4 file, by their times."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jrl._common.extras import require
from jrl.datasets._errors import blame

# To reach a frame that is further ahead than this, seeking beats decoding those between.
_MOST_SKIPPED = 4


def count_frames(path: Path) -> int:
    with _open(path) as stream:
        return int(stream.frames)


def read_frames(path: Path, times: np.ndarray, fps: float, *, depth: bool) -> list[np.ndarray]:
    """Decode the frames at these ascending times, in seconds, as RGB or as codes of depth."""
    slack, images = 0.5 / fps, []
    with _open(path) as stream:
        stream.thread_count = 1  # Threads decode ahead, which a seek throws away.
        frame, frames = None, iter(list[Any]())
        for time in times.tolist():
            if frame is None or time - frame.time > _MOST_SKIPPED / fps:
                frame, frames = None, _decode_from(stream, int((time + slack) / stream.time_base))
            if frame is None or frame.time < time - slack:
                frame = next((x for x in frames if x.time >= time - slack), None)
            if frame is None or frame.time > time + slack:
                raise ValueError(f"the video has no frame at {time:.3f} s. It may be cut off.")
            pixels = frame.format
            if pixels.components[0].bits != 12 if depth else pixels.name.startswith("gray1"):
                kind = "12-bit depth" if depth else "colour"
                raise ValueError(f"its pixels are {pixels.name}, and its metadata says {kind}")
            images.append(frame.to_ndarray(format="gray12le" if depth else "rgb24"))
    return images


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    av = require("av", "video")
    # Of all that FFmpeg could take the file for, only this cannot refer to other files or hosts.
    with blame(path, av.FFmpegError, IndexError), av.open(str(path), format="mp4") as container:
        yield container.streams.video[0]


def _decode_from(stream: Any, timestamp: int) -> Iterator[Any]:
    """Decode from a keyframe that is shown no later than `timestamp`.

    FFmpeg seeks by the order of decoding. With open groups of pictures, it can land on a keyframe
    that is shown after the wanted frame, which then also needs the group before.
    """
    target, margin = timestamp, 1
    while True:
        stream.container.seek(max(target, 0), stream=stream)
        packets = stream.container.demux(stream)
        first = next(packets)
        if target <= 0 or (first.pts is not None and first.pts <= timestamp):
            break
        target, margin = (
            min(target, target if first.dts is None else first.dts) - margin,
            2 * margin,
        )
    return (frame for packet in itertools.chain([first], packets) for frame in packet.decode())
