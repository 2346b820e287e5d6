"""The training call, and what it does between rounds: reports, hooks and saves."""

import contextlib
import dataclasses
import enum
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.counts import check_steps
from jrl._common.flat import Flat
from jrl._common.ranges import check_range
from jrl.agents import Agent
from jrl.collectors import Policy
from jrl.datasets import Dataset
from jrl.envs.adapters import hides_score
from jrl.specs import Spec
from jrl.training import _mesh
from jrl.training._plan import PRIOR_FRACTION, Plan, Replay, make_plan, place_replay
from jrl.training._policy import final_policy
from jrl.training._reports import (
    Evaluation,
    Progress,
    Row,
    Validation,
    check_fits,
    measure,
    metric_names,
)
from jrl.training._rounds.caches import make_room_for
from jrl.training._rounds.driver import Driver, begin
from jrl.training._rounds.metrics import Totals
from jrl.training._signals import Signals
from jrl.training._state import Run, RunState
from jrl.training._store import changed_defaults, format_1, policy_file, restore, settings
from jrl.training._store.directory import Directory

_REPORTS = 50
# A compiled call takes about this long, so that signals and saves need not wait for a report.
_CALL_SECONDS = 0.5
_LEAST_SECONDS_BETWEEN_REPORTS_TO_SAVE = 1.0
_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE = 60.0, 40


class _Stop(enum.Enum):
    STOP = "STOP"


STOP = _Stop.STOP
"""What an `on_report` hook returns to end the run, with everything saved."""


def train(
    agent: Agent,
    env: Any,
    *,
    steps: int | float,
    seed: int = 0,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = True,
    action_spec: Spec | None = None,
    report_every: int | float | None = None,
    callback: Callable[[Row], object] | None = None,
    checkpoint_seconds: float | None = None,
    tensorboard: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    evaluation: Evaluation | None = None,
    on_report: Callable[[Row, Run], Any] | None = None,
    start: Run | str | os.PathLike[str] | None = None,
    prior_data: Any = None,
    prior_fraction: float = PRIOR_FRACTION,
    policy_device: str | jax.Device | None = None,
    validation: Dataset | None = None,
    replay: Replay = "auto",
) -> Run:
    """Train an agent. On a JAX env or a dataset, many rounds run as one compiled program.

    Args:
        agent: One of `jrl.agents`.
        env: An env or, to learn offline, a dataset or any iterable of batches.
        steps: Env transitions, rounded down to whole rollouts, or offline updates.
        seed: Any integer. It decides the weights, the episodes and the batches.
        directory: Where to keep settings, metrics, checkpoints and policies. The same call
            resumes the run that it finds there, and one with more `steps` extends it.
        progress: Whether to show a progress bar, or in a log file a line every ten minutes.
        action_spec: Needed for batches that come without one, and overrides a dataset's.
        report_every: Steps between reports. By default there are about 50. An evaluation and the
            run's end make one too.
        callback: Receives each report's metrics, as a dict of numbers, once they are saved.
        checkpoint_seconds: The time between checkpoints. By default it is a minute, or 40 times
            what the last one took if that is more. Ctrl-C, SIGTERM and errors save one too.
        tensorboard: Whether to write the metrics for TensorBoard too, into `directory`.
        mesh: Devices to split the envs, the batches, the buffer and the dataset over, on one host
            or several.
        evaluation: How to evaluate along the way, and the return at which to stop.
        on_report: Called as `(row, run)` at each report. It may return a dict of further metrics,
            or `STOP`. It may keep all of `run` but the replay buffer.
        start: An earlier run or its directory, whose networks, targets, optimiser, normalisers and
            buffer this one begins with. The earlier run stays as it is.
        prior_data: A dataset, from which a share of each replay batch is drawn.
        prior_fraction: The share that is drawn from `prior_data`.
        policy_device: Where the policy acts for a host env, such as `"cpu"`, if not where it
            learns.
        validation: Held-out data. Each report gains `validation_loss`, the agent's loss on it.
        replay: Where an off-policy agent's buffer is: on the `"device"`, in the `"host"`'s RAM, or
            on `"disk"` inside `directory`. `"auto"` takes the first with room, and for a run that
            resumes the one that it had.

    Raises:
        FloatingPointError: An observation, a reward, a loss term or a weight became NaN or
            infinite. The message names it and the step.
        ValueError: A setting is out of range or would be ignored, or `directory` holds a run with
            other settings. The message names them.
        FileExistsError: `directory` holds results, but no checkpoint to go on from.
        RuntimeError: Another run is using `directory`.
    """
    steps = check_steps(steps, "steps")
    every = steps // _REPORTS if report_every is None else check_steps(report_every, "report_every")
    check_range(checkpoint_seconds, "checkpoint_seconds", 0)
    if tensorboard and directory is None:
        raise ValueError("tensorboard=True needs a 'directory'")
    path = None if directory is None else Path(directory).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(_mesh.data_parallel(mesh))
        earlier = None if start is None else restore.Earlier.open(start, path, stack)
        stored = None if path is None else settings.read(path)
        origin = stored or (earlier.record if earlier else None)
        kept: dict[str, Any] = {}
        if origin:  # A run that goes on keeps the defaults that it began with.
            kept = changed_defaults.kept_by(origin, agent, only_networks=stored is None)
            agent = changed_defaults.as_it_began(agent, kept)
        plan = make_plan(
            agent,
            restore.env_as_it_began(env, stored) if stored else env,
            steps,
            action_spec,
            mesh=mesh,
            prior_data=prior_data,
            prior_fraction=prior_fraction,
            inherited_rows=None if earlier is None else earlier.rows,
            resuming=stored is not None,
            kept=kept,
        )
        if origin:
            plan = format_1.replan(plan, origin, stored)
        plan = place_replay(plan, replay, path, stored["replay"] if stored else "auto")
        if evaluation is not None:
            check_fits(evaluation, plan, env)
        trainer = _Trainer(
            plan,
            every=max(1, every // plan.loop.steps_per_round),
            seed=seed,
            device=_acting_device(plan, policy_device),
            evaluation=evaluation,
            validation=None if validation is None else Validation(plan, validation, env),
            on_report=on_report,
            callback=callback,
            checkpoint_seconds=checkpoint_seconds,
            kept=tuple(sorted(kept)),
        )
        also = evaluation.env if evaluation and evaluation.env.jittable else None
        is_new = make_room_for(plan, also)
        state = begin(plan, seed, compile_rounds=is_new and not stored)  # That may be finished.
        if path is not None:
            record = settings.describe(plan, state, steps, seed, prior_data, evaluation, stored)
            record = settings.with_origin(record, origin, kept, earlier and earlier.digest())
            trainer.directory = stack.enter_context(Directory(path, record, plan, tensorboard))
        trainer.begin(state, earlier)
        del state  # A checkpoint may have replaced it, and its buffer must not stay in memory.
        return trainer.run(progress)


def _acting_device(plan: Plan, device: Any) -> Any:
    if device is not None and not plan.on_host_env:
        raise ValueError("'policy_device' would be ignored, since only a host env has a choice")
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


@dataclasses.dataclass
class _Trainer:
    """Takes a run to its end. Its fields are `train`'s arguments, but `every` counts rounds."""

    plan: Plan
    every: int
    seed: int
    device: Any
    evaluation: Evaluation | None
    validation: Validation | None
    on_report: Callable[[Row, Run], Any] | None
    callback: Callable[[Row], object] | None
    checkpoint_seconds: float | None
    kept: tuple[str, ...]
    directory: Directory | None = None

    def begin(self, fresh: RunState, earlier: restore.Earlier | None) -> None:
        """Take up the directory's latest checkpoint, or else the earlier run, if there is one."""
        plan, directory = self.plan, self.directory
        record: dict[str, Any] = {"rounds": 0, "seconds": 0.0, "rows": [], "sums": {}}
        self._best: Policy | None = None
        started = time.monotonic()
        with contextlib.ExitStack() as closing:
            if found := directory and directory.latest(closing):
                state, record = restore.resume(plan, fresh, found), found.record
                if record.get("best_return") is not None:
                    like = _copy(final_policy(plan, state))
                    self._best = policy_file.filled(like, found.arrays, "best.policy.", found.name)
            else:
                state = fresh if earlier is None else earlier.hand_on(plan, fresh)
        self._loading_took = time.monotonic() - started if found else 0.0
        self._driver = Driver(plan, state, record["rounds"], record["sums"], self.device)
        self._history: list[Row] = record["rows"]
        self._best_return: float | None = record.get("best_return")
        self._report_due: bool = record.get("report_due", False)
        self._began, self._saved = time.monotonic() - record["seconds"], self._position
        if directory is not None:
            policies = (final_policy(plan, state), self._best) if found else None
            directory.rewind(self._driver.step, self._history, policies)

    def run(self, progress: bool) -> Run:
        total = self.plan.rounds * self.plan.loop.steps_per_round
        with (
            Signals() if self.directory else contextlib.nullcontext() as signals,
            Progress(progress, self._driver.step, total) as bar,
            contextlib.closing(self._driver),
            self._saving_on_errors(),
        ):
            self._loop(signals, bar)
        state = self._driver.state
        learned_nothing = state.buffer is not None and not state.agent.updates
        if learned_nothing and self._driver.step == total and not state.buffer.can_sample:
            sampler = self.plan.agent.sampler
            raise ValueError(f"the run made no update: no episode was long enough for {sampler}")
        return self._result(state, self._history)

    def _loop(self, signals: Signals | None, bar: Progress) -> None:
        rounds, driver = self.plan.rounds, self._driver
        stop = self._reached_target()
        count, idling, saved_at, unsaved_work = 1, None, time.monotonic(), 0.0
        interval = self._interval(self._loading_took)  # A save will take about as long.
        while (driver.done < rounds or self._report_due) and not stop:
            # The first call of the warm-up, and after it, is one round. It may be compiling.
            first, before, started = driver.idling != idling, driver.done, time.monotonic()
            if not self._report_due:
                end, idling = self._next_report(), driver.idling
                driver.advance(1 if first else min(count, end - before))
                self._report_due = driver.done == end
            now, signal = time.monotonic(), signals.caught if signals else 0
            took, since_save, caught = _mesh.greatest(now - started, now - saved_at, signal)
            count = max(1, int((driver.done - before) * _CALL_SECONDS / max(took, 1e-6)))
            unsaved_work += 0 if first else took
            if reported := self._report_due:
                with driver.lockstep:
                    stop = self._report(bar)
                due = since_save >= interval or driver.done == rounds
            else:
                due = unsaved_work >= max(interval, _LEAST_SECONDS_BETWEEN_REPORTS_TO_SAVE)
            bar.move_to(driver.step)
            if due or stop or caught:
                started = time.monotonic()
                self._save()
                saved_at, unsaved_work = time.monotonic(), 0.0
                interval = self._interval(saved_at - started)
            if reported:
                with driver.lockstep:  # A program may give only one process a callback.
                    if self.callback is not None:
                        self.callback(dict(self._history[-1]))
            if signals:
                signals.deliver(int(caught))

    def _interval(self, saving_took: float) -> float:
        """The seconds until the next checkpoint."""
        if self.checkpoint_seconds is not None:
            return self.checkpoint_seconds
        return max(_SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE * _mesh.greatest(saving_took)[0])

    def _next_report(self) -> int:
        done, step = self._driver.done, self._driver.step
        end = min(done - done % self.every + self.every, self.plan.rounds)
        if self.evaluation is None:
            return end
        due = (step // self.evaluation.every + 1) * self.evaluation.every
        return min(end, -(-due // self.plan.loop.steps_per_round))

    def _report(self, bar: Progress) -> bool:
        """Add a row to the metrics, and say whether the run stops there."""
        driver, answer = self._driver, None
        driver.check_weights()
        row: Row = {"step": driver.step, "seconds": time.monotonic() - self._began}
        row |= {name: float(mean) for name, mean in driver.totals.means().items()}
        if self.plan.env is not None and hides_score(self.plan.env):
            row["episode_reward_sum"] = row.pop("episode_return")
        for name, reason in self.plan.agent.unfit_settings(row).items():
            if name not in self.kept:
                raise ValueError(f"'{name}' does not fit the task: {reason}")
        if self.validation is not None:
            row["validation_loss"] = self.validation.measure(driver.state.agent)
        if self.evaluation is not None:
            row |= self._evaluate(self.evaluation)
        if self.on_report is not None:
            state = driver.state  # The next round donates it, so the hook gets copies to keep.
            shared = ("buffer", "collector") if self.plan.on_host_env else ("buffer",)
            copy = _copy(state.replace(**dict.fromkeys(shared)))
            copy = copy.replace(**{name: getattr(state, name) for name in shared})
            answer = self.on_report(dict(row), self._result(copy, [*self._history, row]))
            row |= {} if answer is STOP else _further_metrics(answer, row)
        # Only now is the report made. After an error above, the resumed run makes it again.
        self._history, self._report_due = [*self._history, row], False
        driver.totals = Totals.of(driver.totals.metrics, driver.totals.watched)
        bar.note_return(row.get("episode_return", row.get("evaluation_return", math.nan)))
        if self.directory is not None:
            self.directory.log(row)
        return answer is STOP or self._reached_target()

    def _evaluate(self, evaluation: Evaluation) -> Row:
        driver, size = self._driver, self.plan.loop.steps_per_round
        if driver.step % evaluation.every >= size and driver.done < self.plan.rounds:
            return dict.fromkeys(metric_names(evaluation), math.nan)
        policy = final_policy(self.plan, driver.state)
        row = measure(evaluation, policy, int(self.seed) + 1)
        score = row["evaluation_return"]
        if math.isfinite(score) and (self._best_return is None or score >= self._best_return):
            self._best, self._best_return = _copy(policy), score
        return row

    def _reached_target(self) -> bool:
        if self.evaluation is None or self.evaluation.stop_at is None or not self._history:
            return False
        last = self._history[-1]
        score = last.get("evaluation_return", math.nan)
        return last["step"] == self._driver.step and score >= self.evaluation.stop_at

    @property
    def _position(self) -> tuple[int, int]:
        return self._driver.done, len(self._history)

    def _save(self) -> None:
        if self.directory is None or not _mesh.greatest(self._position != self._saved)[0]:
            return
        driver, state = self._driver, self._driver.state
        driver.check_weights()
        record = {
            "rounds": driver.done,
            "seconds": time.monotonic() - self._began,
            "rows": self._history,
            "sums": driver.totals.sums_by_name(),
            "report_due": self._report_due,
            "best_return": self._best_return,
        }
        self.directory.save(driver.step, state, final_policy(self.plan, state), self._best, record)
        self._saved = self._position

    @contextlib.contextmanager
    def _saving_on_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Several processes must save together, so all of them must know of the error.
            known_to_all = jax.process_count() == 1 or self._driver.lockstep.failed
            if self.directory and not self._driver.watch.failed and known_to_all:
                try:
                    end, before = self._next_report(), self._driver.done
                    self._driver.finish()
                    self._report_due |= before < end == self._driver.done
                    self._save()
                except Exception as failure:
                    error.add_note(f"The run could not be saved: {failure!r}")
            raise

    def _result(self, state: RunState, rows: list[Row]) -> Run:
        names = dict.fromkeys(name for row in rows for name in row)
        metrics = {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}
        return Run(final_policy(self.plan, state), state, metrics, self._best, self.kept)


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
