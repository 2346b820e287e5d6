"""Columns that stay in their files, and are decoded a batch at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jrl._common.dtypes import narrow
from jrl.batch import Shape
from jrl.datasets._errors import blame

_LEAST_ENTRIES = 1024


def is_large(row_shape: Shape) -> bool:
    """Whether rows of this shape stay on disk: images, depth maps and point clouds."""
    return len(row_shape) >= 2 and math.prod(row_shape) >= _LEAST_ENTRIES


@dataclasses.dataclass(frozen=True, eq=False)
class OnDisk:
    """A column of which only the rows that are asked for are read.

    Attributes:
        read: From ascending, distinct row numbers to those rows. It can be pickled, and holds no
            open file, so that it works in any thread or worker process.
        path: What messages name.
        order: The file's row for each of this column's, if they differ.
    """

    read: Callable[[np.ndarray], np.ndarray]
    shape: Shape
    stored_dtype: np.dtype
    path: Path
    name: str
    order: np.ndarray | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(self.stored_dtype.newbyteorder("=")))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        """Read the rows at these integers, of any shape."""
        rows = np.asarray(rows if self.order is None else self.order[rows])
        if not rows.size:
            return np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        wanted, places = np.unique(rows, return_inverse=True)
        with blame(f"{self.path}: '{self.name}'", OSError, KeyError, RuntimeError):
            found = self.read(wanted)
            if found.shape[1:] != self.shape[1:]:
                raise ValueError(f"its rows have shape {found.shape[1:]}, not {self.shape[1:]}")
            found = narrow(found.astype(found.dtype.newbyteorder("="), copy=False), self.name)
        return found.take(places.reshape(rows.shape), 0)

    def reordered(self, order: np.ndarray) -> Self:
        return dataclasses.replace(self, order=order if self.order is None else self.order[order])


def by_piece(rows: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Split ascending rows among pieces of these lengths: each piece's number, and its own rows."""
    stops = np.cumsum(lengths)
    pieces = stops.searchsorted(rows, "right")
    for piece in np.unique(pieces).tolist():
        yield piece, rows[pieces == piece] - (stops[piece] - lengths[piece])
