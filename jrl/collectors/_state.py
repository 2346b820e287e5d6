"""Where collection stands, and how it begins."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.flat import Flat
from jrl.collectors import _carry
from jrl.collectors._policy import Policy
from jrl.envs import Env
from jrl.envs.adapters import check_masks_declared, restart


class State(NamedTuple):
    """Where collection stands, as a pytree.

    Attributes:
        env: The env's state, with that of its transforms.
        observation: What the policy acts on next.
        key: The policy's key at a step is `fold_in(key, step)`.
        step: How many steps each env has taken.
        carry: The policy's memory, if it has any.
    """

    env: Any
    observation: Any
    key: jax.Array
    step: Any
    carry: Any = None


def start(
    env: Env, key: jax.Array, *, statistics: State | None = None, policy: Policy | None = None
) -> State:
    """Reset the env, and return the state to collect from.

    Args:
        env: Any env.
        key: Seeds the episodes and the policy.
        statistics: An earlier state of this env. Its normalisers go on from there, while the
            episodes start anew. This is how a run on a host env resumes.
        policy: If it has memory, the state holds a carry at once, and not only after the first
            `collect`. A `scan` over `collect` needs that, since its state must keep one structure.
    """
    if not isinstance(env, Env):
        raise TypeError(
            f"expected a jrl.envs.Env; got {env!r}. See jrl.envs.from_gymnasium, "
            "jrl.envs.from_gymnax and bridge.from_torchrl."
        )
    check_masks_declared(env)
    env_key, policy_key = _split(key)
    state, observation = restart(env, env_key, None if statistics is None else statistics.env)
    if policy is not None:
        carry = _carry.for_policy(env, Flat.of(policy), observation, None)
    else:
        carry = statistics and _carry.zeros_like(env, statistics.carry)
    step = jnp.zeros((), np.uint32) if env.jittable else np.zeros((), np.uint32)
    return State(state, observation, policy_key, step, carry)


@jax.jit
def _split(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key))


def step_keys(key: jax.Array, first: Any, steps: int) -> jax.Array:
    """The policy's keys for `steps` steps, from the step `first`."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(steps, dtype=np.uint32))
