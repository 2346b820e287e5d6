"""The order in time of logged rows, by their columns `episode`, `env` and `step`."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jrl.datasets._columns import values
from jrl.datasets._errors import hint
from jrl.datasets._io.source import Columns

_ENV_NAME = re.compile(r"(env|environment|worker|actor|robot|rank|process)(_?(id|idx|index|name))?")
_TIME_NAME = re.compile(r"t|time|time_?stamp|(global_|env_|time_)?steps?|frame|tick")
_TELL_APART = (
    "If several envs were logged, name their column as 'env' in columns=. If ids are used again, "
    "give 'episode' a list of columns that tells them apart."
)


class Order(NamedTuple):
    """The file's `rows` in time order, or None if they are in order already.

    Attributes:
        cuts: In that order, whether a row is not followed by its successor.
        complete: Whether every episode's end is among the cuts.
        roles: The columns that said so.
    """

    rows: np.ndarray | None
    cuts: np.ndarray
    complete: bool
    roles: dict[str, Any]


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
        return Order(None, np.zeros(size, bool), False, roles)

    groups = _by_first_row([np.zeros(size, int), *ids.values()])
    for name in candidates.get("step", ()):
        if "step" not in roles and _counts_steps(columns, name, groups):
            roles["step"] = name
    steps = _steps(columns, roles["step"], size) if "step" in roles else None
    sort_by_step = steps is not None and "episode" in ids
    rows = np.lexsort([groups] if steps is None or not sort_by_step else [steps, groups])
    cuts, complete = np.diff(groups[rows]) != 0, "episode" in ids

    if steps is None:
        _refuse_returns(columns, ids, roles, groups, "env" in named)
    else:
        restarts, missing = _breaks(columns, roles["step"], steps, rows, cuts, sort_by_step)
        cuts, complete = cuts | restarts | missing, complete or bool(restarts.any())
    in_order = (rows == np.arange(size)).all()
    return Order(None if in_order else rows, np.append(cuts, True), complete, roles)


def refuse_unread(
    columns: Columns,
    name: str,
    numbers: np.ndarray | None,
    time: Order,
    ends: np.ndarray,
    settled: Collection[str],
) -> None:
    """Refuse an unread column which suggests that rows do not follow each other in time.

    Args:
        numbers: Its values in time order, unless it holds text.
        settled: The roles that a column has, or that the user says none has.
    """
    is_env, is_time = (bool(x.fullmatch(name.lower())) for x in (_ENV_NAME, _TIME_NAME))
    if numbers is None and not (is_env or is_time):
        return
    column = columns.labels(name).ravel() if numbers is None else numbers
    column = column[time.rows] if numbers is None and time.rows is not None else column
    before, after = column[:-1][~ends[:-1]], column[1:][~ends[:-1]]
    if "env" not in settled and (
        (is_env and (before != after).any()) or _takes_turns(column, ends)
    ):
        role, doubt = "env", "changes within episodes, as if several envs were logged together"
    elif "step" not in settled and is_time and 2 * np.sum(after < before) > len(before):
        role, doubt = "step", "mostly falls within episodes, as if the newest row came first"
    else:
        return
    raise ValueError(
        f"'{name}' {doubt}. If so, add '{role}': '{name}' to columns=. If not, add '{role}': None."
    )


def _takes_turns(column: np.ndarray, ends: np.ndarray) -> bool:
    """Whether it counts round and round within episodes, as the ids of a vector env do."""
    if len(column) < 4 or column[0] not in (0, 1):
        return False
    count = int(np.argmax(column[1:] == column[0])) + 1
    if not 2 <= count <= len(column) // 2:
        return False
    turns = np.arange(len(column)) % count
    return bool((column == column[0] + turns).all() and not ends[turns == count - 1].all())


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
) -> tuple[np.ndarray, np.ndarray]:
    """After which of the ordered rows the step counter starts again, and after which it skips."""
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
    return restarts, ~cuts & is_even & (gaps > 1.75 * stride)


def _refuse_returns(
    columns: Columns, ids: dict[str, np.ndarray], roles: Any, groups: np.ndarray, env_named: bool
) -> None:
    """Without steps, rows with the same id that lie apart may or may not follow each other."""
    envs = ids.get("env", np.zeros(len(groups), int))
    rows = np.argsort(envs, kind="stable")
    if (back := (np.diff(groups[rows]) < 0) & (np.diff(envs[rows]) == 0)).any():
        raise ValueError(
            f"the episode in {columns.place(int(rows[back.argmax() + 1]))} has had rows before, "
            f"with others between. If episodes take turns, name their 'step'. {_TELL_APART}"
        )
    in_turn = (envs == np.arange(len(envs)) % (envs.max() + 1)).all()
    if not (env_named or in_turn or "episode" in ids) and (back := np.diff(envs) < 0).any():
        raise ValueError(
            f"{roles['env']} returns to an earlier value in {columns.place(back.argmax() + 1)}. If "
            f"it tells envs apart, add 'env': {roles['env']} to columns=. If not, add 'env': None."
        )
