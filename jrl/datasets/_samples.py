"""Indexing, sampling and epochs, which transitions and windows share."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.counts import check_count
from jrl._common.prefetch import background
from jrl._common.pytrees import pytree
from jrl._common.shards import Mesh
from jrl.batch import Batch
from jrl.datasets._sharded import ShardedTable
from jrl.datasets._table import DRAWS, SampleTable, draw_indices


def generator(key: jax.Array) -> np.random.Generator:
    """NumPy's generator, seeded by a key. It shuffles far faster than XLA sorts."""
    return np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))


def positions(indices: Any, size: int) -> np.ndarray:
    """Turn an int, a slice, integers or a mask into checked positions, none negative."""
    if isinstance(indices, slice):
        return np.arange(*indices.indices(size))
    array = np.asarray(indices)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if not array.size:
        return array.astype(np.intp)
    if array.dtype.kind not in "iu":
        raise TypeError(
            f"expected an int, a slice, integers or a mask of {size:,}; got {indices!r}. "
            "To read one key of everything, write dataset[:][key]."
        )
    least, most = int(array.min()), int(array.max())
    if least < -size or most >= size:
        raise IndexError(f"index {most if most >= size else least} is out of range for {size:,}")
    array = array.astype(np.intp, copy=False)
    return np.asarray(array % size) if least < 0 else array


class Samples:
    """Numbered samples on the host."""

    def __init__(self, source: SampleTable, normalized: bool) -> None:
        self._source, self._normalized = source, normalized

    @property
    def observations_normalized(self) -> bool:
        """Whether `normalize_observations` has scaled them, so that they are not the env's own."""
        return self._normalized

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, indices: Any) -> Batch:
        """Read NumPy arrays, in the order asked for. Their leading axes are those of `indices`."""
        return self._source.take(positions(indices, len(self)))

    def read(self, indices: Any, rng: np.random.Generator) -> Batch:
        """As `samples[indices]`, but with any goals drawn as sampling draws them."""
        indices = positions(indices, len(self))
        draws = rng.integers(DRAWS, size=indices.shape) if self.is_random else None
        return self._source.take(indices, draws)

    @property
    def is_random(self) -> bool:
        """Whether sampling draws more than indices, such as goals."""
        return self._source.random

    @property
    def nbytes(self) -> int:
        """The size of the arrays behind these samples, in memory or mapped from disk."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._source))

    def sample(self, key: jax.Array | np.random.Generator, batch_size: int) -> Batch:
        """Draw NumPy arrays, `[batch_size, ...]`, uniformly and with replacement.

        A JAX key draws the indices on the device, after the work that is queued there. A NumPy
        generator waits for nothing.
        """
        check_count(batch_size, "batch_size")
        if isinstance(key, np.random.Generator):
            indices = key.integers(len(self), size=batch_size)
            draws = key.integers(DRAWS, size=batch_size) if self._source.random else None
            return self._source.take(indices, draws)
        drawn = draw_indices(key, len(self), batch_size, self._source.random)
        if isinstance(drawn, jax.core.Tracer):
            raise TypeError("this data is on the host. To sample under jit, pass in `.to_device()`")
        return self._source.take(*np.asarray(drawn))

    def epochs(
        self,
        key: jax.Array,
        batch_size: int,
        *,
        count: int | None = 1,
        drop_last: bool = False,
        prefetch: int = 2,
        device: Any = None,
    ) -> Iterator[Batch]:
        """Iterate over batches of JAX arrays that hold each sample once an epoch, shuffled anew.

        Args:
            key: Decides the order.
            batch_size: Samples in a batch.
            count: The number of epochs, or None for no end.
            drop_last: Leave out an epoch's last batch if it is short, which saves a compilation.
            prefetch: How many batches a background thread keeps ready.
            device: A device or a sharding, as for `jax.device_put`.
        """
        check_count(batch_size, "batch_size")
        size, rng = len(self), generator(key)
        if drop_last and batch_size > size:
            raise ValueError(f"with drop_last, {size:,} samples give no batch of {batch_size:,}")

        def batches() -> Iterator[Batch]:
            for _ in itertools.count() if count is None else range(count):
                order = rng.permutation(size)
                for start in range(0, size - drop_last * (size % batch_size), batch_size):
                    yield jax.device_put(self.read(order[start : start + batch_size], rng), device)

        return background(batches(), prefetch)

    def to_device(self, device: Any = None) -> "DeviceDataset":
        """Copy everything to a device, or to each device of a replicated sharding.

        Given a `jax.sharding.Mesh`, each of its devices gets only an equal share of the samples,
        and draws its share of every batch from those. An `AbstractMesh` gives only the shapes.
        """
        if isinstance(device, Mesh):
            return DeviceDataset(ShardedTable.of(self._source, device), self._normalized)
        return DeviceDataset(jax.device_put(self._source.compact(), device), self._normalized)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeviceDataset:
    """Transitions or windows on a device: a pytree to pass into `jit`, `scan` and `vmap`.

    `Dataset.to_device` and `Windows.to_device` make one. A key draws the same batch as there,
    unless the samples are split over a mesh. Then a batch is too, along its first axis.
    """

    _source: SampleTable | ShardedTable
    observations_normalized: bool = dataclasses.field(default=False, metadata={"static": True})

    # Indices out of range are clamped, as everywhere in JAX, so a `for` loop would never end.
    __iter__ = None

    def __len__(self) -> int:
        return len(self._source)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the samples are split over, if they are."""
        return self._source.mesh if isinstance(self._source, ShardedTable) else None

    def __repr__(self) -> str:
        return f"DeviceDataset({len(self):,} samples)"

    def __getitem__(self, indices: Any) -> Batch:
        """Read the samples at these indices, which may be traced."""
        if not isinstance(indices, jax.Array):
            indices = positions(indices, len(self))
        return _take(self._source, indices)

    def sample(self, key: jax.Array, batch_size: int) -> Batch:
        """Draw `[batch_size, ...]`, uniformly and with replacement. `batch_size` is static."""
        check_count(batch_size, "batch_size")
        return _sample(self._source, key, batch_size)


@jax.jit
def _take(source: SampleTable | ShardedTable, indices: jax.Array) -> Batch:
    return source.take(jnp.where(indices < 0, indices + len(source), indices))


@jax.jit(static_argnames="batch_size")
def _sample(source: SampleTable | ShardedTable, key: jax.Array, batch_size: int) -> Batch:
    if isinstance(source, ShardedTable):
        return source.sample(key, batch_size)
    return source.take(*draw_indices(key, len(source), batch_size, source.random))
