"""A run's `settings.json`: what must be equal for the run to go on, and how it is compared."""

import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jrl
from jrl import envs
from jrl.training import _buffers, _fingerprints, _kept
from jrl.training._json import CUSTOM, plain, spec_to_json
from jrl.training._loops import Offline, OffPolicy
from jrl.training._plan import Plan
from jrl.training._run import RunState

SETTINGS_FILE = "settings.json"
FORMAT_VERSION = 2
_PACKAGES = ("jax", "flax", "optax", "numpy", "gymnasium")
_PROBED_ROWS = 64


def read(directory: Path) -> dict[str, Any] | None:
    """The record in a directory, or None if it has none."""
    file = directory / SETTINGS_FILE
    if not file.exists():
        return None
    try:
        record = json.loads(file.read_text())
        version, _ = record["format_version"], record["settings"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged, or not that of a jrl run: {error!r}") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{file} has format {version}, from a newer jrl than this one")
    return {"began_in_format": version, "fingerprints": {}} | record


def describe(
    plan: Plan, state: RunState, steps: int, seed: int, prior_data: Any, start: str | None
) -> dict[str, Any]:
    """The record of a new run. `start` is the digest of the weights that it starts from."""
    agent, source, loop = plan.agent, plan.source, plan.loop
    options = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    options |= {name: CUSTOM for name in ("networks", "optimizer") if options[name] is not None}
    if state.buffer is not None:
        options["frames"] = _buffers.frames_of(state.buffer, agent)
    settings = {
        "agent": type(agent).__name__,
        "options": plain(options),
        "steps": int(steps),
        "seed": int(seed),
        "observation_spec": spec_to_json(source.observation_spec),
        "action_spec": spec_to_json(source.action_spec),
    }
    fingerprints: dict[str, Any] = {
        "networks": _fingerprints.of_networks(state.agent.nets, *loop.specs.tree),
        "optimizer": _fingerprints.of_optimizers(agent, state.agent.nets),
        "start": start,
    }
    if source.env is not None:
        settings |= plain(envs.describe(source.env))
    if source.has_dataset and isinstance(loop, Offline):
        settings["dataset"] = _of_dataset(source.data) | {"n_step": loop.span.n_step}
        fingerprints["dataset"] = _fingerprints.of_dataset(source.data)
    if isinstance(loop, OffPolicy) and loop.prior_rows:
        fraction = loop.prior_rows / agent.batch_size
        settings["prior_data"] = _of_dataset(prior_data) | {"fraction": fraction}
        fingerprints["prior_data"] = _fingerprints.of_dataset(prior_data)
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    record = {"format_version": FORMAT_VERSION, "settings": settings, "fingerprints": fingerprints}
    record["kept_settings"] = plan.kept
    return json.loads(json.dumps(record | {"versions": {"jrl": jrl.__version__} | versions}))


def conflicts(stored: dict[str, Any], given: dict[str, Any], agent: Any) -> list[str]:
    """Say in what the record of a call differs from that of the run that it would go on with."""
    old, new = dict(stored["settings"]), dict(given["settings"])
    # An option that is newer than the run was at its default, unless that has changed.
    defaults = {field.name: plain(field.default) for field in dataclasses.fields(agent)}
    old["options"] = defaults | _kept.kept_by(stored, agent) | old["options"]
    if old["steps"] < new["steps"]:
        old["steps"] = new["steps"]
    if None in (old.get("env"), new.get("env")):  # Only an env that was built from an id has one.
        old, new = ({**side, "env": None, "env_keywords": None} for side in (old, new))
    if stored["format_version"] == 1:
        old["env_keywords"] = new.get("env_keywords")
        if "dataset" in old:
            old["dataset"] = old["dataset"] | {"n_step": 1}
    found = _differences(old, new, "")
    ours, theirs = given["fingerprints"], stored["fingerprints"]
    if theirs.get("start") != ours["start"]:
        found.append("'start' is not the run that it started from")
    if found:
        return found
    for name in ("networks", "optimizer"):
        label = "learning_rate" if name == "optimizer" and agent.optimizer is None else name
        found += _fingerprints.differences(theirs.get(name, {}), ours[name], label)
    names = [name for name in ("dataset", "prior_data") if name in theirs]
    return found + [f"'{name}' holds other rows" for name in names if theirs[name] != ours[name]]


def _differences(stored: Any, given: Any, name: str) -> list[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        pairs = ((key, f"{name}.{key}".lstrip(".")) for key in sorted(stored.keys() | given.keys()))
        return [line for k, at in pairs for line in _differences(stored.get(k), given.get(k), at)]
    if name.endswith((".low", ".high")) and "_spec" in name and None not in (stored, given):
        # A bound that float32 cannot hold may have been rounded the other way.
        same = np.shape(stored) == np.shape(given) and np.allclose(stored, given, 1e-6, 0)
    else:
        same = json.dumps(stored) == json.dumps(given) or stored == given
    return [] if same else [f"'{name}' was {stored} and is {given}"]


def _of_dataset(dataset: Any) -> dict[str, Any]:
    rows = dataset[np.linspace(0, len(dataset) - 1, _PROBED_ROWS).astype(np.int32)]
    # As the device would hold them.
    leaves = [np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in jax.tree.leaves(rows)]
    return {"size": len(dataset), "digest": _fingerprints.digest(leaves)}
