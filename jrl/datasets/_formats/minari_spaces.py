"""Minari's JSON form of Gymnasium's spaces, and the stored values of a space."""

import dataclasses
import io
import json
import math
from typing import Any

import jax
import numpy as np

from jrl._common.dtypes import check_fits, narrow
from jrl._common.extras import require
from jrl.datasets._columns import values
from jrl.datasets._io.files import as_shape, reserve, whole_number
from jrl.specs import Box, Discrete, Spec


@dataclasses.dataclass(frozen=True)
class Space:
    """A leaf of a space. `spec` is None for text. `start` is what a discrete one counts from."""

    spec: Box | Discrete | None
    start: Any = 0


def parse(space: Any, name: str) -> Any:
    """Read a space, given as JSON or as a string of it, into a pytree of `Space`s."""
    try:
        return _parse(json.loads(space) if isinstance(space, str) else space)
    except KeyError as error:
        raise ValueError(f"'{name}' lacks {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"'{name}' is not a space that jrl reads: {error}") from error


def _parse(space: dict[str, Any]) -> Any:
    match space["type"]:
        case "Dict":
            return {key: _parse(part) for key, part in space["subspaces"].items()}
        case "Tuple":
            return tuple(_parse(part) for part in space["subspaces"])
        case "Text":
            return Space(None)
        case "Box":
            if not isinstance(space["dtype"], str) or not values.is_numeric(
                np.dtype(space["dtype"])
            ):
                raise ValueError(f"its dtype is {space['dtype']!r}")
            dtype = jax.dtypes.canonicalize_dtype(np.dtype(space["dtype"]).newbyteorder("="))
            shape = as_shape(space["shape"], "shape")
            # Bounds come entry by entry, so a shape cannot claim more than the file holds.
            low, high = (np.array(space[key], float).reshape(shape) for key in ("low", "high"))
            return Space(Box(shape, dtype, low, high))
        case "Discrete":
            return Space(Discrete(whole_number(space["n"], "n")), int(space.get("start", 0)))
        case "MultiDiscrete":
            spec = Discrete(space["nvec"])
            return Space(spec, np.broadcast_to(np.array(space.get("start", 0), int), spec.shape))
        case "MultiBinary":
            sizes = space["n"] if isinstance(space["n"], list) else [space["n"]]
            return Space(Discrete(2, as_shape(sizes, "n"), np.int8))
    raise ValueError(f"its type is {space['type']!r}")


def serialize(spec: Spec) -> dict[str, Any]:
    """Describe a spec as Minari does."""
    if isinstance(spec, dict):
        return {"type": "Dict", "subspaces": {key: serialize(spec[key]) for key in sorted(spec)}}
    if isinstance(spec, tuple | list):
        return {"type": "Tuple", "subspaces": [serialize(part) for part in spec]}
    if isinstance(spec, Box):
        bounds = {"low": spec.low.tolist(), "high": spec.high.tolist()}
        return {"type": "Box", "dtype": spec.dtype.name, "shape": list(spec.shape)} | bounds
    if not spec.shape:
        return {"type": "Discrete", "dtype": "int64", "start": 0, "n": spec.n}
    if spec == Discrete(2, spec.shape, np.int8):
        return {"type": "MultiBinary", "n": spec.shape[0] if len(spec.shape) == 1 else spec.shape}
    counts = {"nvec": np.broadcast_to(spec.n, spec.shape).tolist(), "start": spec.low.tolist()}
    return {"type": "MultiDiscrete", "dtype": "int64"} | counts


def spec_of(space: Any) -> Spec:
    """The spec of a parsed space, without its text."""
    if isinstance(space, dict):
        named = {key: spec_of(part) for key, part in space.items()}
        return {key: part for key, part in named.items() if part is not None}
    if isinstance(space, tuple):
        return tuple(part for part in map(spec_of, space) if part is not None)
    return None if space is None else space.spec


def decode(node: Any, space: Any, name: str, left_out: set[str]) -> Any:
    """Give stored values the structure, shapes and dtypes of their space, if there is one."""
    if isinstance(node, dict):
        numbered = [f"_index_{i}" if "_index_0" in node else str(i) for i in range(len(node))]
        if isinstance(space, tuple) or (space is None and "_index_0" in node):
            space = (None,) * len(node) if space is None else space
            if len(space) != len(node) or set(numbered) != node.keys():
                raise ValueError(f"'{name}' has {sorted(node)}; expected a tuple of {len(space)}")
            parts = [
                decode(node[key], part, f"{name}.{i}", left_out)
                for i, (key, part) in enumerate(zip(numbered, space, strict=True))
            ]
            return tuple(part for part in parts if part is not None)
        space = dict.fromkeys(node) if space is None else space
        if not isinstance(space, dict) or space.keys() != node.keys():
            raise ValueError(f"'{name}' has the keys {sorted(node)}, unlike its space")
        named = {key: decode(node[key], space[key], f"{name}.{key}", left_out) for key in node}
        return {key: part for key, part in named.items() if part is not None}
    if isinstance(space, dict | tuple):
        raise ValueError(f"'{name}' is one array, but its space has several parts")
    if not node.ndim:
        raise ValueError(f"'{name}' is a single value; expected one row per step")
    if space is None:
        if not _is_jpeg(node):
            return narrow(values.native(node, name), name)
        return _decode_jpegs(node, None, name)
    if space.spec is None:
        left_out.add(f"'{name}'")
        return None
    spec = space.spec
    if len(spec.shape) in (2, 3) and node.shape[1:] != spec.shape and _is_jpeg(node):
        return _decode_jpegs(node, spec.shape, name)
    node = values.native(node, name)
    if node.shape[1:] != spec.shape and (node.shape[1:] or (1,)) != (math.prod(spec.shape),):
        raise ValueError(f"'{name}' has shape {node.shape}, which does not fit {spec}")
    node = node.reshape(len(node), *spec.shape)
    if isinstance(spec, Discrete) and np.any(space.start):
        node = node - space.start
    if node.dtype != spec.dtype and spec.dtype != bool:
        if spec.dtype.kind in "iu" and node.dtype.kind == "f" and not (node % 1 == 0).all():
            raise ValueError(f"'{name}' holds fractions or NaN, which do not fit {spec}")
        check_fits(node, spec.dtype, name)
    return node.astype(spec.dtype, copy=False)


def _is_jpeg(column: np.ndarray) -> bool:
    """Minari's own flag can be missing or wrong, so the bytes decide."""
    packed = (column.dtype, column.ndim) in ((np.dtype(object), 1), (np.dtype(np.uint8), 2))
    if not packed or not len(column) or not isinstance(column[0], bytes | np.ndarray):
        return False
    return len(column[0]) > 100 and bytes(column[0][:3]) == b"\xff\xd8\xff"


def _decode_jpegs(column: np.ndarray, shape: tuple[int, ...] | None, name: str) -> np.ndarray:
    pillow = require("PIL.Image", "datasets")
    frames = None
    for row, data in enumerate(column):
        try:
            with pillow.open(io.BytesIO(bytes(data)), formats=["JPEG"]) as image:
                if shape and (image.height, image.width) != shape[:2]:
                    raise ValueError(f"it is {image.height} by {image.width}; expected {shape}")
                frame = np.asarray(image)
            if frames is None:
                shape = shape or frame.shape
                reserve(len(column) * math.prod(shape), f"Decoding '{name}'")
                frames = np.empty((len(column), *shape), np.uint8)
            frames[row] = frame.reshape(frames.shape[1:])
        except (OSError, ValueError, TypeError, pillow.DecompressionBombError) as error:
            raise ValueError(f"the JPEG in row {row} of '{name}' is damaged: {error}") from error
    assert frames is not None
    return frames
