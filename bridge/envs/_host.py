"""A TorchRL env as a jrl host env."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv
from torchrl.envs.transforms import AutoResetTransform

from bridge.envs._entries import RAW_REWARD, Entry, Tree, action_entries, entries, split_observed
from bridge.envs._masks import MASK, EntryMasks, SpecMasks
from bridge.envs._settings import settings_of
from bridge.envs._transforms import GymWrappers, Scaling, transforms_of
from bridge.envs._unscaled import unscaled
from jrl._common.moments import Moments
from jrl.batch import Batch
from jrl.envs import Env
from jrl.envs.adapters import (
    AdoptedNormalizer,
    HostEnv,
    Key,
    as_frame,
    check_signals,
    mask_spec,
    replace_rows,
    reward_spec,
    successor,
)
from jrl.specs import Box, Discrete, Spec

_FLAGS = ("done", "terminated", "truncated")
_LOST_OBSERVATION = (
    "an episode timed out, but the env resets itself and has lost the final observation, which "
    "learning bootstraps from. Build the env without auto-reset, or use jrl.envs.from_gymnasium."
)


class TorchRLEnv(HostEnv):
    def __init__(
        self,
        env: EnvBase,
        keys: Sequence[Key] | None,
        check: bool,
        info_keys: tuple[str, ...],
        masks: bool,
    ) -> None:
        self._batch, self.check = tuple(env.batch_size), check
        self.num_envs, ndim = math.prod(self._batch), len(self._batch)
        (self._id, self._keywords), stack = _identity(env), transforms_of(env)
        self._settings = settings_of(env)
        outputs = entries(env.full_observation_spec, ndim)
        seen = [entry.key for entry in split_observed(outputs, keys)[0]]
        self._env, self._scalings = unscaled(env, stack, seen)
        if self._env is not env:
            env, outputs = self._env, entries(self._env.full_observation_spec, ndim)
        self._raw_rewards = [entry for entry in outputs if entry.key[-1] == RAW_REWARD]
        outputs = [entry for entry in outputs if entry not in self._raw_rewards]
        self._resets_itself = vars(env).get("_torchrl_native_autoreset") or any(
            isinstance(transform, AutoResetTransform) for transform in stack
        )
        self.info_keys, self._info = info_keys, [_number(outputs, key) for key in info_keys]
        observed, others = split_observed(outputs, keys)
        others = [entry for entry in others if entry not in self._info]
        if keys is None:
            observed = [entry for entry in observed if entry not in self._info]
        self._rewards = entries(env.full_reward_spec, ndim)
        flags = entries(env.full_done_spec, ndim)
        # The root's flags rule. Without them, an episode ends when any agent's does.
        self._rooted = any(entry.path == ("done",) for entry in flags)
        self._flags = [
            e for e in flags if e.path[-1] in _FLAGS and (len(e.path) == 1) == self._rooted
        ]
        others += [entry for entry in flags if entry.name not in _FLAGS]
        if [(entry.name, math.prod(entry.spec.shape)) for entry in self._rewards] != [
            ("reward", 1)
        ]:
            others += self._rewards
        self._observation = Tree(observed, unwrap=True)
        self._action = Tree(action_entries(env.full_action_spec, ndim), unwrap=True)
        self._extras = Tree([_squeezed(entry) for entry in others], unwrap=False)
        self.observation_spec, self.action_spec = self._observation.spec, self._action.spec
        if stack and isinstance(stack[0], GymWrappers) and (box := stack[0].clipped_to) is not None:
            spec = self.action_spec
            if isinstance(spec, Box) and not any(t.in_keys_inv for t in stack[1:]):
                self.action_spec = Box(spec.shape, spec.dtype, box.low, box.high)
        self._reward_dtype = reward_spec().dtype
        self._masks: EntryMasks | SpecMasks | None = None
        self._unmasked: SpecMasks | None = None  # Specs that had no mask after the first reset.
        self._masks_unknown = False
        if masks and jax.tree.leaves(mask_spec(self.action_spec)):
            self._masks = EntryMasks(outputs, self._action, stack)
            if not self._masks.found:
                self._masks, self._masks_unknown = SpecMasks(env, self._action), True

    @functools.cached_property
    def extras_spec(self) -> Mapping[str, Spec]:  # type: ignore[override]
        if self._masks_unknown:
            self._reset(0)
        spec = self._renamed(self._extras.spec) | dict.fromkeys(self.info_keys, reward_spec())
        spec |= {RAW_REWARD: reward_spec()} if self._raw_rewards else {}
        return spec | {MASK: mask_spec(self.action_spec)} if self._masks else spec

    def with_normalizer(self) -> Env:
        """This env, inside jrl's stand-in for the normalisers that were taken out of it."""
        found = [
            self._scalings.get(entry.key) if entry.spec.dtype.kind == "f" else None
            for entry in self._observation.entries
        ]
        clips = {scaling.clip for scaling in found if scaling}
        if not clips:
            return self
        if len(clips) > 1:
            raise ValueError(f"the normalised entries are clipped to {clips}; expected one limit")

        def by_leaf(pick: Callable[[Scaling], Any]) -> list[np.ndarray]:
            values = [
                np.broadcast_to(pick(x) if x else np.nan, (*self._batch, *entry.spec.shape))
                for x, entry in zip(found, self._observation.entries, strict=True)
            ]
            rows = [value[(0,) * len(self._batch)][None] for value in values]
            return [leaf[0] for leaf in jax.tree.leaves(self._arranged(rows))]

        means, variances = by_leaf(lambda x: x.moments.mean), by_leaf(lambda x: x.moments.variance)
        running = [bool((flags == 1).all()) for flags in by_leaf(lambda x: x.running)]
        counts = by_leaf(lambda x: x.moments.count * x.running)
        first = [
            None if np.isnan(mean).all() else Moments(mean, variance, int(np.nanmax(count)))
            for mean, variance, count in zip(means, variances, counts, strict=True)
        ]
        return AdoptedNormalizer(self, clips.pop(), tuple(first), tuple(running))

    def cut_short(self, truncate: Any) -> Any:
        if self._resets_itself and np.any(truncate):
            raise ValueError(_LOST_OBSERVATION)
        return super().cut_short(truncate)

    def render(self, state: Any = None) -> np.ndarray:
        self._check_started()
        pixels = self._td.get("pixels", None)
        if pixels is None:
            raise ValueError(
                "the env cannot render: it has no 'pixels' entry. Build it with from_pixels=True "
                "and pixels_only=False, and choose what the policy sees with 'observation_keys'."
            )
        image = pixels[(0,) * len(self._batch)]
        channels_first = image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[-1] > 4
        return as_frame((image.permute(1, 2, 0) if channels_first else image).numpy(force=True))

    @torch.no_grad()
    def _reset(self, seed: int) -> tuple[Any, Any]:
        self._env.set_seed(seed)
        self._td = self._env.reset()
        if self._masks_unknown:
            if isinstance(self._masks, SpecMasks) and not self._masks.found:
                self._masks, self._unmasked = None, self._masks
            self._masks_unknown = False
        return self._observe(self._td)

    @torch.no_grad()
    def _restart(self, rows: np.ndarray) -> tuple[Any, Any]:
        env = self._env
        for key, (done_key, *_) in zip(env.reset_keys, env.done_keys_groups, strict=True):
            spec = env.full_done_spec[done_key]
            flags = torch.tensor(rows).reshape(self._batch + (1,) * (spec.ndim - len(self._batch)))
            self._td.set(key, flags.expand(spec.shape).clone())
        if self._rooted:
            first = self._td = env.reset(self._td, select_reset_only=True)
        else:
            # `reset` would leave the old episode's values in all that lies outside the groups
            # that have flags, so its two halves are called apart.
            first = env._reset(self._td.select(*env.reset_keys))
            self._td = env._reset_proc_data(self._td, first.copy())
        return jax.tree.map(lambda x: x[rows], self._observe(first))

    @torch.no_grad()
    def _step(self, actions: list[np.ndarray]) -> tuple[Batch, Any, Any]:
        for entry, action in zip(self._action.entries, actions, strict=True):
            entry.write(self._td, self._batch, action)
        # A reset would overwrite the masks of the specs before they are read.
        restarts_itself = not isinstance(self._masks, SpecMasks)
        if restarts_itself:
            taken, self._td = self._env.step_and_maybe_reset(self._td)
        else:
            taken = self._env.step(self._td)
            self._td = self._env.step_mdp(taken)
        if self._unmasked and (self._steps or 0).bit_count() <= 1:  # Ever more rarely.
            self._unmasked.refuse_late_mask()
        next_ = self._successor(taken.get("next"))
        done, observed = next_["done"], (next_["observation"], next_.get(MASK))
        if not np.count_nonzero(done):
            return next_, *observed
        if self._rooted and restarts_itself:
            return next_, *self._observe(self._td)
        # Without flags at the root, TorchRL has restarted only the agents that ended.
        leaves, structure = jax.tree.flatten(observed)
        leaves = replace_rows(leaves, done, jax.tree.leaves(self._restart(done)))
        observation, mask = jax.tree.unflatten(structure, leaves)
        return next_, observation, mask

    def _close(self) -> None:
        self._env.close(raise_if_closed=False)

    def _observe(self, td: Any) -> tuple[Any, Any]:
        mask = None if self._masks is None else self._masks.read(td, self._batch)
        leaves = [entry.read(td, self._batch, self.check) for entry in self._observation.entries]
        return self._arranged(leaves), mask

    def _arranged(self, leaves: list[np.ndarray]) -> Any:
        """Nest the values of the observed entries as `observation_spec` is."""
        return jax.tree.unflatten(self._observation.structure, leaves)

    def _successor(self, td: Any) -> Batch:
        size = self.num_envs
        if not self._rewards and "reward" in td:
            raise ValueError(
                "the env returns a 'reward' that it does not declare: set its reward_spec"
            )
        reward = self._sum(td, self._rewards, self.check)
        flags = {name: np.zeros(size, bool) for name in _FLAGS}
        for entry in self._flags:
            flag = entry.read(td, self._batch, self.check).reshape(size, -1)
            flags[str(entry.path[-1])] |= flag.any(1)
        terminated = flags["terminated"]
        truncated = flags["truncated"] | (flags["done"] & ~terminated)
        if self.check:
            check_signals(reward, terminated, truncated)
        observation, mask = self._observe(td)
        if np.count_nonzero(timed_out := truncated & ~terminated):
            filled = (np.isnan(x[timed_out]).all() for x in jax.tree.leaves(observation) if x.size)
            if self._resets_itself or any(filled):
                raise ValueError(_LOST_OBSERVATION)
        next_ = successor(observation, reward, terminated, truncated)
        next_ |= self._renamed(self._extras.read(td, self._batch, self.check))
        for entry in self._info:
            next_[entry.name] = (
                entry.read(td, self._batch, False).astype(reward.dtype).reshape(size)
            )
        if self._raw_rewards:
            next_[RAW_REWARD] = self._sum(td, self._raw_rewards, False)
        return next_ if mask is None else next_ | {MASK: mask}

    def _sum(self, td: Any, rewards: list[Entry], check: bool) -> np.ndarray:
        total = np.zeros(self.num_envs, self._reward_dtype)
        for entry in rewards:
            total += entry.read(td, self._batch, check).reshape(self.num_envs, -1).sum(1)
        return total

    def _renamed(self, extras: dict[str, Any]) -> dict[str, Any]:
        """Give new names to the entries whose own mean something else in `next`."""
        taken = ("observation", "reward") if self._masks else ("observation", "reward", MASK)
        return {f"env_{key}" if key in taken else key: value for key, value in extras.items()}


def innermost(env: Any) -> Any:
    """The env beneath TorchRL's transforms."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def _identity(env: Any) -> tuple[str, dict[str, Any]]:
    """The env's name, and what a wrapper such as `GymEnv`, or a batch's factory, was given."""
    env = innermost(env)
    if isinstance(env, SerialEnv | ParallelEnv):
        described = env.meta_data[0] if isinstance(env.meta_data, list) else env.meta_data
        # It reads like "TransformedEnv(env=GymEnv(env=CartPole-v1, batch_size=...".
        names = re.findall(r"env=([\w/:.-]+)", described.env_str)
        return (names or re.findall(r"\w+", described.env_str)[:1])[-1], dict(
            env.create_env_kwargs[0]
        )
    keywords = dict(vars(env).get("_constructor_kwargs", {}))
    return str(keywords.get("env_name", type(env).__name__)), keywords


def _number(outputs: list[Entry], key: str) -> Entry:
    for entry in outputs:
        if entry.path == (key,) and math.prod(entry.spec.shape) == 1:
            return entry
    raise ValueError(
        f"'info_keys' holds '{key}', but the env has no such entry of one number. It has "
        f"{ {entry.name: entry.spec.shape for entry in outputs} }. A GymEnv keeps its info after "
        "`auto_register_info_dict()`."
    )


def _squeezed(entry: Entry) -> Entry:
    """Drop the unit axis that TorchRL puts after a number."""
    spec = entry.spec
    if spec.shape[-1:] != (1,):
        return entry
    if isinstance(spec, Discrete):
        spec = Discrete(spec.high[..., 0].astype(int) + 1, spec.shape[:-1], spec.dtype)
    else:
        spec = Box(spec.shape[:-1], spec.dtype, spec.low[..., 0], spec.high[..., 0])
    return dataclasses.replace(entry, spec=spec)
