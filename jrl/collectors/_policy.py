"""What a policy is, and how one is called."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jrl import specs
from jrl._common.acting import call, has_extras, takes_carry
from jrl._common.flat import NUMBERS, Flat
from jrl._common.pytrees import pytree
from jrl.batch import Batch, key_name
from jrl.envs import Env
from jrl.envs.adapters import check_policy

Policy: TypeAlias = Callable[..., Any]


def act(
    policy: Policy, observation: Any, key: jax.Array, action_mask: Any = None, carry: Any = None
) -> Batch:
    """Call a policy as a collector does, and return a dict with `action` and any extras.

    A policy with memory is given `carry`, unless that is None, and returns `next.carry`.

    Examples:
        >>> act(lambda observation, key: observation + 1, 1, jax.random.key(0))
        {'action': 2}
    """
    memory = {} if carry is None else {"carry": carry}
    output = call(policy, observation, key, action_mask=action_mask, **memory)
    output = dict(output) if has_extras(output) else {"action": output}
    if output["action"] is None:
        raise TypeError("the policy returned no action")
    reserved = {"observation", "next"}
    if isinstance(after := output.get("next"), dict) and after.keys() == {"carry"}:
        if not takes_carry(policy):
            raise ValueError("the policy returned 'next.carry', but takes no 'carry' keyword")
        reserved = {"observation", "carry"}
    for name in output.keys() & reserved:
        raise ValueError(f"the policy returned '{name}', which is the collector's to record")
    for path, leaf in jax.tree.leaves_with_path(output):
        if not isinstance(leaf, NUMBERS):
            raise TypeError(
                f"the policy returned a {type(leaf).__name__} as '{key_name(path)}'; "
                "expected an array"
            )
    return output


@pytree
@dataclasses.dataclass(frozen=True)
class RandomPolicy:
    """Samples the action spec."""

    spec: Flat
    num_envs: int = dataclasses.field(metadata={"static": True})

    def __call__(self, observation: Any, key: jax.Array, action_mask: Any = None) -> Batch:
        return {"action": specs.sample(self.spec.tree, key, (self.num_envs,), mask=action_mask)}


def flatten(policy: Policy | None, env: Env) -> Flat:
    """Flatten a policy that is to act in `env`. None stands for random actions."""
    if policy is None:
        return Flat.of(RandomPolicy(Flat.of(env.action_spec), env.num_envs))
    if not callable(policy):
        raise TypeError(f"a policy is a callable (observation, key) -> action; got {policy!r}")
    check_policy(env, policy)
    return Flat.of(policy)


def is_random(policy: Flat) -> bool:
    node = policy.structure.treedef.node_data()
    return node is not None and node[0] is RandomPolicy
