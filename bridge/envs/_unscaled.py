"""A TorchRL env without its normalisers, and with its first rewards.

A policy must hold its normalisers, and a return must be the env's own. So jrl steps a copy of the
env's stack of transforms, in which the normalisers are missing and the first rewards are kept.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torchrl import data, envs
from torchrl.envs.batched_envs import BatchedEnvBase

from bridge.envs._entries import RAW_REWARD, as_path
from bridge.envs._transforms import Edit, Key, Scaling, members_of, own_transforms, read_stack
from jrl.envs import adapters


def unscaled(
    env: Any, stack: list[Any], observed: Collection[Key]
) -> tuple[Any, dict[Key, Scaling]]:
    """The env without its normalisers of these entries, and what those did.

    If a transform changes rewards, the result also gives them as they were, in `raw_reward`.
    """
    scalings, edits = read_stack(stack, observed, [*map(as_path, env.reward_keys)])
    return _edited(env, edits), scalings


def _edited(env: Any, edits: list[Edit]) -> Any:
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
    own = own_transforms(env)
    inner, kept = len(edits) - len(own), []
    for t, edit in zip(own, edits[inner:], strict=True):
        kept += [_KeepRewards(edit.rewards)] if edit.rewards else []
        kept += _without(t, edit.spared)
    return type(env)(_edited(env.base_env, edits[:inner]), envs.Compose(*kept), auto_unwrap=False)


def _bypassed(env: Any, edit: Edit) -> Any:
    """Make a `GymWrapper` give raw observations, and the rewards from beneath its wrappers."""
    outer, members = env._env, members_of(env._env)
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


def _make_edited(make: Any, edits: list[Edit], /, **options: Any) -> Any:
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
