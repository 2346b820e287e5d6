import jax
import jax.numpy as jnp
import pytest

import jrl
from jrl.specs import Box, Discrete


def countdown(longest):
    """Each episode's length, and so its return, is drawn from 1 and `longest`."""

    def reset(key):
        left = jnp.where(jax.random.bernoulli(key), 1, longest)
        return left, 0.0

    def step(left, action, key):
        return left - 1, 0.0, 1.0, left == 1, False

    return jrl.envs.from_functions(reset, step, Box(), Discrete(1), num_envs=64)


def test_evaluation_does_not_favour_short_episodes():
    returns = jrl.evaluate(None, jrl.envs.ClipReward(countdown(99), 0, 0), episodes=100)
    assert (returns.shape, set(returns)) == ((100,), {1, 99})
    assert 35 < returns.mean() < 65
    with pytest.raises(RuntimeError, match="has not ended after 60 steps"):
        jrl.evaluate(None, countdown(1000), episodes=64, max_steps=60)
