"""PettingZoo's parallel API, with agents as a dict by name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jrl.envs._env import Env
from jrl.envs._gymnasium import from_gymnasium
from jrl.envs._spaces import Codec
from jrl.specs import Box


def from_pettingzoo(
    make: Callable[..., Any],
    num_envs: int = 1,
    *,
    workers: int = 0,
    check: bool = False,
    **kwargs: Any,
) -> Env:
    """Make a host env from PettingZoo's parallel API. Agents may differ in every way.

    Observations and actions are dicts over all possible agents. `next["agents"][name]` holds each
    agent's `reward`, `terminated` and `truncated`, and `active`: whether it acted in this step. An
    absent agent observes the value nearest zero that its space allows, and its action is ignored.

    `next["reward"]` is the sum over agents. The episode ends when no agent is left, as `truncated`
    if any of the last ones was, and otherwise as `terminated`.

    Args:
        make: Builds one `ParallelEnv`, such as `simple_speaker_listener_v4.parallel_env`.
        num_envs: How many copies to build.
        workers: How many processes share the copies. With 0 they step in this one.
        check: Compare what the env returns with its spaces on every step, before any cast.
        **kwargs: Passed to `make`.
    """
    if not callable(make):
        raise TypeError(f"expected a function that builds a ParallelEnv; got {make!r}")
    team = functools.partial(_Team, functools.partial(make, **kwargs))
    return from_gymnasium(team, num_envs, workers=workers, check=check)


class _Team(gymnasium.Env):
    """All the agents of a parallel env as a single one."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._env = env = make()
        if hasattr(env, "agent_iter") or not hasattr(env, "possible_agents"):
            raise TypeError(
                f"expected a PettingZoo ParallelEnv with `possible_agents`; got {env!r}. "
                "Most envs offer `parallel_env`; otherwise see pettingzoo.utils.aec_to_parallel."
            )
        self._names = names = list(env.possible_agents)
        self.observation_space = spaces.Dict({n: env.observation_space(n) for n in names})
        self.action_space = spaces.Dict({n: env.action_space(n) for n in names})
        boolean: Any = bool  # Gymnasium takes it, though its annotations do not.
        flags = dict.fromkeys(("terminated", "truncated", "active"), spaces.Box(0, 1, (), boolean))
        agent = spaces.Dict({"reward": spaces.Box(-np.inf, np.inf, (), np.float64), **flags})
        self.extras_space = spaces.Dict({"agents": spaces.Dict(dict.fromkeys(names, agent))})
        codec = Codec(self.observation_space, "observation")
        self._blank = codec.tree([_nearest_zero(leaf.declared) for leaf in codec.leaves])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        observations, _ = self._env.reset(seed=seed, options=options)
        return self._complete(observations, self._env.agents), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        acting = list(self._env.agents)
        observations, rewards, terminations, truncations, _ = self._env.step(
            {name: action[name] for name in acting}
        )
        agents = {
            name: {
                "reward": float(rewards.get(name, 0.0)),
                "terminated": bool(terminations.get(name, False)),
                "truncated": bool(truncations.get(name, False)),
                "active": name in acting,
            }
            for name in self._names
        }
        last = [agents[name] for name in acting]
        over = not self._env.agents
        cut = over and any(agent["truncated"] and not agent["terminated"] for agent in last)
        reward = sum(agent["reward"] for agent in agents.values())
        observation = self._complete(observations, self._env.agents)
        return observation, reward, over and not cut, cut, {"agents": agents}

    def close(self) -> None:
        self._env.close()

    def _complete(self, observations: Mapping[Any, Any], present: list[Any]) -> dict[Any, Any]:
        for name in present:
            if name not in observations:
                raise ValueError(f"'observation.{name}' is missing, though that agent is present")
        return self._blank | dict(observations)


def _nearest_zero(box: Box) -> np.ndarray:
    return np.clip(np.zeros(box.shape, box.dtype), box.low, box.high)
