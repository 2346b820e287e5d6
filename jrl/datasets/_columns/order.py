"""The order in time of logged rows, by their columns `episode`, `env` and `step`."""

import contextlib
import datetime
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jrl.datasets._columns import values
from jrl.datasets._errors import hint
from jrl.datasets._io.source import Columns

_TELL_APART = (
    "If several envs were logged, name their column as 'env' in columns=. If ids are used again, "
    "give 'episode' a list of columns that tells them apart."
)


class Order(NamedTuple):
    """The file's `rows` in time order, or None if they are in order already.

    Attributes:
        cuts: In that order, whether a row is not followed by its successor.
        complete: Whether every episode's end is among the cuts.
        seams: Whether the following row may be another env's.
        roles: The columns that said so.
        elapsed: Each row's number within its episode, from 1, or 0 if no counter shows it.
    """

    rows: np.ndarray | None
    cuts: np.ndarray
    complete: bool
    seams: np.ndarray
    roles: dict[str, Any]
    elapsed: np.ndarray | int = 0


def find(
    columns: Columns, named: Mapping[str, Any], candidates: Mapping[str, list[str]], size: int
) -> Order:
    """Order the rows by the `named` columns, and by the `candidates` whose values fit a role."""
    roles = {role: named[role] for role in ("episode", "env", "step") if named.get(role)}
    for role in ("episode", "env"):
        if names := [name for name in candidates.get(role, ()) if _holds_ids(columns, name)]:
            roles[role] = names
    ids = {role: _identities(columns, roles[role], role, size) for role in roles.keys() - {"step"}}
    if not roles and not candidates.get("step"):
        return Order(None, np.zeros(size, bool), False, np.arange(size) == size - 1, roles)

    groups = _by_first_row([np.zeros(size, int), *ids.values()])
    for name in candidates.get("step", ()):
        if "step" not in roles and _counts_steps(columns, name, groups):
            roles["step"] = name
    steps = _steps(columns, roles["step"], size) if "step" in roles else None
    sort_by_step = steps is not None and "episode" in ids
    envs = ids.get("env", np.zeros(size, int))
    rows = np.lexsort(
        [groups, envs] if steps is None or not sort_by_step else [steps, groups, envs]
    )
    cuts, complete = np.diff(groups[rows]) != 0, "episode" in ids
    in_order, elapsed = (rows == np.arange(size)).all(), np.zeros(size)
    seams = np.diff(envs[rows]) != 0 if in_order or "env" in ids else cuts

    if steps is not None:
        restarts, missing, stride = _breaks(columns, roles["step"], steps, rows, cuts, sort_by_step)
        cuts, complete = cuts | restarts | missing, complete or bool(restarts.any())
        starts_again = ((np.diff(steps[rows]) < 0) & (np.diff(envs[rows]) == 0)).any()
        origin = steps.min() if starts_again else steps[groups[rows]]
        elapsed = complete * ((steps[rows] - origin) / stride + 1)
    elif (apart := (np.diff(np.argsort(np.argsort(envs, kind="stable"))[rows]) > 1) & ~cuts).any():
        raise ValueError(
            f"the episode in {columns.place(int(rows[1:][apart].min()))} has had rows before, "
            f"with others between. If episodes take turns, name their 'step'. {_TELL_APART}"
        )
    cuts, seams = np.append(cuts, True), np.append(seams, True)
    return Order(None if in_order else rows, cuts, complete, seams, roles, elapsed)


def _holds_ids(columns: Columns, name: str) -> bool:
    """Ids are text or whole numbers, unlike an episode's return or an env's setting."""
    labels = set(columns.labels(name).ravel().tolist())
    fractions = sum(bool(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", str(label))) for label in labels)
    return 2 * fractions <= len(labels)


def _identities(columns: Columns, choice: Any, role: str, size: int) -> np.ndarray:
    """A number for each row's episode or env, from columns of numbers or text."""
    codes = []
    for name in jax.tree.leaves(choice):
        labels = columns.labels(name).reshape(-1)
        if len(labels) != size:
            raise ValueError(f"'{name}' has {len(labels):,} values for {size:,} rows")
        if labels.dtype == object:
            labels = np.array(["" if x is None or x != x else str(x) for x in labels], object)
        is_text = labels.dtype.kind in "OTU"
        if (blank := labels == "" if is_text else labels != labels).any():
            raise ValueError(f"'{name}' names no {role} in {columns.place(int(blank.argmax()))}")
        _, firsts, code = np.unique(labels, return_index=True, return_inverse=True)
        codes.append(code)
        spellings: dict[str, str] = {}
        for row in np.sort(firsts).tolist() if is_text else ():
            label = str(labels[row])
            plain = re.sub(r"[.,]0*$", "", unicodedata.normalize("NFKC", label).casefold())
            if (other := spellings.setdefault(plain, label)) != label:
                raise ValueError(
                    f"'{name}' holds both {other!r} and, in {columns.place(row)}, {label!r}. Spell "
                    f"them alike if they are one {role}, and give them distinct ids if not."
                )
    return _by_first_row(codes)


def _by_first_row(codes: list[np.ndarray]) -> np.ndarray:
    """For each row, the first row that has the same code in every column."""
    firsts = codes[0]
    for code in codes:
        joint = firsts * len(code) + code
        _, index, inverse = np.unique(joint, return_index=True, return_inverse=True)
        firsts = index[inverse]
    return firsts


def _steps(columns: Columns, name: Any, size: int) -> np.ndarray:
    if not isinstance(name, str):
        raise ValueError(f"'step' is one column, not {name}")
    with contextlib.suppress(ValueError, TypeError):
        if "-" in str((labels := columns.labels(name)).flat[0])[4:5] and labels.shape == (size,):
            times = [datetime.datetime.fromisoformat(str(label)) for label in labels]
            return np.array([(time - times[0]).total_seconds() for time in times])
    with hint("If it counts no steps, add 'step': None to columns=."):
        steps = values.scalars(columns.read(name), name, columns.place)
    if len(steps) != size:
        raise ValueError(f"'{name}' has {len(steps):,} values for {size:,} rows")
    return steps.astype(np.int64 if steps.dtype.kind in "biu" else np.float64)


def _counts_steps(columns: Columns, name: str, groups: np.ndarray) -> bool:
    """Whether a column that is named like a step counter is one, and not a step's duration."""
    steps = _steps(columns, name, len(groups))
    levels = np.unique(steps)
    gaps, whole = np.diff(levels), bool((levels % 1 == 0).all())
    even = len(gaps) > 0 and 2 * np.isclose(gaps, gaps.min(), 1e-3, 0).sum() >= len(gaps)
    if even and (levels[0] == 0 or (whole and levels[0] == 1)):
        return True
    rows = np.argsort(groups, kind="stable")
    changes = np.diff(steps[rows])[np.diff(groups[rows]) == 0]
    if (changes >= 0).all():
        return even and whole
    joint = _by_first_row([groups, levels.searchsorted(steps)])
    all_distinct = (joint == np.arange(len(joint))).all()
    if (even and whole and all_distinct) or np.mean(changes < 0) > 0.75:
        raise ValueError(
            f"'{name}' may be the time of rows that are out of order. If it is, add 'step': "
            f"'{name}' to columns=. If the rows are in order, add 'step': None."
        )
    return False


def _breaks(
    columns: Columns, name: str, steps: np.ndarray, rows: np.ndarray, cuts: np.ndarray, by_id: bool
) -> tuple[np.ndarray, np.ndarray, Any]:
    """After which ordered rows the counter starts again, after which it skips, and its stride."""
    gaps = np.diff(steps[rows])
    forward, restarts = gaps[~cuts & (gaps > 0)], ~cuts & (gaps <= 0)
    stride = np.quantile(forward, 0.5, method="lower") if len(forward) else 1
    # A counter starts again from its least value, and a clock within half a tick of that.
    is_clock = (steps % 1 != 0).any() and np.count_nonzero(~cuts & (gaps < 0)) <= len(forward)
    wrong = restarts & (by_id | (steps[rows[1:]] - steps.min() > is_clock * stride / 2))
    if wrong.any() or (restarts.any() and not len(forward)):
        first, second = rows[(wrong if wrong.any() else restarts).argmax() :][:2].tolist()
        advice = "" if by_id else " Rows that are not oldest first need a column 'episode'."
        raise ValueError(
            f"'{name}' is {steps[first]:g} in {columns.place(first)} and {steps[second]:g} in "
            f"{columns.place(second)}, which neither goes on nor starts an episode.{advice} "
            f"{_TELL_APART} If it counts no steps, add 'step': None."
        )
    # A clock that ticks evenly, or nearly so, shows where rows are missing.
    is_even = 2 * np.count_nonzero(np.abs(forward - stride) < stride / 4) >= len(forward)
    return restarts, ~cuts & is_even & (gaps > 1.75 * stride), stride
