"""Gymnasium envs, from an id, a factory or a `VectorEnv`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
)

from jrl._common.counts import check_count
from jrl._common.masks import MASK
from jrl._common.moments import Moments
from jrl.batch import Batch
from jrl.envs._built import settings_anew, settings_in, settings_later, settings_of_vector
from jrl.envs._describe import is_literal
from jrl.envs._env import Env, check_info_keys, successor
from jrl.envs._gymnasium.ale import hides_score, is_ale, with_own_rewards
from jrl.envs._gymnasium.group import Group
from jrl.envs._gymnasium.reader import Recording
from jrl.envs._gymnasium.vector import Vector
from jrl.envs._gymnasium.workers import Workers
from jrl.envs._gymnasium.wrappers import (
    bypass_normalizer,
    has_mask_method,
    refuse_envpool,
    reward_scaler,
    wrappers_of,
)
from jrl.envs._host import HostEnv
from jrl.envs._transforms.normalize import AdoptedNormalizer
from jrl.specs import Spec

Engine: TypeAlias = Group | Workers | Vector

_VECTOR_OPTIONS = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")


def from_gymnasium(
    env: str | Callable[..., gymnasium.Env] | VectorEnv,
    num_envs: int | None = None,
    *,
    workers: int = 0,
    check: bool = False,
    info_keys: Sequence[str] = (),
    masks: bool = True,
    **kwargs: Any,
) -> Env:
    """Make a host env from Gymnasium.

    Discrete values count from 0, whatever the space's `start`. 64-bit data narrows to 32 bits,
    unless x64 is on; a value that does not fit raises. jrl takes over the work of a
    `NormalizeObservation` wrapper, so that its statistics end up in the policy.

    Args:
        env: A registered id, a function that builds one env, or a `VectorEnv` in any autoreset
            mode, such as ALE's. Closing the result closes the `VectorEnv`.
        num_envs: How many copies to build; 1 by default. A `VectorEnv` brings its own number.
        workers: How many processes share the copies. With 0 they step in this one.
        check: Compare what the env returns with its spaces on every step, before any cast.
        info_keys: The numbers or flags of the env's `info` to record in `next`, as floats. One is
            NaN in a step whose `info` lacks it.
        masks: Whether an `action_mask` entry, of the observation or of `info`, or else a method
            `action_masks()`, says which actions are legal.
        **kwargs: Passed to `gymnasium.make`, or to the factory.

    Examples:
        >>> with from_gymnasium("CartPole-v1", num_envs=8) as env:
        ...     env.action_spec, env.observation_spec.shape
        (Discrete(2, (), int32), (4,))
    """
    recording = Recording(check_info_keys(info_keys), masks)
    refuse_envpool(env)
    if isinstance(env, VectorEnv):
        if workers or kwargs or num_envs not in (None, env.num_envs):
            raise ValueError(
                f"{env} is already built, with {env.num_envs} envs. To choose num_envs, workers "
                "or the env's options, pass an id or a factory."
            )
        settings = settings_of_vector(env)
        built = GymnasiumEnv(_engine_for(env, recording), env.num_envs, check)
        built._hides_score, built._settings = hides_score(env), settings
        makers = [*getattr(env.unwrapped, "env_fns", ())][:1]
        built._settings_of_twin = functools.partial(settings_anew, makers)
        return built.with_normalizer()
    num_envs = check_count(1 if num_envs is None else num_envs, "num_envs")
    if workers and check_count(workers, "workers") > num_envs:
        raise ValueError(f"{workers} workers need at least as many envs; num_envs is {num_envs}")
    if isinstance(env, str):
        make = functools.partial(gymnasium.make, env, **kwargs)
        if workers:  # A new process has not seen this one's registrations, so it gets the spec.
            with make() as example:
                make = functools.partial(gymnasium.make, example.spec or env)
    elif callable(env):
        make = functools.partial(env, **kwargs)
    else:
        raise TypeError(
            f"expected an id, a factory or a VectorEnv; got {env!r}. "
            "For a single env, pass a function that builds it."
        )
    if workers:
        engine: Engine = Workers([make] * num_envs, workers, recording)
    else:
        engine = Group([make() for _ in range(num_envs)], recording)
    built = GymnasiumEnv(engine, num_envs, check)
    if isinstance(env, str):
        built._id, built._keywords, built._library = env, kwargs, "gymnasium"
    else:
        built._keywords = {**built._keywords, **make.keywords}
    if not (isinstance(env, str) and is_literal(kwargs)):
        built._settings_of_twin = functools.partial(settings_anew, [make])
        copies = [*map(settings_in, engine.envs)] if isinstance(engine, Group) else []
        built._settings = copies.copy if copies else settings_later([make])
    return built.with_normalizer()


def _engine_for(env: VectorEnv, recording: Recording) -> Engine:
    core, example = env.unwrapped, None
    if is_ale(env):  # It has no masks, and a reset to look for them would take seconds.
        env, recording = with_own_rewards(env), recording._replace(masks=False)
    if type(env) is SyncVectorEnv and env.observation_mode == "same":
        # It only loops over its envs, and a Group does that sooner.
        return Group(env.envs, recording, close=env.close)
    if isinstance(core, AsyncVectorEnv):  # Its envs are out of reach, so one more is built.
        example = core.env_fns[0]()
        example.close()
        if _needs_reaching(example, recording):
            if env is not core:
                raise ValueError(
                    f"jrl must reach the normalisers, rewards or masks inside {core}. Leave out "
                    "the wrappers around it, or pass a factory with workers=."
                )
            env.close()
            return Workers(core.env_fns, env.num_envs, recording)
    vector = Vector(env, recording, example=example)
    if vector.resets_singly or vector.mode == AutoresetMode.SAME_STEP:
        return vector
    if env is core and str(env.spec and env.spec.vector_entry_point).startswith("gymnasium."):
        return Group(_single_envs_like(env), recording)
    # Gymnasium's vector wrappers of observations refuse same-step mode.
    rejected = any(isinstance(wrapper, VectorObservationWrapper) for wrapper in wrappers_of(env))
    advice = (
        "Pass a factory that builds one env, inside the wrappers for single envs."
        if rejected
        else "Build it with autoreset_mode=SAME_STEP, or pass an id or a factory."
    )
    raise ValueError(
        f"{env} cannot reset one env at a time, so it would report steps that never happened. "
        + advice
    )


def _needs_reaching(env: gymnasium.Env, recording: Recording) -> bool:
    scales = bypass_normalizer([*wrappers_of(env)]) or reward_scaler(env)
    return bool(scales) or (recording.masks and has_mask_method(env))


def _single_envs_like(env: Any) -> list[gymnasium.Env]:
    """Gymnasium's array-valued envs, such as `make_vec("CartPole-v1")`, have exact twins."""
    options = {key: x for key, x in env.spec.kwargs.items() if key not in _VECTOR_OPTIONS}
    if limit := getattr(env, "max_episode_steps", None):
        options["max_episode_steps"] = limit
    twins = [gymnasium.make(env.spec.id, **options) for _ in range(env.num_envs)]
    for twin in twins:  # The user may have changed constants, such as `gravity`.
        numbers = {k for k, x in vars(twin.unwrapped).items() if isinstance(x, int | float)}
        vars(twin.unwrapped).update({k: x for k, x in vars(env).items() if k in numbers})
    env.close()
    return twins


class GymnasiumEnv(HostEnv):
    """The host env around any of the three ways to step copies."""

    def __init__(self, engine: Engine, num_envs: int, check: bool) -> None:
        self._engine, self._reader = engine, engine.reader
        self.num_envs, self.check = num_envs, check
        self.observation_spec = self._reader.observation.spec
        self.action_spec = self._reader.action.spec
        self.info_keys = self._reader.info_keys
        self._id, self._keywords = self._reader.name, self._reader.keywords

    def with_normalizer(self) -> Env:
        """This env, inside jrl's stand-in for a `NormalizeObservation` that was bypassed."""
        if self._reader.scaling is None:
            return self
        (mean, variance, count), running, clip = self._reader.scaling
        # Frames may have been stacked since, on a new first axis.
        mean, variance = (np.resize(x, self.observation_spec.shape) for x in (mean, variance))
        return AdoptedNormalizer(self, clip, (Moments(mean, variance, count),), (running,))

    @functools.cached_property
    def extras_spec(self) -> Mapping[str, Spec]:  # type: ignore[override]
        if self._reader.mask_in_info is None and not isinstance(self._engine, Workers):
            self._engine.probe()
        return self._reader.extras_spec()

    def render(self, state: Any = None) -> np.ndarray:
        self._check_started()
        return self._engine.render()

    def _reset(self, seed: int) -> tuple[Any, Any]:
        return self._reader.observed(self._engine.reset(seed, self.check))

    def _restart(self, rows: np.ndarray) -> tuple[Any, Any]:
        return self._reader.observed(self._engine.restart(rows, self.check))

    def _step(self, actions: list[np.ndarray]) -> tuple[Batch, Any, Any]:
        outcome, reader = self._engine.step(actions, self.check), self._reader
        observation, mask = reader.observed(outcome.successor)
        next_ = successor(observation, *outcome[:3])
        if mask is not None:
            next_[MASK] = mask
        if outcome.extras:
            next_ |= reader.extras(outcome.extras)
        if outcome.observation is not outcome.successor:
            observation, mask = reader.observed(outcome.observation)
        return next_, observation, mask

    def _close(self) -> None:
        self._engine.close()
