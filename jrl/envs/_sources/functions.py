"""A JAX env from two pure functions, for one agent or for a team."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jrl.envs._env import (
    AGENTS,
    Env,
    check_info_keys,
    reward_spec,
)
from jrl.envs._jax import Advance, JaxEnv, Simulator, pick_info, select, void_unless_flags
from jrl.specs import Box, Spec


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
    ) -> Advance:
        step_key, reset_key = jax.random.split(key)
        state, final, reward, terminated, truncated, *info = step(state, action, step_key)
        done = jnp.logical_or(terminated, truncated)
        done = done if truncate is None else done | truncate
        state, observation = select(done, spare or reset(reset_key), (state, final))
        numbers = pick_info(info[0] if info else {}, keys)
        numbers |= {AGENTS: info[0][AGENTS]} if team else {}
        return Advance(state, observation, final, reward, terminated, truncated, numbers)

    keys = check_info_keys(info_keys)
    if team and not isinstance(action_spec, Mapping):
        raise ValueError(f"a team's 'action_spec' is a dict by agent name; got {action_spec}")
    name = getattr(step, "__qualname__", type(step).__name__)
    agents, draw = list(action_spec) if team else [], render
    if team:
        reset, step = _as_one(reset, step, agents)
        draw = render and (lambda state: render(state[0]))
    simulator = Simulator(reset, advance, draw, observation_spec, action_spec)
    built = JaxEnv(simulator, num_envs, check, keys, masks, agents, reset_period)
    built._id = name
    return built


def spec_of(example: Any) -> Spec:
    """Unbounded boxes with the shapes and dtypes of one observation."""
    return jax.tree.map(lambda x: Box(x.shape, x.dtype), example)


def _as_one(
    reset: Callable[..., Any], step: Callable[..., Any], names: Sequence[str]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The state gains flags of who is still there, and `info` gains `agents`."""

    def reset_team(key: jax.Array) -> tuple[Any, Any]:
        state, observation = reset(key)
        return (state, jnp.ones(len(names), bool)), observation

    def column(given: Any, name: str, dtype: Any) -> jax.Array:
        if not isinstance(given, Mapping) and dtype is bool:
            given = dict.fromkeys(names, given)
        fits = isinstance(given, Mapping) and given.keys() == set(names)
        if not fits or any(jnp.size(x) != 1 for x in given.values()):
            raise ValueError(
                f"'next.{name}' has shape {jax.tree.map(jnp.shape, given)}; "
                f"expected a dict with one number for each of {list(names)}"
            )
        return jnp.stack([jnp.asarray(given[n], dtype).reshape(()) for n in names])

    def step_team(state: Any, action: Any, key: jax.Array) -> tuple[Any, ...]:
        state, active = state
        state, observation, reward, terminated, truncated, *info = step(state, action, key)
        own = {
            "reward": column(reward, "reward", reward_spec().dtype),
            "terminated": column(terminated, "terminated", bool) & active,
            "truncated": column(truncated, "truncated", bool) & active,
            "active": active,
        }
        for flag in jax.tree.leaves((terminated, truncated)):
            own["reward"] = void_unless_flags(own["reward"], jnp.resize(flag, (len(names),)))
        staying = active & ~own["terminated"] & ~own["truncated"]
        over = ~staying.any()
        cut = over & (own["truncated"] & ~own["terminated"]).any()
        agents = {name: {k: x[i] for k, x in own.items()} for i, name in enumerate(names)}
        found = {**(info[0] if info else {}), AGENTS: agents}
        return (state, staying), observation, own["reward"].sum(), over & ~cut, cut, found

    return reset_team, step_team
