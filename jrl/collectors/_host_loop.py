"""A rollout of a host env, with the jitted policy called at the least cost for where it runs."""

import threading
from concurrent.futures import CancelledError
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import envs
from jrl._common import transfer as _transfer
from jrl._common.acting import check_actions, is_nested_as
from jrl._common.flat import Flat
from jrl.batch import Batch
from jrl.collectors import _alternate, _carry
from jrl.collectors._policy import act, is_random
from jrl.collectors._state import State, step_keys

_CHUNK_BYTES = 1 << 16
# Shorter rollouts, and larger networks, gain nothing by staying inside one compiled call.
_LEAST_STEPS_IN_ONE_CALL = 4
_MOST_BYTES_IN_ONE_CALL = 1 << 16


def collect_on_host(
    env: envs.Env, policy: Flat, state: State, steps: int, stop: threading.Event | None
) -> tuple[State, Batch]:
    """Take `steps` steps, or give up once `stop` is set."""
    rollout = _Rollout(env, policy, state, steps, stop)
    _drive(policy, rollout, state.key, state.step, steps)
    step = np.asarray((int(state.step) + steps) % 2**32, np.uint32)
    last = State(rollout.env_state, rollout.observation, state.key, step, rollout.carry)
    return last, rollout.table.batch()


class _Rollout:
    """An env that waits for its next action, and the steps that it has taken so far."""

    def __init__(
        self, env: envs.Env, policy: Flat, state: State, steps: int, stop: threading.Event | None
    ) -> None:
        self._env, self._stop, self._begun = env, stop, int(state.step)
        self.env_state, self.observation, self.taken = state.env, state.observation, 0
        self.mask = envs.action_mask(env, state.observation)
        self.carry = _carry.for_policy(env, policy, state.observation, state.carry)
        self._shares = _carry.shares(env, policy, self.carry)
        size = sum(np.asarray(x).nbytes for x in jax.tree.leaves((self.observation, self.carry)))
        self.table = _Table(steps, chunk=max(1, _CHUNK_BYTES // max(size, 1)))

    def step(self, row: Batch) -> None:
        """Go on with the policy's outputs."""
        if self._stop is not None and self._stop.is_set():
            raise CancelledError
        env, row["observation"] = self._env, self.observation
        if self.carry is not None:
            self.carry = _carry.record(row, self.carry)
        try:
            self.env_state, row["next"], self.observation = env.step(self.env_state, row["action"])
        except Exception:
            _blame_nan(env, row, self._begun + self.taken)
            raise
        if self.carry is not None:
            self.carry = _carry.forget(self.carry, row, self._shares, np)
        if self.mask is not None:
            row["action_mask"], self.mask = self.mask, envs.action_mask(env, self.observation)
        self.table.append(row)
        self.taken += 1


def _drive(policy: Flat, rollout: _Rollout, key: jax.Array, first: Any, steps: int) -> None:
    """Take `steps` steps. The policy runs where its arrays are."""
    first = np.asarray(first, np.uint32)
    if is_random(policy) and rollout.mask is None:
        planned, structure = jax.tree.flatten(jax.device_get(_plan(policy, key, first, steps)))
        for t in range(steps):
            rollout.step(jax.tree.unflatten(structure, [leaf[t] for leaf in planned]))
        return

    impl = jax.random.key_impl(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else None
    # Many steps' keys are derived at once. For a lone step that would be a second download.
    if steps > 1:
        keys, step = np.asarray(_key_bits(key, first, steps)), None
    else:
        keys, step = np.asarray(jax.random.key_data(key))[None], first

    def inputs() -> Any:
        return rollout.observation, rollout.carry, rollout.mask, keys[rollout.taken], step

    policy = policy.on_device()
    on_cpu = not _transfer.is_worth_packing(policy.leaves)
    if on_cpu and (steps < _LEAST_STEPS_IN_ONE_CALL or not _fits_one_call(policy, inputs())):
        for _ in range(steps):
            rollout.step(jax.tree.map(np.asarray, _act(policy, inputs(), impl)))
        return
    layout = _transfer.Packing.of(jax.tree.map(np.asarray, inputs()))

    def respond(outputs: _transfer.Packed) -> _transfer.Packed | None:
        rollout.step(_transfer.unpack_on_host(outputs))
        return _transfer.pack_on_host(inputs(), layout) if rollout.taken < steps else None

    packed: Any = _transfer.pack_on_host(inputs(), layout)
    if on_cpu:
        _alternate.alternate(_act_packed, policy, impl, packed, respond)
        return
    while packed is not None:
        packed = respond(_act_packed(policy, packed, impl))


def _fits_one_call(policy: Flat, inputs: Any) -> bool:
    size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(inputs))
    shared = any(len(leaf.devices()) > 1 for leaf in policy.leaves)
    return size <= _MOST_BYTES_IN_ONE_CALL and not shared and jax.sharding.get_abstract_mesh().empty


@jax.jit(static_argnames="steps")
def _plan(policy: Flat, key: jax.Array, first: Any, steps: int) -> Batch:
    """Actions that depend on nothing are all drawn ahead."""
    return jax.vmap(lambda key: act(policy, None, key))(step_keys(key, first, steps))


@jax.jit(static_argnames="steps")
def _key_bits(key: jax.Array, first: Any, steps: int) -> jax.Array:
    return jax.random.key_data(step_keys(key, first, steps))


@jax.jit(static_argnums=2)
def _act_packed(policy: Flat, inputs: _transfer.Packed, impl: Any) -> _transfer.Packed:
    return _transfer.pack_on_device(_act(policy, _transfer.unpack_on_device(inputs), impl))


@jax.jit(static_argnums=2)
def _act(policy: Flat, inputs: Any, impl: Any) -> Batch:
    observation, carry, mask, key, step = inputs
    key = key if impl is None else jax.random.wrap_key_data(key, impl=impl)
    key = key if step is None else jax.random.fold_in(key, step)
    return act(policy, observation, key, mask, carry)


def _blame_nan(env: envs.Env, row: Batch, step: int) -> None:
    """If the env refused an action because it was NaN, say so, and name the observation."""
    action, seen = jax.tree.map(lambda x: np.asarray(x)[None], (row["action"], row["observation"]))
    if is_nested_as(env.action_spec, action) and all(x.ndim > 1 for x in jax.tree.leaves(action)):
        check_actions(env.action_spec, action, seen, step)


class _Table:
    """A batch in NumPy, filled `chunk` steps at a time.

    Copying many small steps in one go is faster than copying each between a policy and a
    simulator, with cold caches. Large ones are copied at once, so that their memory is reused.
    """

    def __init__(self, steps: int, chunk: int) -> None:
        self._steps, self._chunk, self._written = steps, chunk, 0
        self._waiting: list[Batch] = []

    def append(self, row: Batch) -> None:
        self._waiting.append(row)
        if len(self._waiting) == self._chunk:
            self._flush()

    def batch(self) -> Batch:
        self._flush()
        return jax.tree.unflatten(self._structure, self._columns)

    def _flush(self) -> None:
        for t, row in enumerate(self._waiting, self._written):
            leaves, structure = jax.tree.flatten(row)
            if t == 0:
                self._structure: Any = structure
                arrays = map(np.asarray, leaves)
                self._columns = [np.empty((self._steps, *x.shape), x.dtype) for x in arrays]
            elif structure != self._structure:
                raise ValueError(f"the env's keys changed from {self._structure} to {structure}")
            for column, leaf in zip(self._columns, leaves, strict=True):
                column[t] = leaf
        self._written += len(self._waiting)
        self._waiting.clear()
