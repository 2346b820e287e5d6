"""TorchRL's transforms, and Gymnasium's wrappers beneath them, that scale observations or rewards.

A policy must hold its normalisers, and a return must be the env's own. So jrl steps a copy of the
env's stack of transforms, in which the normalisers are missing and the first rewards are kept.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
import torch
from torchrl import data, envs
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.transforms import AutoResetTransform

from bridge.envs._entries import RAW_REWARD, as_path
from jrl._common.moments import EPSILON, Moments
from jrl.envs import adapters

Key = tuple[str, ...]

_RUNNING = (envs.VecNorm, envs.VecNormV2)
_NORMALIZERS = (*_RUNNING, envs.ObservationNorm)
_SCALERS = (
    *_NORMALIZERS,
    envs.BinarizeReward,
    envs.ClipTransform,
    envs.RewardClipping,
    envs.RewardScaling,
    envs.SignTransform,
)
_NAMES = [kind.__name__ for kind in (*_SCALERS, envs.ActionMask, AutoResetTransform)]
_NOTED = re.compile(
    "|".join([*_NAMES, r"<\w*(NormalizeObservation|Reward|ClipAction)", "<Monitor", "<Record"])
)


class Scaling(NamedTuple):
    """How the transforms normalise one entry."""

    moments: Moments
    running: bool
    clip: float = np.inf


class GymWrappers(NamedTuple):
    """What Gymnasium's wrappers do beneath a `GymWrapper`. It stands first among the transforms."""

    scaling: Scaling | None
    scales_rewards: bool
    clipped_to: Any  # The actions that a `ClipAction` lets through.


class _Edit(NamedTuple):
    """The keys that one transform no longer changes, and the rewards to keep before it."""

    spared: frozenset[Key]
    rewards: tuple[Key, ...]


def transforms_of(env: Any) -> list[Any]:
    """List an env's transforms, innermost first. Those in a batch only if jrl must know of one."""
    if isinstance(env, envs.TransformedEnv):
        return transforms_of(env.base_env) + _own(env)
    if not isinstance(env, BatchedEnvBase):
        return _wrappers_in(getattr(env, "__dict__", {}).get("_env"))
    found = twins(env, _NOTED)
    stacks = [transforms_of(twin) for twin in found]
    if len({tuple(map(type, stack)) for stack in stacks}) > 1:
        raise ValueError("the envs of this batch have different transforms: give all the same")
    if not env.is_closed and any(isinstance(t, envs.ObservationNorm) for t in stacks[0]):
        found[0].load_state_dict(env.state_dict()["worker0"])  # It may have been loaded since.
    return stacks[0]


def _wrappers_in(env: Any) -> list[GymWrappers]:
    if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return []
    if isinstance(core := env.unwrapped, gymnasium.vector.AsyncVectorEnv):
        with contextlib.closing(core.env_fns[0]()) as twin:
            if any(x.scaling or x.scales_rewards for x in _wrappers_in(twin)):
                raise ValueError(
                    f"jrl cannot reach the wrappers that scale observations or rewards in {core}. "
                    "Use TorchRL's ParallelEnv, or pass it to jrl.envs.from_gymnasium."
                )
    nested = [env, *_members(env)[:1]]
    stack = [wrapper for x in nested for wrapper in adapters.wrappers_of(x)]
    scaling, scales_rewards = None, adapters.reward_scaler(*nested) is not None
    if found := adapters.bypass_normalizer(stack, only_look=True):
        (mean, variance, count), space = found.moments, env.observation_space
        # Frames may have been stacked since, on a new first axis.
        shape = getattr(env, "single_observation_space", space).shape
        moments = Moments(np.resize(mean, shape), np.resize(variance, shape), count)
        scaling = Scaling(moments, found.running, found.clip)
    declared = getattr(env, "single_action_space", env.action_space)
    actions = adapters.action_space_of(stack, declared)
    wrappers = GymWrappers(scaling, scales_rewards, None if actions is declared else actions)
    return [wrappers] if scaling or scales_rewards or actions is not declared else []


def _members(env: Any) -> list[Any]:
    return env.unwrapped.envs if isinstance(env.unwrapped, gymnasium.vector.SyncVectorEnv) else []


def twins(env: BatchedEnvBase, wanted: re.Pattern[str]) -> list[Any]:
    """Build one of each kind of env in a batch whose description matches, and None for the others.

    Workers are out of reach, so a twin is looked at instead, as TorchRL builds one for the specs.
    """
    described = env.meta_data if isinstance(env.meta_data, list) else [env.meta_data]
    kinds = {meta.env_str: i for i, meta in enumerate(described)}
    return [
        env.create_env_fn[i](**env.create_env_kwargs[i]) if wanted.search(text) else None
        for text, i in kinds.items()
    ]


def settings_of(env: Any) -> Callable[[], list[dict[str, Any]]]:
    """Those of the transforms, and of each env beneath them."""
    stack: list[Any] = []
    while isinstance(env, envs.TransformedEnv):
        stack, env = _own(env) + stack, env.base_env
    if isinstance(env, BatchedEnvBase):
        pairs = zip(env.create_env_fn, env.create_env_kwargs, strict=True)
        makers = {(id(f), repr(options)): functools.partial(f, **options) for f, options in pairs}
        inner = adapters.settings_later(makers.values(), lambda twin: settings_of(twin)())
    elif isinstance(vars(env).get("_env"), gymnasium.vector.VectorEnv):
        inner = adapters.settings_of_vector(env._env)
    else:
        inner = list
    own = adapters.settings_in(*stack, *[env] * (not isinstance(env, BatchedEnvBase)))
    for place, t in enumerate(stack):
        # A normaliser's statistics are no settings: a resumed run has its own.
        if isinstance(t, _SCALERS) and not isinstance(t, _NORMALIZERS):
            buffers = t.named_buffers(recurse=False)
            own |= {f"{type(t).__name__} {place}.{key}": x.tolist() for key, x in buffers}
    return lambda: [own, *inner()]


def scalings_of(stack: list[Any], observed: Collection[Key]) -> dict[Key, Scaling]:
    """How the transforms normalise each observed entry."""
    return _read(stack, observed, ())[0]


def unscaled(
    env: Any, stack: list[Any], observed: Collection[Key]
) -> tuple[Any, dict[Key, Scaling]]:
    """The env without its normalisers of these entries, and what those did.

    If a transform changes rewards, the result also gives them as they were, in `raw_reward`.
    """
    scalings, edits = _read(stack, observed, [*map(as_path, env.reward_keys)])
    return _edited(env, edits), scalings


def _read(
    stack: list[Any], observed: Collection[Key], rewards: Collection[Key]
) -> tuple[dict[Key, Scaling], list[_Edit]]:
    scalings: dict[Key, Scaling] = {}
    edits: list[_Edit] = []
    for t in stack:
        if isinstance(t, GymWrappers):
            scalings |= {("observation",): t.scaling} if t.scaling else {}
            edits.append(_Edit(frozenset(scalings), tuple(rewards) if t.scales_rewards else ()))
            continue
        keys = [*map(as_path, t.in_keys or ())]
        written = [*map(as_path, t.out_keys or ())] if isinstance(t, _SCALERS) else []
        spared = {key for key in keys if key in scalings and isinstance(t, envs.ClipTransform)}
        for key in scalings.keys() & keys:
            scalings[key] = _after(t, key, scalings[key])
        if isinstance(t, _NORMALIZERS):
            # An entry that another transform reads may reach the policy under another name.
            read = {as_path(k) for later in stack[len(edits) + 1 :] for k in later.in_keys or ()}
            for source, key in zip(keys, written, strict=False):
                if key not in rewards and key[-1] != "reward" and key in {*observed, *read}:
                    scalings[key] = _scaling(t, source, key)
                    spared.add(key)
        is_kept = any(edit.rewards for edit in edits)
        if is_kept and isinstance(t, envs.FrameSkipTransform):
            raise ValueError(
                "put FrameSkipTransform before the transforms that change rewards. If a wrapper of "
                "Gymnasium's changes them, give GymWrapper a 'frame_skip' instead."
            )
        keeps = not is_kept and any(key in rewards for key in written)
        edits.append(_Edit(frozenset(spared), tuple(rewards) if keeps else ()))
    return scalings, edits


def _scaling(t: Any, source: Key, key: Key) -> Scaling:
    if source != key or t.in_keys_inv or not getattr(t, "stateful", True):
        raise ValueError(
            f"a policy cannot hold the statistics of {t}. Let it be stateful, write the keys that "
            "it reads, and have no in_keys_inv."
        )
    if isinstance(t, _RUNNING) and not t.frozen:
        return Scaling(Moments(0.0, 1.0, 0), running=True)
    if isinstance(t, _RUNNING):
        mean, deviation = (x.get(key).numpy(force=True) for x in (t.loc, t.scale))
    elif not t.initialized:
        raise ValueError("ObservationNorm has no statistics yet: call its init_stats first")
    else:
        loc, scale = (x.double().numpy(force=True) for x in (t.loc, t.scale))
        mean, deviation = (loc, scale) if t.standard_normal else (-loc / scale, 1 / scale)
    # jrl's formula adds ε to the variance, and has no use for a sign.
    if (deviation < 0).any():
        raise ValueError(f"{t} has a negative scale; expected a positive one")
    return Scaling(Moments(mean, deviation**2 - EPSILON, 1), running=False)


def _after(t: Any, key: Key, scaling: Scaling) -> Scaling:
    """Follow a normalised entry through a later transform, which will now get it raw."""
    in_place = [*map(as_path, t.in_keys)] == [*map(as_path, t.out_keys or ())]
    if in_place and isinstance(t, envs.DTypeCastTransform | envs.DeviceCastTransform):
        return scaling
    if in_place and isinstance(t, envs.ClipTransform) and None not in (t.low, t.high):
        limits = torch.cat([-t.low.reshape(-1), t.high.reshape(-1)]).unique()
        if len(limits) == 1:
            return scaling._replace(clip=min(scaling.clip, float(limits)))
    if in_place and isinstance(t, envs.CatFrames):

        def repeated(x: Any) -> Any:
            varies = np.ndim(x) >= -t.dim and np.shape(x)[t.dim] > 1
            return np.concatenate([x] * t.N, t.dim) if varies else x

        return scaling._replace(moments=jax.tree.map(repeated, scaling.moments))
    raise ValueError(
        f"{type(t).__name__} reads '{'.'.join(key)}' after it was normalised, so a policy could "
        "not hold the statistics. Put the normaliser after that transform."
    )


def _own(env: Any) -> list[Any]:
    found = [t for t in env.transform.modules() if isinstance(t, envs.Transform)]
    return [t for t in found if not isinstance(t, envs.Compose)]


def _edited(env: Any, edits: list[_Edit]) -> Any:
    """`edits` has an entry for each of `transforms_of(env)`. The transforms stay as they are."""
    if not any(map(any, edits)):
        return env
    if isinstance(env, BatchedEnvBase):
        edited = {id(f): functools.partial(_make_edited, f, edits) for f in env.create_env_fn}
        makers = [edited[id(f)] for f in env.create_env_fn]
        options = {"create_env_kwargs": env.create_env_kwargs, "device": env.device}
        if isinstance(env, envs.ParallelEnv):
            options["mp_start_method"] = env._mp_start_method
        env.close(raise_if_closed=False)  # Its workers start again if it is used.
        return type(env)(env.num_workers, makers if len(edited) > 1 else makers[0], **options)
    if not isinstance(env, envs.TransformedEnv):
        return _bypassed(env, edits[0])
    own = _own(env)
    inner, kept = len(edits) - len(own), []
    for t, edit in zip(own, edits[inner:], strict=True):
        kept += [_KeepRewards(edit.rewards)] if edit.rewards else []
        kept += _without(t, edit.spared)
    return type(env)(_edited(env.base_env, edits[:inner]), envs.Compose(*kept), auto_unwrap=False)


def _bypassed(env: Any, edit: _Edit) -> Any:
    """Make a `GymWrapper` give raw observations, and the rewards from beneath its wrappers."""
    outer, members = env._env, _members(env._env)
    for member in members or [None]:
        adapters.bypass_normalizer([*adapters.wrappers_of(outer), *adapters.wrappers_of(member)])
    if edit.spared:  # Its bounds may be those of a wrapper that clipped it.
        specs = env.observation_spec.clone()
        like = specs["observation"]
        specs["observation"] = data.Unbounded(like.shape, device=like.device, dtype=like.dtype)
        env.observation_spec = specs
    if not edit.rewards:
        return env
    if any(map(adapters.reward_scaler, members)):
        taps = adapters.RawRewards(members)
    else:
        taps = adapters.RawRewards([outer], *members[:1])
    return envs.TransformedEnv(env, _KeepRewards(edit.rewards, taps))


def _make_edited(make: Any, edits: list[_Edit], /, **options: Any) -> Any:
    return _edited(make(**options), edits)


def _without(t: Any, spared: frozenset[Key]) -> list[Any]:
    """What is left of a transform that no longer changes these keys."""
    if not spared:
        return [t.clone()]
    if not (rest := [key for key in t.in_keys if as_path(key) not in spared]):
        return []
    if isinstance(t, envs.VecNormV2):  # Its statistics are laid out for all its keys.
        pooled = t.reduce_batch_dims
        return [envs.VecNormV2(rest, decay=t.decay, eps=t.eps, reduce_batch_dims=pooled)]
    t = t.clone()
    t.in_keys, t.out_keys = rest, list(rest)
    return [t]


class _KeepRewards(envs.Transform):
    """Copies each reward to an entry `raw_reward` beside it, or else what `taps` have heard."""

    def __init__(self, rewards: tuple[Key, ...], taps: adapters.RawRewards | None = None) -> None:
        super().__init__()
        self._taps = taps
        self._copies = {(*key[:-1], RAW_REWARD): key for key in rewards}
        if len(self._copies) < len(rewards):
            raise ValueError(f"jrl cannot keep both of the rewards {rewards} from their transforms")

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        for copy, key in self._copies.items():
            reward = next_tensordict.get(key).clone()
            if self._taps:
                reward.copy_(torch.from_numpy(self._taps.read(np.dtype(float))).view_as(reward))
                self._taps.clear()
            next_tensordict.set(copy, reward)
        return next_tensordict

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        if self._taps:
            self._taps.clear()
        for copy, key in self._copies.items():
            tensordict_reset.set(copy, self.parent.full_reward_spec[key].zero())
        return tensordict_reset

    def transform_output_spec(self, output_spec: Any) -> Any:
        output_spec = output_spec.clone()
        for copy, key in self._copies.items():
            output_spec["full_observation_spec"][copy] = output_spec["full_reward_spec"][
                key
            ].clone()
        return output_spec
