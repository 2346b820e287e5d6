"""What a report measures beside the rounds' own metrics, and the progress bar that shows it."""

import dataclasses
import math
import sys
import time
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from tqdm.auto import tqdm

from jrl import envs
from jrl._common.acting import check_maps, check_specs
from jrl._common.counts import check_count, check_steps
from jrl._common.flat import Flat
from jrl._common.ranges import check_range
from jrl.agents import AgentState, OfflineAgent
from jrl.batch import Batch
from jrl.collectors import Policy
from jrl.datasets import Dataset
from jrl.envs.adapters import count_maps, has_layer, layers
from jrl.training import _mesh
from jrl.training._evaluate import check_score_is_known, evaluate
from jrl.training._plan import Plan, is_normalized
from jrl.training._rounds import loaders
from jrl.training._rounds.loops import Offline, naming_missing_rewards

Row: TypeAlias = dict[str, float]

_VALIDATION_BATCHES = 16
_SECONDS_BETWEEN_LINES = 600


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Asks `train` to evaluate the policy regularly and at the end, and to keep the best.

    The metrics gain `evaluation_return`, `evaluation_length`, and `evaluation_KEY` for each of the
    env's `info_keys`. The episodes have the same seeds each time, and the run itself is unchanged.

    Attributes:
        env: Where to evaluate. A host env must not be the one that the run collects from.
        every: Steps between evaluations, as `train` counts them.
        episodes: How many each evaluation runs.
        stop_at: The run ends once their mean return is at least this.
        max_steps: An episode that has not ended after so many steps is an error.
    """

    env: envs.Env
    every: int = 10_000
    episodes: int = 10
    stop_at: float | None = None
    max_steps: int = 200_000

    def __post_init__(self) -> None:
        if not isinstance(self.env, envs.Env):
            raise TypeError(f"an Evaluation needs a jrl.envs.Env; got {self.env!r}")
        for name in ("every", "max_steps"):
            object.__setattr__(self, name, check_steps(getattr(self, name), name))
        check_count(self.episodes, "episodes")
        check_range(self.stop_at, "stop_at")


def check_fits(evaluation: Any, plan: Plan, given: Any) -> None:
    """Raise now what would spoil the run, or end it at its first evaluation."""
    if not isinstance(evaluation, Evaluation):
        raise TypeError(f"'evaluation' is {evaluation!r}; expected a jrl.training.Evaluation")
    env, source = evaluation.env, plan.source
    shared = source.env is not None and [*layers(source.env)][-1] is [*layers(env)][-1]
    if shared and not env.jittable:
        raise ValueError("evaluating would reset the run's own episodes: make a second env for it")
    if is_normalized(given):
        raise ValueError(
            "the dataset's observations are normalised, and those of the evaluation are not. "
            "Give the raw dataset to an agent with normalize_observations=True."
        )
    check_score_is_known(env)
    # The run's policy will make this check too, but only at the first evaluation.
    bounds = not (plan.agent.normalize_observations or (source.env and _scales(source.env)))
    specs = source.observation_spec, source.action_spec
    raw = envs.for_evaluation(env, None)
    check_maps(count_maps(source.env), count_maps(env))
    check_specs(specs, (raw.observation_spec, raw.action_spec), source.env is not None, bounds)


def measure(evaluation: Evaluation, policy: Policy, seed: int) -> dict[str, float]:
    """One evaluation's metrics, alike in all processes."""
    with jax.set_mesh(None):
        seen = evaluate(
            _mesh.local_copy(policy),
            evaluation.env,
            episodes=evaluation.episodes,
            seed=seed,
            max_steps=evaluation.max_steps,
            details=True,
        )
    means = _mesh.greatest(*map(_mean_of_known, (seen.returns, seen.lengths, *seen.info.values())))
    return dict(zip(metric_names(evaluation), means, strict=True))


def metric_names(evaluation: Evaluation) -> list[str]:
    ours = ("return", "length")
    theirs = [f"env_{key}" if key in ours else key for key in evaluation.env.info_keys]
    return [f"evaluation_{name}" for name in (*ours, *theirs)]


def _mean_of_known(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else math.nan


def _scales(env: envs.Env) -> bool:
    return has_layer(env, envs.NormalizeObservation)


class Validation:
    """Measures the agent's loss, on the same batches of a dataset and the same noise each time."""

    def __init__(self, plan: Plan, dataset: Any, training_data: Any) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"'validation' is a {type(dataset).__name__}; see Dataset.split")
        if not isinstance(plan.loop, Offline) or not isinstance(plan.agent, OfflineAgent):
            raise ValueError("'validation' is for runs on data. In an env, use 'evaluation'.")
        if is_normalized(dataset) != is_normalized(training_data):
            raise ValueError("only one of the data and 'validation' has normalised observations")
        self._plan, self._data = plan, plan.agent.make_samples(dataset)
        spec = getattr(self._data, "observation_spec", dataset.observation_spec)
        pairs = {
            "observation": (spec, plan.source.observation_spec),
            "action": (dataset.action_spec, plan.source.action_spec),
        }
        for name, specs in pairs.items():
            ours, theirs = (jax.tree.map(lambda x: str(x.shape), side) for side in specs)
            if ours != theirs:
                raise ValueError(f"'validation' has {ours} for '{name}'; the run has {theirs}")

    def measure(self, state: AgentState) -> float:
        loop: Any = self._plan.loop
        size, agent = self._plan.agent.batch_size, self._plan.constants().flat_agent
        with jax.set_mesh(None):
            local, totals = Flat.of(_mesh.local_copy(state)), []
            for key in jax.random.split(jax.random.key(0), _VALIDATION_BATCHES):
                rows = np.asarray(loaders.window_indices(key, len(self._data), size, loop.span))
                drawn = loaders.read(self._data, rows, loop.span)
                totals.append(_loss(loop, agent, local, drawn, key))
            return float(np.mean(jax.device_get(totals)))


@jax.jit(static_argnums=0)
def _loss(loop: Offline, agent: Flat, state: Flat, drawn: Batch, key: jax.Array) -> jax.Array:
    with naming_missing_rewards(agent.tree, "'validation'"):
        batch = loop.samples_from(drawn, loop.span, agent.tree)
        return agent.tree.validate(state.tree, batch, jax.random.fold_in(key, 1))


class Progress:
    """A progress bar on a terminal, and in a log file one plain line every ten minutes."""

    def __init__(self, shown: bool, step: int, total: int) -> None:
        shown = shown and jax.process_index() == 0
        self._bar = tqdm(total=total, initial=step, unit="step", disable=None if shown else True)
        self._logs, self._logged_at = shown and self._bar.disable, time.monotonic()
        self._step, self._total, self._note = step, total, ""

    def note_return(self, episode_return: float) -> None:
        if math.isfinite(episode_return):
            self._note = f"return {episode_return:.1f}"
            self._bar.set_postfix_str(self._note, refresh=False)

    def move_to(self, step: int) -> None:
        self._bar.update(step - self._step)
        self._step = step
        if time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()
        self._log()

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        if self._logs:
            print(f"step {self._step}/{self._total} {self._note}".rstrip(), file=sys.stderr)
