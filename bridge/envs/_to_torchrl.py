"""A jrl env as a TorchRL env."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import EnvBase

from jrl import specs
from jrl.envs import Env, action_mask
from jrl.envs.adapters import restart, retake, reward_spec
from jrl.specs import Box, Discrete, Spec

_FLAGS = ("done", "terminated", "truncated")


def to_torchrl(env: Env) -> EnvBase:
    """Make a TorchRL env, on the CPU and with batch size `[num_envs]`, from a jrl env.

    Its keys are those of a jrl batch, and a tuple's members get the keys "0", "1" and so on.
    Discrete values are categorical int64. Rewards and flags have TorchRL's trailing unit axis.
    Masks are in `action_mask`, and `rand_action` respects them. Closing the result closes `env`.

    Examples:
        >>> from jrl.envs import from_gymnax
        >>> to_torchrl(from_gymnax("Pendulum-v1", num_envs=4)).rollout(3)["next", "reward"].shape
        torch.Size([4, 3, 1])
    """
    if not isinstance(env, Env):
        raise TypeError(f"expected a jrl.envs.Env; got {env!r}")
    return _ToTorchRL(env)


class _ToTorchRL(EnvBase):
    """jrl restarts an episode as it ends, and TorchRL asks afterwards. So the answer is kept."""

    def __init__(self, env: Env) -> None:
        super().__init__(device="cpu", batch_size=(env.num_envs,))
        self._jrl, size = env, env.num_envs
        self._outputs = {"observation": env.observation_spec, **env.extras_spec}
        self._masked = "action_mask" in env.extras_spec
        self._no_extras = specs.zeros(dict(env.extras_spec), (size,))
        self.observation_spec = _torch_spec(self._outputs, size)
        self.full_action_spec = _torch_spec({"action": env.action_spec}, size)
        self._signals: Spec = dict.fromkeys(_FLAGS, Discrete(2, (1,), bool))
        self.full_done_spec = _torch_spec(self._signals, size)
        self._signals["reward"] = Box((1,), reward_spec().dtype)
        self.reward_spec = _torch_spec(self._signals["reward"], size)
        self._advance: Any = env.step
        self._retake: Any = functools.partial(retake, env)
        if env.jittable:
            self._advance = self._retake = jax.jit(env.step)
        self._set_seed(None)
        self.is_closed = False

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = np.random.default_rng(seed)
        self._state: Any = None

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> TensorDict:
        wanted = None if tensordict is None else tensordict.get("_reset", None)
        if wanted is None or self._state is None:
            key = jax.random.key(self._seeds.integers(2**31))
            self._state, self._observation = restart(self._jrl, key, self._state)
            self._fresh = np.ones(self._jrl.num_envs, bool)
        elif ((mask := wanted.numpy(force=True).reshape(-1)) & ~self._fresh).any():
            self._fresh = self._fresh | mask
            self._state, _, self._observation = self._retake(*self._last, self._fresh)
        first = self._no_extras | {"observation": self._observation}
        if self._masked:
            first["action_mask"] = action_mask(self._jrl, self._observation)
        return _tensors(self._outputs, first, self.batch_size).update(self.full_done_spec.zero())

    def _step(self, tensordict: Any) -> TensorDict:
        if self._state is None:
            raise RuntimeError("reset the env before stepping it, and again after set_seed")
        if not tensordict.get("_step", torch.ones(())).all():
            raise ValueError("a jrl env steps all its copies together; it cannot follow '_step'")
        self._last = self._state, _arrays(self._jrl.action_spec, tensordict["action"])
        self._state, next_, self._observation = self._advance(*self._last)
        self._fresh = np.asarray(next_["done"])
        next_ = next_ | {name: np.asarray(next_[name])[:, None] for name in self._signals}
        return _tensors(self._outputs | self._signals, next_, self.batch_size)

    def rand_action(self, tensordict: Any = None) -> Any:
        if not self._masked or self._state is None:
            return super().rand_action(tensordict)
        spec, mask = self._jrl.action_spec, action_mask(self._jrl, self._observation)
        key = jax.random.key(int(torch.randint(2**31, (), device="cpu")))
        action = specs.sample(spec, key, tuple(self.batch_size), mask)
        drawn = _tensors({"action": spec}, {"action": action}, self.batch_size)
        return drawn if tensordict is None else tensordict.update(drawn)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._jrl.close()
        super().close(raise_if_closed=raise_if_closed)


def _parts(spec: Spec) -> Any:
    """A spec's keys and parts. A mask has None for a Box, which a TensorDict cannot hold."""
    parts = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
    return [(key, part) for key, part in parts if part is not None]


def _torch_spec(spec: Spec, size: int) -> Any:
    if not isinstance(spec, Box | Discrete):
        parts = {str(key): _torch_spec(part, size) for key, part in _parts(spec)}
        return data.Composite(parts, shape=(size,))
    shape, dtype = (size, *spec.shape), torch.from_numpy(np.empty(0, _dtype(spec))).dtype
    if isinstance(spec, Discrete) and isinstance(spec.n, np.ndarray):
        return data.MultiCategorical(torch.tensor(spec.n), shape, dtype=dtype)
    if isinstance(spec, Discrete):
        return data.Categorical(spec.n, shape, dtype=dtype)
    if dtype == torch.bool:
        return data.Categorical(2, shape, dtype=dtype)
    if np.isinf(spec.low).all() and np.isinf(spec.high).all():
        return data.Unbounded(shape, dtype=dtype)
    low, high = (torch.tensor(bound).expand(shape).clone() for bound in (spec.low, spec.high))
    return data.Bounded(low, high, shape, dtype=dtype)


def _dtype(spec: Box | Discrete) -> np.dtype:
    return np.dtype(np.int64) if isinstance(spec, Discrete) and spec.dtype != bool else spec.dtype


def _tensors(spec: Spec, value: Any, batch_size: torch.Size) -> Any:
    if isinstance(spec, Box | Discrete):
        return torch.from_numpy(np.array(value, _dtype(spec)))
    parts = {str(key): _tensors(part, value[key], batch_size) for key, part in _parts(spec)}
    return TensorDict(parts, batch_size, device="cpu")


def _arrays(spec: Spec, value: Any) -> Any:
    if isinstance(spec, Box | Discrete):
        return value.numpy(force=True).copy()
    parts = {key: _arrays(part, value[str(key)]) for key, part in _parts(spec)}
    return parts if isinstance(spec, Mapping) else tuple(parts.values())
