"""A run's folder: its settings, its metrics, its policies and its checkpoints."""

import contextlib
import json
import math
import shutil
import time
import tokenize
import warnings
import zipfile
from pathlib import Path
from typing import Any

import filelock
import jax

from jrl._common.extras import require
from jrl._common.files import publish
from jrl.collectors import Policy
from jrl.training import _mesh
from jrl.training._plan import Plan
from jrl.training._reports import Row
from jrl.training._state import RunState
from jrl.training._store import arrays, buffers, checkpoint, format_1, settings
from jrl.training._store.checkpoint import Checkpoint
from jrl.training._store.policy_file import (
    BEST_POLICY_FILE,
    POLICY_FILE,
    save_policy,
    step_of,
    stored_leaves,
)
from jrl.training._store.settings import SETTINGS_FILE

_CHECKPOINTS, _METRICS_FILE = "checkpoints", "metrics.jsonl"
_RESULTS = (POLICY_FILE, BEST_POLICY_FILE, _METRICS_FILE)
# What zipfile, NumPy, json and TensorStore raise for a file that is not as it was written.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError)
_DAMAGE += (zipfile.BadZipFile, tokenize.TokenError)  # type: ignore[assignment]


def latest_checkpoint(
    directory: Path, record: dict[str, Any], closing: contextlib.ExitStack
) -> Checkpoint | None:
    """The latest one that is whole, or None if there is none at all. `record` is the run's."""
    damaged = []
    for path in checkpoint.by_step(directory / _CHECKPOINTS):
        try:
            found = format_1.load(path, record) or checkpoint.load(path, closing)
        except _DAMAGE as error:
            damaged.append(f"{path} is damaged: {error!r}.")
            continue
        if found.record["format_version"] > checkpoint.FORMAT_VERSION:
            raise ValueError(f"{path} is from a newer jrl than this one")
        if damaged:
            warnings.warn(f"{' '.join(damaged)} Going on from step {path.name}.", stacklevel=2)
        found.record["rows"] = [*map(_with_nan, found.record["rows"])]
        return found
    if damaged:
        raise ValueError(f"{' '.join(damaged)} No checkpoint is whole.")
    return None


class Directory(contextlib.ExitStack):
    """Keeps a run, and keeps other runs out. Of several processes, the first writes."""

    def __init__(self, path: Path, record: dict[str, Any], plan: Plan, tensorboard: bool) -> None:
        super().__init__()
        self._path, self._plan, self._writes = path, plan, jax.process_index() == 0
        self._tensorboard = require("tensorboardX", "tensorboard") if tensorboard else None
        self._events: Any = None
        with contextlib.ExitStack() as stack:
            self._lock(stack)
            self._stored = self._claim(record)
            self.push(stack.pop_all())
        self._record = record
        if (
            record["evaluation"] is None
        ):  # The best policy stays, and so does what it was chosen by.
            probe = {"evaluation.env": self._stored["fingerprints"].get("evaluation.env", {})}
            self._record = record | {
                "evaluation": self._stored.get("evaluation"),
                "fingerprints": record["fingerprints"] | probe,
                "origins": self._stored.get("origins", {}) | record["origins"],
            }

    def latest(self, closing: contextlib.ExitStack) -> Checkpoint | None:
        """The checkpoint to go on from, or None if the run has yet to save one."""
        if found := latest_checkpoint(self._path, self._stored, closing):
            return found
        # A run that was killed before its first checkpoint has their folder, and only metrics.
        started = (self._path / _CHECKPOINTS).exists()
        for file in (self._path / name for name in _RESULTS):
            if (
                file.exists()
                and file.stat().st_size
                and not (started and file.name == _METRICS_FILE)
            ):
                raise FileExistsError(
                    f"{self._path} has {file.name} but no checkpoint, so training would start "
                    "again and overwrite it. Restore the checkpoints, or choose another directory."
                )
        return None

    def rewind(self, step: int, rows: list[Row], policies: tuple[Policy, Any] | None) -> None:
        """Bring all other files to the checkpoint from which the run goes on."""
        _mesh.wait_for_all()
        if self._writes:
            self._tidy_checkpoints(step)
            self._write(_METRICS_FILE, "".join(map(_line, rows)))
            if policies and self._stored["format_version"] > 1:
                self._save_policies(step, *policies)
            self._rewrite_events(rows)
        _mesh.wait_for_all()

    def log(self, row: Row) -> None:
        if self._writes:
            with (self._path / _METRICS_FILE).open("a") as file:
                file.write(_line(row))
            self._add_event(row)

    def save(
        self, step: int, state: RunState, policy: Policy, best: Any, record: dict[str, Any]
    ) -> None:
        """Add a checkpoint, and then the policies, which can be made again from it."""
        if self._record != self._stored:  # It may have more steps, or a newer format.
            self._write(SETTINGS_FILE, json.dumps(self._record, indent=1))
            self._stored = self._record
        record = record | {
            "rows": [*map(_without_nan, record["rows"])],
            "buffer": buffers.layout_of(self._plan, state.buffer),
            "buffer_size": 0 if state.buffer is None else int(state.buffer.size),
        }
        state = state.replace(buffer=state.buffer and state.buffer.as_pytree())
        named = arrays.pieces(state) | arrays.pieces(best and stored_leaves(best, "best.policy."))
        checkpoint.save(self._path / _CHECKPOINTS, step, named, record)
        if self._writes:
            self._save_policies(step, policy, best)
        if self._events:
            self._events.flush()
        _mesh.wait_for_all()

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

    def _claim(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record of the run as it was found, or this one if the run is new."""
        stored = settings.read(self._path)
        for name in (_CHECKPOINTS, *_RESULTS):
            if stored is None and (self._path / name).exists():
                raise FileExistsError(f"{self._path} has {name} but no {SETTINGS_FILE}: not a run")
        _mesh.wait_for_all()
        if stored is None:
            self._write(SETTINGS_FILE, json.dumps(record, indent=1))
            return record
        if changed := settings.conflicts(stored, record, self._plan):
            raise ValueError(
                f"{self._path} holds a run with other settings: {'; '.join(changed)}. "
                "Use the same ones: only 'steps' may change, and only grow. Or use another "
                "directory, with start= this one to keep what it has learned."
            )
        return stored

    def _tidy_checkpoints(self, step: int) -> None:
        """Clear unfinished saves away. Set damaged ones aside, with the results that they gave."""
        folder = self._path / _CHECKPOINTS
        folder.mkdir(exist_ok=True)
        for draft in folder.glob(".*.draft"):
            shutil.rmtree(draft)
        newest = folder / str(step_of(self._path / POLICY_FILE))
        if int(newest.name) > step and not newest.exists():
            kept = f"Its results are kept in {newest}.damaged"
            warnings.warn(f"{newest} is missing. {kept}. Going on from step {step}.", stacklevel=2)
            newest.mkdir()
        for path in checkpoint.by_step(folder):
            if int(path.name) > step:
                for file in filter(Path.exists, (self._path / name for name in _RESULTS)):
                    shutil.copy(file, path)
                aside = path.with_suffix(".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)

    def _save_policies(self, step: int, policy: Policy, best: Policy | None) -> None:
        save_policy(self._path / POLICY_FILE, policy, self._record, step)
        if best is None:
            (self._path / BEST_POLICY_FILE).unlink(missing_ok=True)
        else:
            save_policy(self._path / BEST_POLICY_FILE, best, self._record, step)

    def _rewrite_events(self, rows: list[Row]) -> None:
        """TensorBoard would show a step twice if a run that was killed had written it too."""
        if self._tensorboard is None:
            return
        for file in self._path.glob("tensorboard/events.out.tfevents.*"):
            file.unlink()
        self._events = self._tensorboard.FileWriter(str(self._path / "tensorboard"))
        self.callback(self._events.close)
        self._began = time.time() - (rows[-1]["seconds"] if rows else 0)
        for row in rows:
            self._add_event(row)

    def _add_event(self, row: Row) -> None:
        if self._tensorboard is None:
            return
        # `add_scalar` would replace brackets and the like, and so merge the names of metrics.
        values = [
            {"tag": name, "simple_value": value}
            for name, value in row.items()
            if name != "step" and math.isfinite(value)
        ]
        summary = self._tensorboard.summary.Summary(value=values)
        self._events.add_summary(summary, row["step"], self._began + row["seconds"])

    def _write(self, name: str, text: str) -> None:
        if self._writes:
            with publish(self._path / name) as draft:
                draft.write_text(text)


def _line(row: Row) -> str:
    return json.dumps(_without_nan(row)) + "\n"


def _without_nan(row: Row) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}


def _with_nan(row: dict[str, float | None]) -> Row:
    return {name: math.nan if value is None else value for name, value in row.items()}
