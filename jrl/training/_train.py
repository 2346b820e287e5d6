"""The training call."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax

from jrl._common.counts import check_count
from jrl._common.ranges import check_range
from jrl.agents import Agent
from jrl.datasets import Dataset
from jrl.specs import Spec
from jrl.training import _evaluation, _kept, _mesh, _settings, _signals
from jrl.training._directory import Directory, Row
from jrl.training._earlier import Earlier
from jrl.training._evaluation import Evaluation
from jrl.training._plan import PRIOR_FRACTION, Plan, make_plan
from jrl.training._run import Run
from jrl.training._runner import first_state
from jrl.training._trainer import Reporting, Trainer
from jrl.training._validation import Validation

_REPORTS = 50


def train(
    agent: Agent,
    env: Any,
    *,
    steps: int,
    seed: int = 0,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = True,
    action_spec: Spec | None = None,
    report_every: int | None = None,
    callback: Callable[[Row], object] | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    evaluation: Evaluation | None = None,
    on_report: Callable[[Row, Run], Any] | None = None,
    start: Run | str | os.PathLike[str] | None = None,
    prior_data: Any = None,
    prior_fraction: float = PRIOR_FRACTION,
    policy_device: Any = None,
    validation: Dataset | None = None,
) -> Run:
    """Train an agent. On a JAX env or a dataset, many rounds run as one compiled program.

    Args:
        agent: One of `jrl.agents`.
        env: An env or, to learn offline, a dataset or any iterable of batches.
        steps: Env transitions, rounded down to whole rollouts, or offline updates.
        seed: Decides the weights, the episodes and the batches.
        directory: Where to keep settings, metrics, checkpoints and policies. The same call
            resumes the run that it finds there, and one with more `steps` extends it.
        progress: Whether to show a progress bar, or in a log file a line every ten minutes.
        action_spec: Needed for batches that come without one, and overrides a dataset's.
        report_every: Steps between reports. By default there are about 50. An evaluation and the
            run's end make one too.
        callback: Receives each report's metrics, as a dict of numbers, once they are saved.
        checkpoint_seconds: The time between checkpoints. Ctrl-C and SIGTERM save one too.
        tensorboard: Whether to write the metrics for TensorBoard too, into `directory`.
        mesh: Devices to split the envs, the batches, the buffer and the dataset over, on one host
            or several.
        evaluation: How to evaluate along the way, and the return at which to stop.
        on_report: Called as `(row, run)` at each report. It may return a dict of further metrics,
            or `STOP`. It may keep all of `run` but the replay buffer.
        start: An earlier run or its directory, whose networks, targets, optimiser, normalisers and
            buffer this one begins with. The earlier run stays as it is.
        prior_data: A dataset, from which a share of each replay batch is drawn.
        prior_fraction: That share.
        policy_device: Where the policy acts for a host env, such as `"cpu"`, if not where it
            learns.
        validation: Held-out data. Each report gains `validation_loss`, the agent's loss on it.

    Raises:
        FloatingPointError: An observation, a reward, a loss term or a weight became NaN or
            infinite. The message names it and the step.
        ValueError: A setting is out of range or would be ignored, or `directory` holds a run with
            other settings. The message names them.
        RuntimeError: Another run is using `directory`.
    """
    check_range(checkpoint_seconds, "checkpoint_seconds", 0)
    if report_every is not None:
        check_count(report_every, "report_every")
    if tensorboard and directory is None:
        raise ValueError("tensorboard=True needs a 'directory'")
    path = None if directory is None else Path(directory).expanduser().absolute()
    if path and isinstance(start, str | os.PathLike) and path.resolve() == _resolved(start):
        raise ValueError("'start' is the run's own directory. To go on there, leave 'start' out.")
    with contextlib.ExitStack() as stack:
        signals = [] if path is None else stack.enter_context(_signals.deferred())
        mesh = stack.enter_context(_mesh.data_parallel(mesh))
        earlier = None if start is None else Earlier.open(start, stack)
        stored = None if path is None else _settings.read(path)
        first_format, kept = _first_format(stored, earlier), _kept_settings(agent, stored, earlier)
        agent = _kept.as_it_began(agent, kept)
        plan = make_plan(
            agent,
            env,
            steps,
            action_spec,
            mesh=mesh,
            prior_data=prior_data,
            prior_fraction=prior_fraction,
            inherited_rows=None if earlier is None else earlier.rows,
            first_format=first_format,
            kept=kept,
        )
        if evaluation is not None:
            _evaluation.check_fits(evaluation, plan.source)
        held_out = None if validation is None else Validation(plan, validation)
        every = max(1, (report_every or steps // _REPORTS) // plan.loop.steps_per_round)
        device = _acting_device(plan, policy_device)
        state, folder = first_state(plan, seed), None
        if path is not None:
            digest = None if earlier is None else earlier.digest()
            record = _settings.describe(plan, state, steps, seed, prior_data, digest)
            record["began_in_format"] = 1 if first_format else record["format_version"]
            folder = stack.enter_context(Directory(path, record, agent, tensorboard))
        hooks = on_report, callback
        reporting = Reporting(
            every, evaluation, seed, *hooks, checkpoint_seconds, progress, held_out
        )
        trainer = Trainer(plan, reporting, folder)
        trainer.begin(state, earlier, device)
        del state
        return trainer.run(signals)


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def _kept_settings(agent: Agent, stored: Any, earlier: Earlier | None) -> dict[str, Any]:
    if stored is not None:
        return _kept.kept_by(stored, agent)
    return {} if earlier is None else _kept.of_networks(earlier.kept_settings(agent), agent)


def _first_format(stored: Any, earlier: Earlier | None) -> Literal["own", "start"] | None:
    if earlier is not None:
        return "start" if earlier.began_in_format_1 else None
    return "own" if stored and stored["began_in_format"] == 1 else None


def _acting_device(plan: Plan, device: Any) -> Any:
    if device is not None and not plan.on_host_env:
        raise ValueError("'policy_device' would be ignored, since only a host env has a choice")
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device
