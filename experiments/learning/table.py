"""How well the agents learn, beside Stable-Baselines3, SBX and d3rlpy, as a Markdown table."""

import dataclasses
import json
import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import jrl
from experiments.benchmarks.harness import machine
from experiments.learning import records
from experiments.learning.tasks import TASKS, Task
from experiments.peers.remote import PEERS_PYTHON, job_for, remote
from jrl.training._store.changed_defaults import completed

KEPT = records.STORED / "agents.jsonl"
PAGE = Path(__file__).parents[2] / "docs" / "learning.md"
HEADER = (
    "| agent | task | steps | other settings | jrl | each seed | peer | its return | each seed |\n"
    "|---|---|--:|---|--:|---|---|--:|---|"
)
_TABLE = re.compile(r"(<!-- rows: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Results:
    """A file of finished runs, with `main`'s options."""

    file: Path = KEPT
    episodes: int = 100
    checkpoints: Path | None = None

    def run(self, task: Task, library: str, seed: int, *, data: Path, again: bool) -> None:
        if not again and self.stored(task, library, seed) is not None:
            return
        job = task.job(library, seed)
        located = dataclasses.replace(job, data=job.data and str(data.absolute() / job.data))
        name, episodes = records.name_of(task.name, library, seed), self._episodes(task)
        with remote(library, located, threads=1) as call:
            if self.checkpoints and library == "jrl":
                call("train", str(self.checkpoints.absolute() / name))
            else:
                call("train")
            score, curve = call("score", episodes), call("curve")
        record = {
            "format_version": 1,
            "library": library,
            "episodes": episodes,
            "return": score,
            "job": dataclasses.asdict(job),
            "machine": {"processor": machine()["processor"], "jrl": jrl.__version__},
            "curve": [(step, round(earned, 2)) for step, earned in curve],
        }
        records.write(self.file, name, record)
        print(f"{task.name}, {library}, seed {seed}: {_number(score)}", flush=True)

    def stored(self, task: Task, library: str, seed: int) -> dict[str, Any] | None:
        """An earlier run's record, if it had these settings."""
        if not (record := records.read(self.file).get(records.name_of(task.name, library, seed))):
            return None
        job = task.job(library, seed)
        # What is newer than the run was at its default, unless that has changed.
        usual = _plain(job_for(type(task.agent)(), job.env, job.steps))
        old = usual | record["job"]
        if job.own is None:
            old["settings"] = usual["settings"] | completed(job.algorithm, old["settings"])
            # Every task here has rewards of 1 or more, which are never scaled.
            old["settings"]["scale_small_rewards"] = task.agent.scale_small_rewards
        return record if old == _plain(job) and record["episodes"] == self._episodes(task) else None

    def records(self, task: Task, library: str) -> list[dict[str, Any]]:
        stored = (self.stored(task, library, seed) for seed in range(task.seeds))
        return [record for record in stored if record is not None]

    def row(self, task: Task) -> str:
        ours, theirs = (self._cells(task, library) for library in ("jrl", task.peer or ""))
        peer = task.peer or ""
        if task.own and task.own.steps != task.steps:
            peer += f", {task.own.steps:,} steps"
        if task.published:
            peer, theirs = f"published by {task.published[0]}", f"{_number(task.published[1])} | "
        return f"| {task.name} | {task.steps:,} | {task.changes} | {ours} | {peer} | {theirs} |"

    def with_tables(self, page: str) -> str:
        """Write the rows that match each `<!-- rows: regex -->`, up to its `<!-- end -->`."""

        def fill(marks: re.Match[str]) -> str:
            start, pattern, end = marks.groups()
            tasks = [t for t in TASKS if re.search(pattern, t.name) and self.records(t, "jrl")]
            lines = [*HEADER.splitlines(), *map(self.row, tasks)]
            if not any(t.published or (t.peer and self.records(t, t.peer)) for t in tasks):
                lines = [line.rsplit("|", 4)[0] + "|" for line in lines]
            return "\n".join([start, *lines, "", end])

        return _TABLE.sub(fill, page)

    def _episodes(self, task: Task) -> int:
        return min(self.episodes, task.episodes)

    def _cells(self, task: Task, library: str) -> str:
        """The mean with its standard deviation, and each seed's return."""
        if not (returns := [record["return"] for record in self.records(task, library)]):
            return "not run | " if library else " | "
        mean = np.mean(returns)
        spread = f" ± {_number(np.std(returns, ddof=1), mean)}" if len(returns) > 1 else ""
        return f"{_number(mean)}{spread} | {', '.join(_number(x, mean) for x in returns)}"


def main(
    only: str = "",
    episodes: int = 100,
    libraries: tuple[str, ...] = ("jrl", "SB3", "SBX", "d3rlpy"),
    seeds: int | None = None,
    again: bool = False,
    chart: Path | None = None,
    write: bool = False,
    data: Path = Path("d3rlpy_data"),
    jobs: int = 2,
    output: Path = KEPT,
    checkpoints: Path | None = None,
) -> None:
    """Train on seeds 0, 1, ..., and score each final policy. Finished runs are not repeated.

    Args:
        only: A regular expression that selects rows, such as "PPO.*CartPole".
        episodes: The most evaluation episodes for each seed. No row has more than 100.
        libraries: Those to run. With none, the table is only rebuilt from `output`.
        seeds: Run only so many of each row's seeds.
        again: Repeat finished runs too, and replace their results.
        chart: Where to draw the returns of the training episodes, for the rows that have them.
        write: Rewrite the tables of the manual's page from `output`.
        data: The folder with d3rlpy's pendulum_v1.1.0.h5 and pendulum_random_v1.1.0.h5, and
            Stable-Baselines' expert_pendulum.npz.
        jobs: How many runs go on at once, each on one thread.
        output: The file that keeps each run's result.
        checkpoints: A folder for the directories of jrl's runs, so that a stopped one resumes.
    """
    if not (tasks := [task for task in TASKS if re.search(only, task.name)]):
        raise SystemExit(f"no row matches {only!r}")
    results = Results(output, episodes, checkpoints)
    runs = [
        (task, library, seed)
        for task in tasks
        for library in ("jrl", task.peer)
        if library and library in libraries and _can_run(task, library, data)
        for seed in range(task.seeds)[:seeds]
    ]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda run: results.run(*run, data=data, again=again), runs))
    print(HEADER, *map(results.row, tasks), sep="\n")
    if write:
        PAGE.write_text(results.with_tables(PAGE.read_text()))
    if chart:
        draw(results, [t for t in tasks if not t.data and results.records(t, "jrl")], chart)


def draw(results: Results, tasks: list[Task], path: Path) -> None:
    """A panel for each row, with a line for each seed of each library."""
    rows = math.ceil(len(tasks) / 3)
    figure = Figure(figsize=(10, 2.4 * rows), layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, 3, place)
        for library, color in (("jrl", "tab:blue"), (task.peer or "", "tab:orange")):
            for seed, record in enumerate(results.records(task, library)):
                points, label = np.reshape(record["curve"], (-1, 2)).T, None if seed else library
                axes.plot(*points, color=color, alpha=0.7, linewidth=1, label=label)
        if task.published:
            axes.plot(task.steps, task.published[1], "*", color="tab:orange", label="published")
        axes.set_title(f"{type(task.agent).__name__}, {task.env}", fontsize="medium")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(loc="lower right", fontsize="small")
    figure.supxlabel("env steps")
    figure.supylabel("return of the training episodes")
    figure.savefig(path, dpi=100)


def _plain(job: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(job)))


def _number(x: Any, like: Any = None) -> str:
    return f"{x:,.1f}" if abs(x if like is None else like) < 50 else f"{x:,.0f}"


def _can_run(task: Task, library: str, data: Path) -> bool:
    if task.data and not (data / task.data).exists():
        reason = f"{data / task.data} is missing. See --data"
    elif library != "jrl" and not PEERS_PYTHON.exists():
        reason = "it needs `make peers`"
    else:
        return True
    print(f"Not run: {task.name}, {library}: {reason}.", file=sys.stderr)
    return False
