"""Stored columns brought to jrl's dtypes and shapes, so that untidy files read as tidy ones."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jrl._common.dtypes import narrow
from jrl.batch import key_name
from jrl.datasets._io.files import reserve
from jrl.datasets._io.on_disk import OnDisk

# Says where a row is, for a message.
Place = Callable[[int], str]
_ROW: Place = "row {:,}".format


def is_numeric(dtype: np.dtype) -> bool:
    """Whether JAX can hold values of this kind."""
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def native(value: Any, name: str) -> np.ndarray:
    """Numbers in this machine's byte order. Nothing is copied if they already are."""
    with_name = f"'{name}' is not an array of numbers"
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{with_name}: {error}") from error
    if not is_numeric(array.dtype) or array.dtype.itemsize > 8:
        raise ValueError(f"{with_name}: its dtype is {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def arrays(tree: Any, name: str) -> Any:
    """Make each leaf an array with a row axis. A list is a leaf; dicts and tuples are not."""

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, OnDisk):
            return leaf
        key = f"{name}.{key_name(path)}".strip(".")
        array = native(leaf, key)
        if not array.ndim:
            raise ValueError(f"'{key}' is a single value; expected one row per step")
        return array

    return jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))


def tidy(tree: Any) -> Any:
    """Give each array JAX's dtype and C order, without which `take` would copy it whole."""

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        if leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype) or not leaf.flags.c_contiguous:
            reserve(leaf.nbytes, f"Converting '{key_name(path)}'")
        return np.require(narrow(leaf, key_name(path)), requirements=["C", "A", "E"])

    return jax.tree.map_with_path(convert, tree)


def same_length(columns: Mapping[str, Any]) -> int:
    """The number of rows that all leaves share."""
    lengths = {key_name(path): len(leaf) for path, leaf in jax.tree.leaves_with_path(columns)}
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"'{name}' has {length:,}" for name, length in lengths.items())
        raise ValueError(f"the columns differ in length: {found} rows")
    return next(iter(lengths.values()))


def scalars(value: Any, name: str, place: Place = _ROW) -> np.ndarray:
    """One finite number per row, from `[N]` or `[N, 1]`."""
    array = native(value, name)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"'{name}' has shape {array.shape}; expected [N] or [N, 1]. With an axis of envs, "
            "give a batch to from_rollout, or join the axes and add a column 'env'."
        )
    array = array.reshape(len(array))
    if array.dtype.kind not in "biu" and not (finite := np.isfinite(array)).all():
        row = int(np.argmin(finite))
        kind = "NaN" if np.isnan(array[row]) else "an infinite value"
        raise ValueError(f"'{name}' holds {kind} in {place(row)}")
    return array


def flags(value: Any, name: str, place: Place = _ROW) -> np.ndarray:
    """One bool per row, from 0 and 1 in any dtype. A byte may also be 255."""
    array = scalars(value, name, place)
    flag = array != 0
    if array.dtype != bool:
        true = 255 if array.dtype == np.uint8 and array.max(initial=0) == 255 else 1
        if (odd := flag & (array != true)).any():
            row = int(odd.argmax())
            raise ValueError(f"'{name}' holds {array[row]} in {place(row)}, and a flag is 0 or 1")
    return flag


def negated(column: np.ndarray) -> np.ndarray:
    """1 where a column is 0, and 0 where it is positive, as a discount is. Blanks stay."""
    return 1 - np.sign(column.astype(np.float32))


def rewards(value: Any, name: str, place: Place = _ROW) -> np.ndarray:
    """One float per row."""
    array = scalars(value, name, place)
    return narrow(array, name) if array.dtype == np.float64 else array.astype(np.float32)


def actions(action: Any) -> Any:
    """Drop the unit axis of a column of integer actions. Continuous ones keep theirs."""
    if isinstance(action, np.ndarray) and action.dtype.kind in "iu" and action.shape[1:] == (1,):
        return action[:, 0]
    return action
