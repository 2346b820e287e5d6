"""What TorchRL's transforms, and Gymnasium's wrappers beneath them, do to scale an env's data."""

import contextlib
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
import torch
from torchrl import envs
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.transforms import AutoResetTransform

from bridge.envs._entries import as_path
from jrl._common.moments import EPSILON, Moments
from jrl.envs import adapters

Key = tuple[str, ...]

_RUNNING = (envs.VecNorm, envs.VecNormV2)
NORMALIZERS = (*_RUNNING, envs.ObservationNorm)
SCALERS = (
    *NORMALIZERS,
    envs.BinarizeReward,
    envs.ClipTransform,
    envs.RewardClipping,
    envs.RewardScaling,
    envs.SignTransform,
)
_NAMES = [kind.__name__ for kind in (*SCALERS, envs.ActionMask, AutoResetTransform)]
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


class Edit(NamedTuple):
    """The keys that one transform no longer changes, and the rewards to keep before it."""

    spared: frozenset[Key]
    rewards: tuple[Key, ...]


def transforms_of(env: Any) -> list[Any]:
    """List an env's transforms, innermost first. Those in a batch only if jrl must know of one."""
    if isinstance(env, envs.TransformedEnv):
        return transforms_of(env.base_env) + own_transforms(env)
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
    nested = [env, *members_of(env)[:1]]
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


def members_of(env: Any) -> list[Any]:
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


def scalings_of(stack: list[Any], observed: Collection[Key]) -> dict[Key, Scaling]:
    """How the transforms normalise each observed entry."""
    return read_stack(stack, observed, ())[0]


def read_stack(
    stack: list[Any], observed: Collection[Key], rewards: Collection[Key]
) -> tuple[dict[Key, Scaling], list[Edit]]:
    scalings: dict[Key, Scaling] = {}
    edits: list[Edit] = []
    for t in stack:
        if isinstance(t, GymWrappers):
            scalings |= {("observation",): t.scaling} if t.scaling else {}
            edits.append(Edit(frozenset(scalings), tuple(rewards) if t.scales_rewards else ()))
            continue
        keys = [*map(as_path, t.in_keys or ())]
        written = [*map(as_path, t.out_keys or ())] if isinstance(t, SCALERS) else []
        spared = {key for key in keys if key in scalings and isinstance(t, envs.ClipTransform)}
        for key in scalings.keys() & keys:
            scalings[key] = _after(t, key, scalings[key])
        if isinstance(t, NORMALIZERS):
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
        edits.append(Edit(frozenset(spared), tuple(rewards) if keeps else ()))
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


def own_transforms(env: Any) -> list[Any]:
    found = [t for t in env.transform.modules() if isinstance(t, envs.Transform)]
    return [t for t in found if not isinstance(t, envs.Compose)]
