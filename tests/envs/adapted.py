"""`toys.Counter`, brought through every adapter."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import bridge
from jrl import envs, specs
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


def ale(game, num_envs, **options):
    return gymnasium.make_vec(f"ale_py:ALE/{game}-v5", num_envs, **options)


def ale_assault():
    options = {"max_num_frames_per_episode": 4 * toys.LIMIT, "img_height": 36, "img_width": 36}
    return envs.from_gymnasium(ale("Assault", N, **options))


def pool(task, **options):
    return envs.from_envpool(task, N, max_episode_steps=toys.LIMIT, **options)


# Compiled simulators, which cannot run `toys.Counter`. They too time out after `toys.LIMIT` steps.
SIMULATORS = {
    "envpool control": functools.partial(pool, "CartPole-v1"),
    "envpool mujoco": functools.partial(pool, "Hopper-v5"),
    "envpool atari": functools.partial(pool, "Assault-v5", reward_clip=True),
    "ale": ale_assault,
}


def jax_gate(num_envs=N, dtype=np.int8, **options):
    """`toys.Gate`, with its mask in the observation."""

    def show(state):
        t, tag = state
        mask = (jnp.arange(3) != (t + tag) % 3) & ~((t == toys.LIMIT) & (tag == 0))
        return {"observation": state.astype(float), "action_mask": mask.astype(dtype)}

    def reset(key):
        state = jnp.array([0, jax.random.randint(key, (), 0, 3)])
        return state, show(state)

    def step(state, action, key):
        reward = jnp.where(action == state.sum() % 3, -100.0, 1.0)
        t, tag = state = state.at[0].add(1)
        over = t == toys.LIMIT
        info = {"t": t, "success": jnp.where(over, tag == 0, jnp.nan), "state": state}
        return state, show(state), reward, over & (tag == 0), over & (tag > 0), info

    def render(state):
        return np.full((5, 6, 3), 10 * state[1] + state[0])

    spec = {"observation": Box((2,), low=0, high=9), "action_mask": Box((3,), dtype, 0, 1)}
    return envs.from_functions(reset, step, spec, Discrete(3), num_envs, render=render, **options)


def gates(**options):
    """Builders of `toys.Gate` through each of jrl's adapters."""
    make = functools.partial(toys.Gate, render_mode="rgb_array")
    seen = functools.partial(make, "observation")

    def vector_of(mode):
        return envs.from_gymnasium(SyncVectorEnv([make] * N, autoreset_mode=mode), **options)

    return {
        "info": lambda: envs.from_gymnasium(make, N, **options),
        "observation": lambda: envs.from_gymnasium(seen, N, **options),
        "method": lambda: envs.from_gymnasium(
            toys.MethodGate, N, render_mode="rgb_array", **options
        ),
        "workers": lambda: envs.from_gymnasium(make, N, workers=2, **options),
        **{mode.value: functools.partial(vector_of, mode) for mode in AutoresetMode},
        "pettingzoo info": lambda: envs.from_pettingzoo(
            functools.partial(toys.ParallelCounter, make), N, **options
        ),
        "pettingzoo observation": lambda: envs.from_pettingzoo(
            functools.partial(toys.ParallelCounter, seen), N, **options
        ),
        "functions": lambda: jax_gate(**options),
    }


def walk(env, steps, seed=0):
    """Act at random, but legally. Returns observations, masks and `next`, each `[steps, N]`."""
    key = jax.random.key(seed)
    state, observation = env.reset(key)
    rows = []
    for t in range(steps):
        mask = envs.action_mask(env, observation)
        action = specs.sample(env.action_spec, jax.random.fold_in(key, t), (env.num_envs,), mask)
        state, next_, following = env.step(state, action)
        rows.append((observation, mask, next_))
        observation = following
    return jax.tree.map(lambda *parts: np.stack(parts), *rows)


def gate_state(observation):
    """The `t` and `tag` in an observation of `toys.Gate`, however it is nested or stacked."""
    (state,) = (leaf for leaf in jax.tree.leaves(observation) if leaf.shape[2] == 2)
    state = state[..., -1] if state.ndim == 4 else state
    return state[..., 0].astype(int), state[..., 1].astype(int)


def assert_gate_masks(env, steps=7):
    """Both masks are those of their observations, at the ends of episodes too."""
    observation, mask, next_ = walk(env, steps)
    assert next_["done"].any()
    specs.check(env.extras_spec["action_mask"], next_["action_mask"], (steps, env.num_envs))
    for seen, found in ((observation, mask), (next_["observation"], next_["action_mask"])):
        t, tag = gate_state(seen)
        stuck = (t == toys.LIMIT) & (tag == 0)
        expected = (np.arange(3) != ((t + tag) % 3)[..., None]) | stuck[..., None]
        np.testing.assert_array_equal(*jax.tree.leaves(found), expected, strict=True)
    assert (next_["reward"] > 0).all()


def _stop_at(stops, observation, key):
    action = jax.tree.map(lambda x: (x[:, 0] + 1 == stops).astype(jnp.int32), observation)
    return {"action": action}


def stopping(*stops):
    """A policy that terminates env i's episodes at step `stops[i]`; 0 is never."""
    return jax.tree_util.Partial(_stop_at, jnp.array(stops))
