"""Episode returns and lengths, across consecutive batches."""

from typing import Any

import jax
import jax.numpy as jnp

from jrl.batch import Batch, get, per_sample
from jrl.envs.adapters import RunningReturn, raw_reward


def track_episodes(running: Any, batch: Batch) -> tuple[RunningReturn, Batch]:
    """Follow each env's episodes through a batch `[T, N]`. It is pure, and works under `jit`.

    Returns sum the env's own rewards, before any clipping or normalisation.

    Args:
        running: What the last call returned, with the `total` and `length` so far of each env's
            open episode. None if the batch starts at a reset. A `scan` starts from
            `jrl.envs.adapters.RunningReturn.zero(num_envs, jnp)` instead.
        batch: Needs `next.reward` and `next.done`.

    Returns:
        `running` for the following batch, and a dict of arrays `[T, N]`: `done`, and the
        `episode_return` and `episode_length` so far, which are totals where `done` is true.

    Examples:
        >>> batch = {"next": {"reward": jnp.ones((2, 1)), "done": jnp.array([[True], [False]])}}
        >>> running, episodes = track_episodes(None, batch)
        >>> running, episodes = track_episodes(running, batch)
        >>> episodes["episode_return"][episodes["done"]]
        Array([2.], dtype=float32)
    """
    get(batch, "next.reward")  # Raises if it is missing.
    return _track(running, raw_reward(batch["next"]), get(batch, "next.done"))


@jax.jit
def _track(running: Any, reward: jax.Array, done: jax.Array) -> tuple[Any, Batch]:
    if reward.ndim < 2:
        raise ValueError(f"'next.reward' has shape {reward.shape}; expected [T, N]")
    shape = reward.shape[:2]
    reward = per_sample(reward, shape, "next.reward")
    done = per_sample(done, shape, "next.done").astype(bool)
    running = RunningReturn.zero(shape[1], jnp) if running is None else running
    if running.total.shape != shape[1:]:
        raise ValueError(f"'running' is for {len(running.total)} envs; the batch has {shape[1]}")
    dtype = jnp.result_type(running.total, reward)
    first = RunningReturn(
        running.total.astype(dtype), running.length, running.return_error.astype(dtype)
    )
    running, totals = jax.lax.scan(lambda c, x: c.after(*x, jnp), first, (reward, done))
    return running, totals | {"done": done}
