"""The stored transitions: one array per leaf, written round a ring and read by index."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from jrl._common.pytrees import pytree
from jrl.batch import MASK_KEYS, Batch, Shape
from jrl.replay._frames import FrameStack, Pool
from jrl.replay._ops import Array, Ops, any_set, expand
from jrl.replay._ring import Ring, Write
from jrl.replay._schema import Schema

Allocate: TypeAlias = Callable[[Shape, np.dtype], Array]


@pytree
@dataclasses.dataclass
class Store:
    """The data of a buffer.

    Attributes:
        columns: `[capacity, ...]` for each field; for a stack, where in its pool it begins.
        frames: The state of each pool.
    """

    columns: tuple[Array, ...]
    frames: tuple[dict[str, Array], ...]
    schema: Schema = dataclasses.field(metadata={"static": True})
    pools: tuple[Pool, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(cls, schema: Schema, ring: Ring, stacks: Sequence[FrameStack]) -> "Store":
        """A store of shapes and dtypes, whose size can be checked before `allocate`."""
        pools = tuple(Pool.plan(stack, schema, ring.capacity, ring.num_envs) for stack in stacks)
        stacked = [i for pool in pools for i in pool.columns]
        if len(set(stacked)) < len(stacked):
            raise ValueError("'frames' names one key twice")
        integers = np.dtype(np.int32)
        columns = tuple(
            _Planned((ring.capacity,), integers)
            if i in stacked
            else _Planned((ring.capacity, *field.shape), field.stored)
            for i, field in enumerate(schema.fields)
        )
        frames = tuple(
            {
                "frames": _Planned(pool.shape, schema.fields[pool.columns[0]].stored),
                "head": _Planned((ring.num_envs,), integers),
                "used": _Planned((), integers),
            }
            for pool in pools
        )
        return cls(columns, frames, schema, pools)

    def allocate(self, zeros: Allocate) -> "Store":
        return jax.tree.map(lambda plan: zeros(plan.shape, plan.dtype), self)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    def write(self, ops: Ops, ring: Ring, rows: list[Array]) -> tuple["Store", Write]:
        """Append between 1 and `capacity` checked rows."""
        rows, count, frames, appended = list(rows), len(rows[0]), list(self.frames), []
        for number, pool in enumerate(self.pools):
            i, j = pool.columns
            frames[number], rows[i], rows[j], new = pool.write(
                ops, frames[number], rows[i], rows[j]
            )
            appended.append(new)
        columns = tuple(
            ops.put_run(column, ring.cursor, new)
            for column, new in zip(self.columns, rows, strict=True)
        )
        # Of the old rows followed by the new, the first `lost` are gone.
        kept = ops.minimum(ring.size, ring.capacity - count)
        lost = overwritten = ring.size - kept
        for pool, state, new in zip(self.pools, self.frames, appended, strict=True):
            # This reads the new column: were it to read the old one, XLA would keep a copy.
            firsts = columns[pool.columns[0]]
            evicted = pool.lost(ops, ring.moved(ring.cursor, kept), firsts, state["head"], new)
            lost = ops.xp.maximum(lost, overwritten + ops.agree(evicted))
        after = ring.moved((ring.cursor + count) % ring.capacity, ring.size + count - lost)
        most = min(max([count, *(pool.most_dropped(count) for pool in self.pools)]), ring.capacity)
        write = Write(
            ring,
            after,
            count,
            [rows[i] for i in self.schema.endings],
            ops.minimum(lost, ring.size),
            most,
        )
        return Store(columns, tuple(frames), self.schema, self.pools), write

    def read(self, ops: Ops, index: Array) -> Batch:
        return self.schema.treedef.unflatten(
            [self._leaf(ops, i, index) for i in range(len(self.columns))]
        )

    def read_n_step(
        self, ops: Ops, ring: Ring, index: Array, n: int, gamma: Array, most: Array = None
    ) -> Batch:
        """What `estimators.n_step` makes of the held steps, at `index`.

        Only rewards and flags are read along the window, so `n` hardly changes the cost. `most`, if
        it is given, limits each row's steps further.
        """
        xp, schema = ops.xp, self.schema
        successor = schema.under("next")
        rewards = [i for i in successor if _is_reward(schema.fields[i].name)]
        schema.require_endings("an n-step window")
        if not rewards:
            raise ValueError("an n-step window sums 'next.reward', which the buffer lacks")
        if schema.under("steps_to_next_obs"):
            raise ValueError("the buffer holds 'steps_to_next_obs': it already spans several steps")
        window = ring.window(ops, index, n)
        ends = self.ended(ops, window) | (ring.age(window) < ring.num_envs)
        for i, field in enumerate(schema.fields):
            if field.name in MASK_KEYS and field.shape in ((), (1,)):  # Padding ends a window too.
                ends = ends | xp.roll(~any_set([self._leaf(ops, i, window)], window.ndim), -1, -1)
        if most is not None:
            ends = ends | (xp.arange(1, n + 1) >= most[..., None])
        inside = ends.cumsum(-1) == ends
        steps = inside.sum(-1, dtype="int32")
        last = (index + (steps - 1) * ring.num_envs) % ring.capacity

        def leaf(i: int) -> Array:
            if i not in rewards:
                return self._leaf(ops, i, last if i in successor else index)
            reward = self._leaf(ops, i, window)
            dtype = reward.dtype if reward.dtype == np.float64 else np.dtype(np.float32)
            discount = xp.asarray(gamma, dtype) ** xp.arange(n, dtype=dtype)
            terms = xp.where(expand(inside, reward), reward.astype(dtype), 0)
            return (xp.moveaxis(terms, index.ndim, -1) * discount).sum(-1)

        batch = schema.treedef.unflatten([leaf(i) for i in range(len(self.columns))])
        return batch | {"steps_to_next_obs": steps}

    def ended(self, ops: Ops, index: Array) -> Array:
        """Whether an episode, or that of any one agent, ends at each row."""
        return any_set([self._leaf(ops, i, index) for i in self.schema.endings], index.ndim)

    def truncate(self, ops: Ops, ring: Ring) -> "Store":
        """Mark each env's latest step as truncated, where it is not done yet."""
        schema, columns = self.schema, list(self.columns)
        schema.require_endings("truncate()")
        marks = schema.under("next.done") + schema.under("next.truncated")
        if not marks:
            raise ValueError("truncate() sets 'next.done' and 'next.truncated'; there is neither")
        latest = ring.newest(ops, ring.num_envs)
        running = ~self.ended(ops, latest) & (ring.size > 0)
        for i in marks:
            one = np.ones((), schema.fields[i].dtype).view(schema.fields[i].stored)
            columns[i] = ops.put(columns[i], latest, one, running)
        return dataclasses.replace(self, columns=tuple(columns))

    def _leaf(self, ops: Ops, i: int, index: Array) -> Array:
        leaf, field = ops.take(self.columns[i], index), self.schema.fields[i]
        for number, pool in enumerate(self.pools):
            if i in pool.columns:
                leaf = pool.read(ops, self.frames[number]["frames"], leaf)
        return leaf if field.stored is field.dtype else leaf.view(field.dtype)


@dataclasses.dataclass
class _Planned:
    shape: Shape
    dtype: np.dtype


def _is_reward(name: str) -> bool:
    """`next.reward` and the rewards of agents, but not one that an observation reports."""
    parts = name.split(".")
    return "reward" in parts and "observation" not in parts
