"""Envs that step inside `jit`: a pair of pure functions, or gymnax."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrl import specs
from jrl._common.counts import check_count
from jrl._common.extras import require
from jrl._common.masks import MASK, holds_mask, mask_in, mask_spec
from jrl.envs._env import (
    Adapter,
    Env,
    Step,
    admit_actions,
    as_frame,
    check_action_values,
    check_info_keys,
    check_signals,
    successor,
)
from jrl.envs._spares import Spares
from jrl.envs._team import AGENTS, agents_spec, as_one
from jrl.envs._transforms.base import reward_spec
from jrl.specs import Box, Discrete, Spec


def from_functions(
    reset: Callable[[jax.Array], tuple[Any, Any]],
    step: Callable[[Any, Any, jax.Array], tuple[Any, ...]],
    observation_spec: Spec,
    action_spec: Spec,
    num_envs: int = 1,
    *,
    check: bool = False,
    info_keys: Sequence[str] = (),
    masks: bool = True,
    render: Callable[[Any], Any] | None = None,
    team: bool = False,
    reset_period: int = 1,
) -> Env:
    """Make a JAX env from two pure functions that describe one copy. jrl batches and restarts it.

    Args:
        reset: `key -> (state, observation)`. The state is any pytree of arrays.
        step: `(state, action, key) -> (state, observation, reward, terminated, truncated)`. A dict
            `info` may follow.
        observation_spec: One observation.
        action_spec: One action.
        num_envs: How many copies step together.
        check: Compare what the functions return with the specs on every step, before any cast.
        info_keys: The numbers of `info` to record in `next`.
        masks: Whether an `action_mask` entry of the observation says which actions are legal.
        render: `state -> image`, for `Env.render`. It runs outside `jit`.
        team: Whether `step` gives its reward as a dict by agent name, as the action is. Each flag
            may be such a dict too, and a flagged agent has left for the rest of the episode.
            `next` is then laid out as by `from_pettingzoo`.
        reset_period: Compiled code cannot reset only the copies that need it, so with 1 each step
            computes a reset for every copy. With more, each copy keeps a spare start, which is
            drawn anew once in so many steps. Resets then cost that many times less. Only after an
            episode shorter than that can a copy start as it did the time before.

    Examples:
        >>> def reset(key):
        ...     x = jax.random.normal(key)
        ...     return x, x
        >>> def step(x, action, key):
        ...     x = x + action
        ...     return x, x, -jnp.abs(x), jnp.abs(x) < 0.1, False
        >>> env = from_functions(reset, step, Box(), Box(low=-1, high=1), num_envs=4)
        >>> state, observation = env.reset(jax.random.key(0))
        >>> state, next_, observation = env.step(state, -observation)
        >>> next_["reward"].shape
        (4,)
    """

    def advance(
        state: Any, action: Any, key: jax.Array, truncate: Any, spare: Any = None
    ) -> _Advance:
        step_key, reset_key = jax.random.split(key)
        state, final, reward, terminated, truncated, *info = step(state, action, step_key)
        done = jnp.logical_or(terminated, truncated)
        done = done if truncate is None else done | truncate
        state, observation = _select(done, spare or reset(reset_key), (state, final))
        numbers = _pick(info[0] if info else {}, keys)
        numbers |= {AGENTS: info[0][AGENTS]} if team else {}
        return _Advance(state, observation, final, reward, terminated, truncated, numbers)

    keys = check_info_keys(info_keys)
    if team and not isinstance(action_spec, Mapping):
        raise ValueError(f"a team's 'action_spec' is a dict by agent name; got {action_spec}")
    agents, draw = list(action_spec) if team else [], render
    if team:
        reset, step = as_one(reset, step, agents)
        draw = render and (lambda state: render(state[0]))
    simulator = _Simulator(reset, advance, draw, observation_spec, action_spec)
    return _JaxEnv(simulator, num_envs, check, keys, masks, agents, reset_period)


def spec_of(example: Any) -> Spec:
    """Unbounded boxes with the shapes and dtypes of one observation."""
    return jax.tree.map(lambda x: Box(x.shape, x.dtype), example)


def from_gymnax(
    env: Any,
    num_envs: int = 1,
    *,
    params: Any = None,
    check: bool = False,
    info_keys: Sequence[str] = (),
    masks: bool = True,
    **kwargs: Any,
) -> Env:
    """Make a JAX env from gymnax.

    Args:
        env: A gymnax id, or a gymnax env with any of its wrappers.
        num_envs: How many copies step together.
        params: The env's parameters; by default its `default_params`.
        check: Compare what the env returns with its spaces on every step, before any cast.
        info_keys: The numbers of the env's `info` to record in `next`.
        masks: Whether an `action_mask` entry of the observation says which actions are legal.
        **kwargs: Passed to `gymnax.make`.

    Examples:
        >>> from_gymnax("Pendulum-v1", num_envs=8).action_spec
        Box((1,), float32, low=-2.0, high=2.0)
    """
    name = env if isinstance(env, str) else None
    if name is not None:
        env, _ = require("gymnax", "gymnax").make(env, **kwargs)
    elif kwargs:
        raise ValueError(f"{sorted(kwargs)} can only be given with an id: the env is already built")
    params = env.default_params if params is None else params
    keys = check_info_keys(info_keys)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = env.reset(key, params)
        return state, observation

    def advance(state: Any, action: Any, key: jax.Array, truncate: Any) -> _Advance:
        observation, state, reward, terminated, truncated, info = env.step(
            key, state, action, params
        )
        if truncate is not None:  # gymnax restarts only the episodes that it ends itself.
            cut = truncate & ~jnp.logical_or(terminated, truncated)
            fresh = reset(jax.random.fold_in(key, 2))
            state, observation = _select(cut, fresh, (state, observation))
        final, numbers = info["final_observation"], _pick(info, keys)
        return _Advance(state, observation, final, reward, terminated, truncated, numbers)

    observation_spec = _gymnax_spec(env.observation_space(params), "observation")
    action_spec = _gymnax_spec(env.action_space(params), "action")
    render = functools.partial(_draw_gymnax, env, params)
    simulator = _Simulator(reset, advance, render, observation_spec, action_spec)
    built = _JaxEnv(simulator, num_envs, check, keys, masks)
    built._id, built._keywords = name, kwargs | {"params": params}
    return built


def _draw_gymnax(env: Any, params: Any, state: Any) -> np.ndarray:
    """gymnax draws its classic tasks through Gymnasium, and a few others through Matplotlib."""
    while hasattr(state, "env_state"):  # A wrapper's state holds that of its env.
        state = state.env_state
    pyplot = require("matplotlib.pyplot", "gymnax")
    classic = require("gymnax.visualize.vis_gym", "gymnax")
    if env.name in classic.SUPPORTED_GYM_ENVS:
        return classic.render_gym_frame(env.name, state, params)
    if not hasattr(env, "render"):
        raise ValueError(f"{env.name} cannot render: the gymnax env has no `render` method")
    figure, _ = env.render(state, params)
    figure.canvas.draw()
    frame = np.array(figure.canvas.buffer_rgba())
    pyplot.close(figure)
    return frame


def _gymnax_spec(space: Any, name: str) -> Spec:
    spaces = require("gymnax.environments.spaces", "gymnax")
    if isinstance(space, spaces.Discrete):
        return Discrete(space.n, (), space.dtype)
    if isinstance(space, spaces.Box):
        return Box(space.shape, space.dtype, space.low, space.high)
    if isinstance(space, spaces.Dict):
        return {key: _gymnax_spec(part, f"{name}.{key}") for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_gymnax_spec(part, f"{name}.{i}") for i, part in enumerate(space.spaces))
    raise TypeError(f"'{name}' has the space {space!r}; expected Box, Discrete, Dict or Tuple")


def _pick(info: Any, keys: tuple[str, ...]) -> dict[str, jax.Array]:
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


class _Advance(NamedTuple):
    """One copy's step and any restart, as the simulator typed it."""

    state: Any
    observation: Any
    final: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class _Simulator(NamedTuple):
    """One copy's functions and specs."""

    reset: Callable[..., Any]
    advance: Callable[..., _Advance]
    render: Callable[[Any], Any] | None
    observation_spec: Spec
    action_spec: Spec


class JaxState(NamedTuple):
    """The state of every copy, the key of the steps to come, and any spare starts."""

    copies: Any
    key: jax.Array
    spares: Spares | None = None


class _JaxEnv(Adapter):
    jittable = True

    def __init__(
        self,
        simulator: _Simulator,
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
        self.num_envs, self.check = check_count(num_envs, "num_envs"), check
        self._reset, self._advance = jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(advance))
        self.info_keys, extras = info_keys, dict.fromkeys(info_keys, reward_spec())
        if masks and holds_mask(self.observation_spec, self.action_spec):
            extras[MASK] = mask_spec(self.action_spec)
        self.extras_spec = extras | ({AGENTS: agents_spec(agents)} if agents else {})
        self._reset_period = check_count(reset_period, "reset_period")
        if reset_period > 1:
            self._keywords = {"reset_period": reset_period}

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


def _select(flag: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(flag.reshape(()), a, b), chosen, other)


def _strong(tree: Any) -> Any:
    """Drop weak types, which would compile a loop once after `reset` and again after `step`."""
    return jax.tree.map(
        lambda x: jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x, tree
    )
