"""The reverse linear recurrence behind every return and advantage."""

import functools
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import lax

Method: TypeAlias = Literal["auto", "sequential", "parallel"]
_Step: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]

# On an accelerator each step of a loop costs a kernel launch. The log-depth form avoids that at
# about three times the memory traffic, so it is taken unless the loop is short, or one step is
# wide enough to outlast its launch. Both bounds come from that reasoning, not from a measurement.
_PARALLEL_MIN_STEPS = 16
_PARALLEL_MAX_WIDTH = 2**18


def accumulate(
    term: jax.Array, decay: jax.Array, cut: jax.Array, axis: int, method: Method
) -> jax.Array:
    """Solve xₜ = termₜ + decayₜ xₜ₊₁ along `axis`, without the tail where `cut` or at the end.

    The tail is dropped by `where`, so no NaN crosses a cut. `decay` may be a scalar.
    """
    if method not in get_args(Method):
        raise ValueError(f"'method' is {method!r}; expected one of {get_args(Method)}")
    if term.size == 0:
        return term
    term, cut = jnp.moveaxis(term, axis, 0), jnp.moveaxis(cut, axis, 0)
    decay = jnp.moveaxis(decay, axis, 0) if decay.ndim else decay
    solve = {"auto": _auto, "sequential": _sequential, "parallel": _parallel}[method]

    def terms_of(x: jax.Array) -> jax.Array:
        return x - decay * jnp.where(cut | is_last(x.shape, 0), 0, jnp.roll(x, -1, 0))

    def solve_transposed(_: object, y: jax.Array) -> jax.Array:
        def of_previous_step(x: jax.Array) -> jax.Array:
            return jnp.roll(x, 1, 0)[::-1] if x.ndim else x

        return solve(y[::-1], of_previous_step(decay), of_previous_step(cut))[::-1]

    # As a linear solve, the gradient is the same recurrence run forward in time. Differentiating
    # the in-place loop itself would touch the whole array at every step.
    x = lax.custom_linear_solve(terms_of, term, lambda _, b: solve(b, decay, cut), solve_transposed)
    return jnp.moveaxis(x, 0, axis)


def is_last(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Flag the last step of the window."""
    return lax.broadcasted_iota(jnp.int32, shape, axis) == shape[axis] - 1


def _auto(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    steps = len(term)
    if steps < _PARALLEL_MIN_STEPS or term.size // steps > _PARALLEL_MAX_WIDTH:
        return _sequential(term, decay, cut)
    return lax.platform_dependent(term, decay, cut, cpu=_sequential, default=_parallel)


def _sequential(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    """Overwrite the terms from the end. A scan would allocate and zero a second array."""

    def step(i: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        xs, x = carry
        t = len(term) - 2 - i
        now = functools.partial(
            lax.dynamic_slice_in_dim, slice_size=1, allow_negative_indices=False
        )
        x = now(xs, t) + jnp.where(now(cut, t), 0, (now(decay, t) if decay.ndim else decay) * x)
        return lax.dynamic_update_slice_in_dim(xs, x, t, 0, allow_negative_indices=False), x

    return lax.fori_loop(0, len(term) - 1, step, (term, term[-1:]))[0]


def _parallel(term: jax.Array, decay: jax.Array, cut: jax.Array) -> jax.Array:
    """Each step is an affine map of its successor, and such maps compose associatively."""

    def compose(later: _Step, earlier: _Step) -> _Step:
        (term1, decay1, cut1), (term0, decay0, cut0) = later, earlier
        return term0 + jnp.where(cut0, 0, decay0 * term1), decay0 * decay1, cut0 | cut1

    steps = (term, jnp.broadcast_to(decay, term.shape), cut)
    return lax.associative_scan(compose, steps, reverse=True)[0]
