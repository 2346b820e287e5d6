"""The buffer that is split over the devices of a mesh.

Each device runs an ordinary buffer for its share of the envs. A global array is those buffers'
arrays joined end to end, so no program has to reshape one. The ring is kept whole, in the numbers
of one ordinary buffer for all envs: the devices always hold the same steps.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common import shards as _shards
from jrl._common.counts import check_count
from jrl._common.pytrees import pytree
from jrl._common.shards import WHOLE, Mesh
from jrl._common.span import Span
from jrl.batch import Batch, Scalar
from jrl.replay import _base, _device, _sum_tree
from jrl.replay._device import Buffer
from jrl.replay._frames import FrameStack
from jrl.replay._goals import Goals
from jrl.replay._host import HostBuffer
from jrl.replay._ops import DeviceOps
from jrl.replay._ring import Ring
from jrl.replay._samplers import Prioritized, Sampler, State
from jrl.replay._schema import Schema
from jrl.replay._store import Store

_MOST_TRANSITIONS = 2**30  # Indices and their sums fit int32.
_PIECE_BYTES = 2**26


@pytree
@dataclasses.dataclass(eq=False, repr=False)
class ShardedBuffer(Buffer):
    """A `Buffer` whose envs are dealt out over a mesh, so that capacity grows with the devices.

    It holds the same transitions at the same indices as a `Buffer`. Each device draws an equal
    share of a batch from its own envs, and keeps it: a batch is split along its first axis.
    Across processes, every process makes every call.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> buffer = ShardedBuffer.create({"action": 0}, capacity=800, num_envs=8, mesh=mesh)
        >>> buffer = buffer.add({"action": np.arange(80).reshape(10, 8)})
        >>> buffer, batch = buffer.sample(jax.random.key(0), 16)
        >>> int(buffer.size), bool((batch["action"] == batch["index"]).all())
        (80, True)
    """

    mesh: Mesh = dataclasses.field(metadata={"static": True})
    # The entries of the sampler's state that are one number on each device.
    _scalars: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    _PLACE = "one device's share of the buffer"

    @classmethod
    def create(  # type: ignore[override]
        cls,
        example: Batch,
        capacity: int,
        sampler: Sampler | None = None,
        *,
        num_envs: int,
        frames: FrameStack | Sequence[FrameStack] = (),
        mesh: Mesh,
    ) -> "ShardedBuffer":
        """Make an empty buffer. See `Buffer.create` for the first five arguments.

        Args:
            mesh: The devices, all axes together. `num_envs` must be a multiple of their number.

        Raises:
            MemoryError: A device has no room for its share.
        """
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise TypeError(f"'mesh' is {mesh!r}; expected one from jax.make_mesh")
        envs = _shards.share(check_count(num_envs, "num_envs"), mesh, "num_envs")
        schema = Schema.of(example, narrow=True)
        _, whole, sampler = _base.plan(schema, capacity, sampler, num_envs, frames)
        store, ring, _ = _base.plan(schema, whole.capacity // mesh.size, sampler, envs, frames)
        devices = mesh.local_devices if isinstance(mesh, jax.sharding.Mesh) else None
        _device.require_buffer_room(store, ring, sampler, devices)
        if whole.capacity > _MOST_TRANSITIONS:
            raise ValueError(f"'capacity' is {capacity:,}; the most is {_MOST_TRANSITIONS:,}")

        def allocate(sampler: Sampler) -> ShardedBuffer:
            state = sampler._create(DeviceOps, ring)
            if isinstance(sampler, Prioritized):
                state["rarest"] = jnp.full((), np.inf, jnp.float32)
            return cls._joined(Buffer._of(store.allocate(jnp.zeros), ring, sampler, state), mesh)

        specs = jax.eval_shape(allocate, sampler)._specs()
        return jax.jit(_shards.on_each_device(allocate, mesh, (WHOLE,), specs))(sampler)

    @property
    def shardings(self) -> Any:
        """The sharding of each leaf, as a pytree like this one, also after `jax.eval_shape`."""
        return jax.tree.map(lambda spec: jax.NamedSharding(self.mesh, spec), self._specs())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file of an ordinary buffer, through the host's memory. Process 0 writes."""
        copy = _copy(self, HostBuffer)
        if jax.process_index() == 0:
            copy.save(path)

    @classmethod
    def load(  # type: ignore[override]
        cls, path: str | os.PathLike[str], *, mesh: Mesh
    ) -> "ShardedBuffer":
        """Open what any kind of buffer saved, on any number of devices. A new epoch begins."""
        saved = HostBuffer.load(path)
        if saved.ragged:
            raise ValueError(f"{path} holds items of varying shape: open it as a HostBuffer")
        return _copy(saved, cls, mesh=mesh)

    def _available(self) -> Any:
        available = super()._available()
        return available.min() if available.ndim else available

    def _with(self, store: Store, ring: Ring, state: State) -> Self:
        return type(self)(store, ring, self.sampler, state, self.mesh, self._scalars)

    def _added(self, leaves: list[Any]) -> Self:
        store, state, ring = _add(self._store, self._state, self._emptied(), leaves)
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
        count = _shards.share(count, self.mesh, "batch_size")
        return _sample(self, key, count, span, gamma, beta, goals)

    def _updated(self, index: Any, error: Any) -> State:
        return _update(self._state, self._emptied(), index, error)

    def _truncated(self) -> Self:
        store, state = _truncate(self._store, self._state, self._emptied())
        return self._with(store, self._ring, state)

    def _rows(self, index: Any, n: int, gamma: Scalar | None) -> Batch:
        return _read(self, index, n, gamma)

    def _masses(self, index: np.ndarray) -> np.ndarray:
        return np.asarray(_masses(self, index.astype(np.int32)))

    def _after_reading(self, batch: Batch) -> Self:
        def order(buffer: Self, batch: Batch) -> ShardedBuffer:
            return self._joined(buffer._local()._after_reading(batch), self.mesh)

        return self._map(order, (_shards.split(self.mesh),), self._specs())(batch)

    def _emptied(self) -> Self:
        """All but the arrays that are donated."""
        return self._with(dataclasses.replace(self._store, columns=(), frames=()), self._ring, {})

    def _specs(self) -> Any:
        split = _shards.split(self.mesh)
        return jax.tree.map(lambda leaf: split if leaf.ndim else WHOLE, self)

    def _map(self, function: Any, in_specs: tuple[Any, ...], out_specs: Any) -> Any:
        """Call `function(this device's part of the buffer, *arguments)` on each device."""
        mapped = _shards.on_each_device(function, self.mesh, (self._specs(), *in_specs), out_specs)
        return lambda *arguments: mapped(self, *arguments)

    # The rest is for use on each device.

    def _local(self) -> Buffer:
        """This device's ordinary buffer."""
        ring = self._ring.scaled(lambda count: count // self.mesh.size)
        state = {name: x[0] if name in self._scalars else x for name, x in self._state.items()}
        return Buffer(self._store, ring, self.sampler, state)

    @classmethod
    def _joined(cls, local: Buffer, mesh: Mesh) -> Self:
        """The inverse of `_local`."""
        ring = local._ring.scaled(lambda count: count * mesh.size)
        scalars = tuple(sorted(name for name, x in local._state.items() if not x.ndim))
        state = jax.tree.map(jnp.atleast_1d, local._state)
        return cls(local._store, ring, local.sampler, state, mesh, scalars)

    def _global_index(self, index: jax.Array) -> jax.Array:
        envs = self.num_envs // self.mesh.size
        env = _shards.device_number() * envs + index % envs
        return jnp.where(index < 0, -1, index // envs * self.num_envs + env)

    def _local_index(self, index: jax.Array) -> jax.Array:
        """-1 for the rows of other devices."""
        envs = self.num_envs // self.mesh.size
        step, env = jnp.divmod(_device.as_index(index), self.num_envs)
        owned = (index >= 0) & (env // envs == _shards.device_number())
        return jnp.where(owned, (step * envs + env % envs).astype(int), -1)


class _ShardOps(DeviceOps):
    @staticmethod
    def agree(count: Any) -> Any:
        return jax.lax.pmax(count, _shards.axes())


@jax.jit(donate_argnames=("store", "state"))
def _add(
    store: Store, state: State, rest: ShardedBuffer, leaves: list[Any]
) -> tuple[Store, State, Ring]:
    buffer, schema, envs = rest._with(store, rest._ring, state), store.schema, rest.num_envs
    steps = len(jax.eval_shape(lambda x: schema.rows(x, envs), leaves)[0]) // envs
    leaves = [x.reshape(steps, envs, *f.shape) for x, f in zip(leaves, schema.fields, strict=True)]

    def add(part: ShardedBuffer, leaves: list[Any]) -> ShardedBuffer:
        local = part._local()
        rows = schema.rows(leaves, local.num_envs)
        store, state, ring = _base.add(
            _ShardOps, local._store, local._state, local._ring, local.sampler, rows
        )
        return part._joined(local._with(store, ring, _compared(state)), part.mesh)

    buffer = buffer._map(add, (_shards.split(buffer.mesh, axis=1),), buffer._specs())(leaves)
    return buffer._store, buffer._state, buffer._ring


@jax.jit(static_argnames=("count", "span"))
def _sample(
    buffer: ShardedBuffer,
    key: jax.Array,
    count: int,
    span: Span,
    gamma: Scalar | None,
    beta: Scalar | None,
    goals: Goals | None,
) -> tuple[State, Batch]:
    def sample(
        part: ShardedBuffer, key: jax.Array, gamma: Any, beta: Any, goals: Any
    ) -> tuple[State, Batch]:
        local = part._local()
        changed, batch = local._drawn(_shards.own_key(key), count, span, gamma, beta, goals)
        if isinstance(local.sampler, Prioritized):
            # Rescale from this device's rarest row to the rarest of all.
            gap = jnp.where(local.can_sample, local._state["rarest"] - _rarest(local._state), 0)
            beta = jnp.asarray(local.sampler.beta if beta is None else beta, jnp.float32)
            batch["priority_weight"] *= jnp.exp(beta * jnp.minimum(gap, 0))
        batch["index"] = part._global_index(batch["index"])
        return jax.tree.map(jnp.atleast_1d, changed), batch

    return buffer._map(sample, (WHOLE,) * 4, _shards.split(buffer.mesh))(key, gamma, beta, goals)


@jax.jit(donate_argnames="state")
def _update(state: State, rest: ShardedBuffer, index: Any, error: Any) -> State:
    """Every device sees every index, so that they need not come in the order of a sample."""

    def update(part: ShardedBuffer, index: Any, error: Any) -> State:
        state = part._local()._updated(part._local_index(index), error)
        return jax.tree.map(jnp.atleast_1d, _compared(state))

    buffer = rest._changed(state)
    return buffer._map(update, (WHOLE, WHOLE), _shards.split(buffer.mesh))(index, error)


@jax.jit(donate_argnames=("store", "state"))
def _truncate(store: Store, state: State, rest: ShardedBuffer) -> tuple[Store, State]:
    def truncate(part: ShardedBuffer) -> ShardedBuffer:
        return part._joined(part._local().truncate(), part.mesh)

    buffer = rest._with(store, rest._ring, state)
    buffer = buffer._map(truncate, (), buffer._specs())()
    return buffer._store, buffer._state


@jax.jit(static_argnames="n")
def _read(buffer: ShardedBuffer, index: Any, n: int, gamma: Scalar | None) -> Batch:
    def read(part: ShardedBuffer, index: Any, gamma: Any) -> Batch:
        own = part._local_index(index)
        batch = _shards.from_owners(part._local()._rows(own, n, gamma), own >= 0)
        return _device.blank(batch, part._ring.holds(_device.as_index(index)))

    return buffer._map(read, (WHOLE, WHOLE), WHOLE)(index, gamma)


@jax.jit
def _masses(buffer: ShardedBuffer, index: Any) -> jax.Array:
    def masses(part: ShardedBuffer, index: Any) -> jax.Array:
        own = part._local_index(index)
        return _shards.from_owners(_sum_tree.masses(DeviceOps, part._state["sums"], own), own >= 0)

    return buffer._map(masses, (WHOLE,), WHOLE)(index)


def _compared(state: State) -> State:
    """After priorities change, share the two numbers that span devices, so that no draw has to."""
    if "sums" not in state:
        return state
    largest, rarest = _ShardOps.agree(jnp.stack([state["max_priority"], -_rarest(state)]))
    return state | {"max_priority": largest, "rarest": -rarest}


def _rarest(state: State) -> jax.Array:
    """The log of the least chance that a row of this device has in a draw."""
    return jnp.log(_sum_tree.least(state["mins"])) - jnp.log(_sum_tree.total(state["sums"]))


def _copy(source: Any, kind: Any, **options: Any) -> Any:
    """A buffer of another kind with the same rows at the same indices, and their priorities."""
    schema, ring = source._store.schema, source._ring
    target = kind.create(
        schema.treedef.unflatten(schema.fields),
        ring.capacity,
        jax.tree.map(float, source.sampler),
        num_envs=ring.num_envs,
        frames=source.frames,
        **options,
    )
    index = source.indices().reshape(-1, ring.num_envs)
    if not index.size:
        return target
    target._ring = target._ring.moved(target._ring.cursor + int(index[0, 0]), target._ring.size)
    step_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(source.read(index[0])))
    length = 1 + _PIECE_BYTES // max(step_bytes, 1)
    for start in range(0, len(index), length):
        target = target.add(source.read(index[start : start + length]))
    target = target.update_priority(index[0, :1], np.array([source.max_priority]))
    return target.update_priority(index, source.priorities(index))
