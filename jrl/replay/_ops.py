"""The few array operations that NumPy and JAX spell differently.

Every rule of this package is written once, against `ops`. `HostOps` runs it in place on NumPy
arrays, Python integers and a NumPy generator. `DeviceOps` traces it, with a JAX key.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # of NumPy or JAX, or a Python number on the host
Carry = TypeVar("Carry")


class HostOps:
    xp: Any = np
    minimum: Any = min  # of scalars
    integer: Any = int  # Python's arithmetic on scalars is many times faster than NumPy's.

    @staticmethod
    def agree(count: Array) -> Array:
        """The largest value that `count` has on any of the devices that share the buffer."""
        return count

    @staticmethod
    def select(condition: Array, yes: Array, no: Array) -> Array:
        """`where`, for a scalar condition."""
        return yes if condition else no

    @staticmethod
    def take(array: Array, index: Array) -> Array:
        """Read rows. The index is within bounds."""
        return array.take(index, 0)

    @staticmethod
    def put(array: Array, index: Array, values: Array, where: Array = None) -> Array:
        """Write rows, in any order, skipping those where `where` is false."""
        if where is not None:
            index, values = index[where], values[where] if np.ndim(values) else values
        array[index] = values
        return array

    @staticmethod
    def put_last(array: Array, index: Array, values: Array, where: Array) -> Array:
        """As `put` on a float vector, but the last write to a repeated index wins."""
        return HostOps.put(array, index, values, where)

    @staticmethod
    def put_slice(array: Array, start: int, values: Array) -> Array:
        array[start : start + len(values)] = values
        return array

    @staticmethod
    def put_run(array: Array, start: Array, values: Array) -> Array:
        """Write consecutive rows from `start`, going round the end at most once."""
        fits = min(len(values), len(array) - start)
        array[start : start + fits] = values[:fits]
        if fits < len(values):
            array[: len(values) - fits] = values[fits:]
        return array

    @staticmethod
    def cummax(array: Array) -> Array:
        return np.maximum.accumulate(array)

    @staticmethod
    def search(ascending: Array, values: Array) -> Array:
        """The index of the first of 2ᵏ − 1 entries that is above each value."""
        if len(values) < 1024:
            return ascending.searchsorted(values, "right")
        # `searchsorted` mispredicts every other branch. Bisecting all at once is 4 times faster.
        index, step = np.zeros(len(values), np.intp), len(ascending) + 1
        while step := step // 2:
            index += step * (ascending[step - 1 :].take(index) <= values)
        return index

    @staticmethod
    def repeat(count: int, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
        for _ in range(count):
            carry = step(carry)
        return carry

    @staticmethod
    def bits(rng: Any, count: int) -> Array:
        return rng.bit_generator.random_raw(count).astype(np.uint32)

    @staticmethod
    def uniform(rng: Any, shape: tuple[int, ...]) -> Array:
        """float32 draws from [0, 1)."""
        return rng.random(shape, np.float32)

    @staticmethod
    def below(rng: Any, bound: Array, count: int) -> Array:
        """Integer draws from [0, bound)."""
        return (rng.random(count) * bound).astype(np.intp)  # Twice as fast as `rng.integers`.


class DeviceOps:
    xp: Any = jnp
    minimum: Any = staticmethod(jnp.minimum)
    integer: Any = staticmethod(jnp.int32)
    select: Any = staticmethod(jnp.where)
    cummax: Any = staticmethod(jax.lax.cummax)
    agree: Any = staticmethod(HostOps.agree)

    @staticmethod
    def take(array: Array, index: Array) -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    @staticmethod
    def put(array: Array, index: Array, values: Array, where: Array = None) -> Array:
        if where is not None:
            index = jnp.where(where, index, len(array))
        return array.at[index].set(values, mode="drop", wrap_negative_indices=False)

    @staticmethod
    def put_last(array: Array, index: Array, values: Array, where: Array) -> Array:
        # XLA leaves the winner of a repeated index open. So the writers first hold an election in
        # the very cells that they are about to overwrite, which needs no sort and no scratch array.
        cell = jnp.where(where, index, len(array))
        order = jnp.arange(len(index), dtype=array.dtype)
        array = array.at[cell].set(0, mode="drop").at[cell].max(order, mode="drop")
        return DeviceOps.put(array, cell, values, array.at[cell].get(mode="clip") == order)

    @staticmethod
    def put_slice(array: Array, start: int, values: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(array, values, start, 0)

    @staticmethod
    def put_run(array: Array, start: Array, values: Array) -> Array:
        index = (start + jnp.arange(len(values), dtype=jnp.int32)) % len(array)
        return array.at[index].set(
            values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
        )

    @staticmethod
    def search(ascending: Array, values: Array) -> Array:
        # Comparing with every entry is one kernel on an accelerator, where bisection is a loop.
        cpu, default = (
            functools.partial(jnp.searchsorted, side="right", method=method)
            for method in ("scan", "compare_all")
        )
        return jax.lax.platform_dependent(ascending, values, cpu=cpu, default=default)

    @staticmethod
    def repeat(count: int, step: Callable[[Carry], Carry], carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, count, lambda _, carry: step(carry), carry) if count else carry

    @staticmethod
    def bits(rng: Any, count: int) -> Array:
        return jax.random.bits(rng, (count,), jnp.uint32)

    @staticmethod
    def uniform(rng: Any, shape: tuple[int, ...]) -> Array:
        return jax.random.uniform(rng, shape, jnp.float32)

    @staticmethod
    def below(rng: Any, bound: Array, count: int) -> Array:
        # The high word of 64 random bits times the bound has no bias to speak of.
        high, low = jax.random.bits(rng, (2, count), jnp.uint32)
        bound = jnp.asarray(bound).astype(jnp.uint32)
        middle = high * bound
        carry = middle + _high_word(low, bound) < middle
        # The remainder changes nothing. But XLA does not repeat one, so it keeps all of the above
        # out of the gathers, which would compute it again for each number that they read.
        drawn = jax.lax.rem(_high_word(high, bound) + carry, jnp.maximum(bound, 1))
        return drawn.astype(jnp.int32)


def _high_word(a: Array, b: Array) -> Array:
    """⌊a b / 2³²⌋ of two uint32, without 64-bit integers."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((cross & 0xFFFF) + a0 * b1 >> 16)


Ops: TypeAlias = type[HostOps] | type[DeviceOps]


def any_set(flags: list[Array], ndim: int) -> Array:
    """Whether any entry of any array is non-zero, for each place in their first `ndim` axes."""
    return functools.reduce(operator.or_, ((x != 0).any(tuple(range(ndim, x.ndim))) for x in flags))


def expand(flags: Array, like: Array) -> Array:
    """Give per-sample values trailing unit axes, up to the rank of `like`."""
    return flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))
