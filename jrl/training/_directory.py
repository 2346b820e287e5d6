"""A run's folder: `settings.json`, `metrics.jsonl`, `policy.npz` and Orbax's `checkpoints/`."""

import contextlib
import importlib.metadata
import json
import math
from pathlib import Path
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils

import jrl
from jrl._extras import require
from jrl._files import publish
from jrl.collectors import Policy
from jrl.training._checkpoints import Checkpoints
from jrl.training._loops import RunState
from jrl.training._policy_file import POLICY_FILE, save_policy
from jrl.training._settings import differences

Row: TypeAlias = dict[str, float]

FORMAT_VERSION = 1
_PACKAGES = ("jax", "flax", "optax", "numpy", "gymnasium", "orbax-checkpoint")


class Directory:
    """Keeps a run. With several processes, all take part in checkpoints and the first writes."""

    def __init__(self, path: Path, settings: dict[str, Any], tensorboard: bool) -> None:
        self._path, self._settings = path.expanduser().absolute(), settings
        self._writes = jax.process_index() == 0
        writer = require("tensorboardX", "tensorboard").SummaryWriter if tensorboard else None
        self._claim()
        self._closing = contextlib.ExitStack()
        self._checkpoints = Checkpoints(self._path / "checkpoints")
        self._closing.callback(self._checkpoints.close)
        self._board = None
        if writer and self._writes:
            self._board = self._closing.enter_context(writer(str(self._path / "tensorboard")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def restore(self, fresh: RunState) -> tuple[RunState, list[Row]]:
        """The latest checkpoint and its metrics, if there is one. Later metrics are dropped."""
        state, stored = self._checkpoints.restore(fresh)
        history = [{k: math.nan if x is None else x for k, x in row.items()} for row in stored]
        self._write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in stored))
        return state, history

    def log(self, row: Row) -> None:
        if not self._writes:
            return
        with (self._path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(_without_nan(row)) + "\n")
        for name, value in row.items():
            if self._board and name != "step" and math.isfinite(value):
                self._board.add_scalar(name, value, row["step"])

    def save(self, state: RunState, history: list[Row], policy: Policy) -> None:
        # The policy goes first: a run whose last checkpoint is there has nothing left to write.
        if self._writes:
            save_policy(self._path / POLICY_FILE, policy, self._settings)
        self._checkpoints.save(int(history[-1]["step"]), state, [*map(_without_nan, history)])

    def agree(self, decision: bool) -> bool:
        """The first process's decision. Clocks differ, and all must save together."""
        if jax.process_count() == 1:
            return decision
        with jax.set_mesh(None):
            return bool(multihost_utils.broadcast_one_to_all(np.asarray(decision)))

    def _claim(self) -> None:
        file = self._path / "settings.json"
        if not file.exists():
            versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
            record = {"format_version": FORMAT_VERSION, "settings": self._settings}
            record["versions"] = {"jrl": jrl.__version__} | versions
            for name in ("checkpoints", "metrics.jsonl", POLICY_FILE):
                if self._writes and (self._path / name).exists():
                    raise FileExistsError(
                        f"{self._path} has {name} but no settings.json: not a run"
                    )
            self._write(file.name, json.dumps(record, indent=1))
            self.agree(True)  # The others wait until the folder is claimed.
            return
        self.agree(True)
        try:
            record = json.loads(file.read_text())
            version, stored = record["format_version"], record["settings"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged, or not that of a jrl run: {error!r}") from error
        if version != FORMAT_VERSION:
            raise ValueError(f"{file} has format {version}, from a newer jrl than this one")
        if changed := differences(stored, json.loads(json.dumps(self._settings))):
            raise ValueError(
                f"{self._path} holds a run with other settings: {'; '.join(changed)}. "
                "Use the same ones, or another directory."
            )

    def _write(self, name: str, text: str) -> None:
        if self._writes:
            with publish(self._path / name) as draft:
                draft.write_text(text)


def _without_nan(row: Row) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in row.items()}
