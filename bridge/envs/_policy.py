"""A jrl policy as a TensorDictModule."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, TensorDictPrimer

from bridge.data._conversion import to_jax, to_torch
from bridge.envs._entries import Entry, Tree, entries, split_observed
from bridge.envs._host import innermost
from bridge.envs._masks import EntryMasks
from bridge.envs._transforms import GymWrappers, scalings_of, transforms_of
from jrl import specs
from jrl._common.acting import CompletePolicy, complete_part, takes_carry
from jrl._common.flat import Flat
from jrl._common.moments import EPSILON
from jrl.batch import key_name
from jrl.collectors import Policy, act
from jrl.envs.adapters import Key, admit_actions, check_normalizers, count_maps, mask_spec

__all__ = ["TorchPolicy"]

_ADD_TRANSFORMS = (
    "Call env.append_transform(torchrl.modules.get_env_transforms_from_module(policy)), "
    "and use the env that it returns."
)


class TorchPolicy(TensorDictModule):
    """Lets TorchRL's `env.rollout` and collectors run a jrl policy, jitted.

    The policy sees observations and gives actions as it does under `from_torchrl(env)`. Actions are
    clipped to their bounds and written as the env's spec has them, one-hot for example. Any extras
    that the policy returns go beside them. Its random keys come from torch's generator.

    A policy with memory reads `carry` and writes `("next", "carry")`, and the carry is zero where
    `is_init` is set. Like TorchRL's recurrent modules, it needs the env to have an `InitTracker`
    and a primer: `torchrl.modules.get_env_transforms_from_module` gives both.

    Args:
        policy: A callable pytree `(observation, key) -> action`, or `-> dict` with `action`.
        env: The env, whose specs alone are read. The module takes any batch size.
        observation_keys: The entries that the policy sees, as for `from_torchrl`.
        masks: Whether the policy gets the env's action masks, where they are entries of its
            observation. A mask that lives only in an action spec cannot be seen from here.

    Attributes:
        policy: Assign a new one to act with new weights, without compiling again. Copies of this
            module in other processes keep the old one.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("CartPole-v1")
        >>> push_right = TorchPolicy(lambda observation, key: np.ones(len(observation), int), env)
        >>> env.rollout(2, push_right)["action"].tolist()
        [[0, 1], [0, 1]]
    """

    def __init__(
        self,
        policy: Policy,
        env: EnvBase,
        *,
        observation_keys: Sequence[Key] | None = None,
        masks: bool = True,
    ) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"expected a TorchRL EnvBase; got {env!r}")
        _check_not_forked()
        ndim = len(env.batch_size)
        outputs = entries(env.full_observation_spec, ndim)
        if takes_carry(_flatten(policy)):  # A primer makes the carry look like an observation.
            outputs = [entry for entry in outputs if entry.path[0] != "carry"]
        seen, _ = split_observed(outputs, observation_keys)
        observation = Tree(seen, unwrap=True)
        action = Tree(entries(env.full_action_spec, ndim), unwrap=True)
        stack = transforms_of(env)
        found = EntryMasks(outputs, action, stack) if masks else None
        legal = found if found and found.found else None
        scalings = _to_undo(policy, env, stack, seen)
        if isinstance(policy, CompletePolicy):
            policy.check_env(
                observation.spec, action.spec, count_maps(vars(innermost(env)).get("_jrl"))
            )
        inputs = observation.spec, legal and mask_spec(action.spec)
        example = jax.eval_shape(lambda: specs.zeros(inputs, (1,)))
        output = jax.eval_shape(_act, _flatten(policy), *example, np.zeros(2, np.uint32), None)
        carry = _Carry(output.pop("next")["carry"]) if "next" in output else None
        extras = [key for key in output if key != "action"]
        read = _keys([*seen, *(legal.entries if legal else ())])
        if carry is not None:
            read += [*carry.keys, "is_init"]
            extras += [*carry.keys, *(("next", *key) for key in carry.keys)]
        super().__init__(carry or torch.nn.Identity(), read, _keys(action.entries) + extras)
        self._masks, self._scalings = legal, scalings
        self._observation, self._action, self.policy = observation, action, policy

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self._policy, self._flat = policy, _flatten(policy)

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        _check_not_forked()
        batch_size = tuple(tensordict.batch_size)
        seen = [self._read(tensordict, entry) for entry in self._observation.entries]
        observation = jax.tree.unflatten(self._observation.structure, seen)
        seed = torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)
        mask = self._masks and self._masks.read(tensordict, batch_size)
        carry = self.module.read(tensordict) if isinstance(self.module, _Carry) else None
        output = _act(self._flat, observation, mask, seed, carry)
        if carry is not None:
            self.module.write(tensordict, carry, output.pop("next")["carry"])
        actions = admit_actions(self._action.spec, output.pop("action"), math.prod(batch_size), np)
        for entry, action in zip(self._action.entries, actions, strict=True):
            entry.write(tensordict, batch_size, action)
        if output:
            extras = jax.tree.map(lambda x: np.asarray(x).reshape(batch_size + x.shape[1:]), output)
            tensordict.update(to_torch(extras, batch_size=batch_size))
        return tensordict

    def _read(self, tensordict: TensorDictBase, entry: Entry) -> np.ndarray:
        value = entry.read(tensordict, tuple(tensordict.batch_size), False)
        if entry.key not in self._scalings:
            return value
        mean, variance, _ = self._scalings[entry.key].moments
        return (value * np.sqrt(variance + EPSILON) + mean).astype(value.dtype)


def _to_undo(policy: Policy, env: EnvBase, stack: list[Any], seen: list[Entry]) -> dict[Any, Any]:
    """The env's normalisers, if the policy takes raw observations and brings its own."""
    if (own := vars(innermost(env)).get("_jrl")) is not None:  # It is from `to_torchrl`.
        check_normalizers(own, policy)
    part = complete_part(policy)
    if part is None or not part.takes_raw:
        return {}
    is_wrapped = any(isinstance(t, GymWrappers) and t.scaling for t in stack)
    scalings = scalings_of(stack, [entry.key for entry in seen])
    in_workers = len(transforms_of(innermost(env))) if scalings else 0
    is_running = any(x.running for x in scalings.values())
    if is_wrapped or is_running or scalings_of(stack[:in_workers], scalings):
        raise ValueError(
            "both the env and the policy normalise observations. Take the env's VecNorm, "
            "ObservationNorm or NormalizeObservation out, with any clipping after it."
        )
    return scalings


class _Carry(torch.nn.Module):
    """Where a policy's memory lies in a TensorDict. `example` has the shapes of one row of it."""

    def __init__(self, example: Any) -> None:
        super().__init__()
        leaves, self._structure = jax.tree.flatten_with_path({"carry": example})
        self.keys = [tuple(key_name((part,)) for part in path) for path, _ in leaves]
        self._zeros = [np.zeros(leaf.shape[1:], leaf.dtype) for _, leaf in leaves]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that makes an env hand the carry on. TorchRL looks for this name."""
        spec = Composite()
        for key, zero in zip(self.keys, self._zeros, strict=True):
            spec[key] = Unbounded(zero.shape, dtype=to_torch(zero).dtype)
        return TensorDictPrimer(spec, expand_specs=True)

    def read(self, tensordict: TensorDictBase) -> Any:
        if "is_init" not in tensordict:
            raise KeyError(f"a policy with memory needs 'is_init'. {_ADD_TRANSFORMS}")
        begins, leaves = np.asarray(to_jax(tensordict["is_init"])).reshape(-1), []
        for key, zero in zip(self.keys, self._zeros, strict=True):
            leaf = np.zeros((tensordict.numel(), *zero.shape), zero.dtype)
            if not begins.all():
                if (stored := tensordict.get(key, None)) is None:
                    raise KeyError(f"the step before left no {key}. {_ADD_TRANSFORMS}")
                leaf[~begins] = np.asarray(to_jax(stored)).reshape(leaf.shape)[~begins]
            leaves.append(leaf)
        return jax.tree.unflatten(self._structure, leaves)["carry"]

    def write(self, tensordict: TensorDictBase, before: Any, after: Any) -> None:
        for prefix, carry in (((), before), (("next",), after)):
            for key, leaf in zip(self.keys, jax.tree.leaves(carry), strict=True):
                rows = np.asarray(leaf).reshape(*tensordict.batch_size, *leaf.shape[1:])
                tensordict.set((*prefix, *key), to_torch(rows))


def _flatten(policy: Policy) -> Flat:
    if not callable(policy):
        raise TypeError(f"a policy is a callable (observation, key) -> action; got {policy!r}")
    return Flat.of(policy)


@jax.jit
def _act(policy: Flat, observation: Any, mask: Any, seed: jax.Array, carry: Any) -> Any:
    key = jax.random.fold_in(jax.random.key(seed[0]), seed[1])
    return act(policy, observation, key, mask, carry)


_first_process = functools.cache(os.getpid)


def _check_not_forked() -> None:
    if _first_process() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that uses JAX, and JAX would hang in it. Start the "
            "script with multiprocessing.set_start_method('spawn')."
        )


def _keys(found: Sequence[Entry]) -> list[Any]:
    """The entries' nested keys. The members of a lazy stack share theirs."""
    return list(dict.fromkeys(tuple(s for s in e.path if isinstance(s, str)) for e in found))
