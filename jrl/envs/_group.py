"""Gymnasium envs stepped one after another, in this process or inside a worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium import Space

from jrl.envs._env import check_signals
from jrl.envs._host import replace_rows
from jrl.envs._spaces import Codec


class Outcome(NamedTuple):
    """One step of several envs. The lists are leaves; all arrays have a leading env axis."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    successor: list[np.ndarray]
    extras: list[np.ndarray]
    observation: list[np.ndarray]


class Layout:
    """The spaces that every copy of an env must share, with their codecs."""

    def __init__(self, observation: Space, action: Space, extras: Space | None = None) -> None:
        self.spaces = (observation, action)
        self.observation = Codec(observation, "observation")
        self.action = Codec(action, "action")
        self.extras = Codec(extras or gymnasium.spaces.Dict(), "next")
        self.reward_dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))

    @classmethod
    def of(cls, env: gymnasium.Env) -> "Layout":
        """Describe one env. If it has `extras_space`, a Dict, its `info` holds those entries."""
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"the factory returned {env!r}; expected one gymnasium.Env")
        return cls(env.observation_space, env.action_space, getattr(env, "extras_space", None))


class Group:
    """Copies of an env, each reset at once when its episode ends."""

    def __init__(
        self, make: Callable[[], gymnasium.Env], size: int, layout: Layout | None = None
    ) -> None:
        self.envs = [make() for _ in range(size)]
        self.layout = layout or Layout.of(self.envs[0])
        if len({id(env.unwrapped) for env in self.envs}) < size:
            raise ValueError("the factory returned the same env twice; it must build a new one")
        for env in self.envs:
            if (spaces := (env.observation_space, env.action_space)) != self.layout.spaces:
                raise ValueError(f"the envs' spaces differ: {self.layout.spaces} and {spaces}")

    def reset(self, seed: int, check: bool) -> list[np.ndarray]:
        first = [env.reset(seed=seed + i)[0] for i, env in enumerate(self.envs)]
        return self.layout.observation.stack(first, check)

    def restart(self, mask: np.ndarray, check: bool) -> list[np.ndarray]:
        first = [self.envs[i].reset()[0] for i in mask.nonzero()[0]]
        return self.layout.observation.stack(first, check)

    def step(self, actions: list[np.ndarray], check: bool) -> Outcome:
        layout = self.layout
        each = zip(self.envs, layout.action.unstack(actions), strict=False)
        results = [env.step(action) for env, action in each]
        observations, rewards, terminations, truncations, infos = zip(*results, strict=True)
        successor = observation = layout.observation.stack(observations, check)
        reward, terminated, truncated = signals(
            rewards, terminations, truncations, layout.reward_dtype, check
        )
        extras = layout.extras.stack(infos, check) if layout.extras.leaves else []
        if any(terminations) or any(truncations):
            done = terminated | truncated
            observation = replace_rows(successor, done, self.restart(done, check))
        return Outcome(reward, terminated, truncated, successor, extras, observation)

    def close(self) -> None:
        for env in self.envs:
            env.close()


def signals(
    reward: Any, terminated: Any, truncated: Any, dtype: np.dtype, check: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Copy the envs' rewards and flags into arrays `[N]`."""
    if check:
        check_signals(reward, terminated, truncated)
    try:
        arrays = np.array(reward, dtype), np.array(terminated, bool), np.array(truncated, bool)
        if arrays[0].ndim == arrays[1].ndim == arrays[2].ndim == 1 and None not in reward:
            return arrays
    except (TypeError, ValueError):
        pass
    return (
        _per_env(reward, dtype, "next.reward"),
        _per_env(terminated, bool, "next.terminated"),
        _per_env(truncated, bool, "next.truncated"),
    )


def _per_env(values: Any, dtype: Any, name: str) -> np.ndarray:
    try:
        return np.array([float(np.asarray(value).item()) for value in values], dtype)
    except (TypeError, ValueError):
        raise ValueError(f"'{name}' is {values!r}; expected one number for each env") from None
