"""A normaliser that is out of jrl's sight, as it was for runs that older versions stored."""

import dataclasses
from typing import Any

import numpy as np

from jrl.batch import Batch
from jrl.envs._host import HostEnv
from jrl.envs._transforms.base import Transform, has_layer
from jrl.envs._transforms.normalize import AdoptedNormalizer
from jrl.specs import Spec


def normalized_inside(env: Any, observation_spec: Spec) -> Any:
    """The env, with a `NormalizedInside` for any adopted normaliser, and with this stored spec."""
    if isinstance(env, AdoptedNormalizer):
        return NormalizedInside(env, observation_spec)
    if not isinstance(env, Transform) or not has_layer(env, AdoptedNormalizer):
        return env
    is_changed = env.observation_spec is not env.env.observation_spec
    inner = normalized_inside(env.env, env.env.observation_spec if is_changed else observation_spec)
    return dataclasses.replace(env, env=inner)


class NormalizedInside(HostEnv):
    """An env that keeps its statistics to itself, as the wrapper or transform did."""

    def __init__(self, env: AdoptedNormalizer, observation_spec: Spec) -> None:
        assert isinstance(env.env, HostEnv)
        self._normalizer, self._host, self._moments = env, env.env, None
        self.observation_spec, self.action_spec = observation_spec, env.action_spec
        self.extras_spec, self.info_keys = env.extras_spec, env.info_keys
        self.num_envs, self.check = env.num_envs, False
        self._id, self._keywords = env.env._id, {**env.env._keywords, "normalized_inside": True}
        self._settings, self._settings_of_twin = env.env._settings, env.env._settings_of_twin

    def _reset(self, seed: int) -> tuple[Any, Any]:
        observation, mask = self._host._reset(seed)
        self._moments, observation = self._normalizer.start(None, observation, self._moments)
        return observation, mask

    def _step(self, actions: list[np.ndarray]) -> tuple[Batch, Any, Any]:
        next_, observation, mask = self._host._step(actions)
        self._moments, *scaled = self._normalizer.after_step(self._moments, next_, observation)
        return scaled[0], scaled[1], mask

    def _restart(self, rows: np.ndarray) -> tuple[Any, Any]:
        observation, mask = self._host._restart(rows)
        return self._normalizer._scale(observation, self._moments), mask

    def _close(self) -> None:
        self._host.close()
