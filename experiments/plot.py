"""Learning curves, with their spread over seeds."""

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure


def plot(groups: Mapping[str, Sequence[Mapping[str, Any]]], metric: str, output: Path) -> None:
    """Draw each group of runs' `metrics` as their mean, in a band from least to greatest."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, runs in groups.items():
        steps = min((np.asarray(run["step"]) for run in runs), key=lambda steps: steps[-1])
        curves = np.array([_at(steps, run, metric, label) for run in runs])
        (line,) = axes.plot(steps, curves.mean(0), label=f"{label} (n={len(runs)})")
        axes.fill_between(steps, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.2)
    axes.set(xlabel="step", ylabel=metric.replace("_", " "))
    axes.grid(alpha=0.3)
    axes.legend()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)


def _at(steps: np.ndarray, run: Mapping[str, Any], metric: str, label: str) -> np.ndarray:
    """Reports in which no episode ended are bridged."""
    if metric not in run:
        raise SystemExit(f"{label} has no '{metric}', only {sorted(run)}")
    values = np.asarray(run[metric], float)
    known = np.isfinite(values)
    if not known.any():
        return np.full(len(steps), np.nan)
    return np.interp(steps, np.asarray(run["step"])[known], values[known], left=np.nan)


def main(
    folder: Path, /, metric: str = "episode_return", output: Path = Path("runs/curves.png")
) -> None:
    """Plot every run below a folder. Runs with one parent, as in `ppo/0` and `ppo/1`, are a group.

    Args:
        folder: Where to look for `metrics.jsonl`.
        metric: What to draw.
        output: The picture to write.
    """
    groups = collections.defaultdict(list)
    for file in sorted(folder.resolve().rglob("metrics.jsonl")):
        if rows := [json.loads(line) for line in file.read_text().splitlines()]:
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            groups[file.parents[1]].append(columns)
    if not groups:
        raise SystemExit(f"there is no run below {folder}")
    top = folder.resolve().parents[1 if (folder / "metrics.jsonl").exists() else 0]
    plot({str(path.relative_to(top)): runs for path, runs in groups.items()}, metric, output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    tyro.cli(main)
