"""From named columns to steps, for every format that has such columns."""

from typing import Any

import jax
import numpy as np

from jrl.batch import Shape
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
    chosen, candidates = roles.assign(columns.names(), {**columns.roles, **options.columns})
    for role in candidates.keys() & roles.FLAGS:
        chosen[role] = _only_flag(columns, role, candidates[role])
    used = {role: chosen[role] for role in roles.CONVENTIONAL if chosen.get(role) is not None}
    data = _values(columns, used, options)
    size = len(data["final"])
    time = _time_order(columns, chosen, candidates, size)
    used |= time.roles

    taken = set(jax.tree.leaves(used))
    unused = [key for key in columns.names() if key not in taken]
    masks = _mask_names(unused) if options.masks else {}
    with hint("To leave out the action masks, pass masks=False."):
        data["masks"] = tuple(_read(columns, masks[i]) if i in masks else None for i in (0, 1))
        values.same_length({"rows": data["final"], "action_mask": data["masks"]})
    data["infos"] = _infos(columns, unused, size) if options.infos else {}
    data = data if time.rows is None else _reordered(data, time.rows)

    notes = {role: _label(choice) for role, choice in used.items()}
    notes |= {"action_mask": _label(list(masks.values()))} if masks else {}
    stored = {"observation": data["observation"], "action": data["action"]}
    steps = Steps(Metadata(name, notes=notes), stored, time.cuts, data.get("reward"))
    steps.masks = data["masks"]
    if "next_observation" in data:
        stored["next"], steps.followed = {"observation": data["next_observation"]}, ~data["final"]
    for key, column in data["infos"].items():
        roles.put(stored, ["infos", *key.removeprefix("infos/").split("/")], column)

    absent = [role for role in chosen if chosen[role] is None]
    steps, causes = _with_endings(steps, columns, data, time, unused, absent, options)
    if count := np.count_nonzero(time.cuts[:-1]):
        causes.insert(0, f"{count:,} by {columns.lengths_from or _label(time.roles)}")
    return steps.noting(causes, [x for x in unused if x not in (*data["infos"], *masks.values())])


def _values(columns: Columns, names: dict[str, Any], options: Options) -> dict[str, Any]:
    """Each role's checked values in the file's order, and which rows are `final` observations."""
    data = {role: _read(columns, names[role]) for role in names if role not in roles.ORDERING}
    if not (size := values.same_length(data)):
        raise ValueError("it holds no rows")
    reserve(32 * size, "Finding the episodes")
    if columns.lengths is None and (columns.is_table or options.columns):
        data = _without_blanks(columns, data, names)
    else:
        data["final"] = np.zeros(size, bool) if columns.final_rows is None else columns.final_rows
    for role in (role for role in ("reward", *roles.FLAGS) if role in data):
        convert = values.rewards if role == "reward" else values.flags
        with hint(f"If it is not '{role}', name another column or None for that in columns=."):
            data[role] = convert(data[role], _label(names[role]), columns.place)

    # One column of someone's own is a choice if it holds whole numbers, none below 0.
    action = data["action"]
    is_own = (columns.is_table or "action" in options.columns) and isinstance(names["action"], str)
    is_scalar = isinstance(action, np.ndarray) and action.ndim == 1
    may_be_choice = is_own and is_scalar and not isinstance(options.action_spec, Box)
    if may_be_choice and ((action >= 0) & (action % 1 == 0)).all():
        action = action.astype(np.int64)
    return data | {"action": values.actions(action)}


def _with_endings(
    steps: Steps,
    columns: Columns,
    data: dict[str, Any],
    time: order.Order,
    unused: list[str],
    absent: list[str],
    options: Options,
) -> tuple[Steps, list[str]]:
    """Find the episodes' ends, and refuse unread columns that cast doubt on them."""
    final, recorded = data["final"], columns.lengths is not None

    shapes = _scalar_shapes(len(final))
    unused = [] if recorded else [name for name in unused if columns.shape(name) in shapes]

    def numbers(name: str) -> Any:
        if (column := _numbers(columns, name)) is None:
            return None
        return np.ravel(column if time.rows is None else column[time.rows])

    flags = {key: data[key] for key in roles.FLAGS if key in data}
    if final.any():  # A flag beside the final observation is that of the step that led there.
        flags = {key: (x & ~final) | np.roll(x & final, -1) for key, x in flags.items()}
    if not recorded and (time.complete or final.any()):
        _check_places(columns, flags, final, data.get("unrewarded"), time)
    flag_like = {
        x: n for x in filter(endings.is_flag_name, unused) if (n := numbers(x)) is not None
    }
    no_flags = [role for role in absent if role in roles.FLAGS]
    evidence = endings.Evidence(flags, no_flags, flag_like, final, time.complete, recorded)
    steps, causes = endings.find(steps, evidence, options.max_episode_steps)
    if "next" not in steps.stored:  # Otherwise the next observations have confirmed the order.
        ends = steps.ends | np.roll(final, -1)
        for name in unused:
            order.refuse_unread(columns, name, numbers(name), time, ends, (*absent, *time.roles))
    return steps, causes


def _scalar_shapes(size: int) -> list[Shape]:
    return [(size,), (size, 1)]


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
        per_row = {
            role: [name for name in names if columns.shape(name) in _scalar_shapes(size)]
            for role, names in candidates.items()
            if role in roles.ORDERING
        }
        return order.find(columns, chosen, per_row, size)
    if given := [role for role in roles.ORDERING if chosen.get(role)]:
        raise ValueError(f"'{given[0]}' would be ignored, since the format records its episodes")
    if size != columns.lengths.sum():
        raise ValueError(f"its episodes have {columns.lengths.sum():,} rows, its columns {size:,}")
    cuts = np.zeros(size, bool)
    cuts[np.cumsum(columns.lengths) - 1] = True
    return order.Order(None, cuts, True, {})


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
    columns: Columns, data: dict[str, Any], names: dict[str, Any]
) -> dict[str, Any]:
    """Find the rows of final observations and fill their blanks. Any other blank is refused."""
    final = np.logical_and.reduce([_blank(x) for x in jax.tree.leaves(data["action"])])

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
    leading = flagged & is_first & ~is_last & ~np.roll(final, -1)
    if time.complete and not (flagged & ~is_first).any():
        refuse(
            leading,
            "the flags of endings are on the first rows of episodes, as in {}. A flag belongs "
            "beside the last action. If the newest row comes first, name a column as 'step'.",
        )
    may_end = is_last | np.roll(flagged, 1)
    if not time.complete and not flags:  # Then such rows are what marks the ends.
        may_end = final
    elif not time.complete and unrewarded is not None:  # With a reward, only the action is lost.
        may_end |= unrewarded
    refuse(final & ~may_end, "there is no action in {}, which is not its episode's last")
    refuse(final & is_first, "there is no action in {}, and no step of its episode before it")
