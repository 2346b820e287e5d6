"""Gymnasium's wrappers that keep statistics or change rewards, for single and vector envs."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorWrapper

_OBSERVATION_SCALERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_REWARD_SCALERS = (
    wrappers.NormalizeReward,
    wrappers.ClipReward,
    wrappers.vector.NormalizeReward,
    wrappers.vector.ClipReward,
)


def wrappers_of(env: Any) -> Iterator[Any]:
    """Yield each wrapper around an env, outermost first."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env


def built_by(env: Any, package: str) -> bool:
    """Whether the env inside all wrappers is of a class from that package, or of a subclass."""
    kinds = type(getattr(env, "unwrapped", env)).__mro__
    return any(kind.__module__.partition(".")[0] == package for kind in kinds)


def refuse_envpool(env: Any) -> None:
    if built_by(env, "envpool"):
        raise TypeError(
            "this env is EnvPool's, which cannot be seeded once it is built. Pass its id and "
            "options to jrl.envs.from_envpool, as in from_envpool('Pong-v5', num_envs=8)."
        )


def scales_observations(env: Any) -> bool:
    return any(isinstance(wrapper, _OBSERVATION_SCALERS) for wrapper in wrappers_of(env))


def scales_rewards(env: Any) -> bool:
    return any(isinstance(wrapper, _REWARD_SCALERS) for wrapper in wrappers_of(env))


def warn_of_scaler() -> None:
    warnings.warn(
        "the statistics of Gymnasium's NormalizeObservation stay in that wrapper. A policy that is "
        "trained here does not hold them, and acts wrongly on another env. Take the wrapper out, "
        "and put jrl.envs.NormalizeObservation around the result of from_gymnasium.",
        stacklevel=4,
    )


class _Tap(gymnasium.Wrapper):
    reward: Any = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.reward = self.reward + result[1]  # A wrapper outside may repeat the action.
        return result


class _VectorTap(VectorWrapper):
    reward: Any = 0.0

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.reward = self.reward + result[1]
        return result


class RawRewards:
    """Listens beneath the wrappers that clip or normalise rewards, for the envs' own."""

    def __init__(self, envs: list[Any]) -> None:
        self._taps = [self._tap(env) for env in envs]

    def clear(self) -> None:
        """Forget the rewards so far, such as those of steps that a wrapper took in a reset."""
        for tap in self._taps:
            tap.reward = 0.0

    def read(self, dtype: np.dtype) -> np.ndarray:
        return np.array([tap.reward for tap in self._taps], dtype).reshape(-1)

    @staticmethod
    def _tap(env: Any) -> Any:
        scalers = [wrapper for wrapper in wrappers_of(env) if isinstance(wrapper, _REWARD_SCALERS)]
        if not scalers:
            raise ValueError(f"the envs differ: only some clip or normalise rewards, and {env} not")
        inner = scalers[-1].env
        if not isinstance(inner, _Tap | _VectorTap):
            scalers[-1].env = _Tap(inner) if isinstance(inner, gymnasium.Env) else _VectorTap(inner)
        return scalers[-1].env


@contextlib.contextmanager
def sparing(env: Any, rows: np.ndarray) -> Iterator[None]:
    """Keep what a vector env's wrappers hold about these envs, through a reset of the others.

    Wrappers such as `RecordEpisodeStatistics` and `NormalizeReward` have arrays with a row for each
    env, and clear all the rows in any reset.
    """
    held = [
        (wrapper, name, value.copy())
        for wrapper in wrappers_of(env)
        for name, value in vars(wrapper).items()
        if isinstance(value, np.ndarray) and value.shape[:1] == rows.shape
    ]
    yield
    for wrapper, name, before in held:
        after = getattr(wrapper, name)
        if isinstance(after, np.ndarray) and after.shape == before.shape:
            before[~rows] = after[~rows]
            setattr(wrapper, name, before)
