"""The functional core: one compiled scan for a JAX env, one lean loop for a host env."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrl._counts import check_count
from jrl.batch import Batch
from jrl.collectors._policy import Actor, Policy, Random, flatten
from jrl.envs import Env
from jrl.envs._transform import restart

_CHUNK_BYTES = 1 << 16
_CONTAINERS = (dict, tuple, list)


class State(NamedTuple):
    """Where collection stands, as a pytree.

    Attributes:
        env: The env's state, with that of its transforms.
        observation: What the policy acts on next.
        key: The policy's key at a step is `fold_in(key, step)`.
        step: How many steps each env has taken.
    """

    env: Any
    observation: Any
    key: jax.Array
    step: Any


def start(env: Env, key: jax.Array, *, statistics: State | None = None) -> State:
    """Reset the env, and return the state to collect from.

    Args:
        env: Any env.
        key: Seeds the episodes and the policy.
        statistics: An earlier state of this env. Its normalisers go on from there, while the
            episodes start anew. This is how a run on a host env resumes.
    """
    if not isinstance(env, Env):
        raise TypeError(
            f"expected a jrl.envs.Env; got {env!r}. See jrl.envs.from_gymnasium, "
            "jrl.envs.from_gymnax and bridge.from_torchrl."
        )
    env_key, policy_key = jax.random.split(key)
    state, observation = restart(env, env_key, None if statistics is None else statistics.env)
    step = jnp.zeros((), np.uint32) if env.jittable else np.zeros((), np.uint32)
    return State(state, observation, policy_key, step)


def collect(env: Env, policy: Policy | None, state: State, steps: int) -> tuple[State, Batch]:
    """Take `steps` steps in every env, through the ends of episodes.

    For a JAX env this is a pure function, which works inside `jit`, `scan` and `vmap`. For a host
    env the batch holds NumPy arrays, and only the latest state can be used.

    Args:
        env: Any env.
        policy: A callable pytree `(observation, key) -> action`, or `-> dict` with `action` and
            extras to record. It sees all envs at once, `[N, ...]`, with one key. Another policy
            of the same structure does not recompile. None acts at random.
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
    return run(env, *flatten(policy, env), state, check_count(steps, "steps"))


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
    return collect(env, policy, start(env, key), steps)[1]


def run(
    env: Env,
    actor: Actor,
    arrays: list[Any],
    state: State,
    steps: int,
    stop: threading.Event | None = None,
) -> tuple[State, Batch]:
    """`collect` for a flattened policy. A host loop gives up once `stop` is set."""
    if env.jittable:
        return _scan(env, actor, arrays, state, steps)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (state.key, *arrays)):
        raise TypeError("a host env cannot run inside jit, scan or vmap; only a JAX env can")
    return _loop(env, actor, arrays, state, steps, stop)


@jax.jit(static_argnames="steps")
def _keys(key: jax.Array, first: Any, steps: int) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(steps, dtype=np.uint32))


@jax.jit(static_argnames=("env", "actor", "steps"))
def _scan(
    env: Env, actor: Actor, arrays: list[Any], state: State, steps: int
) -> tuple[State, Batch]:
    def advance(carry: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], Batch]:
        env_state, observation = carry
        output = actor.act(arrays, observation, key)
        env_state, next_, following = env.step(env_state, output["action"])
        return (env_state, following), output | {"observation": observation, "next": next_}

    keys = _keys(state.key, state.step, steps)
    carry, batch = jax.lax.scan(advance, (state.env, state.observation), keys)
    return State(*carry, state.key, state.step + np.uint32(steps)), batch


def _loop(
    env: Env,
    actor: Actor,
    arrays: list[Any],
    state: State,
    steps: int,
    stop: threading.Event | None,
) -> tuple[State, Batch]:
    env_state, observation = state.env, state.observation
    act = _host_actor(actor, arrays, state, steps)
    # Copying many small steps in one go is faster than copying each between a policy and a
    # simulator, with cold caches. Large ones are copied at once, so that their memory is reused.
    size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(observation))
    chunk = max(1, _CHUNK_BYTES // max(size, 1))
    table = _Table(steps)
    for first in range(0, steps, chunk):
        rows = []
        for t in range(first, min(first + chunk, steps)):
            if stop is not None and stop.is_set():
                raise CancelledError
            row = act(observation, t)
            row["observation"], action = observation, row["action"]
            nested = isinstance(action, _CONTAINERS)
            row["action"] = action = (
                jax.tree.map(np.asarray, action) if nested else np.asarray(action)
            )
            env_state, row["next"], observation = env.step(env_state, action)
            rows.append(row)
        for t, row in enumerate(rows, first):
            table.write(t, row)
    step = np.asarray((int(state.step) + steps) % 2**32, np.uint32)
    return State(env_state, observation, state.key, step), table.batch()


class _Table:
    """A batch in NumPy, filled a step at a time."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def write(self, t: int, row: Batch) -> None:
        leaves, structure = jax.tree.flatten(row)
        if t == 0:
            self._structure: Any = structure
            arrays = map(np.asarray, leaves)
            self._columns = [np.empty((self._steps, *x.shape), x.dtype) for x in arrays]
        elif structure != self._structure:
            raise ValueError(f"the env's keys changed from {self._structure} to {structure}")
        for column, leaf in zip(self._columns, leaves, strict=True):
            column[t] = leaf

    def batch(self) -> Batch:
        return jax.tree.unflatten(self._structure, self._columns)


def _host_actor(
    actor: Actor, arrays: list[Any], state: State, steps: int
) -> Callable[[Any, int], Batch]:
    """Return `(observation, t) -> the policy's outputs`, with all that can be done ahead done."""
    if isinstance(actor, Random):
        planned, structure = jax.tree.flatten(_plan(actor, state.key, state.step, steps))
        planned = [np.asarray(leaf) for leaf in planned]
        return lambda _, t: jax.tree.unflatten(structure, [leaf[t] for leaf in planned])

    key = state.key
    impl = jax.random.key_impl(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else None
    call = _compiled(actor, impl)
    keys = np.asarray(_key_data(key, state.step, steps))
    arrays = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays]
    return lambda observation, t: call(observation, keys[t], *arrays)


@jax.jit(static_argnames=("actor", "steps"))
def _plan(actor: Random, key: jax.Array, first: Any, steps: int) -> Batch:
    return jax.vmap(lambda key: actor.act([], None, key))(_keys(key, first, steps))


@jax.jit(static_argnames="steps")
def _key_data(key: jax.Array, first: Any, steps: int) -> jax.Array:
    return jax.random.key_data(_keys(key, first, steps))


@functools.lru_cache(maxsize=64)
def _compiled(actor: Actor, impl: Any) -> Callable[..., Batch]:
    """Jit the policy over flat arguments, so that no step hashes or flattens its structure."""

    def act(observation: Any, key: jax.Array, *arrays: Any) -> Batch:
        key = key if impl is None else jax.random.wrap_key_data(key, impl=impl)
        return actor.act(list(arrays), observation, key)

    return jax.jit(act)
