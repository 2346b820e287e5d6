"""Giving rows from elsewhere the keys of a run's own, so that one batch can hold both."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.batch import Batch, key_name


def with_keys_of(rows: Batch, example: Batch, batch_shape: tuple[int, ...], owner: str) -> Batch:
    """Give `rows` the keys of one transition, `example`.

    Where they lack an extra, all actions are legal, no step is padding, weights are 1, the carry
    is zero, and other floats are NaN.
    """
    given = {key_name(path): x for path, x in jax.tree.leaves_with_path(rows)}

    def find(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        name, shape = key_name(path), (*batch_shape, *leaf.shape)
        if name in given and given[name].shape == shape:
            return given[name].astype(leaf.dtype)
        first = name.removeprefix("next.").partition(".")[0]
        if name in given or first in ("observation", "action", "reward", "done", "terminated"):
            found = f"shape {given[name].shape[len(batch_shape) :]}" if name in given else "nothing"
            raise ValueError(f"{owner} has {found} for '{name}', where the env has {leaf.shape}")
        unknown = np.nan if jnp.issubdtype(leaf.dtype, jnp.floating) and first != "carry" else 0
        neutral = first in ("action_mask", "mask", "priority_weight")
        return jnp.full(shape, 1 if neutral else unknown, leaf.dtype)

    return jax.tree.map_with_path(find, example)


def mix(replayed: Batch, prior: Batch) -> Batch:
    """One batch of both, the replayed rows first. The prior rows have the index -1."""
    count = len(prior["next"]["reward"])
    prior = prior | {"index": jnp.full((count, *replayed["index"].shape[1:]), -1)}
    if "reward_to_go" in prior:  # Cal-QL's floor, of which a replayed row has none.
        replayed = {"reward_to_go": jnp.full_like(replayed["next"]["reward"], -jnp.inf)} | replayed
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), replayed)
    prior = with_keys_of(prior, example, (count,), "'prior_data'")
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), replayed, prior)
