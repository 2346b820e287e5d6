"""Where a round's batch comes from: an env's rollout, a dataset's samples, or an iterator.

Each loader has `gather(request, collector) -> (collector, batch)`. Those that are pytrees run
inside the compiled program. The others run on the host between rounds.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrl import collectors
from jrl._common.device_memory import default_device, free_bytes
from jrl._common.dtypes import narrow
from jrl._common.flat import Flat
from jrl._common.prefetch import background
from jrl._common.pytrees import pytree
from jrl._common.span import Span
from jrl.batch import Batch, key_name
from jrl.datasets import Dataset, DeviceDataset
from jrl.envs import Env, Scaler
from jrl.training import _mesh

# How much of a device's free memory a dataset may take. The update and the buffer need the rest.
_SHARE_OF_MEMORY = 0.5
# A CPU gains little from a second copy of a large dataset, which may be mapped from disk.
_MOST_BYTES_ON_CPU = 2**31
_ROUNDS_OF_INDICES = 256


@pytree
@dataclasses.dataclass(frozen=True)
class Rollouts:
    """Rollouts of the requested policy, each with the scaling that the env left to do."""

    compiled: ClassVar[bool] = True
    env: Env = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})

    def gather(self, policy: collectors.Policy, collector: Any) -> tuple[Any, Any]:
        policy = Scaler.of(self.env, collector).wrap(policy)
        collector, rollout = collectors.collect(self.env, policy, collector, self.steps)
        return collector, (rollout, Scaler.of(self.env, collector))


_gather_compiled = jax.jit(Rollouts.gather)


@dataclasses.dataclass(frozen=True)
class HostRollouts:
    """Rollouts that are taken between rounds: of a host env, or for a buffer on the host.

    The policy acts on one device, and each process has its own envs.
    """

    compiled: ClassVar[bool] = False
    rollouts: Rollouts
    device: Any
    mesh: Mesh | None

    def gather(self, policy: Flat, collector: Any) -> tuple[Any, Any]:
        if self.mesh is None:
            return self._act(policy, collector)
        with jax.set_mesh(None):
            collector, (rollout, scaler) = self._act(_mesh.local_copy(policy), collector)
        return collector, (_mesh.distribute(rollout, self.mesh, axis=1), scaler)

    def _act(self, policy: Flat, collector: Any) -> tuple[Any, Any]:
        if self.rollouts.env.jittable:
            return _gather_compiled(self.rollouts, policy, collector)
        if self.device is None:
            return self.rollouts.gather(policy, collector)
        with jax.default_device(self.device):
            return self.rollouts.gather(jax.device_put(policy, self.device), collector)


@pytree
@dataclasses.dataclass(frozen=True)
class Samples:
    """Samples of a dataset on the device, by the requested key."""

    compiled: ClassVar[bool] = True
    data: DeviceDataset
    batch_size: int = dataclasses.field(metadata={"static": True})
    span: Span = dataclasses.field(metadata={"static": True})

    def gather(self, key: jax.Array, collector: None) -> tuple[None, Batch]:
        return None, draw(self.data, key, self.batch_size, self.span)


@dataclasses.dataclass(frozen=True)
class Batches:
    """Whatever an iterator gives. Their samples lie along `axis`."""

    compiled: ClassVar[bool] = False
    batches: Iterator[Batch]
    mesh: Mesh | None
    axis: int = 0

    def gather(self, request: Any, collector: None) -> tuple[None, Batch]:
        batch = next(self.batches)
        return None, batch if self.mesh is None else _mesh.distribute(batch, self.mesh, self.axis)


def sample_ahead(
    data: Dataset, key: jax.Array, first: int, batch_size: int, span: Span, mesh: Mesh | None
) -> Batches:
    """Draw what `Samples` would from round `first` on, on a thread, while the device learns."""
    process, processes = _mesh.share_of_this_process(mesh)

    def with_goals() -> Iterator[Batch]:
        ours = operator.itemgetter(np.split(np.arange(batch_size), processes)[process])
        for number in itertools.count(first):
            batch = data.sample(sampling_key(key, np.uint32(number)), batch_size)
            yield jax.device_put(batch) if mesh is None else jax.tree.map(ours, batch)

    def batches() -> Iterator[Batch]:
        for start in itertools.count(first, _ROUNDS_OF_INDICES):
            rounds = np.arange(start, start + _ROUNDS_OF_INDICES).astype(np.uint32)
            for indices in np.asarray(_indices(key, rounds, len(data), batch_size, span)):
                batch = read(data, np.split(indices, processes, axis=1)[process], span)
                yield jax.device_put(batch) if mesh is None else batch

    source = with_goals() if data.is_random else batches()
    return Batches(background(source, 2), mesh, axis=int(not span.is_one_row))


@jax.jit(static_argnums=(2, 3, 4))
def _indices(key: jax.Array, rounds: Any, size: int, batch_size: int, span: Span) -> jax.Array:
    keys = jax.vmap(sampling_key, (None, 0))(key, rounds)
    return jax.vmap(lambda key: window_indices(key, size, batch_size, span))(keys)


def to_device(data: Dataset | DeviceDataset, batch_size: int, mesh: Mesh | None) -> Any:
    """Move a dataset to the device, or shard it over the mesh. One without room stays as it is."""
    shards = mesh.size if mesh is not None and batch_size % mesh.size == 0 else 1
    whole = None if mesh is None else jax.NamedSharding(mesh, jax.P())
    if isinstance(data, DeviceDataset):
        if data.mesh is not None:
            raise ValueError("pass the dataset itself with 'mesh', over which it is then sharded")
        if mesh is None:
            return data
        return jax.device_put(jax.device_get(data), whole)
    device = default_device() if mesh is None else mesh.local_devices[0]
    free = free_bytes(device)
    room = np.inf if free is None else free * _SHARE_OF_MEMORY
    if device.platform == "cpu" or free is None:
        room = min(room, _MOST_BYTES_ON_CPU)
    too_large = data.nbytes / shards > room
    if too_large if mesh is None else _mesh.greatest(too_large)[0]:
        return data
    return data.to_device(mesh if shards > 1 else whole)


def sampling_key(key: jax.Array, rounds: Any) -> jax.Array:
    """The key by which a round samples a dataset, given the run's."""
    return jax.random.fold_in(jax.random.fold_in(key, rounds), 1)


def window_indices(key: jax.Array, size: int, batch_size: int, span: Span) -> jax.Array:
    """`[steps, batch_size]`: the rows that `dataset.sample` draws, and those that follow them."""
    first = jax.random.randint(key, (batch_size,), 0, size, jnp.int32)
    steps = span.burn_in + (span.sequence_length or span.n_step)
    rows = first + jnp.arange(steps, dtype=jnp.int32)[:, None]
    # A sequence goes on from the last episode to the first, so each row is learned from as often.
    return rows % size if span.sequence_length else jnp.minimum(rows, size - 1)


def draw(data: Any, key: jax.Array, batch_size: int, span: Span) -> Batch:
    """Sample a dataset on the device: transitions, or for several steps windows of them."""
    if span.is_one_row:
        return data.sample(key, batch_size)
    return data[window_indices(key, len(data), batch_size, span)]


def read(data: Any, indices: np.ndarray, span: Span) -> Batch:
    """What `draw` gives, from a dataset on the host and its `window_indices`."""
    return narrow_batch(data[indices[0] if span.is_one_row else indices])


def narrow_batch(batch: Batch) -> Batch:
    """Give NumPy arrays the dtypes that JAX would, but refuse values that do not fit them."""
    if not any(isinstance(x, np.ndarray) and x.itemsize > 4 for x in jax.tree.leaves(batch)):
        return batch
    return jax.tree.map_with_path(
        lambda path, x: narrow(x, key_name(path)) if isinstance(x, np.ndarray) else x, batch
    )
