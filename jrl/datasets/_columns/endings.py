"""Where episodes end, and whether they truly did. What the data cannot decide is refused."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jrl.datasets._columns import unread
from jrl.datasets._columns.order import Order
from jrl.datasets._columns.steps import Steps, check_alike
from jrl.datasets._options import Options
from jrl.datasets._table import CHUNK_BYTES, row_bytes


class UnorderedError(ValueError):
    """The next observations show that the rows are not in time order."""


class Evidence(NamedTuple):
    """What a file says of its episodes' ends, in time order.

    Attributes:
        flags: Those of `terminated`, `truncated` and `done` that were read.
        absent: The roles that the user or the format says no column has.
        unread: The other columns with one value a row.
        final: Whether a row holds only the observation in which its episode ended.
        recorded: Whether the cuts are the format's own. An episode then goes on after a terminal
            step, as robomimic's demos do once their task is solved.
    """

    time: Order
    flags: dict[str, np.ndarray]
    absent: Collection[str]
    unread: Mapping[str, np.ndarray]
    final: np.ndarray
    recorded: bool = False


def find(steps: Steps, evidence: Evidence, options: Options) -> tuple[Steps, list[str]]:
    """The steps with their `ends`, `terminated` and `truncated`, and what showed further ends."""
    time, flags, final = evidence.time, evidence.flags, evidence.final
    none, limit = np.zeros(len(final), bool), options.max_episode_steps
    done, truncated = flags.get("done", none), flags.get("truncated", none)
    terminated = flags["terminated"] if "terminated" in flags else done & ~truncated
    flagged = truncated if evidence.recorded else truncated | done | terminated
    known = {*flags, *evidence.absent} & {"terminated", "truncated", "done"}
    time_outs_are_known = "done" in flags or ("truncated" in known and (flags or len(known) > 1))
    jumps = _jumps(steps) if "next" in steps.stored else None
    if not evidence.recorded:
        _refuse_negated(flags, time.cuts if jumps is None else time.cuts | jumps)
    if options.autoreset == "next_step":
        if evidence.recorded or not time_outs_are_known:
            raise ValueError("autoreset='next_step' needs a log with a flag at every ending")
        final = final | _reset_rows(steps.reward, flagged, time)
    before_final, causes = np.roll(final, -1), []
    ends = steps.ends & ~before_final

    def add(cause: str, more: np.ndarray) -> None:
        """An episode with a final observation ends in that row, and not at the step before."""
        nonlocal ends
        if count := np.count_nonzero((more & ~before_final & ~ends)[:-1]):
            causes.append(f"{count:,} {cause}")
        ends = ends | (more & ~before_final)

    add("at a final observation", final)
    add("at a flag", flagged)
    if jumps is not None:
        inside = ~(ends | before_final)[:-1]
        if limit != 1 and 2 * np.count_nonzero(jumps[:-1] & inside) > np.count_nonzero(inside):
            raise UnorderedError(
                "most rows do not start from the next observation of the row before them. Both "
                "must have their entries in one order. If envs take turns, give a column of their "
                "ids as 'env' in columns=, or give from_rollout the right time_axis. For "
                "transitions in no order, pass max_episode_steps=1 to load."
            )
        add("where a next observation is not the following row's", jumps)
    at_limit = _steps_so_far(ends) % limit == 0 if limit else none
    add("at max_episode_steps", at_limit)

    lasts = (np.append(ends[:-1], True) | before_final)[~final]
    served = {key: x[~final] for key, x in (flags | {"terminated": terminated}).items()}
    for name, column in evidence.unread.items() if len(known) < 2 else ():
        unread.refuse_flag(name, column[~final], lasts, served, "terminated" in known)
    if not (time.complete or time_outs_are_known or limit or jumps is not None or final.any()):
        raise ValueError(
            "nothing marks time-outs, so an episode that met a time limit would run on into the "
            "next. Pass max_episode_steps, or name 'truncated' or 'episode' in columns=. If the "
            "env has no time limit, add 'truncated': None."
            if flags
            else "nothing marks the episodes. Name a flag as 'terminated' or 'truncated' in "
            "columns=, or a column of ids as 'episode', or pass max_episode_steps."
        )
    settled = {*evidence.absent, *time.roles, *(["episode"] if time.complete else [])}
    for name, column in evidence.unread.items() if jumps is None else ():
        unread.refuse_order(name, column[~final], lasts, settled)
    if flags.keys() == {"done"} and "truncated" not in known:
        if limit and limit > 1:
            terminated = terminated & ~at_limit & ~np.isclose(time.elapsed, limit, 0, 0.01)
        elif steps.reward is not None:
            _refuse_time_limit(_steps_so_far(ends)[~final], done[~final])

    followed, mode = ~final, options.autoreset
    endings = flagged if flagged.any() or limit == 1 else ends
    if mode is None and not final.any():
        runs_on = _runs_on(steps, jumps, endings & ~time.seams)
        if not evidence.recorded:
            reward = np.zeros(len(final)) if steps.reward is None else steps.reward
            _refuse_reset_rows(reward, flagged, time, runs_on)
        mode = "same_step" if runs_on else mode
    if mode == "same_step" and jumps is not None:  # What is stored is the next episode's start.
        followed &= ~endings & ~(ends & ~jumps & ~time.seams & (limit != 1))
    steps = dataclasses.replace(steps, ends=ends, terminated=terminated, truncated=truncated)
    steps.followed = None if jumps is None else followed
    if steps.reward is not None and final.any():
        steps.reward = np.where(final, 0, steps.reward)
    return steps, causes


def _steps_so_far(ends: np.ndarray) -> np.ndarray:
    """Each row's number within its episode, from 1."""
    rows = np.arange(1, len(ends) + 1)
    return rows - np.maximum.accumulate(np.where(np.append(False, ends[:-1]), rows - 1, 0))


def _jumps(steps: Steps) -> np.ndarray:
    """Whether each step's stored successor differs from the next step's observation."""
    observation, successor = steps.stored["observation"], steps.stored["next"]["observation"]
    check_alike(observation, successor)
    size, rows = len(steps.ends), steps.rows
    differs = np.zeros(size, bool)
    for old, new in zip(jax.tree.leaves(observation), jax.tree.leaves(successor), strict=True):
        if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
            continue  # Images on disk would all have to be decoded.
        step = max(1, CHUNK_BYTES // max(1, row_bytes(old)))
        for start in range(0, size - 1, step):
            stop = min(start + step, size - 1)
            now, after = np.s_[start:stop], np.s_[start + 1 : stop + 1]
            a, b = (new[now], old[after]) if rows is None else (new[rows[now]], old[rows[after]])
            if a.dtype != b.dtype and a.dtype.kind == b.dtype.kind == "f":
                narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
                a, b = a.astype(narrower), b.astype(narrower)
            differs[now] |= ((a != b) & ((a == a) | (b == b))).reshape(len(a), -1).any(1)
    return differs


def _runs_on(steps: Steps, jumps: np.ndarray | None, endings: np.ndarray) -> bool | None:
    """Whether the row after an ending mostly starts from its next observation, if that shows."""
    if jumps is None or 2 * np.count_nonzero(jumps[endings]) >= np.count_nonzero(endings):
        return None if jumps is None else False
    rows = np.flatnonzero(endings)[:100] + np.arange(2)[:, None]
    last, first = rows if steps.rows is None else steps.rows[rows]
    leaves = [x for x in jax.tree.leaves(steps.stored["observation"]) if isinstance(x, np.ndarray)]
    return any((x[last] != x[first]).any() for x in leaves) if leaves else None


def _refuse_negated(flags: Mapping[str, np.ndarray], ends: np.ndarray) -> None:
    for role, flag in flags.items():
        clear, ends_inside = ~flag[:-1], ends[:-1]
        if clear.any() and ends_inside[clear].all() and np.count_nonzero(~ends_inside) > 2:
            raise ValueError(
                f"the flag for '{role}' is set wherever episodes go on. If it is 0 at an ending, "
                f"put ~ before its name, as in columns={{'{role}': '~not_done'}}."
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


def _reset_rows(reward: np.ndarray | None, flagged: np.ndarray, time: Order) -> np.ndarray:
    """The rows that a vector env spent on resets. Each holds a final observation."""
    rows = np.roll(flagged & ~time.seams, 1)
    is_varied = reward is not None and len(np.unique(reward[rows])) > 1
    if is_varied or flagged[rows].any() or (time.rows is not None and "env" not in time.roles):
        raise ValueError(
            "with autoreset='next_step', each ending is followed in its env by a row with no flag "
            "and always one reward, and here it is not. Several envs need 'env' in columns=."
        )
    return rows


def _refuse_reset_rows(
    reward: np.ndarray, flagged: np.ndarray, time: Order, runs_on: bool | None
) -> None:
    """Refuse rows after endings that may be resets, unless next observations show otherwise."""
    after = np.roll(flagged & ~time.seams, 1)
    firsts = np.append(False, flagged[:-1])
    if runs_on is False or not firsts.any() or flagged[after].any():
        return
    usual = np.quantile(reward[firsts], 0.5, method="lower")
    same, is_often = reward == usual, np.count_nonzero(reward[firsts] == usual) >= 3
    is_own = is_often and firsts[same].all() and 2 * same.sum() > firsts.sum()
    may_be = after.any() and same[after].all() and (usual == 0 or (is_often and not same.all()))
    is_vector = is_often and "env" in time.roles and time.seams[:-1].any()
    if is_own or (may_be and (runs_on or (is_vector and usual in (0, np.median(reward))))):
        raise ValueError(
            "the row after each ending may be no real step, since a vector env of Gymnasium spends "
            "that step on its reset. If so, pass autoreset='next_step'. If the env was reset "
            "within the last step, pass 'same_step', and if by a call of reset, 'disabled'."
        )
