"""A run's `settings.json`: what must be equal for the run to go on, and how it is compared."""

import dataclasses
import importlib.metadata
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jrl
from jrl import envs
from jrl._common.device_memory import default_device
from jrl.envs.adapters import checksum_of, origin_of, probe_wrappers, without_times
from jrl.training._plan import Plan
from jrl.training._reports import Evaluation
from jrl.training._rounds.loops import Offline, OffPolicy
from jrl.training._state import RunState
from jrl.training._store import buffers, changed_defaults, fingerprints, format_1, older_envs
from jrl.training._store.as_json import CUSTOM, plain, spec_to_json

SETTINGS_FILE = "settings.json"
FORMAT_VERSION = 3
_PACKAGES = ("jax", "flax", "optax", "numpy", "gymnasium")
_PROBED_ROWS = 64
# How `envs.describe` ends the name of a function.
_CODE = re.compile(r" \(Python (\d+\.\d+): \w+\)")


def load_settings(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """The `settings.json` of a run's directory, with what an older jrl did not record filled in.

    Under `"settings"` it has `agent`, that agent's `options`, `env`, `steps`, `seed` and the specs.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is damaged, or from a newer jrl.
    """
    file = Path(directory).expanduser() / SETTINGS_FILE
    try:
        record = json.loads(file.read_bytes())
        version, settings = record["format_version"], record["settings"]
        if version in range(1, FORMAT_VERSION + 1):
            options = changed_defaults.completed(settings.get("agent"), settings.get("options", {}))
            settings["options"] = options
            return {"fingerprints": {}, "replay": "device"} | format_1.upgrade_settings(record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged, or not that of a jrl run: {error!r}") from error
    raise ValueError(f"{file} has format {version!r}, from a newer jrl than this one")


def read(directory: Path) -> dict[str, Any] | None:
    """The record in a directory, or None if it has none."""
    return load_settings(directory) if (directory / SETTINGS_FILE).exists() else None


def describe(
    plan: Plan,
    state: RunState,
    steps: int,
    seed: int,
    prior_data: Any,
    evaluation: Evaluation | None,
    stored: dict[str, Any] | None,
) -> dict[str, Any]:
    """The record of a call. A field that must stay equal for a run to go on is added here."""
    earlier = stored["fingerprints"] if stored else {}
    agent, source, loop = plan.agent, plan.source, plan.loop
    options = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    options |= {name: CUSTOM for name in ("networks", "optimizer") if options[name] is not None}
    if state.buffer is not None:
        options["frames"] = buffers.frames_of(state.buffer, agent)
    settings = {
        "agent": type(agent).__name__,
        "options": plain(options),
        "steps": int(steps),
        "seed": int(seed),
        "observation_spec": spec_to_json(source.observation_spec),
        "action_spec": spec_to_json(source.action_spec),
    }
    is_built_in = changed_defaults.built_in_class(agent) is type(agent)
    probes: dict[str, Any] = {
        "networks": fingerprints.of_networks(state.agent.nets, *loop.specs.tree),
        "optimizer": fingerprints.of_optimizers(agent, state.agent.nets),
        "loss": {} if is_built_in else fingerprints.of_loss(plan, state),
        "class": {} if is_built_in else fingerprints.of_class(agent),
        "env": _probe(source.env, earlier.get("env")),
        "evaluation.env": _probe(evaluation and evaluation.env, earlier.get("evaluation.env")),
    }
    if source.env is not None:
        settings |= plain(envs.describe(source.env))
    if source.has_dataset and isinstance(loop, Offline):
        settings["dataset"] = _of_dataset(source.data) | {"n_step": loop.span.n_step}
        probes["dataset"] = fingerprints.of_dataset(source.data)
    if isinstance(loop, OffPolicy) and loop.prior_rows:
        fraction = loop.prior_rows / agent.batch_size
        settings["prior_data"] = _of_dataset(prior_data) | {"fraction": fraction}
        probes["prior_data"] = fingerprints.of_dataset(prior_data)
    record = {"format_version": FORMAT_VERSION, "settings": settings, "fingerprints": probes}
    # What decides an evaluation's score. When it runs, and where the run stops, may change.
    record["evaluation"] = evaluation and {
        **plain(envs.describe(evaluation.env)),
        "episodes": int(evaluation.episodes),
    }
    used = {"env": source.env, "evaluation": evaluation.env if evaluation else None}
    record["origins"] = {name: origin_of(env) for name, env in used.items() if env is not None}
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    record["versions"] = {"jrl": jrl.__version__} | versions
    record |= {"device": default_device().device_kind, "replay": plan.replay}
    return json.loads(json.dumps(record))


def with_origin(
    record: dict[str, Any], origin: dict[str, Any] | None, kept: Iterable[str], start: Any
) -> dict[str, Any]:
    """Add the format and the defaults that the run began with, and a digest of its `start`."""
    began = (origin or {}).get("began_in_format", FORMAT_VERSION)
    probes = record["fingerprints"] | {"start": start}
    return (
        record
        | changed_defaults.to_record(kept)
        | {"began_in_format": began, "fingerprints": probes}
    )


def conflicts(stored: dict[str, Any], given: dict[str, Any], plan: Plan) -> list[str]:
    """Say in what the record of a call differs from that of the run that it would go on with."""
    agent, old, new = plan.agent, dict(stored["settings"]), given["settings"]
    theirs, ours = stored["fingerprints"], given["fingerprints"]
    # An option that is newer than the run was at its default, unless that has changed.
    defaults = {field.name: plain(field.default) for field in dataclasses.fields(agent)}
    old["options"] = defaults | changed_defaults.kept_by(stored, agent) | old["options"]
    ignored = agent.ignored_settings(plan.source.action_spec, plan.env is not None)
    old["options"] |= {k: defaults[k] for k in ignored if new["options"][k] == defaults[k]}
    if plan.env is None and "n_step" in new["options"]:  # `dataset.n_step` has the one in effect.
        old["options"]["n_step"] = new["options"]["n_step"]
    old["steps"] = max(old["steps"], new["steps"])
    old = older_envs.completed(old, theirs, given)
    found = _differences(old, new, "")
    if stored.get("evaluation") and given["evaluation"]:
        found += _differences(stored["evaluation"], given["evaluation"], "evaluation")
    if theirs.get("start") != ours["start"]:
        found.append("'start' is not the run that it started from")
    if found:
        return found
    probes = {
        "networks": "networks",
        "optimizer": "optimizer" if agent.optimizer else "learning_rate",
    }
    # These draw random numbers and run jrl's own code, so other software may change them.
    if all(stored.get(name) == given[name] for name in ("versions", "device")):
        probes |= {name: name for name in ("loss", "env", "evaluation.env")}
    for name, label in probes.items():
        found += fingerprints.differences(theirs.get(name, {}), ours[name], label)
    found += fingerprints.edited_members(theirs.get("class", {}), ours["class"])
    names = [name for name in ("dataset", "prior_data") if name in theirs]
    return found + [f"'{name}' holds other rows" for name in names if theirs[name] != ours[name]]


def _probe(env: Any, earlier: dict[str, Any] | None) -> dict[str, Any]:
    return {} if env is None else probe_wrappers(env) | checksum_of(env, earlier)


def _differences(stored: Any, given: Any, name: str) -> list[str]:
    if isinstance(stored, dict) and isinstance(given, dict):
        pairs = ((key, f"{name}.{key}".lstrip(".")) for key in sorted(stored.keys() | given.keys()))
        return [line for k, at in pairs for line in _differences(stored.get(k), given.get(k), at)]
    if name.endswith(".keys") and "_spec" in name and stored is None:  # Older runs lack them.
        return []
    if name.endswith((".low", ".high")) and "_spec" in name and None not in (stored, given):
        # A bound that float32 cannot hold may have been rounded the other way.
        same = np.shape(stored) == np.shape(given) and np.allclose(stored, given, 1e-6, 0)
    else:
        pair = without_times((stored, given)) if "env_keywords" in name else (stored, given)
        old, new = map(json.dumps, pair)
        if set(_CODE.findall(old)) != set(_CODE.findall(new)):  # Another Python, or an older run.
            old, new = _CODE.sub("", old), _CODE.sub("", new)
        same = old == new or stored == given
    return [] if same else [f"'{name}' was {stored} and is {given}"]


def _of_dataset(dataset: Any) -> dict[str, Any]:
    rows = dataset[np.linspace(0, len(dataset) - 1, _PROBED_ROWS).astype(np.int32)]
    # As the device would hold them.
    leaves = [np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) for x in jax.tree.leaves(rows)]
    return {"size": len(dataset), "digest": fingerprints.digest(leaves)}
