"""Where episodes end, and whether they truly did. What the data cannot decide is refused."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jrl.datasets._columns.steps import Steps, check_alike
from jrl.datasets._table import CHUNK_BYTES, row_bytes

_FLAG_NAME = re.compile(
    r"terminal|terminat|trunc|time_?(out|limit)|cut_?off|(?<![a-z])(done|reset)s?(?![a-z])"
    r"|(^|[/.])(is_|ep_|episode_)?(first|last|end|ended|start|term|mask)s?(_step)?$"
)


@dataclasses.dataclass
class Evidence:
    """What a file says of its episodes' ends, beside `Steps.ends`. Arrays are in time order.

    Attributes:
        flags: Those of `terminated`, `truncated` and `done` that were read.
        absent: Those that the user or the format says there are none of.
        unread: The other columns whose names are like a flag's.
        final: Whether a row holds only the observation in which its episode ended.
        complete: Whether every episode's end is among `Steps.ends`.
        recorded: Whether those are the format's own. An episode then goes on after a terminal step,
            as robomimic's demos do once their task is solved.
    """

    flags: dict[str, np.ndarray]
    absent: Collection[str]
    unread: Mapping[str, np.ndarray]
    final: np.ndarray
    complete: bool = False
    recorded: bool = False


def is_flag_name(name: str) -> bool:
    """Whether a column's name speaks of an episode's start or end."""
    return bool(_FLAG_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def find(steps: Steps, evidence: Evidence, limit: int | None) -> tuple[Steps, list[str]]:
    """The steps with their `ends`, `terminated` and `truncated`, and what showed further ends."""
    flags, final = evidence.flags, evidence.final
    none, before_final = np.zeros(len(final), bool), np.roll(final, -1)
    done, truncated = flags.get("done", none), flags.get("truncated", none)
    terminated = flags["terminated"] if "terminated" in flags else done & ~truncated
    flagged = truncated if evidence.recorded else truncated | done | terminated
    ends, causes = steps.ends & ~before_final, []

    def add(cause: str, more: np.ndarray) -> None:
        """An episode with a final observation ends in that row, and not at the step before."""
        nonlocal ends
        if count := np.count_nonzero((more & ~before_final & ~ends)[:-1]):
            causes.append(f"{count:,} {cause}")
        ends = ends | (more & ~before_final)

    add("at a final observation", final)
    add("at a flag", flagged)
    jumps = _jumps(steps) if "next" in steps.stored else None
    if jumps is not None:
        inside = ~(ends | before_final)[:-1]
        if limit != 1 and 2 * np.count_nonzero(jumps[:-1] & inside) > np.count_nonzero(inside):
            raise ValueError(
                "most rows do not start from the next observation of the row before them. If envs "
                "take turns, name their column as 'env' in columns=, or give from_rollout the "
                "right time_axis. For transitions in no order, pass max_episode_steps=1 to load."
            )
        add("where a next observation is not the following row's", jumps)
    at_limit = _steps_so_far(ends) % limit == 0 if limit else none
    add("at max_episode_steps", at_limit)

    known = {*flags, *evidence.absent}
    if len(known) < 2:
        _refuse_unread(evidence, np.append(ends[:-1], True), terminated)
    time_outs_are_known = "done" in flags or ("truncated" in known and (flags or len(known) > 1))
    if not (evidence.complete or time_outs_are_known or limit or jumps is not None or final.any()):
        raise ValueError(
            "nothing marks time-outs, so an episode that met a time limit would run on into the "
            "next. Pass max_episode_steps, or name 'truncated' or 'episode' in columns=. If the "
            "env has no time limit, add 'truncated': None."
            if flags
            else "nothing marks the episodes. Name a flag as 'terminated' or 'truncated' in "
            "columns=, or a column of ids as 'episode', or pass max_episode_steps."
        )
    if flags.keys() == {"done"} and "truncated" not in known:
        if limit and limit > 1:
            terminated = terminated & ~at_limit
        elif steps.reward is not None:
            _refuse_time_limit(_steps_so_far(ends)[~final], done[~final])
    if not evidence.recorded and steps.reward is not None and not final.any():
        _refuse_reset_rows(steps.reward, flagged, jumps, evidence.complete)
    return dataclasses.replace(steps, ends=ends, terminated=terminated, truncated=truncated), causes


def _steps_so_far(ends: np.ndarray) -> np.ndarray:
    """Each row's number within its episode, from 1."""
    rows = np.arange(1, len(ends) + 1)
    return rows - np.maximum.accumulate(np.where(np.append(False, ends[:-1]), rows - 1, 0))


def _jumps(steps: Steps) -> np.ndarray:
    """Whether each step's stored successor differs from the next step's observation."""
    observation, successor = steps.stored["observation"], steps.stored["next"]["observation"]
    check_alike(observation, successor)
    size = len(steps.ends)
    differs = np.zeros(size, bool)
    for old, new in zip(jax.tree.leaves(observation), jax.tree.leaves(successor), strict=True):
        if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
            continue  # Images on disk would all have to be decoded.
        step = max(1, CHUNK_BYTES // max(1, row_bytes(old)))
        for start in range(0, size - 1, step):
            stop = min(start + step, size - 1)
            now, after = np.s_[start:stop], np.s_[start + 1 : stop + 1]
            rows: Any = steps.rows
            a, b = (new[now], old[after]) if rows is None else (new[rows[now]], old[rows[after]])
            if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":
                narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
                a, b = a.astype(narrower), b.astype(narrower)
            differs[now] |= ((a != b) & ((a == a) | (b == b))).reshape(len(a), -1).any(1)
    return differs


def _refuse_unread(evidence: Evidence, ends: np.ndarray, terminated: np.ndarray) -> None:
    """Refuse a column of zeros and ones that tells something that the flags do not.

    A flag may be negated, or mark the step after, as one for an episode's start does.
    """
    lasts = (ends & ~evidence.final) | np.roll(evidence.final, -1)
    known = (terminated, ends, lasts, lasts & ~terminated, *evidence.flags.values())
    for name, column in evidence.unread.items():
        column = np.nan_to_num(column)
        if not np.isin(column, (0, 1)).all() or column.min() == column.max():
            continue
        flag = (column != 0)[1:-1]  # The file's own start and end may go unmarked.
        meanings = known[:1] if "termin" in name.lower() else known
        forms = (form[1:-1] for x in meanings for form in (x, np.roll(x, 1)))
        if not any((flag == form).all() or (flag != form).all() for form in forms):
            raise ValueError(
                f"'{name}' may mark where episodes end, and is not read. Name it as 'terminated' "
                "or 'truncated' in columns=. To leave it out, give both of those, with None for "
                "a flag that the data lacks."
            )


def _refuse_time_limit(lengths: np.ndarray, done: np.ndarray) -> None:
    """`done` alone counts as a true ending, unless episodes stop at one longest length."""
    longest = lengths.max()
    if longest > 1 and (count := np.count_nonzero(done & (lengths == longest))) > 1:
        raise ValueError(
            f"{count:,} episodes are done after {longest:,} steps and none is longer, so 'done' "
            f"may also mark a time limit. If it does, pass max_episode_steps={longest}. If every "
            "ending is a true one, add 'truncated': None to columns=."
        )


def _refuse_reset_rows(
    reward: np.ndarray, flagged: np.ndarray, jumps: np.ndarray | None, has_ids: bool
) -> None:
    """Gymnasium's vector envs spend the step after an ending on the reset, with a reward of 0."""
    ended = flagged[:-1]
    if np.count_nonzero(ended) < 3 or not np.array_equal(reward[1:] == 0, ended) or not reward[0]:
        return
    if not (has_ids if jumps is None else jumps[:-1][ended].any()):
        raise ValueError(
            "the reward is 0 in the row after each ending and nowhere else, as when a vector env "
            "spends that step on its reset. Remove those rows, or leave their actions empty."
        )
