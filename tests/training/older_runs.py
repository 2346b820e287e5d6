"""The calls of the runs in `layouts_v2/`, which an earlier release stored after 32 steps."""

import gymnasium

import jrl
from jrl import envs


def with_memory(directory, steps):
    agent = jrl.agents.A2C(hidden=(), memory=2, rollout_steps=4, anneal=False)
    env = envs.EpisodeStatistics(envs.from_gymnax("CartPole-v1", 2))
    return jrl.train(agent, env, steps=steps, directory=directory, progress=False)


def wrapped_env():
    return envs.from_gymnasium(
        lambda: gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    )


def in_wrapper(directory, steps):
    agent = jrl.agents.A2C(hidden=(), rollout_steps=4, anneal=False)
    return jrl.train(agent, wrapped_env(), steps=steps, directory=directory, progress=False)


def with_transforms(directory, steps):
    agent = jrl.agents.A2C(hidden=(), rollout_steps=4, anneal=False)
    env = envs.NormalizeReward(envs.FrameStack(wrapped_env(), 2))
    return jrl.train(agent, env, steps=steps, directory=directory, progress=False)


def with_clipped_actions(directory, steps):
    env = envs.from_gymnasium(lambda: gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1")))
    agent = jrl.agents.A2C(hidden=(), rollout_steps=4, anneal=False)
    return jrl.train(agent, env, steps=steps, directory=directory, progress=False)


def through_torchrl(directory, steps):
    from torchrl.envs import GymWrapper

    import bridge

    env = gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1"))
    env = gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(env))
    agent = jrl.agents.A2C(hidden=(), rollout_steps=4, anneal=False)
    env = bridge.from_torchrl(GymWrapper(env))
    return jrl.train(agent, env, steps=steps, directory=directory, progress=False)
