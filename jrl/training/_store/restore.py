"""A state from a stored one: to resume a run, or to start another from it."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jrl._common.moments import RunningMoments
from jrl.agents import AgentState
from jrl.envs.adapters import normalized_inside
from jrl.training._plan import Plan
from jrl.training._rounds.driver import restart_episodes
from jrl.training._state import Run, RunState
from jrl.training._store import buffers, changed_defaults, fingerprints, format_1, settings
from jrl.training._store.arrays import bits_of, fill, named_leaves
from jrl.training._store.as_json import spec_from_json
from jrl.training._store.checkpoint import Checkpoint
from jrl.training._store.directory import latest_checkpoint

# Leaves that older checkpoints lack: the rounding errors of running moments and of returns.
_OPTIONAL = (".mean_error", ".variance_error", ".count_error", ".return_error")


def env_as_it_began(env: Any, stored: dict[str, Any]) -> Any:
    """In an older run, a Gymnasium wrapper or a TorchRL transform kept its statistics to itself."""
    old = stored["settings"]
    if old.get("env") is not None and "normalized_inside" not in old.get("env_keywords", ()):
        return env
    return normalized_inside(env, spec_from_json(old["observation_spec"]))


def resume(plan: Plan, fresh: RunState, found: Checkpoint) -> RunState:
    """The checkpoint's state, in place of `fresh`. Its buffer grows if the run has."""
    arrays, buffer = _with_new_names(found.arrays_for(fresh.agent), fresh), fresh.buffer
    state = fill(arrays, "", fresh.replace(buffer=None), found.name, _OPTIONAL)
    # A simulator's state cannot be saved, so its open episodes end here and new ones begin.
    restart = plan.on_host_env and found.record["rounds"] < plan.rounds
    if buffer is not None:
        change = found.row_upgrade(plan, state)
        if change is None and found.record["buffer"] == buffers.layout_of(plan, buffer):
            buffer = buffers.filled(buffer, found)
            buffer = buffer.truncate() if restart else buffer
        else:
            old = buffers.load(found, plan)
            buffer = buffers.refill(old, buffer, cut=restart, change=change)
    state = found.upgraded(plan, state).replace(buffer=buffer)
    return restart_episodes(plan, state) if restart else state


def _with_new_names(arrays: dict[str, Any], state: RunState) -> dict[str, Any]:
    """Older checkpoints call `total` and `length` 0 and 1, and hold the carry in `observation`."""
    names: dict[str, str] = {}
    for name in named_leaves(state.replace(agent=None, buffer=None)):
        if (owner := name.removesuffix("return_error")) != name:
            names |= {f"{owner}0": f"{owner}total", f"{owner}1": f"{owner}length"}
    has_carry = state.collector is not None and state.collector.carry is not None
    if has_carry and not any(name.startswith("collector.carry") for name in arrays):
        names |= {f"collector.observation.{x}": f"collector.{x}" for x in ("observation", "carry")}
    if not names:
        return arrays
    pattern = re.compile(f"^({'|'.join(map(re.escape, names))})(?=[.[]|$)")
    return {pattern.sub(lambda found: names[found[1]], name): x for name, x in arrays.items()}


@dataclasses.dataclass(frozen=True)
class Earlier:
    """A run to start from.

    Attributes:
        record: Its `settings.json`, or as much of that as a run in memory knows.
        state: Its state, if it is in memory.
    """

    checkpoint: Checkpoint
    record: dict[str, Any]
    state: RunState | None = None

    @classmethod
    def open(cls, start: Any, own_directory: Path | None, closing: contextlib.ExitStack) -> Self:
        if isinstance(start, Run):
            state = start.state
            arrays = {k: bits_of(x) for k, x in named_leaves(state.replace(buffer=None)).items()}
            size = 0 if state.buffer is None else int(state.buffer.size)
            known = changed_defaults.to_record(start.kept_settings) | format_1.origin_of(start)
            return cls(Checkpoint("'start'", arrays, {"buffer_size": size}), known, state)
        if not isinstance(start, str | os.PathLike):
            raise TypeError(f"'start' is a {type(start).__name__}; expected a Run or its directory")
        path = Path(start).expanduser()
        if own_directory and own_directory.resolve() == path.resolve():
            raise ValueError("'start' is the run's own directory. To go on there, leave it out.")
        record = settings.read(path)
        if not record or not (found := latest_checkpoint(path, record, closing)):
            raise FileNotFoundError(f"'start' is {path}, which holds no checkpoint of a run")
        return cls(found, record)

    @property
    def rows(self) -> int:
        """How many transitions its buffer holds."""
        return self.checkpoint.record["buffer_size"]

    def digest(self) -> str:
        arrays = self.checkpoint.arrays
        return fingerprints.digest(arrays[k] for k in sorted(arrays) if k.startswith("agent.nets"))

    def hand_on(self, plan: Plan, fresh: RunState) -> RunState:
        """Put what it learned into a new run's state, and leave the earlier run as it is."""
        arrays = self.checkpoint.arrays_for(fresh.agent)
        state = fresh.replace(agent=self._agent(plan, fresh.agent, arrays))
        state = _with_env_statistics(plan, state, arrays)
        if state.buffer is None or not self.rows:
            return state
        old = self.state.buffer if self.state else buffers.load(self.checkpoint, plan)
        change = self.checkpoint.row_upgrade(plan, state)
        return state.replace(buffer=buffers.refill(old, state.buffer, cut=True, change=change))

    def _agent(self, plan: Plan, fresh: AgentState, arrays: Mapping[str, Any]) -> AgentState:
        if any(name.startswith("agent.normalizer") for name in arrays) != bool(fresh.normalizer):
            raise ValueError("'normalize_observations' must be as it was in 'start'")
        arrays = {"agent.reward_unit": 1.0, **arrays}  # Values of unscaled rewards stay so.
        if fresh.reward_unit is None and 0 < np.asarray(arrays["agent.reward_unit"]) < 1:
            raise ValueError(
                "'start' has learned from scaled rewards: set scale_small_rewards=True"
            )
        learned = fill(arrays, "agent", fresh.replace(optimizer={}, bounds=None), "'start'")
        changed = self._network_changes(plan, learned)
        if plan.agent.tied_to_bounds:
            old = [np.asarray(arrays.get(f"agent.bounds.{i}")).tolist() for i in (0, 1)]
            if old != (new := [np.asarray(x).tolist() for x in fresh.bounds]):
                changed.append(f"the action's low and high were {old}, and are {new}")
        if changed:
            raise ValueError(
                f"'start' has other networks: {'; '.join(changed)}. Their settings and the "
                "action's bounds must be the same. On a dataset, pass action_spec=env.action_spec."
            )
        optimizer = dict(fresh.optimizer)
        for role, first in fresh.optimizer.items():
            prefix = f"agent.optimizer.{role}"
            stored = {name for name in arrays if name.startswith(f"{prefix}.")}
            if stored == named_leaves(first, prefix).keys():
                optimizer[role] = fill(arrays, prefix, first, "'start'")
            else:
                message = f"'start' had another optimiser for '{role}', so this one begins anew"
                warnings.warn(message, stacklevel=2)
        return learned.replace(optimizer=optimizer, bounds=fresh.bounds)

    def _network_changes(self, plan: Plan, state: AgentState) -> list[str]:
        specs = plan.loop.specs.tree
        if self.state:
            theirs = fingerprints.of_networks(self.state.agent.nets, *specs)
        elif (theirs := self.record["fingerprints"].get("networks")) is None:
            return format_1.network_changes(self.record, plan.agent)
        ours = fingerprints.of_networks(state.nets, *specs)
        return fingerprints.differences(theirs, ours, "agent")


def _with_env_statistics(plan: Plan, state: RunState, arrays: Mapping[str, Any]) -> RunState:
    """Hand the env's normalisers on in their order, whatever transforms lie between them."""

    def is_moments(node: Any) -> bool:
        return isinstance(node, RunningMoments)

    counts = [name for name in arrays if name.startswith("collector.") and name.endswith(".count")]
    prefixes = [name.removesuffix(".count") for name in counts]
    prefixes = _in_tree_order([name for name in prefixes if f"{name}.variance" in arrays])
    nodes, structure = jax.tree.flatten(state.collector, is_moments)
    if len(prefixes) != sum(map(is_moments, nodes)):
        raise ValueError(
            "the env must have the NormalizeObservation and NormalizeReward that 'start' had, and "
            "no others. Between data and an env, use the agent's normalize_observations=True."
        )
    if not prefixes:
        return state
    stored = iter(prefixes)
    nodes = [
        fill(arrays, next(stored), x, "'start'", _OPTIONAL) if is_moments(x) else x for x in nodes
    ]
    return restart_episodes(plan, state.replace(collector=jax.tree.unflatten(structure, nodes)))


def _in_tree_order(names: list[str]) -> list[str]:
    return sorted(
        names,
        key=lambda name: [part.zfill(9) if part.isdecimal() else part for part in name.split(".")],
    )
