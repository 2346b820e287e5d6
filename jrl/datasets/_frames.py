"""Single frames that are served as stacks of four, on the last axis, oldest first."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.datasets._disk import by_reference

STACK = 4

# Stacks are built a few at a time, so that the working arrays stay in the processor's cache.
_BLOCK_PIXELS = 16_000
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
        """The stacks at `rows`, `rows + 1`, ..., `rows + count - 1`, reading each frame once.

        A pixel's four bytes are one little-endian word, f₀ | f₁ << 8 | f₂ << 16 | f₃ << 24, and
        the next stack's is word >> 8 | f₄ << 24. Whole-word operations are several times faster
        than moving the frame axis byte by byte.
        """
        span, firsts = STACK + count - 1, rows.ravel() - (STACK - 1)
        words = np.empty((count, len(firsts), *self.frame_shape), _WORD)
        block = max(1, _BLOCK_PIXELS // self.pieces[0][0].size)
        scratch = np.empty((span, block, *self.frame_shape), _WORD)
        shifts = np.minimum(8 * np.arange(1, span), 24).astype(_WORD)
        runs = [
            piece[offset : offset + span]
            if offset + span <= len(piece)
            else self.single(first + np.arange(span))
            for first, (piece, offset) in zip(firsts, self._locate(firsts), strict=True)
        ]
        for start in range(0, len(runs), block):
            out = words[:, start : start + block]
            wide = scratch[:, : out.shape[1]]
            for i, run in enumerate(runs[start : start + block]):
                wide[:, i] = run
            for frame, shift in zip(wide[1:], shifts, strict=True):
                frame <<= shift
            wide[0] |= wide[1]
            wide[0] |= wide[2]
            np.bitwise_or(wide[0], wide[3], out=out[0])
            for later in range(1, count):
                np.right_shift(out[later - 1], 8, out=wide[0])
                np.bitwise_or(wide[0], wide[STACK - 1 + later], out=out[later])
        return list(words.view(np.uint8).reshape(count, *rows.shape, *self.shape[1:]))

    def _locate(self, rows: np.ndarray) -> list[tuple[np.ndarray, int]]:
        pieces = self.starts.searchsorted(rows, "right") - 1
        offsets = rows - self.starts[pieces]
        return [(self.pieces[p], o) for p, o in zip(pieces.tolist(), offsets.tolist(), strict=True)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceFrames:
    """`Frames` as one array, `[rows, height, width]`, stacked inside the compiled program."""

    frames: Any

    def stack(self, rows: jax.Array) -> jax.Array:
        ages = range(STACK - 1, -1, -1)
        return jnp.stack([self.frames.take(rows - age, axis=0, mode="clip") for age in ages], -1)
