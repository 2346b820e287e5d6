"""A one-step env whose true values tell a time-out from an ending.

From state 0 the episode terminates. From state 1 it is cut short, and would go on in state 1. The
right action earns 1, so with γ = 0.5 the best values are 1 and 2.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jrl
from jrl.specs import Box, Discrete

STATES = np.eye(2, dtype=np.float32)
BEST_VALUES = [1.0, 2.0]
BEST_CHOICES = [1, 0]
BEST_ACTIONS = [[0.5], [1.5]]


@functools.cache
def make(discrete, num_envs=8):
    def reset(key):
        state = jax.random.randint(key, (), 0, 2)
        return state, jnp.eye(2)[state]

    def step(state, action, key):
        miss = action != 1 - state if discrete else (action[0] - 0.5 - state) ** 2
        return state, jnp.eye(2)[state], 1 - 0.5 * miss, state == 0, state == 1

    action_spec = Discrete(2) if discrete else Box((1,), low=0, high=2)
    return jrl.envs.from_functions(reset, step, Box((2,)), action_spec, num_envs)


@functools.cache
def dataset(discrete):
    env = make(discrete)
    batch = jrl.collectors.rollout(env, None, jax.random.key(0), 256)
    return jrl.datasets.from_rollout(batch, action_spec=env.action_spec)
