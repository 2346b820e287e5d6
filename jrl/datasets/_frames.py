"""Single frames that are served as stacks of four, on the last axis, oldest first."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.pytrees import pytree
from jrl.datasets._io.files import by_reference

STACK = 4


class Frames:
    """Runs of uint8 frames, end to end and not copied. Row r stands for frames r - 3 to r."""

    dtype = np.dtype(np.uint8)

    def __init__(self, pieces: Sequence[np.ndarray]) -> None:
        self.pieces = [piece for piece in pieces if len(piece)]
        self.starts = np.cumsum([0, *map(len, self.pieces)])
        self.frame_shape = self.pieces[0].shape[1:]
        self.shape = (int(self.starts[-1]), *self.frame_shape, STACK)
        self.nbytes = sum(piece.nbytes for piece in self.pieces)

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
        """The stacks at `rows`, `rows + 1`, ..., `rows + count - 1`.

        Frames are copied whole, and the frame axis is last only in the strides. Moving it in
        memory would take NumPy three times as long, and XLA does so anyway as it takes the batch.
        """
        span, firsts = STACK + count - 1, rows.ravel() - (STACK - 1)
        out = np.empty((count, len(firsts), STACK, *self.frame_shape), self.dtype)
        for i, (piece, offset) in enumerate(self._locate(firsts)):
            run = piece[offset : offset + span]
            if len(run) < span:
                run = self.single(firsts[i] + np.arange(span))
            for later in range(count):
                out[later, i] = run[later : later + STACK]
        return list(np.moveaxis(out.reshape(count, *rows.shape, *out.shape[2:]), -3, -1))

    def _locate(self, rows: np.ndarray) -> list[tuple[np.ndarray, int]]:
        pieces = self.starts.searchsorted(rows, "right") - 1
        offsets = rows - self.starts[pieces]
        return [(self.pieces[p], o) for p, o in zip(pieces.tolist(), offsets.tolist(), strict=True)]


@pytree
@dataclasses.dataclass(frozen=True)
class DeviceFrames:
    """`Frames` as one array, `[rows, height, width]`, stacked inside the compiled program."""

    frames: Any

    def stack(self, rows: jax.Array) -> jax.Array:
        ages = range(STACK - 1, -1, -1)
        return jnp.stack([self.frames.take(rows - age, axis=0, mode="clip") for age in ages], -1)
