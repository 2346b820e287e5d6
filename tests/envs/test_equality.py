"""JAX envs that compute the same share their programs, and others never do."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jrl import collectors, envs
from jrl.specs import Box, Discrete
from tests.envs.adapted import jax_counter, jax_gate

KEY = jax.random.key(0)


def pendulum(**changes):
    env, params = gymnax.make("Pendulum-v1")
    return envs.from_gymnax(env, 2, params=params.replace(**changes))


def table(values):
    def step(state, action, key):
        return state, 0.0, jax.jit(lambda i: jnp.asarray(values)[i])(action), False, False

    return envs.from_functions(lambda key: ((), 0.0), step, Box(), Discrete(1000))


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (lambda x: pendulum(g=x), 10.0, 10.001),
        (lambda x: pendulum(max_steps_in_episode=x), 200, 201),
        (lambda x: table(np.arange(1000) == x), 500, 501),
        (lambda x: jax_counter(limit=x), 3, 4),
        (jax_counter, 2, 3),
        (lambda x: jax_counter(reset_period=x), 2, 3),
        (lambda x: jax_gate(masks=x), True, False),
        (lambda x: envs.StepLimit(jax_counter(), x), 2, 3),
    ],
)
def test_envs_are_equal_if_they_compute_the_same(make, one, other):
    assert len({make(one), make(one)}) == 1
    assert make(one) != make(other)


def test_the_same_functions_are_another_env_after_their_data_has_changed():
    reward = np.ones(1, "f")

    def reset(key):
        return (), 0.0

    def step(state, action, key):
        return state, 0.0, reward.sum(), False, False

    for value in (1, 2):
        reward[:] = value
        env = envs.from_functions(reset, step, Box(), Discrete(2))
        assert collectors.rollout(env, None, KEY, 1)["next"]["reward"] == value


def test_a_new_equal_env_compiles_nothing():
    traces = []

    def policy(observation, key):
        traces.append(None)
        return jnp.zeros(2, int)

    for _ in range(2):
        collectors.rollout(envs.from_gymnax("CartPole-v1", 2), policy, KEY, 2)
    assert len(traces) == 1
