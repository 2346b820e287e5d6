"""A pytree as arrays by name, and back: whole, or in the shards that each process holds.

A stored array is anything with a `shape` that `np.asarray` reads.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.batch import key_name


def named_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """A pytree's leaves by their dotted paths, under which they are stored."""
    named = jax.tree.leaves_with_path(tree)
    return {f"{prefix}.{key_name(path)}".strip("."): leaf for path, leaf in named}


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def bits_of(leaf: Any) -> Any:
    """Keys are stored as their bits."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def pieces(tree: Any) -> dict[str, Any]:
    """What this process stores of a tree. A shard is named as in `observation[0:4,0:8]`."""
    found: dict[str, Any] = {}
    for name, leaf in named_leaves(tree).items():
        leaf = bits_of(leaf)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_replicated:
            firsts = [shard for shard in leaf.addressable_shards if shard.replica_id == 0]
            found |= {name + _label(shard.index, leaf.shape): shard.data for shard in firsts}
        elif jax.process_index() == 0:
            found[name] = leaf
    return found


def check_shapes(
    arrays: Mapping[str, Any], prefix: str, tree: Any, owner: str, optional: tuple[str, ...] = ()
) -> None:
    """Raise unless `fill` would find each leaf in its shape. It reads no array."""
    for name, like in named_leaves(tree, prefix).items():
        shape = jax.eval_shape(bits_of, like).shape if is_key(like) else np.shape(like)
        if shards := _shards(arrays, name):
            found = tuple(np.max([[x.stop for x in at] for at in shards.values()], 0).tolist())
        elif name in arrays:
            found = np.shape(arrays[name])
        elif name.endswith(optional) or 0 in shape:
            continue
        else:
            raise ValueError(f"{owner} has no '{name}', so it holds other networks or settings")
        if found != shape:
            raise ValueError(f"{owner} has {found} for '{name}'; expected {shape}")


def fill(
    arrays: Mapping[str, Any], prefix: str, tree: Any, owner: str, optional: tuple[str, ...] = ()
) -> Any:
    """Replace each leaf by the stored one, in the same place. The old ones are freed on the way.

    Args:
        owner: What messages call the arrays.
        optional: A leaf whose name ends in one of these may be missing, and then stays.
    """
    check_shapes(arrays, prefix, tree, owner, optional)
    leaves = [
        _read(arrays, name, like) if name in arrays or _shards(arrays, name) else like
        for name, like in named_leaves(tree, prefix).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _read(arrays: Mapping[str, Any], name: str, like: Any) -> Any:
    target = bits_of(like)
    shape, dtype = np.shape(target), getattr(target, "dtype", None)

    @functools.cache
    def whole() -> np.ndarray:
        if name in arrays:
            return _as_numpy(arrays[name], dtype)
        joined = np.zeros(shape, dtype)
        for key, place in _shards(arrays, name).items():
            joined[place] = _as_numpy(arrays[key], dtype)
        return joined

    def part(index: Any) -> np.ndarray:
        shard = name + _label(index, shape)
        return _as_numpy(arrays[shard], dtype) if shard in arrays else whole()[index]

    if not isinstance(like, jax.Array):
        return np.array(whole())
    sharding, committed = target.sharding, target.committed
    if not is_key(like):
        like.delete()
    if committed:
        value = jax.make_array_from_callback(shape, sharding, part, dtype)
    else:
        value = jax.device_put(whole())
    value = jax.block_until_ready(jnp.copy(value))  # Only what XLA owns can be donated.
    return (
        jax.random.wrap_key_data(value, impl=jax.random.key_impl(like)) if is_key(like) else value
    )


def _shards(arrays: Mapping[str, Any], name: str) -> dict[str, tuple[slice, ...]]:
    """The stored shards of an array, each with its place in the whole."""
    labels = {key: key[len(name) + 1 : -1] for key in arrays if key.startswith(f"{name}[")}
    return {
        key: tuple(slice(*map(int, span.split(":"))) for span in label.split(","))
        for key, label in labels.items()
    }


def _as_numpy(stored: Any, dtype: Any) -> np.ndarray:
    array = np.asarray(stored)
    # NumPy's format keeps bfloat16 as plain bytes.
    return array.view(dtype) if array.dtype.name.startswith("void") else np.asarray(array, dtype)


def _label(index: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    spans = (span.indices(size) for span, size in zip(index, shape, strict=True))
    return f"[{','.join(f'{start}:{stop}' for start, stop, _ in spans)}]"
