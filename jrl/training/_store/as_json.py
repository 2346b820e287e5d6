"""Specs and settings as JSON."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jrl.specs import Box, Discrete, Spec

CUSTOM = "custom"
_MOST_NUMBERS = 2**27


def spec_to_json(spec: Spec) -> Any:
    if spec is None:
        return None
    if isinstance(spec, Mapping):
        # JSON turns every key into a string, which would change how numbers are sorted.
        keys = {} if all(isinstance(key, str) for key in spec) else {"keys": plain([*spec])}
        return {"dict": {str(key): spec_to_json(part) for key, part in spec.items()}} | keys
    if isinstance(spec, tuple | list):
        return {"tuple": [spec_to_json(part) for part in spec]}
    common = {"shape": list(spec.shape), "dtype": spec.dtype.name}
    if isinstance(spec, Discrete):
        return common | {"n": np.asarray(spec.n).tolist()}
    return common | {"low": _bound(spec.low), "high": _bound(spec.high)}


def spec_from_json(stored: Any) -> Spec:
    if stored is None:
        return None
    if "dict" in stored:
        keys = stored.get("keys", stored["dict"])
        return {key: spec_from_json(stored["dict"][str(key)]) for key in keys}
    if "tuple" in stored:
        return tuple(map(spec_from_json, stored["tuple"]))
    if math.prod(stored["shape"]) > _MOST_NUMBERS:  # Its bounds would be allocated.
        raise ValueError(f"a spec of shape {stored['shape']} has over {_MOST_NUMBERS:,} numbers")
    return Discrete(**stored) if "n" in stored else Box(**stored)


def _bound(bound: np.ndarray) -> Any:
    values = np.unique(bound)
    return values.item() if values.size == 1 else bound.tolist()


def plain(value: Any) -> Any:
    """A setting in JSON's values, or `CUSTOM` if it has none."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {type(value).__name__: {name: plain(getattr(value, name)) for name in names}}
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [plain(part) for part in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    return value if isinstance(value, bool | int | float | str | None) else CUSTOM
