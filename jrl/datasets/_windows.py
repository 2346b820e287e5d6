"""Windows of a trajectory, for sequence models."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jrl._common.counts import check_count
from jrl._common.pytrees import pytree
from jrl.batch import Batch
from jrl.datasets._samples import Samples
from jrl.datasets._table import Table, gather


class Windows(Samples):
    """What `Dataset.windows` and `Dataset.slices` give, to index, sample, iterate or move."""

    def __repr__(self) -> str:
        return f"Windows({len(self):,} samples)"


@dataclasses.dataclass(frozen=True)
class WindowShape:
    """The arguments of `Dataset.windows` that shape a window."""

    history: int
    horizon: int
    goal: int
    goal_gap: int
    random_goal: bool

    def __post_init__(self) -> None:
        for name, least in {"history": 1, "horizon": 1, "goal": 0, "goal_gap": 0}.items():
            check_count(getattr(self, name), name, least)


@pytree
@dataclasses.dataclass(frozen=True)
class WindowTable:
    """M windows over a table.

    Attributes:
        places: `[M, 3]`: a window's present transition, and its episode's first and last.
    """

    table: Table
    places: Any
    shape: WindowShape = dataclasses.field(metadata={"static": True})

    @classmethod
    def over(cls, table: Table, lengths: np.ndarray, shape: WindowShape, pad: bool) -> Self:
        """A window at each transition or, without `pad`, at each where nothing is masked."""
        stops = np.cumsum(lengths)
        now = np.arange(len(table))
        first, last = np.repeat(stops - lengths, lengths), np.repeat(stops - 1, lengths)
        places = np.stack([now, first, last], -1)
        # NumPy indexes with 64 bits, and would otherwise convert the rows of every window.
        table = dataclasses.replace(table, rows=table.rows.astype(np.intp))
        if not pad:
            ahead = max(shape.horizon, shape.goal and shape.goal_gap + shape.goal) - 1
            places = places[(now - first >= shape.history - 1) & (last - now >= ahead)]
            if not len(places):
                raise ValueError(
                    f"a window without padding needs {shape.history + ahead} transitions, "
                    f"but the longest episode has {lengths.max()}"
                )
        return cls(table, places, shape)

    @property
    def random(self) -> bool:
        return self.shape.random_goal and self.shape.goal > 0

    def __len__(self) -> int:
        return len(self.places)

    def take(self, indices: Any, draws: Any = None) -> Batch:
        """The windows at these indices. `draws` place the goals; without them, goals come last."""
        xp: Any = np if isinstance(self.places, np.ndarray) else jnp
        shape, table = self.shape, self.table
        places = self.places.take(indices, axis=0, mode="clip")
        now, first, last = places[..., 0:1], places[..., 1:2], places[..., 2:3]

        wanted = now + np.arange(1 - shape.history, shape.horizon)
        steps = xp.maximum(wanted, first)
        steps = xp.minimum(steps, last) if shape.horizon > 1 else steps
        rows, real, past = gather(table.rows, steps), steps == wanted, np.s_[..., : shape.history]
        window = {
            "observation": gather(table.stored["observation"], rows[past]),
            "action": gather(table.stored["action"], rows),
            "mask": {"observation": real[past].copy(), "action": real},
        }
        if shape.goal:
            earliest = now + shape.goal_gap
            slack = xp.maximum(last - (shape.goal - 1) - earliest, 0)
            delay = slack if draws is None else draws[..., None] % (slack + 1)
            wanted = earliest + delay + np.arange(shape.goal)
            window["goal"] = table.successors(xp.minimum(wanted, last))
            window["mask"]["goal"] = wanted <= last
        return window

    def shards(self, parts: np.ndarray) -> Callable[[int], Self]:
        """As `Table.shards`. Each has the whole of every episode that it has a window of."""
        firsts, lasts = self.places[parts[:, 0], 1], self.places[parts[:, -1], 2]
        steps = firsts[:, None] + np.arange((lasts - firsts).max() + 1)
        table = self.table.shards(np.minimum(steps, lasts[:, None]))
        return lambda number: dataclasses.replace(
            self, table=table(number), places=self.places[parts[number]] - firsts[number]
        )

    def compact(self) -> Self:
        return dataclasses.replace(self, table=self.table.compact())


@pytree
@dataclasses.dataclass(frozen=True)
class SliceTable(WindowTable):
    """Windows without padding, which hold `horizon` whole transitions."""

    def take(self, indices: Any, draws: Any = None) -> Batch:
        first = self.places.take(indices, axis=0, mode="clip")[..., :1]
        return self.table.take(first + np.arange(self.shape.horizon))
