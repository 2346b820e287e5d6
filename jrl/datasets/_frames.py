"""Single frames that are served as stacks of four, on the last axis, oldest first."""

import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.datasets._disk import by_reference

STACK = 4

# Stacks are built a few at a time, so that the working arrays stay in the processor's cache.
_BLOCK_PIXELS = 100_000
# A thread pays for its start with this much to write. Memory, not arithmetic, limits more of them.
_THREAD_BYTES, _MOST_THREADS = 2**20, 4
_MARGIN = 64
_WORD = np.dtype("<u4")


class Frames:
    """Runs of uint8 frames, end to end and not copied. Row r stands for frames r - 3 to r."""

    dtype = np.dtype(np.uint8)

    def __init__(self, pieces: Sequence[np.ndarray]) -> None:
        self.pieces = [piece for piece in pieces if len(piece)]
        self.starts = np.cumsum([0, *map(len, self.pieces)])
        self.frame_shape = self.pieces[0].shape[1:]
        self.shape = (int(self.starts[-1]), *self.frame_shape, STACK)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Frames, ([by_reference(piece) for piece in self.pieces],)

    def single(self, rows: np.ndarray) -> np.ndarray:
        """The frames of these rows, unstacked."""
        frames = np.empty((len(rows), *self.frame_shape), self.dtype)
        for i, (piece, offset) in enumerate(self._locate(rows)):
            frames[i] = piece[offset]
        return frames

    def stacks(self, rows: np.ndarray, count: int) -> list[np.ndarray]:
        """The stacks at `rows`, `rows + 1`, ..., `rows + count - 1`, reading each frame once."""
        span, firsts = STACK + count - 1, rows.ravel() - (STACK - 1)
        runs = [
            piece[offset : offset + span]
            if offset + span <= len(piece)
            else self.single(first + np.arange(span))
            for first, (piece, offset) in zip(firsts, self._locate(firsts), strict=True)
        ]
        out = np.empty((count, len(runs), *self.shape[1:]), self.dtype)
        threads = min(_MOST_THREADS, os.cpu_count() or 1, len(runs), out[0].size // _THREAD_BYTES)
        if threads > 1:
            share = -(-len(runs) // threads)
            own, *others = (np.s_[i : i + share] for i in range(0, len(runs), share))
            with ThreadPoolExecutor(len(others)) as pool:
                jobs = [pool.submit(_interleave, runs[part], out[:, part]) for part in others]
                _interleave(runs[own], out[:, own])
            for job in jobs:
                job.result()
        elif runs:
            _interleave(runs, out)
        return list(out.reshape(count, *rows.shape, *self.shape[1:]))

    def _locate(self, rows: np.ndarray) -> list[tuple[np.ndarray, int]]:
        pieces = self.starts.searchsorted(rows, "right") - 1
        offsets = rows - self.starts[pieces]
        return [(self.pieces[p], o) for p, o in zip(pieces.tolist(), offsets.tolist(), strict=True)]


def _interleave(runs: list[np.ndarray], out: np.ndarray) -> None:
    """Move the frame axis of each run, `[3 + count, H, W]`, to the end: `[count, runs, H, W, 4]`.

    Doing so byte by byte is several times slower than this. Each frame is widened to 32-bit
    words, so that its bytes read f 0 0 0 f 0 0 0. Read from k bytes earlier, they are in lane k,
    and ORing four such frames gives a stack. The next stack moves each word down by a lane.
    """
    span, pixels = len(runs[0]), runs[0][0].size
    block = min(max(1, _BLOCK_PIXELS // pixels), len(runs))
    scratch = np.empty((span, _MARGIN + block * pixels * STACK), np.uint8)
    scratch[:, :_MARGIN] = 0
    wide = scratch[:, _MARGIN:].view(_WORD).reshape(span, block, *runs[0].shape[1:])
    for start in range(0, len(runs), block):
        for i, run in enumerate(runs[start : start + block]):
            wide[:, i] = run
        stacks = [stack[start : start + block].reshape(-1) for stack in out]
        lanes = [
            frame[_MARGIN - min(k, STACK - 1) :][: stacks[0].size]
            for k, frame in enumerate(scratch)
        ]
        np.bitwise_or(lanes[0], lanes[1], out=stacks[0])
        stacks[0] |= lanes[2]
        stacks[0] |= lanes[3]
        for before, stack, newest in zip(stacks, stacks[1:], lanes[STACK:], strict=False):
            np.right_shift(before.view(_WORD), 8, out=stack.view(_WORD))
            stack |= newest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceFrames:
    """`Frames` as one array, `[rows, height, width]`, stacked inside the compiled program."""

    frames: Any

    def stack(self, rows: jax.Array) -> jax.Array:
        ages = range(STACK - 1, -1, -1)
        return jnp.stack([self.frames.take(rows - age, axis=0, mode="clip") for age in ages], -1)
