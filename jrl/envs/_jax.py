"""What all envs that step inside `jit` share: batching, restarts, checks and equality."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrl import specs
from jrl._common.counts import check_count
from jrl._common.masks import MASK, holds_mask, mask_in, mask_spec
from jrl.envs._computation import computation_of
from jrl.envs._env import (
    AGENTS,
    NAN_FLAG,
    Adapter,
    Step,
    admit_actions,
    agents_spec,
    as_frame,
    check_action_values,
    check_signals,
    reward_spec,
    successor,
)
from jrl.specs import Box, Discrete, Spec


def pick_info(info: Any, keys: tuple[str, ...]) -> dict[str, jax.Array]:
    for key in keys:
        if key not in info:
            raise ValueError(f"info['{key}'] is missing; the env's info has {list(info)}")
        if (
            not isinstance(info[key], jax.Array | np.ndarray | np.generic | int | float)
            or np.size(info[key]) != 1
        ):
            raise ValueError(
                f"info['{key}'] is {info[key]}; 'info_keys' records one number or flag"
            )
    return {key: info[key] for key in keys}


class Advance(NamedTuple):
    """One copy's step and any restart, as the simulator typed it."""

    state: Any
    observation: Any
    final: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class Simulator(NamedTuple):
    """One copy's functions and specs."""

    reset: Callable[..., Any]
    advance: Callable[..., Advance]
    render: Callable[[Any], Any] | None
    observation_spec: Spec
    action_spec: Spec


class Spares(NamedTuple):
    """Each copy's next `(state, observation)`. `turn` goes round, and says whose to renew."""

    starts: Any
    turn: jax.Array

    @classmethod
    def start(cls, reset: Callable[..., Any], keys: jax.Array, key: jax.Array) -> tuple[Any, Self]:
        """The starts for `keys` and their spares, from one call, so that it compiles once."""
        count = len(keys)
        both = reset(jnp.concatenate([keys, jax.random.split(key, count)]))
        first, second = (
            jax.tree.map(lambda x: x[:count], both),
            jax.tree.map(lambda x: x[count:], both),
        )
        return first, cls(second, jnp.int32(0))

    def renew(self, reset: Callable[..., Any], key: jax.Array, period: int) -> "Spares":
        """Draw the spares whose turn it is. The work is the same at every step."""
        count = len(jax.tree.leaves(self.starts)[0])
        rows = self.turn + jnp.arange(0, count, period, dtype=jnp.int32)
        fresh = reset(jax.random.split(key, len(rows)))

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return old.at[rows].set(new, mode="drop", indices_are_sorted=True, unique_indices=True)

        return Spares(jax.tree.map(put, self.starts, fresh), (self.turn + 1) % period)


class JaxState(NamedTuple):
    """The state of every copy, the key of the steps to come, and any spare starts."""

    copies: Any
    key: jax.Array
    spares: Spares | None = None


class JaxEnv(Adapter):
    """Two that compute the same are equal, so they share their compiled programs."""

    jittable = True

    def __init__(
        self,
        simulator: Simulator,
        num_envs: int,
        check: bool,
        info_keys: tuple[str, ...],
        masks: bool,
        agents: Sequence[str] = (),
        reset_period: int = 1,
    ) -> None:
        reset, advance, self._render, observation_spec, action_spec = simulator
        specs.entries(observation_spec, observation_spec, "observation")  # Raises on a bad spec.
        specs.entries(action_spec, action_spec, "action")
        self.observation_spec = specs.narrowed(observation_spec)
        self.action_spec = specs.narrowed(action_spec, inwards=True)
        self.num_envs, self.check = check_count(num_envs, "num_envs"), False
        self._reset, self._advance = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(advance))
        self.info_keys, extras = info_keys, dict.fromkeys(info_keys, reward_spec())
        if masks and holds_mask(self.observation_spec, self.action_spec):
            extras[MASK] = mask_spec(self.action_spec)
        self.extras_spec = extras | ({AGENTS: agents_spec(agents)} if agents else {})
        self._reset_period = check_count(reset_period, "reset_period")
        if reset_period > 1:
            self._keywords = {"reset_period": reset_period}
        self._computation = computation_of(self._first_step, 0, self._action_shapes())
        self.check = check

    def __eq__(self, other: object) -> bool:
        names = ("observation_spec", "action_spec", "extras_spec", "info_keys", "check")
        return self is other or (
            isinstance(other, JaxEnv)
            and all(getattr(self, x) == getattr(other, x) for x in (*names, "_computation"))
        )

    def __hash__(self) -> int:
        return hash(self.num_envs)

    def _first_step(self, seed: jax.Array, action: Any) -> Any:
        first = self.reset(jax.random.key(seed))
        return first, self.step(first[0], action)

    def _action_shapes(self) -> Any:
        return jax.eval_shape(lambda: specs.zeros(self.action_spec, (self.num_envs,)))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        keys = jax.random.split(key, self.num_envs + 1)
        key, spares = keys[0], None
        if self._reset_period == 1:
            copies, observation = self._reset(keys[1:])
        else:
            key, spare_key = jax.random.split(key)
            (copies, observation), spares = Spares.start(self._reset, keys[1:], spare_key)
        state = JaxState(_strong(copies), key, _strong(spares))
        return state, self._admit(observation, "observation")

    def step(self, state: Any, action: Any, truncate: Any = None) -> Step:
        actions = admit_actions(self.action_spec, action, self.num_envs, jnp)
        leaves, structure = jax.tree.flatten(self.action_spec)
        if self.check:
            check = functools.partial(check_action_values, self.action_spec)
            _inspect(_inside(leaves, actions), check, actions)
        actions = [x.astype(leaf.dtype) for x, leaf in zip(actions, leaves, strict=True)]
        action = jax.tree.unflatten(structure, actions)
        keys = jax.random.split(state.key, self.num_envs + 1)
        key, spares = keys[0], state.spares
        if spares is None:
            out = self._advance(state.copies, action, keys[1:], truncate)
        else:
            key, spare_key = jax.random.split(key)
            spares = spares.renew(self._reset, spare_key, self._reset_period)
            out = self._advance(state.copies, action, keys[1:], truncate, spares.starts)
        if self.check:
            signals = out.reward, out.terminated, out.truncated
            check_signals(*(np.zeros((1, *x.shape[1:]), x.dtype) for x in signals))
            _inspect(jnp.isfinite(out.reward).all(), check_signals, *signals)
        reward = self._per_env(out.reward, float, "next.reward")
        for value in actions:
            if value.dtype.kind == "f":  # A simulator could score NaN as it does a good action.
                broken = jnp.isnan(value).reshape(self.num_envs, -1).any(1)
                reward = jnp.where(broken, jnp.nan, reward)
        terminated = self._per_env(out.terminated, bool, "next.terminated")
        truncated = self._per_env(out.truncated, bool, "next.truncated")
        reward = void_unless_flags(reward, out.terminated, out.truncated)
        truncated = truncated if truncate is None else truncated | truncate
        final = self._admit(out.final, "next.observation")
        observation = self._admit(out.observation, "observation")
        next_ = successor(final, reward, terminated, truncated)
        next_ |= {k: x if k == AGENTS else self._per_env(x, float, k) for k, x in out.info.items()}
        if MASK in self.extras_spec:
            next_[MASK] = mask_in(final, self.action_spec, self.observation_spec)
        return JaxState(_strong(out.state), key, spares), next_, observation

    def render(self, state: Any = None) -> np.ndarray:
        if self._render is None:
            raise ValueError("this env cannot render: give from_functions a `render` function")
        if state is None:
            raise ValueError("a JAX env keeps no state of its own: pass render the latest state")
        return as_frame(self._render(jax.tree.map(lambda leaf: leaf[0], state.copies)))

    def _admit(self, observation: Any, name: str) -> Any:
        spec, batch_shape = self.observation_spec, (self.num_envs,)
        if self.check:
            check = functools.partial(specs.check, spec, batch_shape=batch_shape, name=name)
            check(observation)  # Shapes and dtypes fail while tracing, with a plain error.
            _inspect(
                _inside(jax.tree.leaves(spec), jax.tree.leaves(observation)), check, observation
            )
        leaves = []
        for key, leaf, value in specs.entries(spec, observation, name):
            if value.shape[1:] != leaf.shape:
                raise ValueError(f"'{key}' has shape {value.shape[1:]}; expected {leaf.shape}")
            leaves.append(value.astype(leaf.dtype))
        return jax.tree.unflatten(jax.tree.structure(spec), _strong(leaves))

    def _per_env(self, value: jax.Array, dtype: type, name: str) -> jax.Array:
        if value.size != self.num_envs:
            raise ValueError(f"'{name}' has shape {value.shape[1:]}; expected ()")
        return value.reshape(self.num_envs).astype(jax.dtypes.canonicalize_dtype(dtype))


def void_unless_flags(reward: jax.Array, *flags: Any) -> jax.Array:
    """Raise for a flag that is NaN. Compiled code cannot raise, so there the reward is NaN."""
    for flag in flags:
        if jnp.issubdtype(jnp.result_type(flag), jnp.floating):
            void = jnp.isnan(flag).reshape(reward.shape)
            if not isinstance(void, jax.core.Tracer) and void.any():
                raise ValueError(NAN_FLAG)
            reward = jnp.where(void, jnp.nan, reward)
    return reward


def _inside(leaves: list[Box | Discrete], values: list[jax.Array]) -> jax.Array:
    pairs = zip(leaves, values, strict=True)
    return jnp.array([((x >= leaf.low) & (x <= leaf.high)).all() for leaf, x in pairs]).all()


def _inspect(valid: jax.Array, check: Callable[..., None], *values: Any) -> None:
    """Have `check` raise its error unless the values are valid: now, or once the program runs.

    Only faulty values go to the host. A callback stalls an accelerator and needs a CPU backend.
    """

    def report() -> None:
        jax.debug.callback(lambda *v: check(*jax.tree.map(np.asarray, v)), *values)

    if isinstance(valid, jax.core.Tracer):
        jax.lax.cond(valid, lambda: None, report)
    elif not valid:
        check(*jax.device_get(values))


def select(flag: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(flag.reshape(()), a, b), chosen, other)


def _strong(tree: Any) -> Any:
    """Drop weak types, which would compile a loop once after `reset` and again after `step`."""
    return jax.tree.map(
        lambda x: jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x, tree
    )
