"""From named columns to steps, for every format that has such columns."""

import contextlib
from typing import Any

import jax
import numpy as np

from jrl.datasets._columns import endings, order, roles, values
from jrl.datasets._columns.steps import Steps
from jrl.datasets._dataset import Metadata
from jrl.datasets._errors import DatasetError, hint
from jrl.datasets._io.files import reserve
from jrl.datasets._io.on_disk import OnDisk
from jrl.datasets._io.source import Columns
from jrl.datasets._options import Options
from jrl.specs import Box

# The legal actions of a row, and of its successor. A plural, or a leading "infos/", is dropped.
_MASKS = {"action_mask": 0, "next_action_mask": 1, "next/action_mask": 1}


def read(columns: Columns, name: str, options: Options) -> Steps:
    """Read the columns that have a role, put their rows in time order, and find the episodes."""
    given = {**columns.roles, **options.columns}
    chosen, candidates = roles.assign(columns.names(), given)
    for role in candidates.keys() & {*roles.FLAGS, "start"}:
        chosen[role] = _only_flag(columns, role, candidates[role])
    used = {role: chosen[role] for role in roles.CONVENTIONAL if chosen.get(role) is not None}
    negated = [role for role in used if str(given.get(role)).startswith("~")]
    data = _values(columns, used, negated, options)
    size = len(data["final"])
    time = _time_order(columns, chosen, candidates, size)
    used |= time.roles

    taken = {*jax.tree.leaves(used), columns.lengths_from}
    unused = [key for key in columns.names() if key not in taken]
    masks = _mask_names(unused) if options.masks else {}
    with hint("To leave out the action masks, pass masks=False."):
        data["masks"] = tuple(_read(columns, masks[i]) if i in masks else None for i in (0, 1))
        values.same_length({"rows": data["final"], "action_mask": data["masks"]})
    data["infos"] = _infos(columns, unused, size) if options.infos else {}
    data = data if time.rows is None else _reordered(data, time.rows)
    if "start" in data:
        time = time._replace(cuts=time.cuts | np.roll(data["start"], -1), complete=True)
    cut_by = columns.lengths_from or _label([time.roles, used.get("start")])

    notes = {role: "~" * (role in negated) + _label(choice) for role, choice in used.items()}
    notes |= {"action_mask": _label(list(masks.values()))} if masks else {}
    stored = {"observation": data["observation"], "action": data["action"]}
    steps = Steps(Metadata(name, notes=notes), stored, time.cuts, data.get("reward"))
    steps.masks = data["masks"]
    if "next_observation" in data:
        stored["next"] = {"observation": data["next_observation"]}
    for key, column in data["infos"].items():
        roles.put(stored, ["infos", *key.removeprefix("infos/").split("/")], column)

    absent = [role for role in chosen if chosen[role] is None]
    steps, causes = endings.find(steps, _evidence(columns, data, time, unused, absent), options)
    if "*" in str(given.get("observation")):
        _refuse_future(used["observation"], data["observation"], steps.ends)
    if count := np.count_nonzero(time.cuts[:-1]):
        causes.insert(0, f"{count:,} by {cut_by}")
    return steps.noting(causes, [x for x in unused if x not in (*data["infos"], *masks.values())])


def _values(
    columns: Columns, names: dict[str, Any], negated: list[str], options: Options
) -> dict[str, Any]:
    """Each role's checked values in the file's order, and which rows are `final` observations."""
    data = {role: _read(columns, names[role]) for role in names if role not in roles.ORDERING}
    if not (size := values.same_length(data)):
        raise ValueError("it holds no rows")
    reserve(32 * size, "Finding the episodes")
    data |= {role: values.negated(data[role]) for role in negated}
    final = np.logical_and.reduce([_blank(x) for x in jax.tree.leaves(data["action"])])
    is_log = columns.is_table or (final.any() and not final.all())
    if columns.lengths is None and (is_log or options.columns):
        data = _without_blanks(columns, data, names, final)
    else:
        data["final"] = np.zeros(size, bool) if columns.final_rows is None else columns.final_rows
    for role in (role for role in ("reward", "start", *roles.FLAGS) if role in data):
        convert = values.rewards if role == "reward" else values.flags
        with hint(f"If it is not '{role}', name another column or None for that in columns=."):
            data[role] = convert(data[role], _label(names[role]), columns.place)

    # One column of someone's own is a choice if it holds whole numbers, none below 0.
    action = data["action"]
    is_own = (is_log or "action" in options.columns) and isinstance(names["action"], str)
    is_scalar = isinstance(action, np.ndarray) and action.ndim == 1
    may_be_choice = is_own and is_scalar and not isinstance(options.action_spec, Box)
    if may_be_choice and ((action >= 0) & (action % 1 == 0)).all():
        action = action.astype(np.int64)
    return data | {"action": values.actions(action)}


def _evidence(
    columns: Columns, data: dict[str, Any], time: order.Order, unused: list[str], absent: list[str]
) -> endings.Evidence:
    final, recorded = data["final"], columns.lengths is not None
    flags = {key: data[key] for key in roles.FLAGS if key in data}
    flagged = np.logical_or.reduce([np.zeros(len(final), bool), *flags.values()])
    is_last = np.append(time.cuts[:-1], True)
    trailing = np.roll(flagged & ~is_last, 1)
    is_late = (trailing & np.roll(~is_last, 2)).any()  # Flags on first rows alone are misplaced.
    if time.complete and not recorded and is_late and is_last[trailing].all():
        final = final | trailing  # One more row after the flag, whatever its action says.
    if final.any():  # A flag beside the final observation is that of the step that led there.
        flags = {key: (x & ~final) | np.roll(x & final, -1) for key, x in flags.items()}
    if not recorded and (time.complete or final.any()):
        _check_places(columns, flags, final, data.get("unrewarded"), time)
    unread = {}
    for name in () if recorded else _per_row(columns, unused, len(final)):
        with contextlib.suppress(ValueError):
            column = _numbers(columns, name)
            column = columns.labels(name).astype("T") if column is None else np.nan_to_num(column)
            unread[name] = np.ravel(column if time.rows is None else column[time.rows])
    return endings.Evidence(time, flags, absent, unread, final, recorded)


def _refuse_future(names: Any, observation: Any, ends: np.ndarray) -> None:
    """Refuse joined columns of which one always holds what another has in the following row."""
    if isinstance(names, dict):
        for key in names:
            _refuse_future(names[key], observation[key], ends)
    elif isinstance(names, list):
        rows = np.flatnonzero(~ends[:-1])
        rows = rows[:: 1 + len(rows) // 256]
        now, after = observation[rows].T, observation[rows + 1].T
        later = {x.tobytes() for x, y in zip(after, now, strict=True) if np.sum(x != y) > 2}
        if entries := [i for i, x in enumerate(now) if x.tobytes() in later]:
            found = _label([names[i] for i in entries] if len(names) == len(now) else names)
            raise ValueError(
                f"the wildcard also matches {found}, with what others hold one step later. Give "
                "those as 'next_observation' in columns=, or list the observation's columns."
            )


def _per_row(columns: Columns, names: list[str], size: int) -> list[str]:
    return [name for name in names if columns.shape(name) in ((size,), (size, 1))]


def _label(choice: Any) -> str:
    return roles.some(jax.tree.leaves(choice))


def _read(columns: Columns, choice: Any) -> Any:
    """A column, a dict of columns, or a list of them joined into one vector."""
    if isinstance(choice, dict):
        return {key: _read(columns, part) for key, part in choice.items()}
    if isinstance(choice, str):
        return values.arrays(columns.read(choice), choice)
    parts = {name: _read(columns, name) for name in choice}
    size = values.same_length(parts)
    for name, part in parts.items():
        if not isinstance(part, np.ndarray):
            raise ValueError(f"'{name}' holds images, which join no vector. Name it in a dict.")
    rows = [parts[name].reshape(size, -1) for name in choice]
    dtype = np.result_type(np.float32, *rows)
    reserve(sum(x.size for x in rows) * dtype.itemsize, f"Joining {_label(choice)}")
    return np.concatenate(rows, 1, dtype=dtype)


def _only_flag(columns: Columns, role: str, names: list[str]) -> str:
    for other in names[1:]:
        if not np.array_equal(columns.read(names[0]), columns.read(other), equal_nan=True):
            raise ValueError(
                f"'{names[0]}' and '{other}' differ, and both stand for '{role}'. Choose one in "
                "columns=."
            )
    return names[0]


def _numbers(columns: Columns, name: str) -> Any:
    """A column without a role, if it holds numbers."""
    try:
        return _read(columns, name)
    except DatasetError:
        raise
    except ValueError:
        return None


def _infos(columns: Columns, unused: list[str], size: int) -> dict[str, Any]:
    """The other numeric columns that have a row for each step."""
    shapes = {name: columns.shape(name) for name in unused if not name.startswith("metadata/")}
    found = {x: _numbers(columns, x) for x, s in shapes.items() if s and s[0] == size}
    return {name: column for name, column in found.items() if column is not None}


def _mask_names(names: list[str]) -> dict[int, str]:
    """The masks of legal actions before and after each step. A column wins over an info."""
    names = sorted(names, key=lambda name: not name.lower().startswith("infos/"))
    plain = {name.lower().removeprefix("infos/").removesuffix("s"): name for name in names}
    return {_MASKS[key]: name for key, name in plain.items() if key in _MASKS}


def _time_order(
    columns: Columns, chosen: dict[str, Any], candidates: dict[str, list[str]], size: int
) -> order.Order:
    if columns.lengths is None:
        per_row = {x: _per_row(columns, candidates.get(x, []), size) for x in roles.ORDERING}
        return order.find(columns, chosen, per_row, size)
    if given := [role for role in roles.ORDERING if chosen.get(role)]:
        raise ValueError(f"'{given[0]}' would be ignored, since the format records its episodes")
    if size != columns.lengths.sum():
        raise ValueError(f"its episodes have {columns.lengths.sum():,} rows, its columns {size:,}")
    cuts = np.zeros(size, bool)
    cuts[np.cumsum(columns.lengths) - 1] = True
    return order.Order(None, cuts, True, np.arange(size) == size - 1, {})


def _reordered(tree: Any, rows: np.ndarray) -> Any:
    leaves = jax.tree.leaves(tree)
    reserve(sum(x.nbytes for x in leaves if isinstance(x, np.ndarray)), "Ordering the rows")
    return jax.tree.map(lambda x: x.reordered(rows) if isinstance(x, OnDisk) else x[rows], tree)


def _blank(column: Any) -> np.ndarray:
    """Whether each row is all NaN, as one of empty cells is."""
    if isinstance(column, OnDisk) or column.dtype.kind != "f":
        return np.zeros(len(column), bool)
    return np.isnan(column).reshape(len(column), -1).all(1)


def _without_blanks(
    columns: Columns, data: dict[str, Any], names: dict[str, Any], final: np.ndarray
) -> dict[str, Any]:
    """Fill the blanks in the rows of final observations. Any other blank is refused."""

    def refuse(rows: np.ndarray, fault: str, advice: str = "") -> None:
        if rows.any():
            raise ValueError(f"{fault} in {columns.place(int(rows.argmax()))}{advice}")

    def filled(name: Any, column: Any, excused: np.ndarray) -> Any:
        if isinstance(column, OnDisk) or column.dtype.kind != "f" or np.isfinite(column).all():
            return column
        for fault, cells in ("has no value", np.isnan(column)), ("is infinite", np.isinf(column)):
            bad = cells.reshape(len(column), -1) & ~excused[:, None]
            parts, entry = jax.tree.leaves(name), bad.argmax() % bad.shape[1]
            one = len(parts) == bad.shape[1]
            label = f"'{parts[entry]}'" if one else f"entry {entry} of {_label(name)}"
            refuse(bad.any(1), f"{label} {fault}")
        return np.where(np.isfinite(column), column, 0)

    def fill(name: Any, tree: Any, excused: np.ndarray) -> Any:
        if isinstance(name, dict):
            return {key: fill(name[key], tree[key], excused) for key in name}
        return jax.tree.map(lambda column: filled(name, column, excused), tree)

    if columns.short_rows is not None:
        refuse(columns.short_rows & ~final, "cells are missing", ", so others may have shifted")
    whole = {
        role: fill(names[role], tree, final & (role != "observation"))
        for role, tree in data.items()
    }
    if "reward" in data:
        rewarded = (whole["reward"] != 0).reshape(len(final), -1).any(1)
        advice = ". A reward belongs beside the action that earned it."
        refuse(final & rewarded, "there is a reward and no action", advice)
        whole["unrewarded"] = _blank(data["reward"])
    return whole | {"final": final}


def _check_places(
    columns: Columns,
    flags: dict[str, np.ndarray],
    final: np.ndarray,
    unrewarded: np.ndarray | None,
    time: order.Order,
) -> None:
    """Refuse flags and final observations that do not lie at the ends of episodes."""

    def refuse(rows: np.ndarray, message: str) -> None:
        if rows.any():
            row = rows.argmax() if time.rows is None else time.rows[rows.argmax()]
            raise ValueError(message.format(columns.place(int(row))))

    flagged = np.logical_or.reduce([np.zeros(len(final), bool), *flags.values()])
    is_last = np.append(time.cuts[:-1], True)
    is_first = np.roll(is_last | final, 1)
    for flag in (x for x in flags.values() if time.complete and not (x & ~is_first).any()):
        refuse(
            flag & ~is_last & ~np.roll(final, -1),
            "the flags of endings are on the first rows of episodes, as in {}. A flag belongs "
            "beside the last action. If the newest row comes first, name a column as 'step'.",
        )
    may_end = is_last | np.roll(flagged, 1)
    if not time.complete and not flags:  # Then such rows are what marks the ends.
        may_end = final
    elif not time.complete and unrewarded is not None:  # With a reward, only the action is lost.
        may_end |= unrewarded
    advice = ". If rows hold the action that led to them, move actions, rewards and flags up one."
    refuse(final & ~may_end, "there is no action in {}, which is not its episode's last" + advice)
    is_first &= ~np.roll(flagged & ~time.seams, 1)  # Ids may advance at the flag, a row early.
    refuse(final & is_first, "there is no action in {}, and no step of its episode before" + advice)
