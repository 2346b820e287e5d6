"""A policy, flattened once: arrays that are traced, and a structure that is compiled in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jrl import specs
from jrl.batch import Batch, key_name
from jrl.envs import Env
from jrl.envs._normalize import is_frozen, normalizes

Policy: TypeAlias = Callable[[Any, jax.Array], Any]

_TRACED = (jax.Array, np.ndarray, np.generic, bool, int, float)


class Structure(NamedTuple):
    """All of a policy but its numbers. Policies that share it share their compiled code."""

    treedef: Any
    static: tuple[Any, ...]  # Leaves that are not numbers, such as functions; None for the rest.

    def act(self, arrays: list[Any], observation: Any, key: jax.Array) -> Batch:
        """Call the policy, and return `action` with any extras."""
        numbers = iter(arrays)
        leaves = [next(numbers) if leaf is None else leaf for leaf in self.static]
        output = self.treedef.unflatten(leaves)(observation, key)
        if not (isinstance(output, Mapping) and "action" in output):
            output = {"action": output}
        if output["action"] is None:
            raise TypeError("the policy returned no action")
        for name in output.keys() & {"observation", "next"}:
            raise ValueError(f"the policy returned '{name}', which is the collector's to record")
        for path, leaf in jax.tree.leaves_with_path(output):
            if not isinstance(leaf, _TRACED):
                raise TypeError(
                    f"the policy returned a {type(leaf).__name__} as '{key_name(path)}'; "
                    "expected an array"
                )
        return dict(output)


class Random(NamedTuple):
    """Samples the action spec. It is hashable by value, so every use shares compiled code."""

    treedef: Any
    leaves: tuple[Any, ...]
    num_envs: int

    def act(self, arrays: list[Any], observation: Any, key: jax.Array) -> Batch:
        spec = self.treedef.unflatten(self.leaves)
        return {"action": specs.sample(spec, key, (self.num_envs,))}


Actor: TypeAlias = Structure | Random


def split(policy: Policy) -> tuple[Structure, list[Any]]:
    """Split a policy into what is static and its arrays."""
    if not callable(policy):
        raise TypeError(f"a policy is a callable (observation, key) -> action; got {policy!r}")
    leaves, treedef = jax.tree.flatten(policy)
    static = tuple(None if isinstance(leaf, _TRACED) else leaf for leaf in leaves)
    return Structure(treedef, static), [leaf for leaf in leaves if isinstance(leaf, _TRACED)]


def flatten(policy: Policy | None, env: Env) -> tuple[Actor, list[Any]]:
    """`split` a policy that is to act in `env`. None stands for random actions."""
    if policy is None:
        leaves, treedef = jax.tree.flatten(env.action_spec)
        return Random(treedef, tuple(leaves), env.num_envs), []
    structure, arrays = split(policy)
    if normalizes(env) and is_frozen(structure.treedef):
        raise ValueError(
            "both the env and the frozen policy normalise observations. "
            "Run the policy on jrl.envs.for_evaluation(env, policy)."
        )
    return structure, arrays
