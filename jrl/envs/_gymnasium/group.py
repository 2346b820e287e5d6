"""Gymnasium envs stepped one after another, in this process or inside a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from jrl.envs._env import NAN_FLAG, as_frame, check_signals
from jrl.envs._gymnasium.reader import Outcome, Reader, Recording
from jrl.envs._gymnasium.wrappers import RawRewards
from jrl.envs._host import replace_rows


class Group:
    """Copies of an env, each reset at once when its episode ends."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env],
        reader: Reader | Recording,
        close: Callable[[], None] | None = None,
    ) -> None:
        self._close = close
        self.reader = reader if isinstance(reader, Reader) else Reader.of(envs[0], reader)
        self.envs = [self.reader.prepare(env) for env in envs]
        if len({id(env.unwrapped) for env in self.envs}) < len(envs):
            raise ValueError("the factory returned the same env twice; it must build a new one")
        for env in self.envs:
            if (spaces := (env.observation_space, env.action_space)) != self.reader.spaces:
                raise ValueError(f"the envs' spaces differ: {self.reader.spaces} and {spaces}")
        self._raw = RawRewards(self.envs) if self.reader.scales_rewards else None

    def reset(self, seed: int, check: bool) -> list[np.ndarray]:
        first = [env.reset(seed=seed + i) for i, env in enumerate(self.envs)]
        return self._observe(first, check)

    def probe(self) -> None:
        """Reset one env, so that the reader learns whether its `info` has masks."""
        self._observe([self.envs[0].reset(seed=0)], False)

    def restart(self, rows: np.ndarray, check: bool) -> list[np.ndarray]:
        return self._observe([self.envs[i].reset() for i in rows.nonzero()[0]], check)

    def step(self, actions: list[np.ndarray], check: bool) -> Outcome:
        reader = self.reader
        if self._raw:
            self._raw.clear()
        each = zip(self.envs, reader.action.unstack(actions), strict=False)
        results = [env.step(action) for env, action in each]
        observations, rewards, terminations, truncations, infos = zip(*results, strict=True)
        successor = observation = reader.observation.stack(observations, check)
        reward, terminated, truncated = signals(
            rewards, terminations, truncations, reader.reward_dtype, check
        )
        extras = []
        if reader.reads_info(infos[0]):
            done = terminated | truncated
            successor += reader.read_masks(infos, done)
            extras = reader.read_extras(infos, done, check)
        if self._raw:
            extras.append(self._raw.read(reader.reward_dtype))
        if any(terminations) or any(truncations):
            done = terminated | truncated
            observation = replace_rows(successor, done, self.restart(done, check))
        return Outcome(reward, terminated, truncated, successor, extras, observation)

    def render(self) -> np.ndarray:
        return first_frame(self.envs[0], lambda drawn: drawn)

    def close(self) -> None:
        for close in [self._close] if self._close else [env.close for env in self.envs]:
            close()

    def _observe(self, results: list[tuple[Any, Any]], check: bool) -> list[np.ndarray]:
        observations, infos = zip(*results, strict=True)
        return self.reader.observation.stack(observations, check) + self.reader.first_masks(infos)


def first_frame(env: Any, pick: Callable[[Any], Any]) -> np.ndarray:
    """Have a Gymnasium env draw itself, and pick the first copy's picture from the result."""
    if env.render_mode != "rgb_array":
        raise ValueError(
            f"the env cannot render frames: its render_mode is {env.render_mode!r}. "
            "Build it with render_mode='rgb_array'."
        )
    return as_frame(pick(env.render()))


def signals(
    reward: Any, terminated: Any, truncated: Any, dtype: np.dtype, check: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Copy the envs' rewards and flags into arrays `[N]`."""
    if check:
        check_signals(reward, terminated, truncated)
    try:
        rewards = np.array(reward, dtype)
        flags = np.array(terminated), np.array(truncated)
        are_flags = flags[0].dtype == flags[1].dtype == bool
        if are_flags and rewards.ndim == flags[0].ndim == flags[1].ndim == 1 and None not in reward:
            return rewards, *flags
    except (TypeError, ValueError):
        pass
    return (
        _per_env(reward, float, "next.reward").astype(dtype),
        _per_env(terminated, as_flag, "next.terminated"),
        _per_env(truncated, as_flag, "next.truncated"),
    )


def _per_env(values: Any, convert: Callable[[Any], Any], name: str) -> np.ndarray:
    try:
        return np.array([convert(np.asarray(value).item()) for value in values])
    except (TypeError, ValueError):
        kind = "number" if convert is float else "flag"
        raise ValueError(f"'{name}' is {values!r}; expected one {kind} for each env") from None


def as_flag(value: Any) -> bool:
    if value != value:
        raise ValueError(NAN_FLAG)
    return bool(value)
