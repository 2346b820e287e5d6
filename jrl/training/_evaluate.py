"""Measuring a policy's returns."""

import jax
import numpy as np

from jrl import collectors, envs
from jrl._counts import check_count

_CHUNK = 50


def evaluate(
    policy: collectors.Policy | None,
    env: envs.Env,
    *,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int = 200_000,
) -> np.ndarray:
    """Run whole episodes, and return the sum of the env's own rewards in each, `[episodes]`.

    Each copy of the env gives its first few episodes. Taking whichever end first would favour
    short ones. The env is reset, and its normalisers are left out, as `run.policy` has its own.

    Raises:
        RuntimeError: An episode has not ended after `max_steps`.

    Examples:
        >>> evaluate(None, envs.from_gymnasium("CartPole-v1", num_envs=2), episodes=3).shape
        (3,)
    """
    episodes, env = check_count(episodes, "episodes"), envs.for_evaluation(env, policy)
    state, running = collectors.start(env, jax.random.key(seed)), None
    quotas = np.array([len(range(i, episodes, env.num_envs)) for i in range(env.num_envs)])
    returns: list[list[float]] = [[] for _ in quotas]
    while (waiting := np.array([*map(len, returns)]) < quotas).any():
        if running is not None and np.asarray(running[1])[waiting].max() >= max_steps:
            raise RuntimeError(
                f"an episode has not ended after {max_steps:,} steps. "
                "Wrap the env in jrl.envs.StepLimit, or raise 'max_steps'."
            )
        state, batch = collectors.collect(env, policy, state, _CHUNK)
        running, so_far = collectors.track_episodes(running, batch)
        totals, done = np.asarray(so_far["episode_return"]), np.asarray(so_far["done"])
        for i, found in enumerate(returns):
            found.extend(totals[done[:, i], i])
    return np.array([returns[k % env.num_envs][k // env.num_envs] for k in range(episodes)], float)
