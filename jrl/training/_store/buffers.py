"""A run's replay buffer in a checkpoint: its layout as JSON, and moving its rows into another."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import specs
from jrl.batch import Batch
from jrl.replay import FrameStack, HostBuffer, Prioritized, Slices, Uniform, WithoutReplacement
from jrl.specs import Box
from jrl.training._plan import Plan
from jrl.training._rounds.loops import OffPolicy, create_buffer
from jrl.training._rounds.mixing import with_keys_of
from jrl.training._store import arrays
from jrl.training._store.as_json import plain, spec_from_json, spec_to_json
from jrl.training._store.checkpoint import Checkpoint

_CHUNK_BYTES = 2**24
# All that a stored layout may name.
_KINDS = {x.__name__: x for x in (Uniform, WithoutReplacement, Prioritized, Slices, FrameStack)}


def layout_of(plan: Plan, buffer: Any) -> dict[str, Any] | None:
    """All that is needed to make the buffer again, empty."""
    if not isinstance(plan.loop, OffPolicy):
        return None
    return {
        "transition": spec_to_json(_transition_of(buffer)),
        "capacity": buffer.capacity,
        "num_envs": buffer.num_envs,
        "sampler": plain(plan.agent.sampler),
        "frames": plain(frames_of(buffer, plan.agent)),
        "shards": 1 if plan.loop.buffer_mesh is None else plan.loop.buffer_mesh.size,
    }


def frames_of(buffer: Any, agent: Any) -> FrameStack | tuple[FrameStack, ...]:
    """The agent's `frames`, with the axes that its buffer has found."""
    return buffer.frames[0] if isinstance(agent.frames, FrameStack) else buffer.frames


def filled(empty: Any, found: Checkpoint) -> Any:
    """The checkpoint's buffer, in the memory of an empty one of its layout."""
    pytree = arrays.fill(found.arrays, "buffer", empty.as_pytree(), found.name)
    return empty.restore(pytree) if isinstance(empty, HostBuffer) else pytree


def load(found: Checkpoint, plan: Plan) -> Any:
    """A checkpoint's buffer. Its layout must fit its arrays before any memory is taken."""
    layout, mesh = found.record["buffer"], plan.mesh
    if layout["shards"] > 1 and (mesh is None or mesh.size != layout["shards"]):
        raise ValueError(
            f"the stored replay buffer is sharded over {layout['shards']} devices; "
            "pass a 'mesh' of as many"
        )

    def rebuilt(stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored and tuple(map(rebuilt, stored))
        ((name, options),) = stored.items()
        return _KINDS[name](**options)

    def empty(place: Any) -> Any:
        return create_buffer(
            specs.zeros(spec_from_json(layout["transition"])),
            layout["capacity"],
            rebuilt(layout["sampler"]),
            layout["num_envs"],
            rebuilt(layout["frames"]) or (),
            place,
        )

    on_device = mesh if layout["shards"] > 1 else None
    try:
        if _largest(layout["transition"]) > sum(math.prod(x.shape) for x in found.arrays.values()):
            raise ValueError("one transition is larger than all that is stored")
        shapes = jax.eval_shape(lambda: empty(on_device))
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{found.name} describes no valid replay buffer: {error!r}") from error
    arrays.check_shapes(found.arrays, "buffer", shapes, found.name)
    # The run's own buffer needs the room where it is, so this one goes a level further away.
    spare = plan.directory if plan.replays_on_host and plan.directory else "host"
    return filled(empty(spare if mesh is None else on_device), found)


def _largest(spec: Any) -> int:
    """The most numbers in a leaf of a spec in JSON. Building the spec would allocate its bounds."""
    if isinstance(spec, dict) and isinstance(spec.get("shape"), list):
        return math.prod(map(int, spec["shape"]))
    return max(map(_largest, spec.values() if isinstance(spec, dict) else spec or ()), default=0)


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
        rows = with_keys_of(rows, transition, ends.shape, "the earlier run's buffer")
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
    rows = jax.eval_shape(lambda buffer: buffer.read(jnp.zeros(1, jnp.int32)), buffer.as_pytree())
    return jax.tree.map(lambda x: Box(x.shape[1:], x.dtype), rows)
