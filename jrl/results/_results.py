"""Runs, and their scores and learning curves by group."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jrl._common.counts import check_count
from jrl._common.extras import require
from jrl._common.files import publish
from jrl.results import _groups
from jrl.results._bootstrap import Aggregate, estimate
from jrl.results._record import Record, reports
from jrl.results._table import Score, Table

_MOST_POINTS = 500
_GID = "jrl"


class Curve(NamedTuple):
    """One group's aggregate at each step, the ends of its interval, and its number of runs."""

    step: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Results:
    """Runs to compare, from `load`. Those that differ only in their seed form a group.

    `table`, `curves` and `plot` share these arguments:

    - `metric`: by default `evaluation_return` if any run has it, and else `episode_return`.
    - `aggregate`: `"mean"`, `"median"`, or `"iqm"`, the mean of the middle half of the runs.
    - `confidence`: the level of the bootstrap interval. The same runs always give the same one.
    - `by`: the settings to group by instead. Runs that differ in others, such as the env, are
      pooled, and each such set of seeds is resampled by itself.

    Attributes:
        runs: Each run's settings and metrics.
    """

    runs: tuple[Record, ...]

    def __repr__(self) -> str:
        sizes = {label: len(group) for label, group in self.groups().items()}
        return f"Results({sizes})"

    def select(self, **settings: Any) -> Self:
        """Keep the runs that have these settings, such as `agent="PPO"`."""
        _groups.check_settings(self.runs, settings)

        def fits(run: Record) -> bool:
            pairs = ((run.settings.get(key), wanted) for key, wanted in settings.items())
            return all(x in (y, list(y) if isinstance(y, tuple) else y) for x, y in pairs)

        if not (kept := tuple(filter(fits, self.runs))):
            raise ValueError(f"no run has {settings}; the groups are {list(self.groups())}")
        return type(self)(kept)

    def groups(self, by: str | Sequence[str] | None = None) -> dict[str, list[Record]]:
        """The runs of each group, under a label made of the settings that set it apart."""
        if by is None:
            return _groups.by_differences(self.runs)
        return _groups.by_settings(self.runs, [by] if isinstance(by, str) else by)

    def table(
        self,
        metric: str | None = None,
        *,
        aggregate: Aggregate = "mean",
        confidence: float = 0.95,
        by: str | Sequence[str] | None = None,
        last: int = 1,
    ) -> Table:
        """Score each run by the mean of its `last` values of the metric, and aggregate those."""
        check_count(last, "last")
        metric, scores = self._metric(metric), {}
        for label, strata in self._strata(metric, by).items():
            finals = [np.array([[y[-last:].mean()] for _, y in stratum]) for stratum in strata]
            value, low, high = estimate(finals, aggregate, confidence)[:, 0].tolist()
            ends = [int(steps[-1]) for stratum in strata for steps, _ in stratum]
            scores[label] = Score(value, low, high, len(ends), (min(ends), max(ends)))
        return Table(scores, f"{_title(aggregate)} {metric}", confidence)

    def curves(
        self,
        metric: str | None = None,
        *,
        aggregate: Aggregate = "mean",
        confidence: float = 0.95,
        by: str | Sequence[str] | None = None,
        hold: bool = False,
    ) -> dict[str, Curve]:
        """Aggregate each group at the steps that all of its runs span, interpolating each run.

        A curve thus ends with its shortest run. With `hold`, a run that stopped early keeps its
        last value instead.
        """
        curves = {}
        for label, strata in self._strata(self._metric(metric), by).items():
            every = [steps for stratum in strata for steps, _ in stratum]
            first, last = max(x[0] for x in every), (max if hold else min)(x[-1] for x in every)
            if first > last:
                raise ValueError(
                    f"in '{label}', one run's last value is at step {last:,.0f} and another's "
                    f"first at {first:,.0f}. Pass hold=True to carry the last one on."
                )
            grid = np.unique(np.clip(np.concatenate(every), first, last))
            grid = np.linspace(first, last, _MOST_POINTS) if len(grid) > _MOST_POINTS else grid
            values = [np.array([np.interp(grid, *run) for run in stratum]) for stratum in strata]
            value, low, high = estimate(values, aggregate, confidence)
            curves[label] = Curve(grid, value, low, high, len(every))
        return curves

    def plot(
        self,
        metric: str | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        aggregate: Aggregate = "mean",
        confidence: float = 0.95,
        by: str | Sequence[str] | None = None,
        hold: bool = False,
        axes: Any = None,
    ) -> Any:
        """Draw the `curves`, each in the band of its interval. Needs the `plot` extra.

        Args:
            path: Where to save the figure. Its suffix gives the format, such as `.png` or `.pdf`.
            axes: Matplotlib axes to draw on, instead of a new figure's.

        Returns:
            The Matplotlib figure.
        """
        figures = require("matplotlib.figure", "plot")
        metric = self._metric(metric)
        curves = self.curves(metric, aggregate=aggregate, confidence=confidence, by=by, hold=hold)
        if axes is None:
            axes = figures.Figure(figsize=(7, 4), dpi=120, layout="constrained").subplots()
        for label, (step, value, low, high, runs) in curves.items():
            marker = "o" if len(step) == 1 else None
            (line,) = axes.plot(step, value, marker=marker, label=f"{label} (n={runs})", gid=_GID)
            axes.fill_between(step, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set_xlabel("step")
        axes.set_ylabel(f"{_title(aggregate)} {metric.replace('_', ' ')}", parse_math=False)
        axes.grid(alpha=0.3)
        _add_legend(axes)
        if path is not None:
            with publish(Path(path).expanduser()) as draft:
                axes.figure.savefig(draft, format=draft.suffix[1:] or "png")
        return axes.figure

    def _metric(self, metric: str | None) -> str:
        names = {name for run in self.runs for name in run.metrics if len(reports(run, name)[0])}
        if metric is None:
            metric = "evaluation_return" if "evaluation_return" in names else "episode_return"
        if metric not in names:
            raise ValueError(
                f"no run has a value of '{metric}', only of {sorted(names - {'step'})}"
            )
        return metric

    def _strata(
        self, metric: str, by: str | Sequence[str] | None
    ) -> dict[str, list[list[tuple[np.ndarray, np.ndarray]]]]:
        """For each group and each set of seeds in it, every run's steps and values."""
        lacking = {run.name for run in self.runs if not len(reports(run, metric)[0])}
        if lacking:
            warnings.warn(f"left out {sorted(lacking)}, with no value of '{metric}'", stacklevel=3)
        strata = {}
        for label, group in self.groups(by).items():
            if runs := [run for run in group if run.name not in lacking]:
                seeds = _groups.by_differences(runs).values()
                strata[label] = [[reports(run, metric) for run in part] for part in seeds]
        return strata


def _add_legend(axes: Any) -> None:
    """Show labels as typed. Matplotlib would drop `_baseline`, and set `$x$` as a formula."""
    ours = [line for line in axes.lines if line.get_gid() == _GID]
    lines = [x for x in axes.get_legend_handles_labels()[0] if x not in ours] + ours
    for line, text in zip(lines, axes.legend(lines, [""] * len(lines)).texts, strict=True):
        text.set(text=line.get_label(), parse_math=line not in ours)


def _title(aggregate: Aggregate) -> str:
    return "IQM" if aggregate == "iqm" else aggregate
