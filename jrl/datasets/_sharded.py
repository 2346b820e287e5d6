"""Samples that are dealt out over the devices of a mesh."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common import shards as _shards
from jrl._common.device_memory import require_room
from jrl._common.pytrees import pytree
from jrl._common.shards import WHOLE, Mesh
from jrl.batch import Batch
from jrl.datasets._table import SampleTable, draw_indices


@pytree
@dataclasses.dataclass(frozen=True)
class ShardedTable:
    """N samples on D devices, of which device d has those from d N / D up to (d + 1) N / D.

    A boundary that falls inside a sample gives it to both devices, and each draws it in proportion
    to its part. So every sample is equally likely, whether or not D divides N.

    Attributes:
        tables: Each device's own table, with their arrays joined end to end.
    """

    tables: SampleTable
    length: int = dataclasses.field(metadata={"static": True})
    mesh: Mesh = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, table: SampleTable, mesh: Mesh) -> Self:
        """Copy one share at a time, and only those of this process's devices."""
        length, sharding = len(table), jax.NamedSharding(mesh, _shards.split(mesh))
        count = (length + mesh.size - 2) // mesh.size + 1
        parts = _starts(length, mesh)[0][:, None] + np.arange(count)
        shard = table.shards(np.minimum(parts, length - 1))

        def joined(*pieces: Any) -> Any:
            shape = (len(pieces[0]) * mesh.size, *pieces[0].shape[1:])
            dtype = jax.dtypes.canonicalize_dtype(pieces[0].dtype)
            if not isinstance(mesh, jax.sharding.Mesh):
                return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
            return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

        if not isinstance(mesh, jax.sharding.Mesh):
            return cls(jax.tree.map(joined, shard(0)), length, mesh)
        with jax.set_mesh(None):
            placed = [
                _placed(shard(number), device)
                for number, device in enumerate(mesh.devices.flat)
                if device in mesh.local_devices
            ]
        return cls(jax.tree.map(joined, *placed), length, mesh)

    def __len__(self) -> int:
        return self.length

    def take(self, indices: jax.Array) -> Batch:
        """These samples, whole on every device."""

        def take(table: SampleTable, indices: jax.Array) -> Batch:
            firsts = jnp.asarray(_starts(self.length, self.mesh)[0])
            indices = jnp.clip(indices.astype(int), 0, self.length - 1)
            number = _shards.device_number()
            owner = (indices[..., None] >= firsts).sum(-1) - 1
            return _shards.from_owners(table.take(indices - firsts[number]), owner == number)

        specs = _shards.split(self.mesh), WHOLE
        return _shards.on_each_device(take, self.mesh, specs, WHOLE)(self.tables, indices)

    def sample(self, key: jax.Array, batch_size: int) -> Batch:
        """A batch of which each device draws and keeps its share."""
        mesh, split = self.mesh, _shards.split(self.mesh)
        count = _shards.share(batch_size, mesh, "batch_size")

        def sample(table: SampleTable, key: jax.Array) -> Batch:
            # A device's stretch is N long, in D-ths of a sample.
            place, *draws = draw_indices(_shards.own_key(key), self.length, count, table.random)
            offset = jnp.asarray(_starts(self.length, mesh)[1], jnp.uint32)[_shards.device_number()]
            indices = (offset + place.astype(jnp.uint32)) // mesh.size
            return table.take(indices.astype(jnp.int32), *draws)

        return _shards.on_each_device(sample, mesh, (split, WHOLE), split)(self.tables, key)


def _starts(length: int, mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """The sample in which each device's stretch begins, and how many D-ths into it."""
    return np.divmod(np.arange(mesh.size) * length, mesh.size)


def _placed(table: SampleTable, device: Any) -> SampleTable:
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(table))
    require_room(nbytes, "a share of this dataset", "Use `select`, or more devices.", [device])
    return jax.block_until_ready(jax.device_put(table, device))
