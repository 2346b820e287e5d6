"""Every preset trains on what the manual gives it for."""

import functools
import math

import gymnasium
import jax
import numpy as np
import pytest

import jrl
from jrl.agents import DQN, PQN, OnPolicyAgent
from tests.agents.helpers import AGENTS, PRESETS

KEY = jax.random.key(0)
ROBOTS = {
    "mujoco": "Hopper-v5",
    "rlpd": "Hopper-v5",
    "hopper": "Hopper-v5",
    "half_cheetah": "HalfCheetah-v5",
    "walker": "Walker2d-v5",
    "ant": "Ant-v5",
    "humanoid": "Humanoid-v5",
}


@functools.cache
def locomotion_data():
    with jrl.envs.from_gymnasium(ROBOTS["mujoco"]) as env:
        rollout = jrl.collectors.rollout(env, None, KEY, 300)
        return jrl.datasets.from_rollout(rollout, action_spec=env.action_spec)


def env_for(kind, preset):
    """A preset with a new name fails here, until it is given its env."""
    if preset == "classic_control":
        return jrl.envs.from_gymnasium(
            "CartPole-v1" if issubclass(kind, DQN | PQN) else "Pendulum-v1"
        )
    if preset == "atari":
        return jrl.envs.from_envpool("Pong-v5", num_envs=2, reward_clip=True)
    if preset == "minatar":
        return jrl.envs.from_gymnax("Breakout-MinAtar", num_envs=2)
    return jrl.envs.from_gymnasium(ROBOTS[preset])


def assert_trains(kind, preset, env, **options):
    """Only the warm-up, or the length of a rollout and the passes over it, are cut short."""
    if issubclass(kind, OnPolicyAgent):
        agent = kind.preset(preset, rollout_steps=64 // env.num_envs, epochs=1)
        steps, updates = 64, agent.minibatches
    else:
        agent = kind.preset(preset, warmup_steps=16)
        size = agent.rollout_steps * env.num_envs
        in_a_round = size * agent.updates_per_step
        rounds = math.ceil(max(2, getattr(agent, "policy_delay", 1)) / in_a_round)
        steps, updates = 16 + (rounds - 1) * size, rounds * in_a_round
    with env:
        run = jrl.train(agent, env, steps=steps, progress=False, **options)
    assert_learned(run, updates)
    return run


def assert_learned(run, updates):
    assert run.state.agent.updates == updates
    losses = [values[-1] for name, values in run.metrics.items() if name.startswith("loss")]
    assert losses
    assert np.isfinite(losses).all()


@pytest.mark.parametrize(("name", "preset"), PRESETS)
def test_every_preset_trains(name, preset):
    kind = AGENTS[name]
    if preset == "d4rl":
        assert_learned(
            jrl.train(kind.preset(preset), locomotion_data(), steps=4, progress=False), 4
        )
    else:
        options = {"prior_data": locomotion_data()} if preset == "rlpd" else {}
        assert_trains(kind, preset, env_for(kind, preset), **options)


@pytest.mark.parametrize("name", ["DQN", "Rainbow"])
def test_the_presets_that_share_frames_train_on_ales_own_vector_env(name):
    env = jrl.envs.from_gymnasium(gymnasium.make_vec("ale_py:ALE/Pong-v5", num_envs=2))
    run = assert_trains(AGENTS[name], "atari", env)
    assert run.state.buffer.size == 16
    assert run.state.buffer.frames == (jrl.replay.FrameStack(4, axis=0),)
