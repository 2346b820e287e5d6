"""The migration of a run's directory from format 1, whose checkpoints Orbax wrote."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import agents, envs, networks
from jrl._common.flat import Flat
from jrl.batch import Batch
from jrl.specs import Box, Discrete, Spec
from jrl.training._plan import Plan
from jrl.training._rounds.driver import restart_episodes
from jrl.training._rounds.loops import Offline, OffPolicy, transition_spec
from jrl.training._state import Run, RunState
from jrl.training._store.arrays import named_leaves
from jrl.training._store.as_json import spec_from_json, spec_to_json
from jrl.training._store.checkpoint import Checkpoint


def upgrade_settings(record: dict[str, Any]) -> dict[str, Any]:
    """A `settings.json` with what format 1 did not record."""
    if record["format_version"] != 1:
        return record
    if "dataset" in record["settings"]:
        record["settings"]["dataset"]["n_step"] = 1
    return record | {"began_in_format": 1}


def replan(plan: Plan, origin: dict[str, Any], stored: dict[str, Any] | None) -> Plan:
    """A run of format 1 keeps its networks, and its one-step returns on a dataset.

    Args:
        origin: The record of the run whose networks this one has: itself, or its `start`.
        stored: Its own record, if it resumes.
    """
    if origin.get("began_in_format") != 1:
        return plan
    seen, action_spec = plan.loop.specs.tree
    loop = dataclasses.replace(plan.loop, specs=Flat.of((observation_spec(seen), action_spec)))
    if isinstance(loop, Offline) and stored and "dataset" in stored["settings"]:
        span = loop.span._replace(n_step=stored["settings"]["dataset"]["n_step"])
        loop = dataclasses.replace(loop, span=span)
    return dataclasses.replace(plan, loop=loop)


def observation_spec(spec: Spec) -> Spec:
    """Its networks saw an image only in uint8 `[height, width, channels]` of at least 36 × 36."""

    def as_seen(leaf: Box | Discrete) -> Box | Discrete:
        frame = leaf.dtype == np.uint8 and len(leaf.shape) == 3 and min(leaf.shape[:2]) >= 36
        if frame or not networks.is_image(leaf):
            return leaf
        return networks.NotAnImage(leaf.shape, leaf.dtype, leaf.low, leaf.high)

    return jax.tree.map(as_seen, spec)


def origin_of(run: Run) -> dict[str, Any]:
    """For a run in memory, whose specs show it if they have been through `observation_spec`."""
    specs = getattr(run.policy, "specs", None)
    leaves = () if specs is None else specs.structure.static
    return {"began_in_format": 1} if any(isinstance(x, networks.NotAnImage) for x in leaves) else {}


def network_changes(record: dict[str, Any], agent: agents.Agent) -> list[str]:
    """It has no fingerprint of its networks. Their shapes show all settings but this one."""
    before = record["settings"]["options"]["activation"]
    changed = agent.networks is None and before != agent.activation
    return [f"'activation' was {before}"] if changed else []


def load(path: Path, settings: dict[str, Any]) -> Checkpoint | None:
    """Open a checkpoint and try each array, or give None if it is of a later format."""
    if not (path / "_CHECKPOINT_METADATA").exists():
        return None
    arrays = _open_arrays(path / "state")
    for array in arrays.values():
        np.asarray(array)
    rows = json.loads((path / "history" / "metadata").read_text())["rows"]
    record = {"format_version": 1, "rows": rows, "seconds": rows[-1]["seconds"], "sums": {}}
    record["rounds"] = int(np.asarray(arrays["rounds"]))
    record["buffer_size"] = int(np.asarray(arrays.get("buffer._ring.size", 0)))
    if "buffer._ring.size" in arrays:
        record["buffer"] = _buffer_layout(settings["settings"], arrays)
    return _Checkpoint(str(path), arrays, record)


def _open_arrays(folder: Path) -> dict[str, Any]:
    """With TensorStore itself, since Orbax takes a path with brackets for a pattern."""
    import tensorstore  # Slow to import, and only old runs need it.

    # Under such a path, Orbax never merged what the process wrote.
    parts = [*folder.glob("ocdbt.process_*")]
    base = {"driver": "file", "path": f"{parts[0] if len(parts) == 1 else folder}/"}
    stored = json.loads((folder / "_METADATA").read_text())["tree_metadata"].values()

    def opened(name: str) -> Any:
        store = {"driver": "ocdbt", "base": base, "path": name}
        spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
        return tensorstore.open(spec, read=True).result()

    return {name: opened(name) for name in (entry["key_metadata"][0]["key"] for entry in stored)}


def _buffer_layout(settings: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    specs = (spec_from_json(settings[name]) for name in ("observation_spec", "action_spec"))
    return {
        "transition": spec_to_json(transition_spec(next(specs), next(specs), {})),
        "capacity": arrays["buffer._store.columns.0"].shape[0],
        "num_envs": settings["num_envs"],
        "sampler": settings["options"]["sampler"],
        "frames": settings["options"]["frames"],
        "shards": 1,
    }


class _Checkpoint(Checkpoint):
    def arrays_for(self, state: agents.AgentState) -> dict[str, Any]:
        """Its optimisers saw each role's weights as a list, and so their states have numbers."""
        names = {}
        for role, weights in agents.trainable(state.nets).items():
            numbers = {weight: str(number) for number, weight in enumerate(weights)}
            pattern = re.compile(rf"(?<=\.)({'|'.join(map(re.escape, weights))})(?=\.|$)")
            prefix = f"agent.optimizer.{role}"
            for name in named_leaves(state.optimizer[role], prefix):
                if found := pattern.search(name, len(prefix)):
                    names[name[: found.start()] + numbers[found[0]] + name[found.end() :]] = name
        return {names.get(name, name): array for name, array in self.arrays.items()}

    def row_upgrade(self, plan: Plan, state: RunState) -> Callable[[Batch], Batch]:
        """Its buffer held transitions as the env's normalisers left them."""
        assert plan.env is not None
        return envs.Scaler.of(plan.env, state.collector).unscale

    def upgraded(self, plan: Plan, state: RunState) -> RunState:
        """Beside a buffer, its collector held a scaled observation too."""
        if not isinstance(plan.loop, OffPolicy) or plan.jax_env in (None, plan.source.env):
            return state
        assert plan.env is not None
        if any(isinstance(layer, envs.FrameStack) for layer in envs.adapters.layers(plan.env)):
            return restart_episodes(plan, state)  # Each frame had statistics of its own.
        step = {"observation": state.collector.observation, "reward": jnp.zeros(())}
        raw = self.row_upgrade(plan, state)(step | {"next": step})
        return state.replace(collector=state.collector._replace(observation=raw["observation"]))
