"""A random permutation of any size that is computed where it is read, from a few words of seed.

An epoch over a million rows thus has no order to sort, store or copy. The permutation is a Feistel
network on a grid of just over `size` cells, applied again wherever it lands beyond `size`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jrl.replay._ops import Array, DeviceOps, HostOps, Ops

ROUNDS = 8
_LEAST_SIDE = 4  # Narrower grids mix too slowly.
_BLOCK = 16_384


def permutation(key: jax.Array, size: int) -> jax.Array:
    """As `jax.random.permutation`, whose sort would be a seventh of a small PPO round on a CPU."""
    return _permute(DeviceOps, jax.random.bits(key, (ROUNDS,), np.uint32), size, jnp.arange(size))


def shuffled(ops: Ops, seed: Array, size: Array, position: Array, count: int) -> Array:
    """`count` entries of the permutation from `position` on, going round its end.

    Args:
        seed: `[ROUNDS]` of uint32.
    """
    if ops is DeviceOps:
        return _permute(ops, seed, size, (position + ops.xp.arange(count)) % size)
    # NumPy pays by the call, so many batches are computed at once. A buffer that grows between
    # samples never gets past an epoch's first batch, which is why that one is computed alone.
    if position == 0:
        return _permute(ops, seed, size, np.arange(count) % size)
    offset = position % _BLOCK
    block = _block(seed.tobytes(), int(size), int(position - offset), count)
    return block[offset : offset + count].copy()


@functools.lru_cache(maxsize=8)
def _block(seed: bytes, size: int, start: int, overlap: int) -> np.ndarray:
    positions = np.arange(start, min(start + _BLOCK, size) + overlap)
    positions[size - start :] %= size
    return _permute(HostOps, np.frombuffer(seed, np.uint32), size, positions)


def _permute(ops: Ops, seed: Array, size: Array, position: Array) -> Array:
    xp = ops.xp
    size = xp.uint32(size)
    # Integers only: a saved epoch must go on in the same order on any machine.
    bits = xp.sum(size >> xp.arange(0, 32, 2, dtype="uint32") > 1, dtype="uint32")
    shift = xp.maximum(bits, _LEAST_SIDE.bit_length() - 1)
    width = xp.uint32(1) << shift
    height = xp.maximum((size + width - 1) >> shift, _LEAST_SIDE)

    def noise(value: Array, key: Array) -> Array:
        value = (value ^ key) * np.uint32(0x9E3779B1)
        return (value ^ (value >> 15)) * np.uint32(0x85EBCA6B) >> 16

    def scramble(cell: Array) -> Array:
        row, column = cell >> shift, cell & (width - 1)
        for k in range(0, ROUNDS, 2):
            row = row + (noise(column, seed[k]) * height >> 16)
            row = xp.minimum(row, row - height)  # Unsigned, so this is row % height.
            column = (column + noise(row, seed[k + 1])) & (width - 1)
        return row << shift | column

    cell = position.astype("uint32")
    if ops is DeviceOps:
        cell, _ = jax.lax.while_loop(
            lambda carry: carry[1].any(),
            lambda carry: (new := xp.where(carry[1], scramble(carry[0]), carry[0]), new >= size),
            (cell, xp.ones(cell.shape, bool)),
        )
        return cell.astype("int32")
    cell = scramble(cell)
    while (outside := np.flatnonzero(cell >= size)).size:
        cell[outside] = scramble(cell[outside])
    return cell.astype(np.intp)
