"""The buffer that lives on the device."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jrl._common.counts import check_count
from jrl._common.device_memory import require_room
from jrl._common.dtypes import narrow
from jrl._common.pytrees import pytree
from jrl._common.span import Span
from jrl.batch import Batch, Scalar
from jrl.replay import _base, _saving
from jrl.replay._frames import FrameStack
from jrl.replay._goals import Goals, relabel_rows
from jrl.replay._ops import DeviceOps, expand
from jrl.replay._ring import Ring
from jrl.replay._samplers import Prioritized, Sampler, State, WithoutReplacement
from jrl.replay._schema import Schema
from jrl.replay._store import Store


@pytree
@dataclasses.dataclass(eq=False, repr=False)
class Buffer(_base.BaseBuffer):
    """A replay buffer that is a pytree of device arrays, for use inside `jit`, `scan` and `vmap`.

    `add`, `update_priority` and `truncate` work in place by donation: go on with the buffer that
    they return. A jitted function of your own that returns the buffer should donate it too.

    Examples:
        >>> buffer = Buffer.create({"observation": jnp.zeros(3), "action": 0}, capacity=100)
        >>> buffer = buffer.add({"observation": jnp.ones((10, 3)), "action": jnp.arange(10)})
        >>> buffer, batch = buffer.sample(jax.random.key(0), 4)
        >>> int(buffer.size), batch["observation"].shape, sorted(batch)
        (10, (4, 3), ['action', 'index', 'observation'])
    """

    @classmethod
    def create(
        cls,
        example: Batch,
        capacity: int,
        sampler: Sampler | None = None,
        *,
        num_envs: int = 1,
        frames: FrameStack | Sequence[FrameStack] = (),
    ) -> "Buffer":
        """Make an empty buffer.

        Args:
            example: One transition, without batch axes. Only its shapes and dtypes are read.
            capacity: Transitions over all envs, rounded down to a multiple of `num_envs`.
            sampler: `Uniform()` by default.
            num_envs: The N of the `[T, N]` rollouts that will be added.
            frames: The keys that are stacks of frames, so that each frame is stored once.

        Raises:
            MemoryError: The device has no room for it.
        """
        schema = Schema.of(example, narrow=True)
        store, ring, sampler = _base.plan(schema, capacity, sampler, num_envs, frames)
        require_buffer_room(store, ring, sampler)
        return cls._of(store.allocate(jnp.zeros), ring, sampler, sampler._create(DeviceOps, ring))

    @classmethod
    def _of(cls, store: Store, ring: Ring, sampler: Sampler, state: State) -> "Buffer":
        ring = jax.tree.map(lambda x: jnp.array(x, jnp.int32), ring)
        return cls(store, ring, jax.tree.map(lambda x: jnp.array(x, jnp.float32), sampler), state)

    def add(self, batch: Batch) -> Self:
        """Append `[T, num_envs]` steps, overwriting the oldest. Donates this buffer, not `batch`.

        With one env `[T]` will do, and with several `[num_envs]` is a single step.

        Raises:
            ValueError: A key, shape or dtype does not fit. The buffer is untouched.
        """
        self._require_alive()
        leaves = self._store.schema.flatten(batch)
        if not all(isinstance(leaf, jax.Array) for leaf in leaves):
            # Checked here, before JAX narrows them unseen. Copied, since JAX reads them later.
            rows = self._store.schema.rows(leaves, self.num_envs)
            leaves = [
                (x if isinstance(x, jax.Array) else x.copy())
                .view(field.dtype)
                .reshape(len(x) // self.num_envs, self.num_envs, *field.shape)
                for field, x in zip(self._store.schema.fields, rows, strict=True)
            ]
        return self._added(leaves)

    def sample(
        self,
        key: jax.Array,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: Scalar | None = None,
        beta: Scalar | None = None,
        sequence_length: int | None = None,
        burn_in: int = 0,
        goals: Goals | None = None,
    ) -> tuple[Self, Batch]:
        """Draw a batch, with its `index` and, if prioritised, its `priority_weight`.

        Inside jit, a buffer with nothing to draw gives the index -1, a weight of 0, NaN for every
        other float and 0 for the rest. `can_sample` tells beforehand.

        Args:
            n_step: Above 1, each transition spans up to so many steps, as `estimators.n_step`
                makes them, and `steps_to_next_obs` says how many.
            gamma: The discount within those steps.
            beta: For `Prioritized`, the exponent to use this time. Other samplers ignore it.
            sequence_length: Read so many steps of its env from each drawn row, across the ends of
                episodes, for `jrl.batch.as_history`. The batch is `[batch_size, burn_in +
                sequence_length]`, and its `mask` is false where the buffer holds no such step.
                `index` stays `[batch_size]`, so a sequence has the priority of its drawn row.
            burn_in: How many steps before the drawn row the sequence begins.
            goals: How to give the samples other goals, with the rewards and flags that follow.

        Raises:
            ValueError: There is nothing to draw, and that is known.
        """
        _base.check_options(n_step, gamma, beta)
        span = self._span(n_step, sequence_length, burn_in)
        self._check_goals(goals, span)
        try:
            changed, batch = self._drawn(
                key, check_count(batch_size, "batch_size"), span, gamma, beta, goals
            )
        except (RuntimeError, ValueError):
            self._require_alive()
            raise
        self._require_data()  # An empty draw is harmless, so the device need not wait for this.
        if isinstance(batch["index"], jax.core.Tracer):
            return self._changed(changed)._after_reading(batch), batch
        return self._changed(changed), batch

    def update_priority(self, index: ArrayLike, td_error: ArrayLike) -> Self:
        """Set the priority of rows to |td_error|. Donates this buffer's priorities.

        Further axes of `td_error`, such as agents, are reduced by their maximum. A NaN or infinite
        error leaves its row as it was, and so does an index that holds nothing. The last of a
        repeated index wins. Without `Prioritized` this does nothing.
        """
        if not isinstance(self.sampler, Prioritized):
            return self
        if not isinstance(index, jax.Array):
            index = narrow(np.array(index), "index")
        if not isinstance(td_error, jax.Array):
            td_error = np.array(td_error)
        return self._with(self._store, self._ring, self._updated(index, td_error))

    def truncate(self) -> Self:
        """End each env's unfinished episode as truncated. Donates this buffer.

        Call it before adding steps that do not follow on from the last ones, as after a restart.
        """
        return self._truncated()

    def read(self, index: ArrayLike, *, n_step: int = 1, gamma: Scalar | None = None) -> Batch:
        """The transitions at `index`, of any shape.

        Raises:
            IndexError: An index holds nothing. Inside jit it reads as an empty buffer's draw does.
        """
        _base.check_options(n_step, gamma)
        if not isinstance(index, jax.Array):
            index = narrow(np.array(index), "index")
        _base.check_index(index)
        if not any(isinstance(x, jax.core.Tracer) for x in (index, self.size)):
            self._require_held(np.asarray(index))
        return self._rows(index, n_step, gamma)

    def batches(
        self, key: jax.Array, batch_size: int, *, n_step: int = 1, gamma: Scalar | None = None
    ) -> Iterator[Batch]:
        """Iterate over batches: one whole epoch for `WithoutReplacement`, else without end."""
        _base.check_options(n_step, gamma)
        self._require_alive()
        self._require_data()
        batch_size = check_count(batch_size, "batch_size")
        lengths: Iterator[int] = itertools.repeat(batch_size)
        first = self
        if isinstance(self.sampler, WithoutReplacement):
            lengths = (min(batch_size, left) for left in range(int(self.size), 0, -batch_size))
            first = self._changed({"position": jnp.zeros_like(self._state["position"])})

        def iterate(buffer: Buffer, key: jax.Array) -> Iterator[Batch]:
            for length in lengths:
                key, changed, batch = _next(buffer, key, length, n_step, gamma)
                buffer = buffer._changed(changed)
                yield batch

        return iterate(first, key)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole buffer to one file. If that fails, an earlier file stays as it was."""
        _saving.save(_base.as_path(path), self._store, self._ring, self.sampler, self._state)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Buffer":
        """Open what either kind of buffer saved.

        Raises:
            ValueError: The file is damaged, or from a newer jrl.
        """
        with _saving.Saved(_base.as_path(path)) as saved:
            if saved.ragged:
                raise ValueError(f"{path} holds items of varying shape: open it as a HostBuffer")
            require_buffer_room(saved.store, saved.ring, saved.sampler)
            store, state = saved.fill(saved.store.allocate(np.zeros))
        fields = store.schema.fields
        schema = Schema.of(store.schema.treedef.unflatten(fields), narrow=True)
        columns = tuple(narrow(c, f.name) for c, f in zip(store.columns, fields, strict=True))
        frames = tuple(
            state | {"frames": narrow(state["frames"], pool.stack.key)}
            for state, pool in zip(store.frames, store.pools, strict=True)
        )
        # `jnp.array` makes arrays that XLA owns, and only those can be donated.
        store, state = jax.tree.map(jnp.array, (Store(columns, frames, schema, store.pools), state))
        return cls._of(store, saved.ring, saved.sampler, state)

    def _require_alive(self) -> None:
        column = self._store.columns[0]
        if not isinstance(column, jax.core.Tracer | np.ndarray) and column.is_deleted():
            raise RuntimeError(
                "this buffer was donated: keep the one returned, as in buffer = buffer.add(batch)"
            )

    def _changed(self, state: State) -> Self:
        return self._with(self._store, self._ring, self._state | state) if state else self

    # The calls above check arguments. Those below do the work, and `ShardedBuffer` has its own.

    def _with(self, store: Store, ring: Ring, state: State) -> Self:
        return type(self)(store, ring, self.sampler, state)

    def _added(self, leaves: list[Any]) -> Self:
        store, state, ring = _add(self._store, self._state, self._ring, self.sampler, leaves)
        return self._with(store, ring, state)

    def _drawn(
        self,
        key: jax.Array,
        count: int,
        span: Span,
        gamma: Scalar | None,
        beta: Scalar | None,
        goals: Goals | None = None,
    ) -> tuple[State, Batch]:
        return _sample(self, key, count, span, gamma, beta, goals)

    def _updated(self, index: Any, error: Any) -> State:
        return _update(self._state, self._ring, self.sampler, index, error)

    def _truncated(self) -> Self:
        store, state = _truncate(self._store, self._state, self._ring, self.sampler)
        return self._with(store, self._ring, state)

    def _rows(self, index: Any, n: int, gamma: Scalar | None) -> Batch:
        return _read(self._store, self._ring, index, n, gamma)

    def _after_reading(self, batch: Batch) -> Self:
        """Make later writes depend on `batch`, without changing any value.

        Within one program, XLA copies a whole array before writing to it unless the data flow shows
        that every read of it is over. Each write depends on the cursor or on a pool's head. An
        `optimization_barrier` would not do: on the CPU it is gone before copies are decided.
        """
        firsts = [leaf[(0,) * leaf.ndim] != 0 for leaf in jax.tree.leaves(batch) if leaf.size]
        store, ring = self._store, self._ring
        never = functools.reduce(jnp.logical_xor, firsts) & (ring.size < 0)
        frames = tuple(pool | {"head": pool["head"] + never} for pool in store.frames)
        store = dataclasses.replace(store, frames=frames)
        return self._with(store, ring.moved(ring.cursor + never, ring.size), self._state)


def require_buffer_room(store: Store, ring: Ring, sampler: Sampler, devices: Any = None) -> None:
    needed = store.nbytes + sampler._bytes_per_row * ring.capacity
    what = f"a buffer of {ring.capacity:,} transitions" + " for each device" * bool(devices)
    advice = (
        "Lower the capacity, store stacks with frames=, or use a HostBuffer with a directory "
        "(in train, replay='host' or 'disk')."
    )
    require_room(needed, what, advice, devices)
    _base.require_indexable(store)


# These return only what changes: whatever a jitted function returns without donation, it copies.


@jax.jit(donate_argnames=("store", "state"))
def _add(
    store: Store, state: State, ring: Ring, sampler: Sampler, leaves: list[Any]
) -> tuple[Store, State, Ring]:
    rows = store.schema.rows(leaves, ring.num_envs)
    return _base.add(DeviceOps, store, state, ring, sampler, rows)


@jax.jit(static_argnames=("count", "span"))
def _sample(
    buffer: Buffer,
    key: jax.Array,
    count: int,
    span: Span,
    gamma: Scalar | None,
    beta: Scalar | None,
    goals: Goals | None,
) -> tuple[State, Batch]:
    changed, drawn = buffer.sampler._draw(DeviceOps, buffer._state, buffer._ring, key, count, beta)
    batch, drawn = _base.read_drawn(DeviceOps, buffer._store, buffer._ring, drawn, span, gamma)
    if goals is not None:
        place = DeviceOps, buffer._store, buffer._ring
        batch = relabel_rows(*place, goals, batch, drawn["index"], jax.random.fold_in(key, 1))
    real = buffer.can_sample
    drawn = {name: jnp.where(real, x, -1 if name == "index" else 0) for name, x in drawn.items()}
    if "priority_weight" in drawn:
        # Fused into the loss, it would read the priorities so late that their update copies them.
        drawn["priority_weight"] = jax.lax.optimization_barrier(drawn["priority_weight"])
    batch = jax.lax.stop_gradient(batch)
    batch = jax.lax.platform_dependent(batch, real, cpu=_blank_if_needed, default=blank)
    return changed, batch | drawn


@jax.jit(static_argnames=("count", "n"))
def _next(
    buffer: Buffer, key: jax.Array, count: int, n: int, gamma: Scalar | None
) -> tuple[jax.Array, State, Batch]:
    key, now = jax.random.split(key)
    return key, *buffer._drawn(now, count, Span(n), gamma, None)


@jax.jit(static_argnames="n")
def _read(store: Store, ring: Ring, index: Any, n: int, gamma: Scalar | None) -> Batch:
    index = as_index(index)
    held = ring.holds(index)
    return blank(_base.read(DeviceOps, store, ring, jnp.where(held, index, 0), n, gamma), held)


@jax.jit(donate_argnames="state")
def _update(state: State, ring: Ring, sampler: Prioritized, index: Any, error: Any) -> State:
    return sampler._update(DeviceOps, state, ring, as_index(index), jax.lax.stop_gradient(error))


@jax.jit(donate_argnames=("store", "state"))
def _truncate(store: Store, state: State, ring: Ring, sampler: Sampler) -> tuple[Store, State]:
    return store.truncate(DeviceOps, ring), sampler._truncated(DeviceOps, state)


def as_index(index: jax.Array) -> jax.Array:
    return _base.check_index(index).astype(jnp.promote_types(index.dtype, jnp.int32))


def blank(batch: Batch, real: jax.Array) -> Batch:
    """Make sure that rows which are not `real` cannot pass for data."""

    def fill(leaf: jax.Array) -> jax.Array:
        value = np.nan if jnp.issubdtype(leaf.dtype, jnp.inexact) else 0
        return jnp.where(expand(real, leaf), leaf, np.array(value, leaf.dtype))

    return jax.tree.map(fill, batch)


def _blank_if_needed(batch: Batch, real: jax.Array) -> Batch:
    """For the CPU, where `blank` would double the time to sample images, and a loop is free.

    The loop all but never runs, and works in place. An accelerator would wait for its condition.
    """
    return jax.lax.while_loop(
        lambda carry: ~carry[1],
        lambda carry: (blank(carry[0], jnp.zeros((), bool)), jnp.ones((), bool)),
        (batch, real),
    )[0]
