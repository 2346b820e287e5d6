"""Transitions whose goals are drawn anew for each sample."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.pytrees import pytree
from jrl.batch import Batch
from jrl.datasets._samples import Samples
from jrl.datasets._table import Table, gather
from jrl.replay import Goals
from jrl.specs import Spec


class Relabelled(Samples):
    """The transitions that `Dataset.with_goals` describes, to index, sample, iterate or move.

    Attributes:
        observation_spec: That of the samples, with their goal.
    """

    def __init__(
        self, table: Table, lengths: np.ndarray, goals: Goals, spec: Spec, normalized: bool
    ) -> None:
        goals.check(own_goals=goals.is_in(spec))
        left = np.repeat(np.cumsum(lengths) - 1, lengths) - np.arange(len(table))
        goals = jax.tree.map(_as_row, goals)
        super().__init__(GoalTable(table, left.astype(np.int32), goals), normalized)
        with_goal = {"observation": spec, goals.desired: spec}
        self.observation_spec = spec if goals.is_in(spec) else with_goal

    def __repr__(self) -> str:
        return f"Relabelled({len(self):,} transitions)"


@pytree
@dataclasses.dataclass(frozen=True)
class GoalTable:
    """A table, and for each of its transitions how many of its episode are `left` after it."""

    table: Table
    left: Any
    goals: Goals

    random = True

    def __len__(self) -> int:
        return len(self.left)

    def take(self, indices: Any, draws: Any = None) -> Batch:
        """The transitions at these indices. Without `draws`, each index always gets one goal."""
        xp: Any = np if isinstance(self.left, np.ndarray) else jnp
        goals, indices = jax.tree.map(lambda x: x[0], self.goals), xp.asarray(indices)

        def reached(ahead: Any, number: Any, anywhere: Any) -> Any:
            seen = self.table.successors(xp.where(anywhere, number, indices + ahead))
            return seen[goals.achieved] if goals.is_in(seen) else seen

        uniform = _spread(xp.asarray(indices if draws is None else draws))
        left = gather(self.left, indices)
        return goals.relabel(self.table.take(indices), uniform, left, len(self), reached)

    def compact(self) -> Self:
        return dataclasses.replace(self, table=self.table.compact())

    def shards(self, parts: np.ndarray) -> Callable[[int], Self]:
        """A goal may be any step's, so each device has all steps, with its own ones first."""
        table, steps = self.table.compact(), np.arange(len(self))

        def shard(number: int) -> Any:
            order = np.roll(steps, -parts[number, 0])
            return dataclasses.replace(self, table=table.select(order), left=self.left[order])

        return shard


def _as_row(number: Any) -> Any:
    """As an array, a number is moved and sharded along with the rest."""
    xp: Any = jnp if isinstance(number, jax.core.Tracer) else np
    return xp.full(1, number, np.float32)


def _spread(draws: Any) -> Any:
    """Three uniform numbers from each integer, by MurmurHash3's finaliser, in NumPy or JAX."""
    offsets = np.array([0x9E3779B9, 0x3C6EF372, 0xDAA66D2B], np.uint32)
    x = draws.astype("uint32") + offsets.reshape(3, *[1] * draws.ndim)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return ((x ^ x >> 16) >> 8).astype("float32") / 2**24
