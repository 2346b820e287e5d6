"""Starting from an earlier run: one in memory, or the latest checkpoint in a directory."""

import abc
import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jrl._common.moments import RunningMoments
from jrl.agents import Agent, AgentState
from jrl.training import (
    _arrays,
    _buffers,
    _checkpoints,
    _fingerprints,
    _format_1,
    _kept,
    _restore,
    _settings,
)
from jrl.training._checkpoints import Checkpoint
from jrl.training._directory import CHECKPOINTS
from jrl.training._plan import Plan
from jrl.training._run import Run, RunState
from jrl.training._runner import restart_episodes


class Earlier(abc.ABC):
    """A run to start from.

    Attributes:
        arrays: Its state by name.
        rows: How many transitions its buffer holds.
        began_in_format_1: Whether its networks are built as they were for that format.
    """

    arrays: Mapping[str, Any]
    rows: int
    began_in_format_1: bool
    _record: dict[str, Any]

    @staticmethod
    def open(start: Any, closing: contextlib.ExitStack) -> "Earlier":
        if isinstance(start, Run):
            return _InMemory(start)
        if not isinstance(start, str | os.PathLike):
            raise TypeError(f"'start' is a {type(start).__name__}; expected a Run or its directory")
        path = Path(start).expanduser()
        record = _settings.read(path)
        found = record and _checkpoints.open_latest(path / CHECKPOINTS, closing)
        if not record or not found:
            raise FileNotFoundError(f"'start' is {path}, which holds no checkpoint of a run")
        return _OnDisk(found, record)

    def kept_settings(self, agent: Agent) -> dict[str, Any]:
        """The earlier defaults that it has kept."""
        return _kept.kept_by(self._record, agent)

    def digest(self) -> str:
        names = sorted(name for name in self.arrays if name.startswith("agent.nets"))
        return _fingerprints.digest(self.arrays[name] for name in names)

    def hand_on(self, plan: Plan, fresh: RunState) -> RunState:
        """Put what it learned into a new run's state, and leave the earlier run as it is."""
        arrays = self._arrays_for(fresh.agent)
        state = fresh.replace(agent=self._agent(plan, fresh.agent, arrays))
        state = _with_env_statistics(plan, state, arrays)
        if state.buffer is None or not self.rows:
            return state
        old, change = self._replay(plan, state)
        return state.replace(buffer=_buffers.refill(old, state.buffer, cut=True, change=change))

    def _agent(self, plan: Plan, fresh: AgentState, arrays: Mapping[str, Any]) -> AgentState:
        if any(name.startswith("agent.normalizer") for name in arrays) != bool(fresh.normalizer):
            raise ValueError("'normalize_observations' must be as it was in 'start'")
        learned = fresh.replace(optimizer={}, bounds=None)
        learned = _arrays.fill(arrays, "agent", learned, "'start'")
        if changed := self._network_changes(plan, learned):
            raise ValueError(
                f"'start' has other networks: {'; '.join(changed)}. Their settings and the "
                "action's bounds must be the same. On a dataset, pass action_spec=env.action_spec."
            )
        optimizer = dict(fresh.optimizer)
        for role, first in fresh.optimizer.items():
            prefix = f"agent.optimizer.{role}"
            stored = {name for name in arrays if name.startswith(f"{prefix}.")}
            if stored == _arrays.named_leaves(first, prefix).keys():
                optimizer[role] = _arrays.fill(arrays, prefix, first, "'start'")
            else:
                message = f"'start' had another optimiser for '{role}', so this one begins anew"
                warnings.warn(message, stacklevel=2)
        return learned.replace(optimizer=optimizer, bounds=fresh.bounds)

    def _arrays_for(self, state: AgentState) -> Mapping[str, Any]:
        """`arrays` under the names that this state's leaves have."""
        return self.arrays

    @abc.abstractmethod
    def _replay(self, plan: Plan, state: RunState) -> tuple[Any, Any]:
        """Its buffer, and what must be done to the rows on their way into another, or None."""

    @abc.abstractmethod
    def _network_changes(self, plan: Plan, state: AgentState) -> list[str]:
        """Say in what its networks differ from these."""


class _InMemory(Earlier):
    def __init__(self, run: Run) -> None:
        self._state = state = run.state
        self._record = {"kept_settings": run.kept_settings}
        leaves = _arrays.named_leaves(state.replace(buffer=None))
        self.arrays = {name: _arrays.bits_of(leaf) for name, leaf in leaves.items()}
        self.rows = 0 if state.buffer is None else int(state.buffer.size)
        self.began_in_format_1 = _format_1.is_marked(getattr(run.policy, "specs", None))

    def _replay(self, plan: Plan, state: RunState) -> tuple[Any, Any]:
        return self._state.buffer, None

    def _network_changes(self, plan: Plan, state: AgentState) -> list[str]:
        theirs, ours = (
            _fingerprints.of_networks(agent.nets, *plan.loop.specs.tree)
            for agent in (self._state.agent, state)
        )
        return _fingerprints.differences(theirs, ours, "agent")


class _OnDisk(Earlier):
    def __init__(self, found: Checkpoint, record: dict[str, Any]) -> None:
        self._found, self._record, self.arrays = found, record, found.arrays
        self.rows = found.record.get("buffer_size", int(self.arrays.get("buffer._ring.size", 0)))
        self.began_in_format_1 = record["began_in_format"] == 1

    def _arrays_for(self, state: AgentState) -> Mapping[str, Any]:
        return _restore.arrays_of(self._found, state)

    def _replay(self, plan: Plan, state: RunState) -> tuple[Any, Any]:
        buffer = _restore.stored_buffer(self._found, self._record["settings"], plan)
        return buffer, _restore.buffer_change(self._found, plan, state)

    def _network_changes(self, plan: Plan, state: AgentState) -> list[str]:
        if theirs := self._record["fingerprints"].get("networks"):
            ours = _fingerprints.of_networks(state.nets, *plan.loop.specs.tree)
            return _fingerprints.differences(theirs, ours, "agent")
        before = self._record["settings"]["options"]["activation"]  # Format 1 has only settings.
        changed = plan.agent.networks is None and before != plan.agent.activation
        return [f"'activation' was {before}"] if changed else []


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
        _arrays.fill(arrays, next(stored), node, "'start'", _restore.NEWER)
        if is_moments(node)
        else node
        for node in nodes
    ]
    return restart_episodes(plan, state.replace(collector=jax.tree.unflatten(structure, nodes)))


def _in_tree_order(names: list[str]) -> list[str]:
    return sorted(
        names,
        key=lambda name: [part.zfill(9) if part.isdecimal() else part for part in name.split(".")],
    )
