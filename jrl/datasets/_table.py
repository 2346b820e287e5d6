"""How transitions are held, and the one gather that reads them on the host or on a device."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.files import require_memory
from jrl._common.pytrees import pytree
from jrl.batch import Batch
from jrl.datasets._frames import STACK, DeviceFrames, Frames
from jrl.datasets._io.files import by_reference
from jrl.datasets._io.on_disk import OnDisk

# A pass over a whole dataset reads this much at a time.
CHUNK_BYTES = 2**22
# Random draws are integers below this.
DRAWS = 2**31 - 1
# A successor that is the next stored row takes these from it.
_OF_A_STATE = ("observation", "action_mask")


class SampleTable(Protocol):
    """A pytree of arrays that reads samples by index, in NumPy or in JAX as its leaves are."""

    @property
    def random(self) -> bool: ...
    def __len__(self) -> int: ...
    def take(self, indices: Any, draws: Any = None) -> Batch: ...
    def compact(self) -> Self: ...
    def shards(self, parts: np.ndarray) -> Callable[[int], Self]: ...


@jax.jit(static_argnames=("size", "batch_size", "random"))
def draw_indices(key: jax.Array, size: int, batch_size: int, random: bool) -> jax.Array:
    """A row of uniform indices and, if `random`, a row of draws."""
    limits = np.array([size, DRAWS][: 1 + random], np.int32)[:, None]
    return jax.random.randint(key, (len(limits), batch_size), 0, limits, jnp.int32)


def gather(tree: Any, rows: Any) -> Any:
    """Read `rows`, which are in range and of any shape, from each column."""
    if isinstance(tree, np.ndarray | jax.Array):
        return tree.take(rows, axis=0, mode="clip")
    if isinstance(tree, OnDisk):
        return tree[rows]
    if isinstance(tree, Frames):
        return tree.stacks(np.asarray(rows), 1)[0]
    if isinstance(tree, DeviceFrames):
        return tree.stack(rows)
    if isinstance(tree, dict):
        return {key: gather(node, rows) for key, node in tree.items()}
    return jax.tree.map(lambda node: gather(node, rows), tree, is_leaf=lambda x: x is not tree)


def _has_on_disk(tree: Any) -> bool:
    if isinstance(tree, dict):
        return any(map(_has_on_disk, tree.values()))
    return isinstance(tree, OnDisk)


def row_bytes(tree: Any) -> int:
    """The size of one row of these columns."""
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytree
@dataclasses.dataclass(frozen=True)
class Table:
    """N transitions that point into stored rows, so that no observation is held twice.

    Attributes:
        stored: Columns nested as a batch, a row for each stored step. Some rows are no transition.
        rows: `[N]`, each transition's row of `stored`.
        advance: `[N]`, how many rows later its next observation is: 1, or 0 at a terminal step
            whose successor was not stored. None if `stored` has `next.observation` itself.
        outcome: `[N]` each of `terminated`, `truncated` and, if the data has any, `reward`.
    """

    stored: Batch
    rows: Any
    advance: Any
    outcome: Batch

    # Whether `take` makes use of a random number for each sample.
    random = False

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        stored = jax.tree.map(by_reference, self.stored)
        return Table, (stored, self.rows, self.advance, self.outcome)

    def take(self, indices: Any, draws: Any = None) -> Batch:
        """The batch of these transitions."""
        rows, frames = gather(self.rows, indices), self.stored["observation"]
        if isinstance(frames, Frames):
            batch = gather(self.stored | {"observation": None}, rows)
            batch["observation"], successor = frames.stacks(np.asarray(rows), 2)
            batch["next"] = {"observation": successor}
        elif self.advance is not None and _has_on_disk(frames):
            # A successor is mostly in the same chunk, or run of video, which is then decoded once.
            states = {key: self.stored[key] for key in _OF_A_STATE if key in self.stored}
            both = gather(states, np.stack([rows, rows + gather(self.advance, indices)]))
            now, after = (jax.tree.map(operator.itemgetter(i), both) for i in (0, 1))
            batch = gather(self.stored | dict.fromkeys(states), rows) | now | {"next": after}
        else:
            batch = gather(self.stored, rows)
            if self.advance is not None:
                after = {key: self.stored[key] for key in _OF_A_STATE if key in self.stored}
                batch["next"] = gather(after, rows + gather(self.advance, indices))
        outcome = gather(self.outcome, indices)
        batch["next"] |= outcome | {"done": outcome["terminated"] | outcome["truncated"]}
        return batch

    def column(self, key: str, indices: Any) -> Any:
        """One root key of these transitions, or one of their outcomes."""
        if key in self.outcome:
            return gather(self.outcome[key], indices)
        return gather(self.stored[key], gather(self.rows, indices))

    def successors(self, indices: Any) -> Any:
        """The next observations of these transitions."""
        rows = gather(self.rows, indices)
        if self.advance is None:
            return gather(self.stored["next"]["observation"], rows)
        return gather(self.stored["observation"], rows + gather(self.advance, indices))

    def select(self, indices: np.ndarray) -> Self:
        """These transitions, over the same stored rows."""
        rows, advance, outcome = gather((self.rows, self.advance, self.outcome), indices)
        return dataclasses.replace(self, rows=rows, advance=advance, outcome=outcome)

    def shards(self, parts: np.ndarray) -> Callable[[int], Self]:
        """A maker of compact tables of equal shapes, one for each row of transitions in `parts`."""
        most = max(np.count_nonzero(self.select(part)._used()) for part in parts)
        return lambda number: self.select(parts[number]).compact(int(most))

    def compact(self, padded_to: int = 0) -> Self:
        """A copy in plain arrays, without the stored rows that no transition reads."""
        frames, used = self.stored["observation"], self._used()
        stacked, kept = isinstance(frames, Frames), np.flatnonzero(used)
        kept = np.pad(kept, (0, max(padded_to - len(kept), 0)), "edge")
        size = len(kept) * row_bytes(self.stored) // (STACK if stacked else 1)
        require_memory(size, "Moving this dataset to a device", "Use `select`, or `epochs`.")
        stored = gather(self.stored | {"observation": None} if stacked else self.stored, kept)
        if stacked:
            stored["observation"] = DeviceFrames(frames.single(kept))
        rows = (np.cumsum(used, dtype=self.rows.dtype) - 1)[self.rows]
        return dataclasses.replace(self, stored=stored, rows=rows)

    def _used(self) -> np.ndarray:
        """For each stored row, whether a transition reads it."""
        frames = self.stored["observation"]
        used = np.zeros(len(jax.tree.leaves(frames)[0]), bool)
        for age in range(STACK if isinstance(frames, Frames) else 1):
            used[self.rows - age] = True
        if self.advance is not None:
            used[self.rows + self.advance] = True
        return used
