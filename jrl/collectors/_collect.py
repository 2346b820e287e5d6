"""The functional core: one compiled scan for a JAX env, one lean loop for a host env."""

import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import envs
from jrl._common.counts import check_count
from jrl._common.flat import Flat
from jrl.batch import Batch
from jrl.collectors import _carry
from jrl.collectors._host_loop import collect_on_host
from jrl.collectors._policy import Policy, act, flatten
from jrl.collectors._state import State, start, step_keys
from jrl.envs import Env
from jrl.envs.adapters import fitted_to


def collect(env: Env, policy: Policy | None, state: State, steps: int) -> tuple[State, Batch]:
    """Take `steps` steps in every env, through the ends of episodes.

    For a JAX env this is a pure function, which works inside `jit`, `scan` and `vmap`. For a host
    env the batch holds NumPy arrays, and only the latest state can be used.

    Args:
        env: Any env.
        policy: A callable pytree `(observation, key) -> action`, or `-> dict` with `action` and
            extras to record. It sees all envs at once, `[N, ...]`, with one key. Another policy
            of the same structure does not recompile. None acts at random. If the env has action
            masks, a policy that takes the keyword `action_mask` gets them, and the batch has them.
            One with memory takes the keyword `carry`, and returns `{"next": {"carry": ...}}` too.
            The carry is zero at each episode's start, and the batch has it as `carry`.
        state: From `start` or the last `collect`.
        steps: The batch's length, T.

    Returns:
        The state to go on from, and a batch `[T, N]`. Actions are stored as the policy gave them,
        even outside the bounds.

    Examples:
        >>> from jrl.envs import from_gymnasium
        >>> env = from_gymnasium("CartPole-v1", num_envs=4)
        >>> state = start(env, jax.random.key(0))
        >>> state, batch = collect(env, None, state, 16)
        >>> batch["next"]["observation"].shape
        (16, 4, 4)
    """
    return run(env, flatten(policy, env), state, check_count(steps, "steps"))


def rollout(env: Env, policy: Policy | None, key: jax.Array, steps: int) -> Batch:
    """Reset the env and collect one batch `[steps, num_envs]`. See `collect`.

    Examples:
        >>> from jrl.envs import from_gymnasium
        >>> env = from_gymnasium("CartPole-v1", num_envs=4)
        >>> def lean(observation, key):
        ...     return (observation[:, 2] > 0).astype(int)
        >>> rollout(env, lean, jax.random.key(0), 16)["action"].shape
        (16, 4)
    """
    env = fitted_to(env, policy)
    return collect(env, policy, start(env, key), steps)[1]


def run(
    env: Env, policy: Flat, state: State, steps: int, stop: threading.Event | None = None
) -> tuple[State, Batch]:
    """`collect` for a flattened policy. A host loop gives up once `stop` is set."""
    if env.jittable:
        return _scan(env, policy, state, steps)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (state.key, *policy.leaves)):
        raise TypeError("a host env cannot run inside jit, scan or vmap; only a JAX env can")
    return collect_on_host(env, policy, state, steps, stop)


@jax.jit(static_argnames=("env", "steps"))
def _scan(env: Env, policy: Flat, state: State, steps: int) -> tuple[State, Batch]:
    def advance(now: tuple[Any, ...], key: jax.Array) -> tuple[tuple[Any, ...], Batch]:
        env_state, observation, carry = now
        mask = envs.action_mask(env, observation)
        row = act(policy, observation, key, mask, carry) | {"observation": observation}
        if carry is not None:
            carry = _carry.record(row, carry)
        env_state, row["next"], observation = env.step(env_state, row["action"])
        now = env_state, observation, _carry.forget(carry, row, shares, jnp)
        return now, row if mask is None else row | {"action_mask": mask}

    carry = _carry.for_policy(env, policy, state.observation, state.carry)
    shares, keys = _carry.shares(env, policy, carry), step_keys(state.key, state.step, steps)
    first = state.env, state.observation, carry
    (env_state, observation, carry), batch = jax.lax.scan(advance, first, keys)
    return State(env_state, observation, state.key, state.step + np.uint32(steps), carry), batch
