"""The skeleton of a transform: an env around an env, written once for NumPy and JAX."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrl.batch import Batch
from jrl.envs._env import Env, Step, reward_spec
from jrl.envs._host import HostEnv
from jrl.specs import Spec


class Layer(NamedTuple):
    """A transform's state, beside that of the env inside it."""

    inner: Any
    own: Any


@dataclasses.dataclass(frozen=True)
class Transform(Env):
    """An env that changes another's actions, observations, rewards or endings.

    Transforms with equal settings around the same env are equal, so they share compiled code.
    """

    env: Env

    def __post_init__(self) -> None:
        if not isinstance(self.env, Env):
            raise TypeError(f"{type(self).__name__} wraps a jrl.envs.Env; got {self.env!r}")
        names = ("num_envs", "observation_spec", "action_spec", "info_keys", "jittable")
        vars(self).update({name: getattr(self.env, name) for name in names})
        vars(self).update(self._changed_specs())

    @functools.cached_property
    def extras_spec(self) -> Mapping[str, Spec]:  # type: ignore[override]
        # Not read before it is wanted: a host env may have to reset to see whether it has masks.
        return {**self.env.extras_spec, **self._added_extras()}

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return restart(self, key, None)

    def step(self, state: Any, action: Any, truncate: Any = None) -> Step:
        return self._around(self.env.step, state, action, truncate)

    def render(self, state: Any = None) -> np.ndarray:
        return self.env.render(None if state is None else state.inner)

    def close(self) -> None:
        self.env.close()

    def _around(self, step: Callable[..., Step], state: Any, action: Any, truncate: Any) -> Step:
        action, truncate = self._before(state.own, action, truncate)
        inner, next_, observation = step(state.inner, action, truncate)
        own, next_, observation = self._after(state.own, next_, observation)
        return Layer(inner, own), next_, observation

    def _changed_specs(self) -> dict[str, Any]:
        """Check the settings, and return the specs that differ from the inner env's."""
        return {}

    def _added_extras(self) -> dict[str, Spec]:
        return {}

    def _start(self, observation: Any, earlier: Any) -> tuple[Any, Any]:
        """Return the first state and observation. `earlier` is None, or a state to go on from."""
        return (), observation

    def _before(self, own: Any, action: Any, truncate: Any) -> tuple[Any, Any]:
        return action, truncate

    def _after(self, own: Any, next_: Batch, observation: Any) -> Step:
        return own, next_, observation

    @property
    def _xp(self) -> ModuleType:
        return jnp if self.jittable else np

    def _zeros(self, dtype: Any) -> Any:
        return self._xp.zeros(self.num_envs, jax.dtypes.canonicalize_dtype(dtype))


@dataclasses.dataclass(frozen=True)
class RewardTransform(Transform):
    """Changes rewards for the learner. The env's own stay in `next["raw_reward"]`."""

    def _added_extras(self) -> dict[str, Spec]:
        return {"raw_reward": reward_spec()}

    def _with_reward(self, next_: Batch, reward: Any) -> Batch:
        return next_ | {"reward": reward, "raw_reward": raw_reward(next_)}


def raw_reward(next_: Batch) -> Any:
    """The reward before any clipping or normalisation."""
    return next_.get("raw_reward", next_["reward"])


def restart(env: Env, key: jax.Array, earlier: Any) -> tuple[Any, Any]:
    """Reset an env. Its normalisers go on from the state `earlier`, unless that is None."""
    if not isinstance(env, Transform):
        return env.reset(key)
    inner, observation = restart(env.env, key, None if earlier is None else earlier.inner)
    own, observation = env._start(observation, None if earlier is None else earlier.own)
    return Layer(inner, own), observation


def retake(env: Env, state: Any, action: Any, truncate: Any) -> Step:
    """Amend the step that was just taken from `state`, so that it also ends these episodes."""
    if isinstance(env, Transform):
        return env._around(functools.partial(retake, env.env), state, action, truncate)
    if isinstance(env, HostEnv):
        return env.cut_short(truncate)
    if not env.jittable:
        raise TypeError(f"{type(env).__name__} cannot restart some of its envs after a step")
    return env.step(state, action, truncate)


def layers(env: Env) -> Iterator[Env]:
    """Yield an env and each one inside it, outermost first, through users' wrappers too."""
    yield env
    if isinstance(inner := getattr(env, "env", None), Env):
        yield from layers(inner)


def has_layer(env: Any, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(env))
