"""A run's replay buffer: making it, describing it, and moving its rows into another."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrl import collectors, replay, specs
from jrl.agents import OffPolicyAgent
from jrl.batch import Batch
from jrl.replay import Buffer, FrameStack, Prioritized, ShardedBuffer
from jrl.specs import Box, Spec
from jrl.training import _samples
from jrl.training._json import plain, spec_from_json, spec_to_json

_CHUNK_BYTES = 2**24


def transition_spec(env_specs: tuple[Spec, Spec], extras: dict[str, Spec]) -> Batch:
    """What an env with this observation, action and extras records at each step."""
    observation, action = env_specs
    flags = dict.fromkeys(("done", "terminated", "truncated"), Box((), bool))
    reward = Box((), jax.dtypes.canonicalize_dtype(float))
    after = {**extras, "observation": observation, "reward": reward, **flags}
    masks = {"action_mask": extras["action_mask"]} if "action_mask" in extras else {}
    return masks | {"observation": observation, "action": action, "next": after}


def example_of(recorded: Batch, policy: collectors.Policy, num_envs: int) -> Batch:
    """One transition, with the extras that the policy records."""

    def step(policy: collectors.Policy) -> Batch:
        rows = specs.zeros(recorded, (num_envs,))
        output = collectors.act(
            policy, rows["observation"], jax.random.key(0), rows.get("action_mask")
        )
        memory = output.pop("next", {})  # The collector records a carry at the root.
        rows |= output | memory
        for name in rows.keys() - recorded.keys():
            if any(jnp.shape(x)[:1] != (num_envs,) for x in jax.tree.leaves(rows[name])):
                raise ValueError(f"the policy's '{name}' does not have a row for each env")
        return jax.tree.map(lambda x: x[0], rows)

    extras = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(step, policy))
    return extras | specs.zeros(recorded)


def create(
    example: Batch, capacity: int, sampler: Any, num_envs: int, frames: Any, mesh: Mesh | None
) -> Any:
    if mesh is None:
        return Buffer.create(example, capacity, sampler, num_envs=num_envs, frames=frames)
    return ShardedBuffer.create(
        example, capacity, sampler, num_envs=num_envs, frames=frames, mesh=mesh
    )


def describe(buffer: Any, agent: OffPolicyAgent, shards: int) -> dict[str, Any]:
    """A buffer's layout as JSON, from which `from_description` makes an empty one."""
    return {
        "transition": spec_to_json(_transition_of(buffer)),
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "sampler": plain(agent.sampler),
        "frames": plain(frames_of(buffer, agent)),
        "shards": shards,
    }


def frames_of(buffer: Any, agent: OffPolicyAgent) -> FrameStack | tuple[FrameStack, ...]:
    """The agent's `frames`, with the axes that its buffer has found."""
    return buffer.frames[0] if isinstance(agent.frames, FrameStack) else buffer.frames


def from_description(layout: dict[str, Any], mesh: Mesh | None) -> Any:
    def rebuilt(stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored and tuple(map(rebuilt, stored))
        ((name, options),) = stored.items()
        return getattr(replay, name)(**options)

    if layout["shards"] > 1 and (mesh is None or mesh.size != layout["shards"]):
        raise ValueError(
            f"the stored replay buffer is sharded over {layout['shards']} devices; "
            "pass a 'mesh' of as many"
        )
    example, frames = specs.zeros(spec_from_json(layout["transition"])), rebuilt(layout["frames"])
    sampler, mesh = rebuilt(layout["sampler"]), mesh if layout["shards"] > 1 else None
    return create(example, layout["capacity"], sampler, layout["num_envs"], frames or (), mesh)


def refill(old: Any, new: Any, *, cut: bool, change: Callable[[Batch], Batch] | None) -> Any:
    """Add the rows of `old`, which stays as it is, to the empty `new`, with their priorities.

    Args:
        cut: Whether each env's open episode ends, since other episodes will follow it.
        change: Applied to the rows on their way.
    """
    index = old.indices().reshape(-1, old.num_envs)
    ends = np.zeros(index.shape, bool)
    if new.num_envs != old.num_envs:  # Join the envs' steps end to end, and deal them out anew.
        ends[-1:] = True
        spare = index.size % new.num_envs
        index, ends = (x.T.reshape(-1)[spare:].reshape(new.num_envs, -1).T for x in (index, ends))
    ends[-1:] |= cut
    transition = _transition_of(new)
    row_bytes = sum(leaf.low.nbytes for leaf in jax.tree.leaves(transition))
    steps = max(1, _CHUNK_BYTES // (row_bytes * new.num_envs))

    @jax.jit
    def prepared(rows: Batch, ends: jax.Array) -> Batch:
        rows = _samples.like(rows, transition, ends.shape, "the earlier run's buffer")
        after = rows["next"]
        after["truncated"] |= ends & ~after["done"]
        after["done"] |= ends
        return rows if change is None else change(rows)

    for first in range(0, len(index), steps):
        chunk = slice(first, first + steps)
        new = new.add(prepared(old.read(index[chunk]), ends[chunk]))
    if index.size and all(isinstance(buffer.sampler, Prioritized) for buffer in (old, new)):
        kept = new.indices().reshape(-1)
        new = new.update_priority(kept, old.priorities(index.reshape(-1)[-len(kept) :]))
    return new


def _transition_of(buffer: Any) -> Batch:
    rows = jax.eval_shape(lambda buffer: buffer.read(jnp.zeros(1, jnp.int32)), buffer)
    return jax.tree.map(lambda x: Box(x.shape[1:], x.dtype), rows)
