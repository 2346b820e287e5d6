"""The policy of a cloning agent, which keeps a history and runs a chunk of actions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jrl._common.flat import Flat
from jrl._common.pytrees import pytree
from jrl.batch import Batch, History


@pytree
@dataclasses.dataclass(frozen=True)
class Chunked:
    """Plans from the latest `history` observations, and follows each plan for `execute` steps.

    Its carry holds those observations, the rest of the plan, and the number of the episode's step.
    At an episode's start the first observation stands for those before it, as in a window.

    Attributes:
        plan: `(observations, key) -> [..., steps, size]`, or for a single step `[..., size]`.
        choose: `(one step of a plan, action_mask) -> action`.
    """

    plan: Callable[..., jax.Array]
    choose: Callable[..., jax.Array]
    observation_spec: Flat
    history: int = dataclasses.field(metadata={"static": True})
    execute: int = dataclasses.field(metadata={"static": True})

    def __call__(
        self, observation: Any, key: Any = None, action_mask: Any = None, carry: Any = None
    ) -> Batch:
        shape = batch_shape(observation, self.observation_spec.tree)
        axis, step = len(shape), jnp.zeros(shape, jnp.int32) if carry is None else carry["step"]
        after = {"step": step + 1}

        def where(flags: jax.Array, yes: jax.Array, no: jax.Array) -> jax.Array:
            return jnp.where(flags.reshape(*shape, *[1] * (yes.ndim - axis)), yes, no)

        def steps(x: jax.Array, start: int, stop: int | None = None) -> jax.Array:
            return jax.lax.slice_in_dim(x, start, stop, axis=axis)

        def extended(now: jax.Array, past: jax.Array | None = None) -> jax.Array:
            now = jnp.expand_dims(now, axis)
            first = jnp.repeat(now, self.history - 1, axis)
            past = first if past is None else where(step == 0, first, past)
            return jnp.concatenate([past, now], axis)

        if self.history > 1:
            past = () if carry is None else (carry["observation"],)
            observation = jax.tree.map(extended, observation, *past)
            after["observation"] = jax.tree.map(lambda x: steps(x, 1), observation)

        def fresh() -> jax.Array:
            plan = self.plan(observation, key)
            return steps(plan.reshape(*shape, -1, plan.shape[-1]), 0, self.execute)

        if carry is None or self.execute == 1:
            plan = fresh()
        else:
            due, old = step % self.execute == 0, carry["plan"]
            plan = jax.lax.cond(due.any(), lambda: where(due, fresh(), old), lambda: old)
        if self.execute > 1:
            after["plan"] = jnp.roll(plan, -1, axis)
        action = self.choose(steps(plan, 0, 1).squeeze(axis), action_mask)
        return {"action": action, "next": {"carry": after}}


def batch_shape(observation: Any, spec: Any) -> tuple[int, ...]:
    """The leading axes of an observation, which its spec does not have."""
    observation = observation.observation if isinstance(observation, History) else observation
    shape, own = jnp.shape(jax.tree.leaves(observation)[0]), jax.tree.leaves(spec)[0].shape
    return shape[: len(shape) - len(own)]
