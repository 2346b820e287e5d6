"""The table, the JSON file and the summary, with what follows from the timings."""

import collections
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments.benchmarks.harness import (
    HEADER,
    Case,
    fastest_in,
    machine,
    rounded,
    speed_ups,
    table_rows,
)

# Each goal's cases, its peers, and the least speed-up over the fastest of those peers.
_GOALS = {
    "GAE at 20 times TorchRL": ("^gae ", "TorchRL", 20),
    "main updates ahead of TorchRL with CUDA graphs": ("^update ", "TorchRL CUDA graphs", 1),
}
_REHEARSAL = "A rehearsal on the CPU, with no CUDA graphs. Its timings mean nothing."
# With the command's last word, the summary fits 60 lines and 12,000 characters of a log's tail.
_SUMMARY_LINES, _SUMMARY_WIDTH = 59, 190


def write(cases: list[Case], folder: Path, rehearsal: bool, seconds: float) -> None:
    """Write the table and the JSON into `folder`. Print the table, and last of all the summary."""
    cases, found = [*cases, *switches(cases), *(() if rehearsal else goals(cases))], machine()
    lines = [
        f"# jrl on {found['device']}\n",
        *([f"{_REHEARSAL}\n"] if rehearsal else []),
        HEADER,
        *(row for case in cases for row in table_rows(case)),
        f"\n{seconds:.0f} s; " + ", ".join(f"{name} {value}" for name, value in found.items()),
    ]
    everything = {"machine": found, "rehearsal": rehearsal, "seconds": seconds, "cases": cases}
    path = folder / ("rehearsal" if rehearsal else re.sub(r"\W+", "-", found["device"]))
    path.with_suffix(".json").write_text(json.dumps(everything, indent=1))
    path.with_suffix(".md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, f"\nWrote {path}.md and {path}.json\n", sep="\n")
    title = f"Summary of jrl on {found['device']}, after {seconds:.0f} s"
    print(*summary(cases, [title, *[_REHEARSAL] * rehearsal]), sep="\n", flush=True)


def summary(cases: Sequence[Case], heading: Sequence[str]) -> list[str]:
    """The checks, each timing job's ratios, what follows from them, and the timings that failed."""
    checks, notes, failures = list[str](), list[str](), list[str]()
    timed = collections.defaultdict(list)
    for case in cases:
        if "timings" in case:
            timed[case["job"]].append(case)
        elif case.get("job", "").startswith("check"):
            checks.append(f"{case['case']}: {case['text']}")
        elif "error" in case:
            failures.append(f"{case['case']} {case['library']}".strip() + f": {case['text']}")
        elif "text" in case:
            notes.append(f"{case['case']}: {case['text']}")
    ratios = [f"{job.removeprefix('time ')}: {_headline(found)}" for job, found in timed.items()]
    sections = {
        "Checks": checks,
        "How many times faster jrl is, from a job's least case to its greatest": ratios,
        "Findings": notes,
        "Timings that failed": failures,
    }
    lines = list(heading)
    for title, rows in sections.items():
        lines += [title, *(f"  {row}".replace("**", "") for row in rows)] if rows else []
    if len(lines) > _SUMMARY_LINES:
        lines[_SUMMARY_LINES - 1 :] = [f"  and {len(lines) - _SUMMARY_LINES + 1} more in the table"]
    return [line[:_SUMMARY_WIDTH] for line in lines]


def _headline(cases: Sequence[Case]) -> str:
    """The range of the ratios to each peer. A case that has no peer gives its rate."""
    ratios, rates = collections.defaultdict(list), []
    for case in cases:
        peers = {x: ratio for x, ratio in [*speed_ups(case).items()][1:] if not x.startswith("jrl")}
        for peer, ratio in peers.items():
            ratios[peer].append(ratio)
        if not peers and (work := case.get("work")):
            ours, *_ = fastest_in(case).values()
            rates.append(f"{case['case']} at {rounded(work[0] / ours.median, 3)} {work[1]}/s")
    ranges = (
        f"{peer} " + " to ".join(dict.fromkeys(rounded(end(found), 3) for end in (min, max))) + "x"
        for peer, found in ratios.items()
    )
    return "; ".join([*ranges, *rates]) or "no peer ran"


def switches(cases: Sequence[Case]) -> Iterator[Case]:
    """The sizes at which the parallel form is the faster, and so `method="auto"` should take it."""
    for axis, sweep in enumerate(("length", "width")):
        wins = {}
        for case in cases:
            shape = re.fullmatch(rf"method by {sweep}, gae \[(\d+), (\d+)\]", case["case"])
            if shape and {"parallel", "sequential"} <= (ratios := speed_ups(case)).keys():
                wins[int(shape[axis + 1])] = ratios["parallel"] < ratios["sequential"]
        if wins:
            sizes = ", ".join(str(size) for size, won in wins.items() if won)
            text = f"{sizes or 'none'} (of {min(wins)} to {max(wins)})"
            yield {"case": f"parallel is faster at each {sweep} of", "library": "jrl", "text": text}


def goals(cases: Sequence[Case]) -> Iterator[Case]:
    """Whether each goal is met. A miss is a result, and does not fail the command."""
    for goal, (pattern, peer, least) in _GOALS.items():
        chosen = [case for case in cases if re.search(pattern, case["case"])]
        per_case = (
            [ratio for library, ratio in speed_ups(case).items() if library.startswith(peer)]
            for case in chosen
        )
        if ratios := [min(ratios) for ratios in per_case if ratios]:
            met = sum(ratio >= least for ratio in ratios)
            text = f"met in {met} of {len(ratios)} cases; least {min(ratios):.2f}x"
            yield {"case": f"goal: {goal}", "library": "jrl", "text": text}
