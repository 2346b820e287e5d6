"""The transition layout, and the one place that reconciles its shapes.

A batch is a plain nested dict of arrays with TorchRL's keys:

    {"observation": ..., "action": ...,
     "next": {"observation": ..., "reward": ..., "done": ..., "terminated": ..., "truncated": ...}}

`next.observation` is the true successor, also where an episode ends. `terminated` removes the
bootstrap, and `done` (terminated or truncated) cuts the trace. A policy with memory adds `carry`,
its memory as it was before each step.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jrl._common.counts import check_count
from jrl._common.pytrees import pytree

__all__ = ["Batch", "History", "as_history", "get", "per_sample"]

Batch: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = float | jax.Array

DATA_AXIS = "jrl_data"
CRITIC_ONLY = "critic_only"  # The entry of an observation that actors do not read.
MASK_KEYS = ("mask", "collector.mask", "shifted_valid")

_REQUIRED: Any = object()


@pytree
@dataclasses.dataclass(frozen=True)
class History:
    """Observations with their past: what a network with memory takes in place of an observation.

    Attributes:
        observation: Single steps, or with `first` sequences `[..., T]`.
        carry: The memory before each step, by the name of the `Recurrent` that it belongs to.
            None is the memory at an episode's start, which is zero.
        first: Flags `[..., T]`, true where a sequence takes `carry` and not the memory that the
            step before left. Its first step always does.
        successor: The observation that follows each step. If given, the features are those there.
        burn_in: So many steps at the start only warm the memory up. They give no features, and
            get no gradient.
        steps: How many steps ahead each `successor` lies, if that is not 1.
    """

    observation: Any
    carry: Any
    first: Any = None
    successor: Any = None
    burn_in: int = dataclasses.field(default=0, metadata={"static": True})
    steps: Any = None

    def without_past(self) -> Any:
        """The observations that a network without memory reads in its place."""
        seen = self.observation if self.successor is None else self.successor
        if not self.burn_in:
            return seen
        after_burn_in = (*[slice(None)] * (jnp.ndim(self.first) - 1), slice(self.burn_in, None))
        return jax.tree.map(lambda x: x[after_burn_in], seen)


def as_history(batch: Batch, *, burn_in: int = 0) -> Batch:
    """Prepare sequences `[B, T]` for any loss whose networks have memory.

    `observation` and `next.observation` become `History`s. A sequence may cross the end of an
    episode. At its start, and after each such end, the memory is the batch's `carry`, or zero if
    the batch has none. Steps may span several, as `estimators.n_step(..., time_axis=1)` makes them.

    Args:
        batch: Needs `observation` and `next.done`. Swap the first two axes of a rollout `[T, N]`.
        burn_in: So many steps at the start only warm the memory up. The other keys lose them.

    Examples:
        >>> done = jnp.array([[False, True, False, False]])
        >>> batch = {"observation": jnp.ones((1, 4, 3)), "next": {"done": done}}
        >>> batch = as_history(batch, burn_in=1)
        >>> batch["observation"].first.tolist(), batch["next"]["done"].shape
        ([[True, False, True, False]], (1, 3))
    """
    if isinstance(get(batch, "observation"), History):
        raise ValueError("the batch's 'observation' is a History already")
    shape = jnp.shape(get(batch, "next.done"))[:2]
    if len(shape) < 2 or check_count(burn_in, "burn_in", 0) >= shape[1]:
        raise ValueError(
            f"'next.done' has shape {shape}; expected sequences [B, T], of more steps than the "
            f"{burn_in} of 'burn_in'"
        )
    ends = per_sample(get(batch, "next.done"), shape, "next.done").astype(bool)
    steps = _steps_within_sequence(batch, shape)
    ends = ends if steps is None else ends & (steps == 1)
    seen = {key: get(batch, key, None) for key in ("observation", "carry", "next.observation")}
    if (mask := padding_mask(batch)) is not None:
        real = per_sample(mask, shape, "mask")
        ends |= ~real

        def clear(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
            return jnp.where(align(real, x, "mask", key_name(path)), x, jnp.zeros_like(x))

        seen = jax.tree.map_with_path(clear, seen)
    first = jnp.roll(ends, 1, 1).at[:, 0].set(True)
    if seen["carry"] is not None:
        agents = batch["next"].get("agents")
        for agent in agents.values() if isinstance(agents, dict) else ():
            first |= _begins_to_act(agent, shape)
    history = History(seen["observation"], seen["carry"], first, burn_in=burn_in)
    rest = {key: x for key, x in batch.items() if key != "carry"}
    rest = jax.tree.map(lambda x: x[:, burn_in:] if jnp.shape(x)[:2] == shape else x, rest)
    if (successor := seen["next.observation"]) is not None:
        rest["next"]["observation"] = dataclasses.replace(history, successor=successor, steps=steps)
    return rest | {"observation": history}


def _begins_to_act(agent: Any, shape: Shape) -> jax.Array:
    """Where an agent of a team joins or returns. The collector has emptied a new life's memory."""
    if not isinstance(agent, dict) or "active" not in agent:
        return jnp.zeros(shape, bool)
    active, terminated, truncated = (
        per_sample(agent[key], shape, f"next.agents.{key}").astype(bool)
        for key in ("active", "terminated", "truncated")
    )
    return active & jnp.roll(~active | terminated | truncated, 1, 1)


def _steps_within_sequence(batch: Batch, shape: Shape) -> jax.Array | None:
    if "steps_to_next_obs" not in batch:
        return None
    steps = per_sample(batch["steps_to_next_obs"], shape, "steps_to_next_obs")
    if (mask := padding_mask(batch)) is not None:
        steps = jnp.where(per_sample(mask, shape, "mask"), steps, 1)
    too_far = (steps + jnp.arange(shape[1]) > shape[1]).any()
    if not isinstance(too_far, jax.core.Tracer) and too_far:  # Inside jit such a step gives NaN.
        raise ValueError(
            "'steps_to_next_obs' reaches beyond the sequence, where there is no memory. Sample "
            "with 'sequence_length', or apply estimators.n_step to sequences of single steps."
        )
    return steps


def get(batch: Mapping[str, Any], key: str, default: Any = _REQUIRED) -> Any:
    """Read a dotted key.

    Raises:
        KeyError: The key is missing and there is no default. The message lists what is there.

    Examples:
        >>> get({"next": {"reward": 1.0}}, "next.reward")
        1.0
    """
    node: Any = batch
    for part in key.split("."):
        if not isinstance(node, Mapping) or part not in node:
            if default is not _REQUIRED:
                return default
            found = sorted(node) if isinstance(node, Mapping) else type(node).__name__
            raise KeyError(f"the batch has no '{key}': looked for '{part}' in {found}")
        node = node[part]
    return node


def per_sample(value: ArrayLike, shape: Shape, name: str) -> jax.Array:
    """Bring one number per sample to `shape`, from `shape` itself or TorchRL's `[..., 1]`.

    Raises:
        ValueError: The value has any other shape. Nothing is ever broadcast.

    Examples:
        >>> per_sample(jnp.zeros((4, 1)), (4,), "next.reward").shape
        (4,)
    """
    value = jnp.asarray(value)
    if value.shape not in (shape, (*shape, 1)):
        raise ValueError(f"'{name}' has shape {value.shape}; expected {shape} or {(*shape, 1)}")
    return value.reshape(shape)


def padding_mask(batch: Mapping[str, Any]) -> jax.Array | None:
    """True on real samples: `mask`, and TorchRL's own two keys for it. None if there is no mask."""
    mask = None
    for key in MASK_KEYS:
        if (found := get(batch, key, None)) is not None:
            if isinstance(found, Mapping):
                raise ValueError(
                    f"'{key}' is a dict of {sorted(found)}; expected one flag per sample. "
                    "Choose one, as in batch | {'mask': batch['mask']['action']}."
                )
            found = jnp.asarray(found, bool)
            mask = found if mask is None else mask & per_sample(found, mask.shape, key)
    return mask


def align(value: jax.Array, leaf: jax.Array, name: str, leaf_name: str) -> jax.Array:
    """Give one number per sample unit axes, so that it lines up with a leaf's leading axes."""
    for shape in (value.shape, value.shape[:-1]):
        if value.shape in (shape, (*shape, 1)) and leaf.shape[: len(shape)] == shape:
            return value.reshape(shape + (1,) * (leaf.ndim - len(shape)))
    raise ValueError(
        f"'{leaf_name}' has shape {leaf.shape}, which does not start with "
        f"the shape of '{name}', {value.shape}"
    )


def shard_batch(tree: Any, axis: int = 0) -> Any:
    """Under `jrl.train(..., mesh=)`, split one axis of each leaf evenly over the devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if DATA_AXIS not in mesh.auto_axes:
        return tree
    layout = jax.P(*[None] * axis, DATA_AXIS)
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, layout) if x.ndim > axis else x, tree
    )


def key_name(path: jax.tree_util.KeyPath) -> str:
    """Spell a pytree path as messages do: `next.observation.pixels`."""
    return jax.tree_util.keystr(path, simple=True, separator=".")
