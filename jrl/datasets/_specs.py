"""A dataset's specs: checking those that are declared, and inferring the actions'."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl.batch import key_name
from jrl.datasets._table import Table, gather
from jrl.specs import Box, Discrete, Spec, entries


def check_rows(spec: Spec, columns: Any, key: str) -> None:
    """Raise unless each row has the spec's nesting and shapes."""
    for name, leaf, column in entries(spec, columns, key):
        if column.shape[1:] != leaf.shape:
            raise ValueError(f"'{name}' has rows of shape {column.shape[1:]}; expected {leaf}")


def with_actions_as(spec: Spec, table: Table) -> tuple[Table, Spec]:
    """The table with its actions in the form of `spec`, and that spec or an inferred one.

    A single number for each step may be stored as `[N]` or `[N, 1]`, and a whole one as an integer
    or a float. Without a spec, floats of `[N]` are a vector with one entry, as actors give it.
    """
    stored = table.stored["action"]
    if spec is None:
        is_scalar = isinstance(stored, np.ndarray) and stored.ndim == 1
        action = stored[:, None] if is_scalar and is_float(stored) else stored
    else:
        parts = [_conform(*entry, table.rows) for entry in entries(spec, stored, "action")]
        action = jax.tree.unflatten(jax.tree.structure(stored), parts)
        check_rows(spec, action, "action")
    inferred = jax.tree.map_with_path(_infer, {"action": gather(action, table.rows)})["action"]
    table = dataclasses.replace(table, stored=table.stored | {"action": action})
    return table, inferred if spec is None else spec


def _conform(name: str, spec: Box | Discrete, column: Any, rows: np.ndarray) -> np.ndarray:
    if not isinstance(column, np.ndarray):
        raise ValueError(f"'{name}' is a {type(column).__name__}; expected {spec}")
    if {column.shape[1:], spec.shape} == {(), (1,)}:
        column = column.reshape(len(column), *spec.shape)
    if isinstance(spec, Box):
        whole = is_float(spec) and not is_float(column)
        return column.astype(jax.dtypes.canonicalize_dtype(spec.dtype)) if whole else column
    if column.shape[1:] != spec.shape:
        return column
    used = column[rows]
    if ((used < 0) | (used > spec.high)).any():
        raise ValueError(f"'{name}' spans {used.min()} to {used.max()}; expected {spec}")
    if not is_float(column):
        return column
    if (fractions := used[used != np.round(used)]).size:
        raise ValueError(f"'{name}' holds {fractions[0]!s}; expected whole numbers, for {spec}")
    with np.errstate(invalid="ignore"):  # Rows that are no transition may hold NaN.
        return column.astype(np.int32)


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _infer(path: jax.tree_util.KeyPath, action: np.ndarray) -> Spec:
    """Counting numbers are discrete. Floats lie in [-1, 1] or, failing that, in their own range."""
    shape, dtype = action.shape[1:], action.dtype
    if not action.size or dtype.kind == "b":
        return Box(shape, dtype)
    low, high = action.min(), action.max()
    if not np.isfinite([float(low), float(high)]).all():
        raise ValueError(f"'{key_name(path)}' holds NaN or an infinite value")
    if dtype.kind in "iu":
        if low < 0:
            return Box(shape, dtype, low, high)
        return Discrete(action.max(0).astype(np.int64) + 1, shape, dtype)
    if low >= -1 and high <= 1:
        return Box(shape, dtype, -1, 1)
    # Data comes close to a bound more often than it meets it: round outwards to three digits.
    scale = 10.0 ** (2 - math.floor(math.log10(max(-float(low), float(high)))))
    low, high = math.floor(float(low) * scale), math.ceil(float(high) * scale)
    return Box(shape, dtype, low / scale, high / scale)
