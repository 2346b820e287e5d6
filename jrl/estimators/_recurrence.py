"""The reverse linear recurrence behind every return and advantage."""

import math
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jrl._common.ranges import check_choice

Method: TypeAlias = Literal["auto", "sequential", "parallel"]
_Step: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]

# On an accelerator each step of a loop costs a kernel launch. The log-depth form avoids that at
# about three times the memory traffic, so it is taken unless the loop is short, or one step is
# wide enough to outlast its launch. Both bounds come from that reasoning, not from a measurement.
_PARALLEL_MIN_STEPS = 16
_PARALLEL_MAX_WIDTH = 2**18
# Rows that lie a power of two apart share a set of the CPU's cache, which has 8 to 12 places.
_BLOCK_ROWS = 8


def accumulate(
    term: jax.Array, decay: jax.Array, cut: jax.Array, axis: int, method: Method
) -> jax.Array:
    """Solve xₜ = termₜ + decayₜ xₜ₊₁ along `axis`, without the tail where `cut` or at the end.

    The tail is dropped by `where`, so no NaN crosses a cut. `decay` may be a scalar.
    """
    check_choice(method, "method", Method)
    if term.size == 0:
        return term
    # Whatever the rank, the solvers see [rows, T, columns].
    shape = term.shape
    folded = (math.prod(shape[:axis]), shape[axis], -1)
    term, decay, cut = (x.reshape(folded) if x.ndim else x for x in (term, decay, cut))
    solve = {"auto": _auto, "sequential": _sequential, "parallel": _parallel}[method]

    def terms_of(x: jax.Array) -> jax.Array:
        return x - decay * jnp.where(cut | is_last(x.shape, 1), 0, jnp.roll(x, -1, 1))

    def solve_transposed(_: object, y: jax.Array) -> jax.Array:
        earlier = (jnp.roll(x, 1, 1)[:, ::-1] if x.ndim else x for x in (decay, cut))
        return solve(y[:, ::-1], *earlier)[:, ::-1]

    # As a linear solve, the gradient is the same recurrence run forward in time. Differentiating
    # the in-place loop itself would touch the whole array at every step.
    x = lax.custom_linear_solve(terms_of, term, lambda _, b: solve(b, decay, cut), solve_transposed)
    return x.reshape(shape)


def is_last(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Flag the last step of the window."""
    return lax.broadcasted_iota(jnp.int32, shape, axis) == shape[axis] - 1


def _auto(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    steps = term.shape[1]
    if steps < _PARALLEL_MIN_STEPS or term.size // steps > _PARALLEL_MAX_WIDTH:
        return _sequential(term, decay, cut)
    return lax.platform_dependent(term, decay, cut, cpu=_in_blocks, default=_parallel)


def _sequential(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    return lax.platform_dependent(term, decay, cut, cpu=_in_blocks, default=_time_major)


def _time_major(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    """`_loop` with each step's entries side by side in memory."""
    rows, steps, columns = term.shape
    moved = (x.swapaxes(0, 1).reshape(1, steps, -1) if x.ndim else x for x in (term, decay, cut))
    return _loop(0, 1, *moved).reshape(steps, rows, columns).swapaxes(0, 1)


def _in_blocks(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    """`_loop` over a few rows at a time. On a CPU that costs less than to transpose them."""

    def solve(block: jax.Array, xs: jax.Array) -> jax.Array:
        return _loop(block * _BLOCK_ROWS, _BLOCK_ROWS, xs, decay, cut)

    blocks, rest = divmod(len(term), _BLOCK_ROWS)
    xs = lax.fori_loop(0, blocks, solve, term) if blocks else term
    return _loop(len(term) - rest, rest, xs, decay, cut) if rest else xs


def _loop(
    first: jax.Array | int, rows: int, term: jax.Array, decay: jax.Array, cut: jax.Array
) -> jax.Array:
    """Overwrite the terms of some rows from the end. A scan would allocate a second array."""
    _, steps, columns = term.shape

    def at(x: jax.Array, t: jax.Array | int) -> jax.Array:
        place, sizes = (first, t, 0), (rows, 1, columns)
        return lax.dynamic_slice(x, place, sizes, allow_negative_indices=False) if x.ndim else x

    def step(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (xs, tail), t = carry, steps - 2 - i
        x = at(xs, t) + jnp.where(at(cut, t), 0, at(decay, t) * tail)
        return lax.dynamic_update_slice(xs, x, (first, t, 0), allow_negative_indices=False), x

    return lax.fori_loop(0, steps - 1, step, (term, at(term, steps - 1)))[0]


def _parallel(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    """Each step is an affine map of its successor, and such maps compose associatively."""

    def compose(later: _Step, earlier: _Step) -> _Step:
        (term1, decay1, cut1), (term0, decay0, cut0) = later, earlier
        return term0 + jnp.where(cut0, 0, decay0 * term1), decay0 * decay1, cut0 | cut1

    steps = (term, jnp.broadcast_to(decay, term.shape), cut)
    return lax.associative_scan(compose, steps, reverse=True, axis=1)[0]
