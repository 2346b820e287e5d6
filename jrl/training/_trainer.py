"""What happens between a run's rounds: reports, evaluations, hooks and saves."""

import contextlib
import dataclasses
import enum
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.flat import Flat
from jrl.collectors import Policy
from jrl.training import _arrays, _evaluation, _mesh, _restore
from jrl.training._directory import Directory, Row, with_nan, without_nan
from jrl.training._earlier import Earlier
from jrl.training._evaluation import Evaluation
from jrl.training._plan import Plan
from jrl.training._policy import final_policy
from jrl.training._progress import Progress
from jrl.training._run import Run, RunState
from jrl.training._runner import Runner
from jrl.training._validation import Validation

# A call takes about this long, so that signals and saves need not wait for a report.
_CALL_SECONDS = 0.5
_LEAST_SECONDS_BETWEEN_REPORTS_TO_SAVE = 1.0


class _Stop(enum.Enum):
    STOP = "STOP"


STOP = _Stop.STOP
"""What an `on_report` hook returns to end the run, with everything saved."""


@dataclasses.dataclass(frozen=True)
class Reporting:
    """`train`'s arguments on what to do along the way. `every` counts rounds."""

    every: int
    evaluation: Evaluation | None
    seed: int
    on_report: Callable[[Row, Run], Any] | None
    callback: Callable[[Row], object] | None
    checkpoint_seconds: float
    progress: bool
    validation: Validation | None


class Trainer:
    """Takes a run to its end, from its directory's latest checkpoint if there is one."""

    def __init__(self, plan: Plan, reporting: Reporting, folder: Directory | None) -> None:
        self._plan, self._reporting, self._folder = plan, reporting, folder
        self._history: list[Row] = []
        self._best: Policy | None = None
        self._best_return: float | None = None
        self._earlier_seconds = 0.0

    def begin(self, fresh: RunState, earlier: Earlier | None, device: Any) -> None:
        plan, folder = self._plan, self._folder
        with contextlib.ExitStack() as closing:
            found = None if folder is None else folder.latest(closing)
            if folder is None or found is None:
                state = fresh if earlier is None else earlier.hand_on(plan, fresh)
                self._runner = Runner(plan, state, 0, {}, device)
            else:
                record = found.record
                state = _restore.resume(plan, fresh, found, folder.stored["settings"])
                self._runner = Runner(plan, state, record["rounds"], record["sums"], device)
                self._history = [*map(with_nan, record["rows"])]
                self._earlier_seconds, self._best_return = record["seconds"], record["best_return"]
                if self._best_return is not None:
                    like = _copy(final_policy(plan, state))
                    self._best = _arrays.fill(found.arrays, "best", like, str(found.path))
                if record["format_version"] > 1:
                    folder.save_policies(final_policy(plan, state), self._best)
        if folder is not None:
            folder.rewind(self._runner.step, self._history)

    def run(self, signals: list[int]) -> Run:
        """Go on until the end, a stop, or a signal in `signals`."""
        plan, runner, reporting = self._plan, self._runner, self._reporting
        self._began = time.monotonic() - self._earlier_seconds
        stop = self._reached_target()
        count, idling, saved_at, unsaved_work = 1, None, time.monotonic(), 0.0
        total = plan.rounds * plan.loop.steps_per_round
        with contextlib.closing(runner), Progress(reporting.progress, runner.step, total) as bar:
            while runner.done < plan.rounds and not stop:
                # The first call of the warm-up, and after it, is one round. It may be compiling.
                first, idling, before = runner.idling != idling, runner.idling, runner.done
                end, started = self._next_report(), time.monotonic()
                runner.advance(1 if first else min(count, end - before))
                now = time.monotonic()
                took, since_save, signal = _mesh.greatest(
                    now - started, now - saved_at, signals[0] if signals else 0
                )
                count = max(1, int((runner.done - before) * _CALL_SECONDS / max(took, 1e-6)))
                unsaved_work += 0 if first else took
                if reported := runner.done == end:
                    stop = self._report(bar)
                    due = since_save >= reporting.checkpoint_seconds or end == plan.rounds
                else:
                    least = _LEAST_SECONDS_BETWEEN_REPORTS_TO_SAVE
                    due = unsaved_work >= max(reporting.checkpoint_seconds, least)
                bar.move_to(runner.step)
                if self._folder is not None and (due or stop or signal):
                    self._save(self._folder)
                    saved_at, unsaved_work = time.monotonic(), 0.0
                if reported and reporting.callback is not None:
                    reporting.callback(dict(self._history[-1]))
                if signal:
                    signals.append(int(signal))
                    break
        return self._result(runner.state, self._history)

    def _next_report(self) -> int:
        done, every, evaluation = (
            self._runner.done,
            self._reporting.every,
            self._reporting.evaluation,
        )
        end = min(done - done % every + every, self._plan.rounds)
        if evaluation is None:
            return end
        step = (self._runner.step // evaluation.every + 1) * evaluation.every
        return min(end, -(-step // self._plan.loop.steps_per_round))

    def _report(self, bar: Progress) -> bool:
        """Add a row to the metrics, and say whether the run stops there."""
        runner, reporting, stop = self._runner, self._reporting, False
        runner.check_weights()
        row: Row = {"step": runner.step, "seconds": time.monotonic() - self._began}
        row |= runner.take_means()
        if reporting.validation is not None:
            row["validation_loss"] = reporting.validation.measure(runner.state.agent)
        if reporting.evaluation is not None:
            row |= self._evaluate(reporting.evaluation)
        if reporting.on_report is not None:
            state = runner.state  # The next round donates it, so the hook gets copies to keep.
            shared = ("buffer", "collector") if self._plan.on_host_env else ("buffer",)
            copy = _copy(state.replace(**dict.fromkeys(shared)))
            state = copy.replace(**{name: getattr(state, name) for name in shared})
            answer = reporting.on_report(dict(row), self._result(state, [*self._history, row]))
            stop = bool(_mesh.greatest(answer is STOP)[0])
            row |= {} if answer is STOP else _further_metrics(answer, row)
        self._history.append(row)
        bar.note_return(row.get("episode_return", row.get("evaluation_return", math.nan)))
        if self._folder is not None:
            self._folder.log(row)
        return stop or self._reached_target()

    def _evaluate(self, evaluation: Evaluation) -> Row:
        runner, size = self._runner, self._plan.loop.steps_per_round
        if runner.step % evaluation.every >= size and runner.done < self._plan.rounds:
            return dict.fromkeys(_evaluation.metric_names(evaluation), math.nan)
        policy = final_policy(self._plan, runner.state)
        row = _evaluation.measure(evaluation, policy, self._reporting.seed + 1)
        score = row["evaluation_return"]
        if math.isfinite(score) and (self._best_return is None or score >= self._best_return):
            self._best, self._best_return = _copy(policy), score
        return row

    def _reached_target(self) -> bool:
        evaluation = self._reporting.evaluation
        if evaluation is None or evaluation.stop_at is None or not self._history:
            return False
        last = self._history[-1]
        score = last.get("evaluation_return", math.nan)
        return last["step"] == self._runner.step and score >= evaluation.stop_at

    def _save(self, folder: Directory) -> None:
        runner, state = self._runner, self._runner.state
        runner.check_weights()
        record = {
            "rounds": runner.done,
            "seconds": time.monotonic() - self._began,
            "rows": [*map(without_nan, self._history)],
            "sums": runner.pending_sums(),
            "best_return": self._best_return,
            "buffer": _restore.buffer_layout(self._plan, state),
            "buffer_size": 0 if state.buffer is None else int(state.buffer.size),
        }
        # The policies go first: a run whose last checkpoint is there has nothing left to write.
        folder.save_policies(final_policy(self._plan, state), self._best)
        folder.save(runner.step, state, self._best, record)

    def _result(self, state: RunState, rows: list[Row]) -> Run:
        names = dict.fromkeys(name for row in rows for name in row)
        metrics = {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}
        return Run(final_policy(self._plan, state), state, metrics, self._best, self._plan.kept)


def _further_metrics(answer: Any, row: Row) -> Row:
    if answer is None:
        return {}
    if not isinstance(answer, Mapping):
        raise TypeError(
            f"'on_report' returned {answer!r}; expected None, a dict of numbers or STOP"
        )
    for name, value in answer.items():
        if name in row:
            raise ValueError(f"'on_report' returned '{name}', which is a metric of the run already")
        if not isinstance(name, str) or np.ndim(value) or isinstance(value, str | None):
            raise TypeError(f"'on_report' returned {value!r} for {name!r}; expected one number")
    return {name: float(value) for name, value in answer.items()}


def _copy(tree: Any) -> Any:
    """Copy the arrays that a later round could donate."""
    flat = Flat.of(tree)
    copies = iter(_copies([x for x in flat.leaves if isinstance(x, jax.Array)]))
    leaves = [next(copies) if isinstance(x, jax.Array) else x for x in flat.leaves]
    return flat.structure.unflatten(leaves)


@jax.jit
def _copies(arrays: list[jax.Array]) -> list[jax.Array]:
    return [*map(jnp.copy, arrays)]
