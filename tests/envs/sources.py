"""`toys.Counter`, brought through every adapter."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import bridge
from jrl import envs
from jrl.specs import Box, Discrete
from tests.envs import toys

N = 4


def jax_counter(num_envs=N, limit=toys.LIMIT, **options):
    def reset(key):
        state = jnp.array([0, jax.random.uniform(key)])
        return state, state

    def step(state, action, key):
        state = state.at[0].add(1)
        return state, state, state[0], action == 1, state[0] >= limit

    spec = Box((2,), np.float32, 0, 1000)
    return envs.from_functions(reset, step, spec, Discrete(2), num_envs, **options)


def host_counter(num_envs=N, **options):
    return envs.from_gymnasium(toys.Counter, num_envs, **options)


def gymnax_counter():
    from flax import struct
    from gymnax.environments import environment, spaces
    from gymnax.wrappers import FlattenObservationWrapper

    @struct.dataclass
    class State(environment.EnvState):
        tag: jax.Array

    class Counter(environment.Environment):
        default_params = environment.EnvParams(max_steps_in_episode=toys.LIMIT)

        def reset_env(self, key, params):
            state = State(time=0, tag=jax.random.uniform(key))
            return jnp.array([[0.0, state.tag]]), state

        def step_env(self, key, state, action, params):
            state = state.replace(time=state.time + 1)
            return jnp.array([[state.time, state.tag]]), state, state.time, action == 1, {}

        def action_space(self, params):
            return spaces.Discrete(2)

        def observation_space(self, params):
            return spaces.Box(0, 1000, (1, 2))

    return envs.from_gymnax(FlattenObservationWrapper(Counter()), N)


def registered(**options):
    if "jrl/Counter-v0" not in gymnasium.registry:
        gymnasium.register("jrl/Counter-v0", toys.CopyingCounter, max_episode_steps=toys.LIMIT)
    return envs.from_gymnasium("jrl/Counter-v0", N, limit=1000, **options)


def vector(cls, mode, **options):
    return cls([toys.CopyingCounter] * N, autoreset_mode=mode, copy=False, **options)


def vector_counter(cls, mode, **options):
    env = vector(cls, mode, **options)
    env.metadata["autoreset_mode"] = "overwritten by another env of the same class"
    return envs.from_gymnasium(env)


def wrapped_vector():
    env = vector(SyncVectorEnv, AutoresetMode.NEXT_STEP)
    return envs.from_gymnasium(gymnasium.wrappers.vector.TransformReward(env, lambda r: r))


def torchrl_serial():
    from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv

    def make():
        return TransformedEnv(GymWrapper(toys.CopyingCounter(1000)), StepCounter(toys.LIMIT))

    return bridge.from_torchrl(SerialEnv(2, lambda: SerialEnv(N // 2, make)))


SOURCES = {
    "factory": host_counter,
    "id": registered,
    "id in uneven workers": functools.partial(registered, workers=3),
    **{
        f"sync {mode.value}": functools.partial(vector_counter, SyncVectorEnv, mode)
        for mode in AutoresetMode
    },
    **{
        f"async {mode.value}": functools.partial(
            vector_counter, AsyncVectorEnv, mode, context="spawn"
        )
        for mode in AutoresetMode
    },
    "wrapped vector": wrapped_vector,
    "pettingzoo": lambda: envs.from_pettingzoo(toys.ParallelCounter, N),
    "functions": jax_counter,
    "gymnax": gymnax_counter,
    "torchrl": torchrl_serial,
    "host through torchrl": lambda: bridge.from_torchrl(bridge.to_torchrl(host_counter())),
    "jax through torchrl": lambda: bridge.from_torchrl(bridge.to_torchrl(jax_counter())),
}


def _stop_at(stops, observation, key):
    action = jax.tree.map(lambda x: (x[:, 0] + 1 == stops).astype(jnp.int32), observation)
    return {"action": action}


def stopping(*stops):
    """A policy that terminates env i's episodes at step `stops[i]`; 0 is never."""
    return jax.tree_util.Partial(_stop_at, jnp.array(stops))


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
