"""A run's folder: its settings, its metrics, its policies and its checkpoints."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any, Self, TypeAlias

import filelock
import jax

from jrl._common.extras import require
from jrl._common.files import publish
from jrl.collectors import Policy
from jrl.training import _arrays, _checkpoints, _mesh, _settings
from jrl.training._checkpoints import Checkpoint
from jrl.training._run import RunState
from jrl.training._store.policy_file import BEST_POLICY_FILE, POLICY_FILE, save_policy

Row: TypeAlias = dict[str, float]

CHECKPOINTS = "checkpoints"
_METRICS_FILE = "metrics.jsonl"


class Directory:
    """Keeps a run, and keeps other runs out. Of several processes, the first writes.

    Attributes:
        stored: The record of the run as it was found, or as it is if it is new.
    """

    def __init__(self, path: Path, record: dict[str, Any], agent: Any, tensorboard: bool) -> None:
        self._path, self._writes = path, jax.process_index() == 0
        writer = require("tensorboardX", "tensorboard").SummaryWriter if tensorboard else None
        with contextlib.ExitStack() as stack:
            self._lock(stack)
            self.stored = self._claim(record, agent)
            self._record = record
            self._board = None
            if writer and self._writes:
                self._board = stack.enter_context(writer(str(path / "tensorboard")))
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def latest(self, closing: contextlib.ExitStack) -> Checkpoint | None:
        return _checkpoints.open_latest(self._path / CHECKPOINTS, closing)

    def rewind(self, step: int, history: list[Row]) -> None:
        """Drop all that was written after the checkpoint from which the run goes on."""
        _mesh.wait_for_all()
        if self._writes:
            _checkpoints.tidy(self._path / CHECKPOINTS, step)
        self._write(_METRICS_FILE, "".join(json.dumps(without_nan(row)) + "\n" for row in history))
        _mesh.wait_for_all()

    def log(self, row: Row) -> None:
        if not self._writes:
            return
        with (self._path / _METRICS_FILE).open("a") as file:
            file.write(json.dumps(without_nan(row)) + "\n")
        for name, value in row.items():
            if self._board and name != "step" and math.isfinite(value):
                self._board.add_scalar(name, value, row["step"])

    def save_policies(self, policy: Policy, best: Policy | None) -> None:
        if not self._writes:
            return
        save_policy(self._path / POLICY_FILE, policy, self._record)
        if best is None:
            (self._path / BEST_POLICY_FILE).unlink(missing_ok=True)
        else:
            save_policy(self._path / BEST_POLICY_FILE, best, self._record)

    def save(self, step: int, state: RunState, best: Policy | None, record: dict[str, Any]) -> None:
        """Add a checkpoint. The settings go first: they may have more steps, or a newer format."""
        if self._record != self.stored:
            self._write(_settings.SETTINGS_FILE, json.dumps(self._record, indent=1))
            self.stored = self._record
        arrays = _arrays.pieces(state) | _arrays.pieces({"best": best})
        _checkpoints.save(self._path / CHECKPOINTS, step, arrays, record)

    def _lock(self, stack: contextlib.ExitStack) -> None:
        taken = False
        if self._writes:
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(self._path / ".lock", blocking=False))
            except filelock.Timeout:
                taken = True
        if _mesh.greatest(taken)[0]:
            raise RuntimeError(f"{self._path} is in use by a run that is still going")

    def _claim(self, record: dict[str, Any], agent: Any) -> dict[str, Any]:
        stored = _settings.read(self._path)
        if stored is None:
            for name in (CHECKPOINTS, _METRICS_FILE, POLICY_FILE, BEST_POLICY_FILE):
                if (self._path / name).exists():
                    raise FileExistsError(
                        f"{self._path} has {name} but no {_settings.SETTINGS_FILE}: not a run"
                    )
        _mesh.wait_for_all()
        if stored is None:
            self._write(_settings.SETTINGS_FILE, json.dumps(record, indent=1))
            return record
        if changed := _settings.conflicts(stored, record, agent):
            raise ValueError(
                f"{self._path} holds a run with other settings: {'; '.join(changed)}. "
                "Use the same ones, or another directory. Only 'steps' may change, and only grow."
            )
        return stored

    def _write(self, name: str, text: str) -> None:
        if self._writes:
            with publish(self._path / name) as draft:
                draft.write_text(text)


def without_nan(row: Row) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


def with_nan(row: dict[str, float | None]) -> Row:
    return {name: math.nan if value is None else value for name, value in row.items()}
