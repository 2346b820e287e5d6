"""The rules that choose rows. Each is written once and serves both kinds of buffer."""

import dataclasses
import math
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np

from jrl._common.counts import check_count
from jrl._common.permutation import ROUNDS
from jrl._common.pytrees import pytree
from jrl.batch import Scalar
from jrl.replay import _shuffle, _sum_tree
from jrl.replay._ops import Array, Ops, any_set
from jrl.replay._ring import Ring, Write
from jrl.replay._schema import Schema

State: TypeAlias = dict[str, Array]
# The entries of the state that changed, and the keys that the sampler adds to the batch.
Draw: TypeAlias = tuple[State, dict[str, Array]]


class Sampler:
    """The type of `Uniform`, `WithoutReplacement`, `Prioritized` and `Slices`."""

    _bytes_per_row: ClassVar[int] = 0  # At most, for its state.

    def _check(self, schema: Schema, ring: Ring) -> None:
        """Refuse settings that cannot work."""

    def _create(self, ops: Ops, ring: Ring) -> State:
        return {}

    def _added(self, ops: Ops, state: State, write: Write) -> State:
        return state

    def _truncated(self, ops: Ops, state: State) -> State:
        return state

    def _available(self, state: State, ring: Ring) -> Array:
        """How many different draws there are."""
        return ring.size

    def _draw(
        self, ops: Ops, state: State, ring: Ring, rng: Any, count: int, beta: Scalar | None
    ) -> Draw:
        """With nothing available, this must still stay within bounds and leave a sound state."""
        raise NotImplementedError


@pytree
@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Independent draws, each held row as likely as another. TorchRL: `RandomSampler`."""

    def _draw(
        self, ops: Ops, state: State, ring: Ring, rng: Any, count: int, beta: Scalar | None
    ) -> Draw:
        return {}, {"index": ring.slot(ops, ops.below(rng, ring.size, count))}


@pytree
@dataclasses.dataclass(frozen=True)
class WithoutReplacement(Sampler):
    """Shuffled epochs. TorchRL: `SamplerWithoutReplacement`.

    Shapes are static, so `sample` fills an epoch's last batch up with rows from its first, whereas
    `batches` yields it short. An `add` begins a new epoch unless the buffer was and stays full.
    """

    def _create(self, ops: Ops, ring: Ring) -> State:
        return {
            "seed": ops.xp.zeros(ROUNDS, "uint32"),
            "position": ops.xp.zeros((), "int32"),
        }

    def _added(self, ops: Ops, state: State, write: Write) -> State:
        full = ops.minimum(write.before.size, write.after.size) == write.after.capacity
        return state | {"position": ops.select(full, state["position"], 0)}

    def _draw(
        self, ops: Ops, state: State, ring: Ring, rng: Any, count: int, beta: Scalar | None
    ) -> Draw:
        position = ops.integer(state["position"])
        seed = ops.select(position == 0, ops.bits(rng, ROUNDS), state["seed"])
        size = ops.select(ring.size > 0, ring.size, 1)
        index = ring.slot(ops, _shuffle.shuffled(ops, seed, size, position, count, ring.capacity))
        position = ops.select(position + count < size, position + count, 0)
        return {"seed": seed, "position": position}, {"index": index}


@pytree
@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler):
    """Prioritised replay (Schaul et al., 2016). TorchRL: `PrioritizedSampler`.

    qᵢ = (pᵢ + eps)^alpha,   P(i) = qᵢ / Σ q,   priority_weightᵢ = (qᵢ / min q)^−beta

    The minimum is over the whole buffer. A new row gets the largest priority ever set, or 1 if
    that is larger. All three numbers are traced, and `sample(..., beta=)` overrides `beta`.
    """

    alpha: Scalar = 0.6
    beta: Scalar = 0.4
    eps: Scalar = 1e-8

    _bytes_per_row = 32

    def _check(self, schema: Schema, ring: Ring) -> None:
        for name in ("alpha", "beta", "eps"):
            check_number(name, getattr(self, name))
        if schema.under("priority_weight"):
            raise ValueError("the example has 'priority_weight', which sampling would overwrite")

    def _create(self, ops: Ops, ring: Ring) -> State:
        sums, mins = _sum_tree.create(ops, ring.capacity)
        return {"sums": sums, "mins": mins, "max_priority": ops.xp.ones((), "float32")}

    def _added(self, ops: Ops, state: State, write: Write) -> State:
        xp, ring = ops.xp, write.after
        index, changed = ring.newest(ops, write.count), xp.ones(write.count, bool)
        if ring.evicts:
            index = xp.concatenate([write.before.oldest(ops, write.most_dropped), index])
            changed = xp.concatenate([xp.arange(write.most_dropped) < write.dropped, changed])
        mass = xp.where(ring.holds(index), self._mass(ops, state, state["max_priority"]), 0)
        sums, mins = _sum_tree.update(ops, state["sums"], state["mins"], index, mass, changed)
        return state | {"sums": sums, "mins": mins}

    def _update(self, ops: Ops, state: State, ring: Ring, index: Array, error: Array) -> State:
        xp = ops.xp
        if error.shape[: index.ndim] != index.shape:
            raise ValueError(
                f"the priorities have shape {error.shape}; expected that of the index, "
                f"{index.shape}, with or without further axes"
            )
        if not error.size:
            return state
        priority = abs(error.astype("float32")).reshape(index.size, -1).max(1)
        index = index.reshape(-1)
        sound = ring.holds(index) & xp.isfinite(priority)
        priority = xp.where(sound, priority, 0)
        mass = self._mass(ops, state, priority)
        sums, mins = _sum_tree.update(ops, state["sums"], state["mins"], index, mass, sound)
        largest = xp.maximum(state["max_priority"], priority.max())
        return {"sums": sums, "mins": mins, "max_priority": largest}

    def _draw(
        self, ops: Ops, state: State, ring: Ring, rng: Any, count: int, beta: Scalar | None
    ) -> Draw:
        index = _sum_tree.find(ops, state["sums"], ops.uniform(rng, (2, count)))
        ratio = _sum_tree.least(state["mins"]) / _sum_tree.masses(ops, state["sums"], index)
        weight = ratio ** ops.xp.asarray(self.beta if beta is None else beta, "float32")
        return {}, {"index": index, "priority_weight": weight}

    def _mass(self, ops: Ops, state: State, priority: Array) -> Array:
        with np.errstate(over="ignore"):
            return _sum_tree.clip(ops, state["sums"], (priority + self.eps) ** self.alpha)


@pytree
@dataclasses.dataclass(frozen=True)
class Slices(Sampler):
    """Runs of `length` steps of one env and one episode, as `[batch_size, length, ...]`.

    Every such run is equally likely; TorchRL's `SliceSampler` first draws an episode, whatever its
    length. The rows at which one begins wait in a queue, so a draw costs the same at any size.
    """

    length: int = dataclasses.field(metadata={"static": True})

    _bytes_per_row = 4

    def _check(self, schema: Schema, ring: Ring) -> None:
        schema.require_endings("Slices")
        if check_count(self.length, "length") > (steps := ring.capacity // ring.num_envs):
            raise ValueError(f"slices of {self.length} steps cannot fit in {steps} steps per env")

    def _create(self, ops: Ops, ring: Ring) -> State:
        shapes = {"starts": (ring.capacity,), "front": (), "count": (), "run": (ring.num_envs,)}
        return {name: ops.xp.zeros(shape, "int32") for name, shape in shapes.items()}

    def _added(self, ops: Ops, state: State, write: Write) -> State:
        xp, ring = ops.xp, write.after
        starts, front, count = state["starts"], state["front"], state["count"]

        # The queue is in time order, so the starts that were dropped are at its front.
        place = xp.arange(write.most_dropped, dtype="int32")
        ages = write.before.age(ops.take(starts, (front + place) % ring.capacity))
        gone = ((place < count) & (ages >= write.before.size - write.dropped)).sum(dtype="int32")
        front, count = (front + gone) % ring.capacity, count - gone

        # `run` counts the steps of each env's unfinished episode, up to `length`.
        rows = ring.newest(ops, write.count)
        done = any_set(write.endings, 1).reshape(-1, ring.num_envs)
        step = xp.arange(1, len(done) + 1, dtype="int32")[:, None]
        before = -state["run"][None]
        last_end = ops.cummax(xp.concatenate([before, xp.where(done, step, before)]))
        back = (self.length - 1) * ring.num_envs
        new = (step - last_end[:-1] >= self.length).reshape(-1)
        new &= ring.age(rows) + back < ring.size
        rank = new.cumsum(dtype="int32")
        place = (front + count + rank - 1) % ring.capacity
        return {
            "starts": ops.put(starts, place, (rows - back) % ring.capacity, new),
            "front": front,
            "count": count + rank[-1],
            "run": xp.minimum(len(done) - last_end[-1], self.length),
        }

    def _truncated(self, ops: Ops, state: State) -> State:
        return state | {"run": ops.xp.zeros_like(state["run"])}

    def _available(self, state: State, ring: Ring) -> Array:
        return state["count"]

    def _draw(
        self, ops: Ops, state: State, ring: Ring, rng: Any, count: int, beta: Scalar | None
    ) -> Draw:
        place = (state["front"] + ops.below(rng, state["count"], count)) % ring.capacity
        return {}, {"index": ring.window(ops, ops.take(state["starts"], place), self.length)}


def check_number(name: str, value: Any) -> None:
    """Refuse a coefficient that is not a scalar, or is known to be negative or not finite."""
    if isinstance(value, jax.Array):  # Reading its value could mean waiting for the device.
        sound = value.ndim == 0
    else:
        is_number = isinstance(value, float | int | np.number | np.ndarray)
        sound = is_number and 0 <= value < math.inf
    if not sound:
        raise ValueError(f"'{name}' is {value!r}; expected one finite number of at least 0")
