"""Columns without a role, whose values may cast doubt on the episodes that were found."""

import re
from collections.abc import Collection, Mapping

import numpy as np

_FLAG_NAME = re.compile(
    r"terminal|terminat|trunc|time_?(out|limit)|cut_?off|(?<![a-z])(done|reset)s?(?![a-z])"
    r"|(^|[/.])(is_|ep_|episode_)?(first|last|end|ended|start|term|mask|discount)s?(_step)?$"
)
_ENV_NAME = re.compile(r"(env|environment|worker|actor|robot|rank|process)_?(id|idx|index|name)?")
_TIME_NAME = re.compile(r"t|time|time_?stamp|(global_|env_|time_)?steps?|frame|tick")


def refuse_flag(
    name: str, column: np.ndarray, ends: np.ndarray, known: Mapping[str, np.ndarray], sure: bool
) -> None:
    """Refuse a column of zeros and one other value that tells something that the flags do not.

    Args:
        known: The flags that were read, and `terminated` as it will be served.
        sure: Whether the file or the user has said which endings are true ones.
    """
    if column.dtype.kind not in "biuf" or len(np.unique(column)) != 2 or column.min() != 0:
        return
    is_negated = 2 * np.count_nonzero(column) > len(column)
    flag = (column != 0) ^ is_negated
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if not _FLAG_NAME.search(words) and (sure or (flag & ~ends).any() or flag.sum() < 2):
        return
    meanings = [known["terminated"], ends, ends & ~known["terminated"], *known.values()]
    meanings = meanings[:1] if "termin" in words or (is_negated and not sure) else meanings
    # It may mark the step after, as a start does. The file's own start and end may go unmarked.
    same = ((flag == np.roll(x, shift))[1:-1] for x in meanings for shift in (0, 1))
    if not any(rows.all() or not rows.any() for rows in same):
        role = "'start'" if flag[0] and not flag[-1] else "'terminated' or 'truncated'"
        raise ValueError(
            f"'{name}' may mark where episodes end, and is not read. Give "
            f"'{'~' * int(is_negated)}{name}' as {role} in columns=. To leave it out, give both "
            "'terminated' and 'truncated', with None for a flag that the data lacks."
        )


def refuse_order(name: str, column: np.ndarray, ends: np.ndarray, settled: Collection[str]) -> None:
    """Refuse a column which suggests that a row is not followed by its successor.

    Args:
        settled: The roles that a column has, or that the user says none has.
    """
    inner, changes = ~ends[:-1], column[1:] != column[:-1]
    if not (changes & inner).any():
        return
    is_time, is_number = bool(_TIME_NAME.fullmatch(name.lower())), column.dtype.kind in "biuf"
    numbers = column.astype(float) if is_number else np.zeros(len(column))
    gaps, starts = np.diff(numbers)[inner], np.flatnonzero(np.append(True, changes))
    stride, restarts = _stride(gaps), numbers[1:] == numbers.min()
    lag = starts[1]  # Envs start together, so this many rows would be one tick of their clock.

    def refuse(role: str, doubt: str, choice: str = f"'{name}'") -> None:
        if role not in settled:
            raise ValueError(
                f"'{name}' {doubt}. If so, add '{role}': {choice} to columns=. If not, add "
                f"'{role}': None."
            )

    several = "as if several envs were logged together"
    if is_time and _most(column[1:][inner] < column[:-1][inner]):
        refuse("step", "mostly falls within episodes, as if the newest row came first")
    elif stride and (is_time or _most(restarts[~inner])):
        if (restarts & changes & inner).any() or (is_time and stride == 1 and (gaps > 1).any()):
            refuse("step", "starts again or skips within episodes, as if rows were missing")
    elif _ENV_NAME.fullmatch(name.lower()) or _takes_turns(column[starts], np.diff(starts)):
        refuse("env", f"changes within episodes, {several}")
    elif (
        len(np.unique(column[starts])) == len(starts)
        and _most(~changes[inner])
        and (changes[~inner].all() or changes.sum() <= np.count_nonzero(~inner))
    ):
        refuse("episode", "takes new values where no episode ends, as if it were their id")
    elif 1 < lag <= len(column) / 3 and _stride(numbers[lag:] - numbers[:-lag]):
        refuse("env", f"advances every {lag:,} rows, {several}", "a column of their ids")


def _stride(gaps: np.ndarray) -> float:
    """The positive value that most gaps have, or 0."""
    usual = np.quantile(gaps, 0.5, method="lower")
    return usual if usual > 0 and _most(np.isclose(gaps, usual, 1e-3, 0)) else 0


def _most(rows: np.ndarray) -> bool:
    return bool(2 * np.count_nonzero(rows) > len(rows))


def _takes_turns(labels: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether runs of one length, with these labels, mostly come round again at one distance."""
    order = np.argsort(labels, kind="stable")
    distances = np.diff(order)[labels[order[1:]] == labels[order[:-1]]]
    if not len(distances) or 2 * (count := np.bincount(distances).argmax()) > len(labels) + 1:
        return False
    is_even = (lengths[: len(labels) - count] == lengths[0]).all()
    return bool(is_even) and _most(labels[count:] == labels[:-count])
