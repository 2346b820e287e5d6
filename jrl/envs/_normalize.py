"""Running normalisation while collecting, and its frozen form inside a policy."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrl.batch import Batch, Shape
from jrl.envs._env import Env, Step
from jrl.envs._transform import Layer, RewardTransform, Transform, layers, reward_spec
from jrl.envs._transforms import FrameStack, is_real
from jrl.specs import Box, Discrete

_EPSILON = 1e-8
_PRIOR_COUNT = 1e-4


class Moments(NamedTuple):
    """The mean and variance of `count` samples."""

    mean: Any
    variance: Any
    count: Any


def _prior(shape: Shape, xp: Any) -> Moments:
    dtype = reward_spec().dtype
    return Moments(xp.zeros(shape, dtype), xp.ones(shape, dtype), xp.full((), _PRIOR_COUNT, dtype))


def _include(moments: Moments, samples: Any) -> Moments:
    """Merge in samples `[N, ...]` (Chan et al., 1979)."""
    size = len(samples)
    samples = samples.astype(moments.mean.dtype)
    mean = samples.sum(0) / size
    variance = ((samples - mean) ** 2).sum(0) / size
    count = moments.count + size
    new, old, shift = size / count, moments.count / count, mean - moments.mean
    variance = old * moments.variance + new * (variance + old * shift**2)
    return Moments(moments.mean + new * shift, variance, count)


def _standardize(observation: Any, moments: tuple[Moments | None, ...], clip: Any, xp: Any) -> Any:
    def scale(x: Any, m: Moments) -> Any:
        z = (x - m.mean) / xp.sqrt(m.variance + _EPSILON)
        return xp.minimum(xp.maximum(z, -clip), clip).astype(x.dtype)

    leaves, structure = jax.tree.flatten(observation)
    pairs = zip(leaves, moments, strict=True)
    return jax.tree.unflatten(structure, [x if m is None else scale(x, m) for x, m in pairs])


@dataclasses.dataclass(frozen=True)
class NormalizeObservation(Transform):
    """Standardise observations by their running mean and variance, pooled over the envs.

    o ← clip((o - mean) / sqrt(variance + 1e-8), ±clip)

    Only float leaves change, so pixels stay uint8. The statistics are part of the env's state. To
    evaluate or save a policy, put them inside it with `freeze`.
    """

    clip: float = 10.0

    def _changed_specs(self) -> dict[str, Any]:
        spec = self.env.observation_spec
        _check_clip(self.clip)
        if not any(map(is_real, jax.tree.leaves(spec))):
            raise ValueError(f"NormalizeObservation needs floats; the observation is {spec}")

        def scaled(leaf: Box | Discrete) -> Box | Discrete:
            return Box(leaf.shape, leaf.dtype, -self.clip, self.clip) if is_real(leaf) else leaf

        return {"observation_spec": jax.tree.map(scaled, spec)}

    def _start(self, observation: Any, earlier: Any) -> tuple[Any, Any]:
        if earlier is None:
            leaves = jax.tree.leaves(self.env.observation_spec)
            earlier = tuple(_prior(s.shape, self._xp) if is_real(s) else None for s in leaves)
        own = self._learn(jax.tree.map(self._xp.asarray, earlier), observation)
        return own, _standardize(observation, own, self.clip, self._xp)

    def _after(self, own: Any, next_: Batch, observation: Any) -> Step:
        # Both get the same statistics, so within an episode one is still the other.
        own = self._learn(own, observation)
        final = _standardize(next_["observation"], own, self.clip, self._xp)
        same = observation is next_["observation"]
        observation = final if same else _standardize(observation, own, self.clip, self._xp)
        return own, next_ | {"observation": final}, observation

    def _learn(self, own: Any, observation: Any) -> Any:
        pairs = zip(own, jax.tree.leaves(observation), strict=True)
        return tuple(None if m is None else _include(m, x) for m, x in pairs)


@dataclasses.dataclass(frozen=True)
class NormalizeReward(RewardTransform):
    """Scale rewards by the running deviation of the discounted return (Engstrom et al., 2020).

    G ← γ G + r,   r ← clip(r / sqrt(variance(G) + 1e-8), ±clip),   G ← 0 where done

    The env's own rewards stay in `next["raw_reward"]`.
    """

    gamma: float = 0.99
    clip: float = 10.0

    def _changed_specs(self) -> dict[str, Any]:
        _check_clip(self.clip)
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"'gamma' must lie in [0, 1]; got {self.gamma}")
        return super()._changed_specs()

    def _start(self, observation: Any, earlier: Any) -> tuple[Any, Any]:
        moments = _prior((), self._xp) if earlier is None else earlier[1]
        return (self._zeros(float), jax.tree.map(self._xp.asarray, moments)), observation

    def _after(self, own: Any, next_: Batch, observation: Any) -> Step:
        xp, (discounted, moments), clip = self._xp, own, float(self.clip)
        discounted = float(self.gamma) * discounted + next_["reward"]
        moments = _include(moments, discounted)
        reward = (next_["reward"] / xp.sqrt(moments.variance + _EPSILON)).clip(-clip, clip)
        own = xp.where(next_["done"], 0, discounted), moments
        return own, self._with_reward(next_, reward), observation


def _check_clip(clip: float) -> None:
    if not clip > 0:
        raise ValueError(f"'clip' must be positive, or inf for no clipping; got {clip}")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrozenPolicy:
    """A policy that standardises raw observations itself, by fixed statistics. See `freeze`."""

    policy: Callable[..., Any]
    moments: tuple[Moments | None, ...]
    clip: float = dataclasses.field(metadata={"static": True})

    def __call__(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        return self.policy(_standardize(observation, self.moments, self.clip, jnp), *args, **kwargs)


def freeze(env: Env, state: Any, policy: Any) -> Any:
    """Put the env's observation statistics, as they are now, inside the policy.

    The result is a pytree, so the statistics are saved and loaded with the weights. It takes raw
    observations: run it on `for_evaluation(env, result)`. If the env does not normalise
    observations, the result is `policy` itself.

    Args:
        env: The env that the policy was trained on.
        state: The env's state, or a collector's.
        policy: A policy that takes the env's observations.
    """
    if not normalizes(env):
        return policy
    if not isinstance(state, Layer):
        state = state.env
    if jax.tree_util.all_leaves([policy]):
        policy = jax.tree_util.Partial(policy)
    frame_axes = 0
    while normalizes(env):
        env = _own_transform(env)
        if isinstance(env, NormalizeObservation):
            # Frames stacked outside the normaliser share its statistics.
            index = (..., *[None] * frame_axes)
            moments = tuple(
                m and Moments(*map(jnp.array, (m.mean[index], m.variance[index], m.count)))
                for m in state.own
            )
            policy = FrozenPolicy(policy, moments, env.clip)
        frame_axes += isinstance(env, FrameStack)
        env, state = env.env, state.inner
    return policy


def for_evaluation(env: Env, policy: Any) -> Env:
    """Return the same simulator without what only training wants.

    Observation normalisation goes, because a frozen policy does it itself. Reward clipping and
    normalisation go, so that returns are the env's own. Other transforms stay.

    Raises:
        ValueError: The env normalises observations, and `policy` has not been through `freeze`.
    """
    if policy is not None and normalizes(env) and not is_frozen(jax.tree.structure(policy)):
        raise ValueError(
            "the env normalises observations, but the policy holds no statistics. "
            "Pass jrl.envs.freeze(env, state, policy), or the env without NormalizeObservation."
        )
    return _stripped(env)


def _stripped(env: Env) -> Env:
    unwanted = NormalizeObservation | RewardTransform
    if not any(isinstance(layer, unwanted) for layer in layers(env)):
        return env
    env = _own_transform(env)
    inner = _stripped(env.env)
    return inner if isinstance(env, unwanted) else dataclasses.replace(env, env=inner)


def _own_transform(env: Env) -> Transform:
    if not isinstance(env, Transform):
        raise TypeError(
            f"jrl cannot take normalisation or reward transforms out from inside your "
            f"{type(env).__name__}. Wrap the env in it first, and in those transforms afterwards."
        )
    return env


def normalizes(env: Env) -> bool:
    """Whether the env has a running observation normaliser."""
    return any(isinstance(layer, NormalizeObservation) for layer in layers(env))


def is_frozen(structure: Any) -> bool:
    """Whether a policy with this tree structure holds a frozen normaliser."""
    node = structure.node_data()
    return node is not None and (
        node[0] is FrozenPolicy or any(map(is_frozen, structure.children()))
    )
