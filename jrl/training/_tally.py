"""Metrics that add up inside compiled code, between two reports."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jrl.batch import Batch
from jrl.losses._pieces import Info


class Entry(NamedTuple):
    """A sum of `size` values, and the first step at which one was not finite, or -1."""

    total: jax.Array
    size: jax.Array
    failed_at: jax.Array


Tally = dict[str, Entry]


def of_info(info: Info, step: jax.Array) -> Tally:
    """One update's scalars. Only its loss terms can fail."""

    def entry(name: str, value: jax.Array) -> Entry:
        failed = ~jnp.isfinite(value) & name.startswith("loss")
        return Entry(value.astype(jnp.float32), jnp.int32(1), jnp.where(failed, step, -1))

    return {name: entry(name, value) for name, value in info.items() if value.ndim == 0}


def of_episodes(episodes: Batch) -> Tally:
    """The episodes that ended, from `track_episodes`."""
    done = episodes["done"]

    def entry(values: jax.Array) -> Entry:
        total = jnp.where(done, values, 0).sum(dtype=jnp.float32)
        return Entry(total, done.sum(dtype=jnp.int32), jnp.int32(-1))

    return {name: entry(episodes[name]) for name in ("episode_return", "episode_length")}


def merge(earlier: Tally, later: Tally) -> Tally:
    """Add up two tallies. Names that only one has are kept."""

    def add(a: Entry, b: Entry) -> Entry:
        failed_at = jnp.where(a.failed_at < 0, b.failed_at, a.failed_at)
        return Entry(a.total + b.total, a.size + b.size, failed_at)

    return earlier | {k: add(earlier[k], x) if k in earlier else x for k, x in later.items()}


def empty(names: Iterable[str]) -> Tally:
    """A tally of nothing."""
    return {name: Entry(jnp.float32(0), jnp.int32(0), jnp.int32(-1)) for name in names}


def means(tally: Tally) -> dict[str, jax.Array]:
    """Each metric's mean, or NaN where it had no values."""
    return {name: entry.total / entry.size for name, entry in tally.items()}


def check(tally: Tally) -> None:
    """Raise if a loss term was not finite, naming the first."""
    failures = {name: int(entry.failed_at) for name, entry in tally.items() if entry.failed_at >= 0}
    if failures:
        step = min(failures.values())
        names = ", ".join(f"'{name}'" for name, at in sorted(failures.items()) if at == step)
        raise FloatingPointError(
            f"{names} became NaN or infinite at step {step:,}. Checkpoints from before are kept."
        )
