"""Atari games as the DQN papers set them up. Needs ale-py and opencv-python-headless."""

import gymnasium

import jrl


def make(game: str, max_episode_steps: int, num_envs: int = 1) -> jrl.envs.Env:
    """Sticky actions, a frame skip of 4, `[84, 84, 4]` observations and clipped rewards."""
    env = jrl.envs.from_gymnasium(_one, num_envs, game=game)
    return jrl.envs.ClipReward(jrl.envs.FrameStack(jrl.envs.StepLimit(env, max_episode_steps), 4))


def _one(game: str) -> gymnasium.Env:
    env = gymnasium.make(f"ale_py:ALE/{game}-v5", frameskip=1)
    return gymnasium.wrappers.AtariPreprocessing(env, noop_max=0)
