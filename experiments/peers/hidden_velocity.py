"""Gymnasium's CartPole with its two velocities hidden. Importing this module registers it."""

from typing import Any

import gymnasium


def _make(**options: Any) -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1", **options)
    space = env.observation_space
    assert isinstance(space, gymnasium.spaces.Box)
    positions = gymnasium.spaces.Box(space.low[::2], space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2].copy(), positions)


gymnasium.register("CartPolePositions-v1", _make)
