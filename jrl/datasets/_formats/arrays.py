"""Named arrays in HDF5, `.npz`, a folder of `.npy` or a dict, and the layouts published in them."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jrl.batch import Shape
from jrl.datasets._columns import roles, values
from jrl.datasets._errors import DatasetError
from jrl.datasets._io import hdf5, npy
from jrl.datasets._io.files import listing, starts_with
from jrl.datasets._io.source import Columns
from jrl.datasets._options import Options

PARTS = r"[^/]*\.npy"
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")

# VQ-BeT's padded trajectories: the file of each set's mask, then its observation and its action.
_VQ_BET: dict[str, tuple[Any, str]] = {
    "mask_save": (["ob_save", "goal_save"], "a_save"),
    "existence_mask": ("observations_seq", "actions_seq"),
    "multimodal_push_masks": ("multimodal_push_observations", "multimodal_push_actions"),
    "data_msk": ("data_obs", "data_act"),
}


def detect_hdf5(path: Path, options: Options) -> bool:
    is_named = path.is_file() and path.suffix.lower() in HDF5_SUFFIXES
    return is_named or starts_with(path, hdf5.SIGNATURE)


def read_hdf5(path: Path, options: Options, stack: ExitStack) -> Columns:
    root = stack.enter_context(hdf5.open_hdf5(path))
    return with_layout(hdf5.Flat(root, path if options.columns else None), options)


def detect_npz(path: Path, options: Options) -> bool:
    return any(name.endswith(".npy") for name in npy.zip_members(path))


def read_npz(path: Path, options: Options, stack: ExitStack) -> Columns:
    return with_layout(npy.Archive(path, stack.enter_context(npy.open_zip(path))), options)


def detect_folder(path: Path, options: Options) -> bool:
    names = npy.Folder(path).names() if path.is_dir() else []
    return any(action in names for _, action in _VQ_BET.values()) or has_roles(names, options)


def read_folder(path: Path, options: Options, stack: ExitStack) -> Columns:
    columns = npy.Folder(path)
    for mask, (observation, action) in _VQ_BET.items():
        if action in columns.names():
            for name in (mask, *jax.tree.leaves(observation)):
                if f"{name}.npy" not in listing(path):
                    raise DatasetError(f"{path / name}.npy: the file is missing")
            view = _unpadded(columns, mask, time_major=mask == "existence_mask")
            view.roles = {"observation": observation, "action": action}
            return view
    return with_layout(columns, options)


def has_roles(names: list[str], options: Options) -> bool:
    """Whether an observation and an action are among these columns."""
    given = [
        role
        for role, x in options.columns.items()
        if any(roles.find(name, names) for name in jax.tree.leaves(x))
    ]
    return {"observation", "action"} <= {*given, *map(roles.conventional, names)}


def with_layout(columns: Columns, options: Options) -> Columns:
    """The columns with their episodes and roles, if they are in a published layout."""
    names = {name.lower(): name for name in columns.names()}
    if {"obs", "acts", "indices"} <= names.keys():
        return _imitation(columns, names)
    for mask in names.keys() & {"mask", "masks"}:
        is_named = names[mask] in jax.tree.leaves(dict(options.columns))
        if not is_named and (columns.shape(names[mask]) or ())[1:] not in ((), (1,)):
            return _unpadded(columns, names[mask])

    view = _View(columns)
    if "discrete_action" in names and np.any(columns.read(names["discrete_action"])):  # d3rlpy.
        for name in (name for name in names.values() if roles.conventional(name) == "action"):
            view.replaced[name] = values.scalars(columns.read(name), name).astype(np.int64)
    found = {roles.conventional(name): name for name in names.values()}
    found |= {role: name for role, name in options.columns.items() if name is not None}
    if not found.keys() & {"episode", "env"} and not options.columns.get("step"):
        _mark_episodes(view, names, found, options)
    return view


def _mark_episodes(view: "_View", names: dict[str, str], found: Any, options: Options) -> None:
    """`names` has each column by its lower-case name, and `found` by its role."""

    def flag(name: str) -> np.ndarray:
        column = view.replaced.setdefault(names[name], view.read(names[name]))  # Read only once.
        return values.flags(column, names[name])

    def end_at(name: str, ends: np.ndarray, terminated: str | None = None) -> None:
        lasts = np.flatnonzero(np.append(ends[:-1], True))
        view.lengths, view.lengths_from = np.diff(lasts, prepend=-1), names[name]
        view.roles = {"terminated": terminated, "done": None}

    is_own = bool(options.columns.keys() & set(roles.FLAGS))
    # OGBench has no time-outs. In its single tasks, a mask of 0 stops the bootstrap.
    may_be_ogbench = "truncated" not in found and not is_own
    masks = f"~{names['masks']}" if may_be_ogbench and "masks" in names else None
    if "episode_terminals" in names:  # d3rlpy 1.x, which may also flag the row before the last.
        ends = flag("episode_terminals")
        end_at("episode_terminals", ends, names.get("terminals"))
        if "terminals" in names:
            view.replaced[names["terminals"]] = flag("terminals") & np.append(ends[:-1], True)
    elif (
        may_be_ogbench and "valids" in names and not flag("valids")[-1:].any()
    ):  # Its compact form.
        end_at("valids", ~flag("valids"), masks)
        if masks:
            view.replaced[names["masks"]] = flag("masks") | ~flag("valids")
    elif is_own or not names.keys() & {"terminals", "dones"}:
        return
    elif masks and not {"terminals", "dones"} <= names.keys():
        name = "terminals" if "terminals" in names else "dones"
        end_at(name, flag(name), masks)
    elif "done" in found or "terminals" not in names:
        return
    elif not found.keys() & {"reward", "truncated"}:  # OGBench, if all episodes are equally long.
        if len(set(np.diff(np.flatnonzero(flag("terminals")), prepend=-1))) == 1:
            end_at("terminals", flag("terminals"))
    elif names.keys() == {"observations", "actions", "rewards", "terminals", "infos"}:
        view.roles = {"truncated": None}  # D4RL's Kitchen, where every demonstration is flagged.
    elif {"rewards", "timeouts"} <= names.keys():
        # D4RL's AntMaze flags every step near the goal, which it also rewards, and goes on.
        near, ends = flag("terminals"), flag("timeouts")
        goes_on = len(near) == len(ends) and ends.any() and (near[1:] & (near & ~ends)[:-1]).any()
        if goes_on and np.array_equal(np.ravel(view.read(names["rewards"])), near):
            end_at("timeouts", ends, names["terminals"])


class _View(Columns):
    """Other columns, of which some are `replaced` or added, and the rest pass through `change`."""

    def __init__(self, base: Columns, change: Callable[[str, Any], Any] | None = None) -> None:
        self._base, self._change = base, change
        self.replaced: dict[str, Any] = {}

    def names(self) -> list[str]:
        names = self._base.names()
        return names + [name for name in self.replaced if name not in names]

    def shape(self, name: str) -> Shape | None:
        is_changed = self._change is not None or name in self.replaced
        return super().shape(name) if is_changed else self._base.shape(name)

    def read(self, name: str) -> Any:
        if name in self.replaced:
            return self.replaced[name]
        column = self._base.read(name)
        if self._change is None:
            return column
        return jax.tree.map(functools.partial(self._change, name), values.arrays(column, name))


def _unpadded(columns: Columns, name: str, time_major: bool = False) -> Columns:
    """Trajectories of `[N, T, ...]`, with the valid steps first, laid end to end."""
    mask = values.native(columns.read(name), name)
    if mask.ndim < 2 or mask.shape[2:] not in ((), (1,)) or not np.isin(mask, (0, 1)).all():
        raise ValueError(f"'{name}', of shape {mask.shape}, should be [N, T] and hold 0 or 1")
    shape, axis = mask.shape[:2], int(time_major)
    valid = (mask.reshape(shape) != 0).swapaxes(0, axis)
    if (gaps := (valid[:, 1:] & ~valid[:, :-1]).any(1)).any():
        raise ValueError(f"in trajectory {gaps.argmax()} of '{name}', a step follows padding")

    def unpad(key: str, column: Any) -> np.ndarray:
        if column.shape[:2] != shape:
            raise ValueError(
                f"the columns differ in length: '{key}' has shape {column.shape}, '{name}' {shape}"
            )
        return column[np.arange(len(column))].swapaxes(0, axis)[valid]

    view = _View(columns, unpad)
    view.lengths, view.lengths_from = valid.sum(1), name
    return view


def _imitation(columns: Columns, names: Mapping[str, str]) -> Columns:
    """The imitation library's files, where only `obs` has a row for an episode's last state."""
    size = len(values.arrays(columns.read(names["acts"]), "acts"))
    stops = np.append(values.scalars(columns.read(names["indices"]), "indices"), size).astype(int)
    lengths, rows = np.diff(stops, prepend=0), (columns.shape(names["obs"]) or (0,))[0]
    if (lengths <= 0).any() or rows != size + len(stops):
        raise ValueError(
            f"'indices' does not cut {size:,} actions into episodes that each have one more of the "
            f"{rows:,} observations"
        )
    view = _View(columns, lambda _, x: np.insert(x, stops, 0, axis=0) if len(x) == size else x)
    view.lengths, view.lengths_from = lengths + 1, "indices"
    view.final_rows = np.insert(np.zeros(size, bool), stops, True)
    view.roles = {"action": "acts"} | ({"reward": "rews"} if "rews" in names else {})
    if "terminal" in names:
        terminal = values.flags(columns.read(names["terminal"]), "terminal")
        if len(terminal) != len(stops):
            raise ValueError(f"'terminal' has {len(terminal)} flags for {len(stops)} episodes")
        view.replaced[names["terminal"]] = view.final_rows & np.repeat(terminal, view.lengths)
    return view
