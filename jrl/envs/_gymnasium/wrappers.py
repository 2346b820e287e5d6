"""Gymnasium's wrappers that keep statistics or change rewards, for single and vector envs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers import vector

from jrl._common.masks import MASK
from jrl._common.moments import EPSILON, Moments

_NORMALIZERS = (wrappers.NormalizeObservation, vector.NormalizeObservation)
_REWARD_SCALERS = {"ClipReward", "NormalizeReward", "ClipRewardEnv"}  # The last is SB3's.
_SCORE_KEEPERS = {"RecordEpisodeStatistics", "Monitor"}
# These move an observation's numbers about, so it does not matter when they are normalised.
_REARRANGERS = {
    "DtypeObservation",
    "FlattenObservation",
    "FrameStackObservation",
    "ReshapeObservation",
}
# These change nothing that a policy meets.
_PASSIVE = _SCORE_KEEPERS | {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordVideo",
    "RenderCollection",
}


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


def _is_one_of(wrapper: Any, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(wrapper).__mro__)


def settings_of(stack: Sequence[Any]) -> list[dict[str, Any]]:
    """The names and keywords of the wrappers that make a difference to a policy."""
    return [
        {type(wrapper).__name__: getattr(wrapper, "_saved_kwargs", {})}
        for wrapper in stack
        if not (is_passive(wrapper) or type(wrapper).__module__ == __name__)
    ]


def is_passive(wrapper: Any) -> bool:
    return _is_one_of(wrapper, _PASSIVE)


class Scaling(NamedTuple):
    """What a `NormalizeObservation` did, together with any wrapper that clipped its result."""

    moments: Moments
    running: bool
    clip: float


def bypass_normalizer(stack: Sequence[Any], *, only_look: bool = False) -> Scaling | None:
    """Make wrappers, listed outermost first, hand raw observations on. Return what they did."""
    found = None
    for wrapper in reversed(stack):
        if isinstance(wrapper, _NORMALIZERS):
            if found is not None:
                raise ValueError(f"{wrapper} normalises observations twice: take one wrapper out")
            rms = wrapper.obs_rms
            moments = Moments(rms.mean, rms.var + (wrapper.epsilon - EPSILON), int(rms.count))
            found = Scaling(moments, wrapper.update_running_mean, np.inf)
        elif found is None or _is_one_of(wrapper, _REARRANGERS) or not _alters(wrapper):
            continue
        else:
            found = found._replace(clip=min(found.clip, _clip_of(wrapper)))
        if only_look:
            continue
        to_floats = functools.partial(np.asarray, dtype=np.float32)
        if isinstance(wrapper, VectorObservationWrapper):
            # The normaliser's own reset rejects `reset_mask`.
            reset = functools.partial(VectorObservationWrapper.reset, wrapper)
            vars(wrapper).update(observations=to_floats, reset=reset)
        else:
            wrapper.observation = to_floats
    return found


def _alters(wrapper: Any) -> bool:
    kinds = gymnasium.ObservationWrapper | VectorObservationWrapper
    return isinstance(wrapper, kinds) or wrapper.observation_space != wrapper.env.observation_space


def _clip_of(wrapper: Any) -> float:
    """The limit of a `TransformObservation` that only clips. Trying its function shows that."""
    if type(wrapper).__name__ == "TransformObservation":
        shape, values = wrapper.env.observation_space.shape, (1e30, -1e30, 3.7, -2.1, 0.4, 0.0)
        given = np.array([np.full(shape, value, np.float32) for value in values])
        results = [wrapper.func(probe.copy()) for probe in given]
        limit = float(np.max(results[0]))
        if limit > 0 and np.array_equal(results, given.clip(-limit, limit)):
            return limit
    raise ValueError(
        f"{type(wrapper).__name__} changes what NormalizeObservation gives, so a policy could not "
        "hold the statistics. Put NormalizeObservation outside that wrapper."
    )


def has_mask_method(env: gymnasium.Env) -> bool:
    """Whether an env tells its legal actions by `action_masks()`, as sb3-contrib has it."""
    return env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))


class MaskToInfo(gymnasium.Wrapper):
    """Puts the result of `action_masks()` into `info`, where jrl reads masks."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._mask = env.get_wrapper_attr("action_masks")

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return observation, {**info, MASK: self._mask()}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info if terminated else {**info, MASK: self._mask()}
        return observation, reward, terminated, truncated, info


def action_space_of(stack: Sequence[Any], declared: gymnasium.Space) -> gymnasium.Space:
    """The actions that take effect. `ClipAction` declares no bounds, but keeps to some."""
    for wrapper in stack:
        if _is_one_of(wrapper, {"ClipAction"}):
            declared = _single_action_space(wrapper.env)
        elif isinstance(wrapper, gymnasium.ActionWrapper | VectorActionWrapper) or (
            _single_action_space(wrapper) != _single_action_space(wrapper.env)
        ):
            break
    return declared


def _single_action_space(env: Any) -> gymnasium.Space:
    return env.single_action_space if isinstance(env, VectorEnv) else env.action_space


def reward_scaler(env: Any, *inside: Any) -> Any:
    """The innermost wrapper that changes rewards for the learner's sake, or None.

    Any other change is part of the task, unless the script records its returns beneath it. That
    may be in one of the envs `inside` a vector env.
    """
    recorded = False
    for wrapper in reversed([w for x in (env, *inside) for w in wrappers_of(x)]):
        changes = isinstance(
            wrapper, gymnasium.RewardWrapper | gymnasium.vector.VectorRewardWrapper
        )
        if _is_one_of(wrapper, _REWARD_SCALERS) or (recorded and changes):
            return wrapper
        recorded |= _is_one_of(wrapper, _SCORE_KEEPERS)
    return None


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

    def __init__(self, envs: list[Any], *inside: Any) -> None:
        self._taps = [self._tap(env, *inside) for env in envs]

    def clear(self) -> None:
        """Forget the rewards so far, such as those of steps that a wrapper took in a reset."""
        for tap in self._taps:
            tap.reward = 0.0

    def read(self, dtype: np.dtype) -> np.ndarray:
        return np.array([tap.reward for tap in self._taps], dtype).reshape(-1)

    @staticmethod
    def _tap(env: Any, *inside: Any) -> Any:
        if (scaler := reward_scaler(env, *inside)) is None:
            raise ValueError(f"the envs differ: only some clip or normalise rewards, and {env} not")
        if not isinstance(inner := scaler.env, _Tap | _VectorTap):
            scaler.env = _Tap(inner) if isinstance(inner, gymnasium.Env) else _VectorTap(inner)
        return scaler.env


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
