"""A run's settings as JSON: to record them, to compare them, and to rebuild its policy."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jrl.agents import Agent
from jrl.batch import key_name
from jrl.envs._env import Adapter
from jrl.envs._transform import Transform, layers
from jrl.specs import Box, Discrete, Spec
from jrl.training._sources import Source

CUSTOM = "custom"
_PROBED_ROWS = 64


def describe(agent: Agent, source: Source, steps: int, seed: int) -> dict[str, Any]:
    """All that must be equal for a run to go on."""
    options = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    options |= {name: CUSTOM for name in ("networks", "optimizer") if options[name] is not None}
    settings = {
        "agent": type(agent).__name__,
        "options": _plain(options),
        "steps": int(steps),
        "seed": int(seed),
        "observation_spec": spec_to_json(source.observation_spec),
        "action_spec": spec_to_json(source.action_spec),
    }
    if source.env is not None:
        transforms = [_plain(layer) for layer in layers(source.env) if isinstance(layer, Transform)]
        *_, innermost = layers(source.env)
        settings["env"] = innermost._id if isinstance(innermost, Adapter) else None
        return settings | {"num_envs": source.env.num_envs, "transforms": transforms}
    if hasattr(source.data, "sample"):
        return settings | {"dataset": {"size": len(source.data), "digest": _digest(source.data)}}
    return settings


def differences(stored: Any, given: Any, name: str = "") -> list[str]:
    """Name each stored setting that has another value now."""
    if name == "env" and None in (stored, given):  # Only an env that was built from an id has one.
        return []
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return [] if stored == given else [f"'{name}' was {stored} and is {given}"]
    # An option that is newer than the run has no stored value to differ from.
    keys = stored.keys() if name == "options" else stored.keys() | given.keys()
    pairs = ((key, f"{name}.{key}".lstrip(".")) for key in sorted(keys))
    return [line for key, at in pairs for line in differences(stored.get(key), given.get(key), at)]


def spec_to_json(spec: Spec) -> Any:
    if isinstance(spec, Mapping):
        return {"dict": {key: spec_to_json(part) for key, part in spec.items()}}
    if isinstance(spec, tuple | list):
        return {"tuple": [spec_to_json(part) for part in spec]}
    common = {"shape": list(spec.shape), "dtype": spec.dtype.name}
    if isinstance(spec, Discrete):
        return common | {"n": np.asarray(spec.n).tolist()}
    return common | {"low": _bound(spec.low), "high": _bound(spec.high)}


def spec_from_json(stored: Any) -> Spec:
    if "dict" in stored:
        return {key: spec_from_json(part) for key, part in stored["dict"].items()}
    if "tuple" in stored:
        return tuple(map(spec_from_json, stored["tuple"]))
    return Discrete(**stored) if "n" in stored else Box(**stored)


def named_leaves(tree: Any) -> dict[str, Any]:
    """A pytree's leaves by their dotted paths, under which they are stored."""
    return {key_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _bound(bound: np.ndarray) -> Any:
    values = np.unique(bound)
    return values.item() if values.size == 1 else bound.tolist()


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "env"]
        return {type(value).__name__: {name: _plain(getattr(value, name)) for name in names}}
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(part) for part in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    return value if isinstance(value, bool | int | float | str | None) else CUSTOM


def _digest(dataset: Any) -> str:
    """Tells datasets of one size apart, by rows spread evenly over them."""
    rows = dataset[np.linspace(0, len(dataset) - 1, _PROBED_ROWS).astype(np.int32)]
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(rows))
    return hashlib.sha256(data).hexdigest()[:16]
