"""A policy's memory between two steps."""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import envs
from jrl._common.acting import takes_carry
from jrl._common.flat import Flat, Structure
from jrl.batch import Batch, key_name
from jrl.collectors._policy import act

# Reading a signature costs more than a short rollout on the host.
_TAKES_CARRY: weakref.WeakKeyDictionary[Structure, bool] = weakref.WeakKeyDictionary()


def for_policy(env: envs.Env, policy: Flat, observation: Any, carry: Any) -> Any:
    """The carry that a policy needs: this one, or else zeros. None if it has no memory."""
    if policy.structure not in _TAKES_CARRY:
        _TAKES_CARRY[policy.structure] = takes_carry(policy)
    if not _TAKES_CARRY[policy.structure]:
        return None
    if carry is not None:
        return carry
    mask = envs.action_mask(env, observation)
    after = jax.eval_shape(act, policy, observation, jax.random.key(0), mask).get("next", {})
    for path, leaf in jax.tree.leaves_with_path(after):
        if leaf.shape[:1] != (env.num_envs,):
            raise ValueError(
                f"the policy's 'next.{key_name(path)}' has shape {leaf.shape}; "
                f"expected a row for each of the {env.num_envs} envs"
            )
    return zeros_like(env, after.get("carry"))


def zeros_like(env: envs.Env, carry: Any) -> Any:
    xp: Any = jnp if env.jittable else np
    return jax.tree.map(lambda x: xp.zeros(x.shape, x.dtype), carry)


def record(row: Batch, carry: Any) -> Any:
    """Put the carry from before a step into the policy's outputs, and take the next one out."""
    row["carry"], after = carry, row.pop("next", {}).get("carry")
    given, returned = (jax.tree.map(np.shape, x) for x in (carry, after))
    if given != returned:
        raise ValueError(
            f"the policy was given a carry of {given}, and returned one of {returned}. "
            "A policy with another memory needs a state of its own, from collectors.start."
        )
    return after


def shares(env: envs.Env, policy: Flat, carry: Any) -> list[tuple[str, str, np.ndarray]]:
    """For a team with memory: each memory's name, an agent, and flags on that agent's entries."""
    if carry is None or "agents" not in env.extras_spec:
        return []
    nodes = jax.tree.leaves(policy.tree, lambda node: hasattr(node, "shares_of_carry"))
    memories = [node for node in nodes if hasattr(node, "shares_of_carry")]
    return [(x.name, *share) for x in memories for share in x.shares_of_carry().items()]


def forget(carry: Any, row: Batch, shares: list[tuple[str, str, np.ndarray]], xp: Any) -> Any:
    """Zero the carry where this step has ended an episode, and each agent's between its lives."""
    for name, agent, entries in shares:
        own = row["next"]["agents"][agent]
        # An absent agent with an empty memory waits for a life. One that has a memory only pauses.
        waits = ~own["active"] & ~((row["carry"][name] != 0) & entries).any(-1)
        empty = (own["terminated"] | own["truncated"] | waits)[:, None] & entries
        carry = carry | {name: xp.where(empty, 0, carry[name])}
    done = row["next"]["done"]
    return jax.tree.map(
        lambda x: xp.where(done.reshape(-1, *[1] * (x.ndim - 1)), xp.zeros((), x.dtype), x), carry
    )
