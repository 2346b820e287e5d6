"""Running normalisation while collecting, and its frozen form inside a policy."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.acting import CompletePolicy, complete_part
from jrl._common.moments import (
    EPSILON,
    Moments,
    Normalizer,
    include,
    prior,
    priors,
    standardize,
    standardize_batch,
)
from jrl._common.pytrees import pytree
from jrl.batch import Batch
from jrl.envs._env import Env, Step, reward_spec
from jrl.envs._transforms.base import Layer, RewardTransform, Transform, Wrapper, layers
from jrl.envs._transforms.basic import FrameStack
from jrl.envs._transforms.map import count_maps
from jrl.specs import Box, Spec


class NormalizeObservation(Transform):
    """Standardise observations by their running mean and variance, pooled over the envs.

    o ← clip((o - mean) / sqrt(variance + 1e-8), ±clip)

    Only float leaves change, so pixels stay uint8, and an `action_mask` stays as it is. The
    statistics are part of the env's state. To evaluate or save a policy, put them inside it with
    `freeze`.
    """

    _scales = "observation"

    clip: float = 10.0
    _deferred: bool = dataclasses.field(default=False, repr=False, kw_only=True)

    def changed_specs(self) -> dict[str, Any]:
        spec = self.env.observation_spec
        _check_clip(self.clip)
        leaves, structure = jax.tree.flatten(spec)
        if not any(moments := priors(spec, np)):
            raise ValueError(f"NormalizeObservation needs floats; the observation is {spec}")
        scaled = [
            Box(leaf.shape, leaf.dtype, -self.clip, self.clip) if m else leaf
            for leaf, m in zip(leaves, moments, strict=True)
        ]
        return {} if self._deferred else {"observation_spec": jax.tree.unflatten(structure, scaled)}

    def start(self, key: Any, observation: Any, earlier: Any) -> tuple[Any, Any]:
        earlier = priors(self.env.observation_spec, self.xp) if earlier is None else earlier
        own = self._learn(jax.tree.map(self.xp.asarray, earlier), observation)
        return own, self._scale(observation, own)

    def after_step(self, own: Any, next_: Batch, observation: Any) -> Step:
        # Both get the same statistics, so within an episode one is still the other.
        own = self._learn(own, observation)
        final = self._scale(next_["observation"], own)
        same = observation is next_["observation"]
        return own, next_ | {"observation": final}, final if same else self._scale(observation, own)

    def _learn(self, own: Any, observation: Any) -> Any:
        pairs = zip(own, jax.tree.leaves(observation), strict=True)
        return tuple(None if m is None else include(m, x) for m, x in pairs)

    def _scale(self, observation: Any, own: Any) -> Any:
        return observation if self._deferred else standardize(observation, own, self.clip, self.xp)


class AdoptedNormalizer(NormalizeObservation):
    """Does the work of a Gymnasium wrapper or a TorchRL transform, which an adapter has bypassed.

    The statistics are then part of the env's state, from where they reach checkpoints and the
    policy. The fields have an entry for each leaf of the observation.

    Attributes:
        _first: The statistics to begin with, or None for a leaf that is left as it is.
        _running: Whether they go on to follow the data.
    """

    _first: tuple[Moments | None, ...] = dataclasses.field(default=(), repr=False, compare=False)
    _running: tuple[bool, ...] = dataclasses.field(default=(), repr=False)

    def start(self, key: Any, observation: Any, earlier: Any) -> tuple[Any, Any]:
        def resumed(first: Moments, leaf: Box) -> Any:
            empty = prior(leaf.shape, np)
            parts = {
                name: np.full_like(getattr(empty, name), x) for name, x in first._asdict().items()
            }
            return empty._replace(**parts)

        if earlier is None:
            pairs = zip(self._first, jax.tree.leaves(self.env.observation_spec), strict=True)
            earlier = tuple(first and resumed(first, leaf) for first, leaf in pairs)
        return super().start(key, observation, earlier)

    def changed_specs(self) -> dict[str, Any]:
        def scaled(first: Moments | None, leaf: Box) -> Spec:
            return Box(leaf.shape, leaf.dtype, -self.clip, self.clip) if first else leaf

        leaves, structure = jax.tree.flatten(self.env.observation_spec)
        spec = jax.tree.unflatten(structure, map(scaled, self._first, leaves))
        return {} if self._deferred else {"observation_spec": spec}

    def _learn(self, own: Any, observation: Any) -> Any:
        each = zip(own, jax.tree.leaves(observation), self._running, strict=True)
        return tuple(include(m, x) if running else m for m, x, running in each)


class NormalizeReward(RewardTransform):
    """Scale rewards by the running deviation of the discounted return (Engstrom et al., 2020).

    G ← γ G + r,   r ← clip(r / sqrt(variance(G) + 1e-8), ±clip),   G ← 0 where done

    The env's own rewards stay in `next["raw_reward"]`.
    """

    gamma: float = 0.99
    clip: float = 10.0
    _deferred: bool = dataclasses.field(default=False, repr=False, kw_only=True)

    def changed_specs(self) -> dict[str, Any]:
        _check_clip(self.clip)
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"'gamma' must lie in [0, 1]; got {self.gamma}")
        return super().changed_specs()

    def start(self, key: Any, observation: Any, earlier: Any) -> tuple[Any, Any]:
        moments = prior((), self.xp) if earlier is None else earlier[1]
        discounted = self.xp.zeros(self.num_envs, reward_spec().dtype)
        return (discounted, jax.tree.map(self.xp.asarray, moments)), observation

    def after_step(self, own: Any, next_: Batch, observation: Any) -> Step:
        xp, (discounted, moments), reward = self.xp, own, next_["reward"]
        discounted = float(self.gamma) * discounted + reward
        moments = include(moments, discounted)
        if not self._deferred:
            reward = _scale_reward(reward, moments.variance, float(self.clip), xp)
        own = xp.where(next_["done"], 0, discounted), moments
        return own, self._with_reward(next_, reward), observation


def _scale_reward(reward: Any, variance: Any, clip: Any, xp: Any) -> Any:
    return (reward / xp.sqrt(variance + EPSILON)).clip(-clip, clip)


def _check_clip(clip: float) -> None:
    if not clip > 0:
        raise ValueError(f"'clip' must be positive, or inf for no clipping; got {clip}")


def defer_normalization(env: Env) -> Env:
    """Return the same env with normalisers that keep their statistics, but scale nothing.

    Replay wants this: it stores raw data, and a `Scaler` scales each sample by the statistics of
    the moment. A normaliser stays as it is if a second one, or for rewards `ClipReward`, is applied
    to its result.
    """
    observers = [layer for layer in layers(env) if isinstance(layer, NormalizeObservation)]
    rewarders = [layer for layer in layers(env) if isinstance(layer, RewardTransform)]
    chosen: list[Env] = [x for x in rewarders[:1] if isinstance(x, NormalizeReward)]
    chosen += observers if len(observers) == 1 else []
    return _rebuilt(
        env,
        lambda layer: any(layer is other for other in chosen),
        lambda layer: dataclasses.replace(layer, _deferred=True),
    )


@pytree
@dataclasses.dataclass(frozen=True)
class Scaler:
    """The scaling that `defer_normalization` left undone, as a pytree.

    Examples:
        >>> from jrl import collectors, envs
        >>> env = defer_normalization(NormalizeObservation(envs.from_gymnasium("CartPole-v1")))
        >>> state, raw = collectors.collect(env, None, collectors.start(env, jax.random.key(0)), 99)
        >>> round(float(Scaler.of(env, state).scale(raw)["observation"].std()), 1)
        1.0
    """

    _observation: tuple[Moments | None, ...] | None = None
    _reward_variance: Any = None
    _clips: tuple[float, float] = dataclasses.field(default=(0, 0), metadata={"static": True})

    @classmethod
    def of(cls, env: Env, state: Any) -> Self:
        """Read the statistics from the env's state, or a collector's."""
        observation, variance, clips = None, None, [0.0, 0.0]
        for layer, own in _normalizers(env, state, _is_deferred):
            if isinstance(layer, NormalizeObservation):
                observation, clips[0] = own, layer.clip
            else:
                variance, clips[1] = own[1].variance, layer.clip
        return cls(observation, variance, (clips[0], clips[1]))

    def wrap(self, policy: Any) -> Any:
        """Let a policy for scaled observations act on raw ones."""
        if self._observation is None:
            return policy
        return CompletePolicy.of(policy, Normalizer(self._observation, self._clips[0]))

    def scale(self, batch: Batch) -> Batch:
        """Scale a batch's observations and rewards. A sum of n rewards has n times the limit."""
        if self._observation is not None:
            batch = standardize_batch(batch, self._observation, self._clips[0])
        if self._reward_variance is None:
            return batch
        reward, steps = batch["next"]["reward"], batch.get("steps_to_next_obs", 1)
        reward = _scale_reward(reward, self._reward_variance, self._clips[1] * steps, jnp)
        return batch | {"next": batch["next"] | {"reward": reward}}

    def unscale(self, batch: Batch) -> Batch:
        """Undo `scale` on single steps, all but its clipping."""

        def raw(observation: Any) -> Any:
            leaves, structure = jax.tree.flatten(observation)
            pairs = zip(leaves, self._observation or [None] * len(leaves), strict=True)
            leaves = [
                (x * jnp.sqrt(m.variance + EPSILON) + m.mean).astype(x.dtype) if m else x
                for x, m in pairs
            ]
            return jax.tree.unflatten(structure, leaves)

        after = batch["next"] | {"observation": raw(batch["next"]["observation"])}
        if self._reward_variance is not None:
            after["reward"] = after["reward"] * jnp.sqrt(self._reward_variance + EPSILON)
        return batch | {"observation": raw(batch["observation"]), "next": after}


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
    for layer, moments in _normalizers(env, state, _scales_observations):
        normalizer = Normalizer(jax.tree.map(jnp.array, moments), layer.clip)
        policy = CompletePolicy.of(policy, normalizer, takes_raw=True)
    return policy


def _normalizers(env: Env, state: Any, wanted: Callable[[Env], bool]) -> Iterator[tuple[Any, Any]]:
    """The transforms of a kind with their statistics, outermost first."""
    frame_axes = 0
    while any(map(wanted, layers(env))):
        env, state = _own_transform(env), state if isinstance(state, Layer) else state.env
        own = state.own
        if isinstance(env, NormalizeObservation):
            # Frames stacked outside the normaliser share its statistics.
            index = (..., *[None] * frame_axes)
            own = tuple(m and Moments(m.mean[index], m.variance[index], m.count) for m in own)
        if wanted(env):
            yield env, own
        frame_axes += isinstance(env, FrameStack)
        env, state = env.env, state.inner


def for_evaluation(env: Env, policy: Any) -> Env:
    """Return the same simulator without what only training wants.

    Observation normalisation goes, because a frozen policy does it itself. Reward clipping and
    normalisation go, so that returns are the env's own. Other transforms stay.

    Raises:
        ValueError: The env has `NormalizeObservation`, and `policy` has not been through `freeze`.
    """
    if policy is None or _brings_statistics(policy, env):
        env = _rebuilt(env, _scales_observations, lambda layer: layer.env)
    elif normalizes(env):
        raise ValueError(
            "the env normalises observations, but the policy holds no statistics. "
            "Pass jrl.envs.freeze(env, state, policy), or the env without NormalizeObservation."
        )
    return _rebuilt(env, lambda layer: isinstance(layer, RewardTransform), lambda layer: layer.env)


def fitted_to(env: Env, policy: Any) -> Env:
    """Leave out the normaliser of a Gymnasium wrapper or TorchRL transform if the policy has it."""
    return _rebuilt(
        env,
        lambda layer: isinstance(layer, AdoptedNormalizer) and _brings_statistics(policy, env),
        lambda layer: layer.env,
    )


def check_policy(env: Env, policy: Any) -> None:
    """Raise if a policy would act wrongly in an env: it has other specs, or both normalise."""
    if isinstance(policy, CompletePolicy):
        policy.check_env(env.observation_spec, env.action_spec, count_maps(env))
    check_normalizers(env, policy)


def check_normalizers(env: Env, policy: Any) -> None:
    """Raise if both the env and the policy normalise observations."""
    scales = any(_scales_observations(x) and not _is_deferred(x) for x in layers(env))
    if scales and _brings_statistics(policy, env):
        raise ValueError(
            "both the env and the frozen policy normalise observations. "
            "Run the policy on jrl.envs.for_evaluation(env, policy)."
        )


def normalizes(env: Env) -> bool:
    """Whether the user has put `NormalizeObservation` around the env, and it is not deferred."""
    return any(
        _scales_observations(x) and not (_is_deferred(x) or isinstance(x, AdoptedNormalizer))
        for x in layers(env)
    )


def _brings_statistics(policy: Any, env: Env) -> bool:
    """An agent's own normaliser stands for jrl's transform, but may follow another library's."""
    part = complete_part(policy)
    return part is not None and (part.takes_raw or (bool(part.normalizers) and normalizes(env)))


def _scales_observations(layer: Env) -> bool:
    return isinstance(layer, NormalizeObservation)


def _is_deferred(layer: Env) -> bool:
    return getattr(layer, "_deferred", False)


def _rebuilt(env: Env, wanted: Callable[[Env], bool], change: Callable[[Any], Env]) -> Env:
    """The same stack of transforms, in which `change` has replaced those that are `wanted`."""
    if not any(map(wanted, layers(env))):
        return env
    layer = _own_transform(env)
    copy = dataclasses.replace(layer, env=_rebuilt(layer.env, wanted, change))
    return change(copy) if wanted(layer) else copy


def _own_transform(env: Env) -> Wrapper:
    if not isinstance(env, Wrapper):
        raise TypeError(
            f"jrl cannot take normalisation or reward transforms out from inside your "
            f"{type(env).__name__}. Wrap the env in it first, and in those transforms afterwards."
        )
    return env
