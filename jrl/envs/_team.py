"""A team's functions, with a reward and flags for each agent, as those of one env."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jrl.envs._transforms.base import reward_spec
from jrl.specs import Box, Spec

AGENTS = "agents"


def agents_spec(names: Sequence[str]) -> Spec:
    """Describe `next["agents"]`: each agent's `reward`, `terminated`, `truncated` and `active`."""
    flags = dict.fromkeys(("terminated", "truncated", "active"), Box((), bool, 0, 1))
    return {name: {"reward": reward_spec(), **flags} for name in names}


def as_one(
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
        staying = active & ~own["terminated"] & ~own["truncated"]
        over = ~staying.any()
        cut = over & (own["truncated"] & ~own["terminated"]).any()
        agents = {name: {k: x[i] for k, x in own.items()} for i, name in enumerate(names)}
        found = {**(info[0] if info else {}), AGENTS: agents}
        return (state, staying), observation, own["reward"].sum(), over & ~cut, cut, found

    return reset_team, step_team
