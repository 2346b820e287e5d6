"""TensorDict memmaps, and the storages that TorchRL's replay buffers dump."""

import contextlib
import math
import re
import urllib.parse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.batch import Batch, Shape, key_name
from jrl.datasets._columns import endings, roles, values
from jrl.datasets._columns.steps import Steps
from jrl.datasets._errors import DatasetError, blame, warn
from jrl.datasets._formats import batches
from jrl.datasets._io.files import as_shape, head, listing, map_file, read_json, whole_number
from jrl.datasets._options import Options

NODE, STORAGE = "meta.json", "storage_metadata.json"
PARTS = r"(storage|writer|sampler)(/.*)?|.*\.(memmap|json|pkl)"

_DTYPES = re.compile(r"torch\.(bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16)")
_FLAT_KEYS = ("is_full", "shift", "_storage_shape")


def detect(path: Path, options: Options) -> bool:
    """A TensorDict, a storage or a buffer's dump. A `meta.json` alone is no proof."""
    files = listing(path) if path.is_dir() else {}
    if STORAGE in files or {"buffer_metadata.json", "storage"} <= files.keys():
        return True
    if NODE in files and any(name.endswith(".memmap") for name in files):
        return True
    with contextlib.suppress(DatasetError):
        return NODE in files and "tensordict" in str(read_json(files[NODE]).get("_type"))
    return False


def read(folder: Path, options: Options, stack: contextlib.ExitStack) -> Steps:
    name, files = folder.name, listing(folder)
    if "buffer_metadata.json" in files and "storage" in files:
        folder, files = files["storage"], listing(files["storage"])
    storage = read_json(files[STORAGE]) if STORAGE in files else None
    if storage is not None and storage.get("is_pytree"):
        tree, shape = _read_pytree(files[STORAGE], storage)
    else:
        tree, shape = read_tree(folder)
    if isinstance(tree, dict) and all(key in tree for key in _FLAT_KEYS):
        batch, lanes = _unflatten(tree)
        return batches.read(batch, name, options, lanes)

    left_out: list[str] = []
    tree = _arrays_only(tree, "", left_out)
    if left_out:
        warn(f"{folder}: left out {', '.join(left_out)}, which are not arrays of one shape")
    if not isinstance(tree, dict) or not tree:
        raise ValueError("it holds no named tensors")
    if storage is None and "next" not in tree:
        return batches.read_dict(tree, name, options)
    shape = shape or (values.same_length(values.arrays(tree, "")),)
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(shape)] != shape:
            raise ValueError(
                f"the columns differ in length: '{key_name(path)}' has shape {leaf.shape}, "
                f"but the batch size is {shape}"
            )
    size = math.prod(shape)
    if not size:
        raise ValueError("it holds no steps")
    if storage is None:  # Time is a TensorDict's last batch axis.
        lanes = np.arange(size).reshape(-1, shape[-1])
    else:
        lanes = _ring(files[STORAGE], storage, shape)
    batch = jax.tree.map(lambda x: x.reshape(size, *x.shape[len(shape) :])[: lanes.size], tree)
    if "next" in batch:
        if storage is None and len(shape) == 2:  # The next observations may show time to be first.
            with contextlib.suppress(endings.UnorderedError):
                return batches.read(batch, name, options, lanes)
            lanes = lanes.T
        return batches.read(batch, name, options, lanes)
    batch = jax.tree.map(lambda x: x[lanes.ravel()], batch)
    envs = {"env_index": np.repeat(np.arange(len(lanes)), lanes.shape[1])} if len(lanes) > 1 else {}
    return batches.read_dict(batch | envs, name, options)


def read_tree(folder: Path) -> tuple[Any, Shape]:
    """Map a TensorDict's tensors, and give its batch size. Other entries come as `_Other`."""
    path = listing(folder).get(NODE, folder / NODE)
    meta = read_json(path)
    with blame(path):
        kind = str(meta.get("_type", ""))
        if "NonTensor" in kind:
            return _Other(meta.get("data")), ()
        if "LazyStacked" in kind:
            return _read_stack(folder, whole_number(meta.get("stack_dim"), "stack_dim"))
        tree = {}
        for key, entry in meta.items():
            if isinstance(entry, dict) and "dtype" in entry:
                tree[key] = _read_leaf(folder, key, entry)
            elif isinstance(entry, dict) and "type" in entry:
                tree[key] = read_tree(_child(folder, key))[0]
        return tree, as_shape(meta.get("shape", []), "shape")


class _Other:
    """An entry that is not a plain tensor, with its value if JSON holds it. Pickles stay shut."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _read_leaf(folder: Path, key: str, entry: dict[str, Any]) -> np.ndarray | _Other:
    if entry.get("is_nested"):
        return _Other(None)
    name = _DTYPES.fullmatch(str(entry.get("dtype")))
    if not name:
        raise ValueError(f"'{key}' has the dtype {entry.get('dtype')!r}, which jrl cannot read")
    dtype, shape = jnp.dtype(name[1]), as_shape(entry.get("shape"), f"{key}.shape")
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    path = _child(folder, key, ".memmap")
    with blame(path):
        if path.stat().st_size != size:
            head(path)
        if path.stat().st_size > size:
            raise ValueError(f"it holds more than the {size:,} bytes of {dtype}{list(shape)}")
        return map_file(path, dtype, shape)


def _child(folder: Path, key: str, suffix: str = "") -> Path:
    """Find a key among the folder's entries. No path is ever built from a name in a file."""
    entries = list(folder.iterdir()) if folder.is_dir() else []
    for spell in (urllib.parse.unquote, str, lambda name: urllib.parse.unquote(name).lower()):
        for entry in entries:
            if spell(entry.name) == key + suffix:
                return entry
    raise DatasetError(f"{folder}: {key + suffix!r} is missing, or lies outside this folder")


def _read_stack(folder: Path, axis: int) -> tuple[Any, Shape]:
    members = [read_tree(path) for name, path in listing(folder).items() if name.isdecimal()]
    if not members:
        raise ValueError("the members of the stack are missing")
    trees, shape = tuple(tree for tree, _ in members), members[0][1]
    layouts = [jax.tree.map(lambda x: list(getattr(x, "shape", ())), tree) for tree in trees]
    if any(layout != layouts[0] for layout in layouts):
        return trees, shape

    def stack(*leaves: Any) -> Any:
        return leaves[0] if isinstance(leaves[0], _Other) else np.stack(leaves, axis)

    return jax.tree.map(stack, *trees), (*shape[:axis], len(trees), *shape[axis:])


def _read_pytree(path: Path, storage: dict[str, Any]) -> tuple[Batch, Shape]:
    """A storage of plain dicts, where the tensor `a.b` is the file `a/b.memmap`."""
    tree: Batch = {}
    entries = storage.get("metadata")
    with blame(path):
        if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
            raise ValueError("'metadata' should list the tensors")
        for key, entry in entries.items():
            *parents, name = key.split(".")
            folder, node = path.parent, tree
            for parent in parents:
                folder, node = _child(folder, parent), node.setdefault(parent, {})
                if not isinstance(node, dict):
                    raise ValueError(f"'{parent}' is both a tensor and a group of them")
            node[name] = _read_leaf(folder, name, entry)
    return tree, ()


def _arrays_only(node: Any, name: str, left_out: list[str]) -> Any:
    if isinstance(node, tuple):
        return tuple(_arrays_only(x, f"{name}{i}.", left_out) for i, x in enumerate(node))
    if not isinstance(node, dict):
        return node
    left_out += [f"'{name}{key}'" for key, x in node.items() if isinstance(x, _Other)]
    kept = {key: x for key, x in node.items() if not isinstance(x, _Other)}
    return {key: _arrays_only(x, f"{name}{key}.", left_out) for key, x in kept.items()}


def _ring(path: Path, storage: dict[str, Any], shape: Shape) -> np.ndarray:
    """The written rows of a `[capacity, *envs]` ring as `[envs, T]`, oldest first."""
    capacity, envs = shape[0], math.prod(shape[1:])
    with blame(path):
        size = whole_number(storage.get("len"), "len")
        if size > capacity * envs or size % envs:
            raise ValueError(f"'len' claims {size:,} steps, but the storage has shape {shape}")
    times = np.arange(size // envs)
    if len(times) == capacity and (writer := listing(path.parent.parent).get("writer")):
        file = listing(writer).get("metadata.json", writer / "metadata.json")
        with blame(file):
            cursor = whole_number(read_json(file).get("cursor", 0), "cursor")
            if cursor > capacity:
                raise ValueError(f"'cursor' is {cursor:,}, beyond the storage's {capacity:,} rows")
        times = np.roll(times, -cursor)
    return times * envs + np.arange(envs)[:, None]


def _unflatten(tree: Batch) -> tuple[Batch, np.ndarray]:
    """Undo `FlatStorageCheckpointer`: env after env, with one more observation per trajectory."""
    full, shift, shape = (getattr(tree.pop(key), "value", None) for key in _FLAT_KEYS)
    if not isinstance(tree.get("done"), np.ndarray):
        raise ValueError(
            "it has no plain 'done' tensor, as after TorchRL's NestedStorageCheckpointer. "
            "Dump the buffer with the default checkpointer or the flat one."
        )
    shape = as_shape(shape, "_storage_shape")
    done = values.flags(tree["done"], "done")
    if not shape or not 0 < math.prod(shape) == len(done):
        raise ValueError(f"'done' has {len(done):,} rows, but the storage has shape {shape}")
    written = shape[0] if full else whole_number(shift, "shift")
    if not 0 < written <= shape[0]:
        raise ValueError(f"'shift' claims {written:,} steps, but the storage has shape {shape}")
    done = done.reshape(-1, shape[0])
    done[:, written - 1] = True
    steps = np.arange(done.size).reshape(done.shape)[:, :written]
    rows = (np.arange(done.size) + np.cumsum(done) - done.ravel())[steps.ravel()]

    def pick(node: Any, after: bool) -> Any:
        if isinstance(node, dict):
            picked = {key: pick(child, after) for key, child in node.items()}
            return {key: child for key, child in picked.items() if child is not None} or None
        if isinstance(node, np.ndarray) and node.shape[:1] == (done.size + done.sum(),):
            return node[rows + after]
        if not isinstance(node, np.ndarray) or node.shape[:1] != (done.size,):
            raise ValueError("the columns differ in length from what 'done' implies")
        return None if after else node[steps.ravel()]

    batch = pick(tree, after=False)
    outcome = {key: batch.pop(key) for key in (*roles.FLAGS, "reward") if key in batch}
    batch["next"] = (pick(tree, after=True) or {}) | outcome
    return batch, np.arange(steps.size).reshape(steps.shape)
