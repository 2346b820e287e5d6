"""A table and learning curves of the runs below a folder, with intervals over their seeds."""

from pathlib import Path
from typing import Literal

import tyro

import jrl


def main(
    folder: Path,
    /,
    metric: str | None = None,
    aggregate: Literal["mean", "iqm", "median"] = "mean",
    by: tuple[str, ...] = (),
    hold: bool = False,
    output: Path = Path("runs/curves.png"),
) -> None:
    """Compare every run below a folder. Runs that differ only in their seed are a group.

    Args:
        folder: Where to look for runs.
        metric: What to compare. By default the evaluation's return, or else that of training.
        aggregate: How to combine a group's runs.
        by: The settings to group by, instead of all that differ.
        hold: Let a run that stopped early keep its last value.
        output: The picture to write.
    """
    try:
        results = jrl.results.load(folder)
        print(results.table(metric, aggregate=aggregate, by=by or None))
        results.plot(metric, path=output, aggregate=aggregate, by=by or None, hold=hold)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from error
    print(f"Wrote {output}")


if __name__ == "__main__":
    tyro.cli(main)
