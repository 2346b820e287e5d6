"""`load`: from a path or a dict to a dataset."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from jrl._common.counts import check_count
from jrl.datasets._columns import named, roles
from jrl.datasets._columns.steps import Steps, assemble
from jrl.datasets._dataset import Dataset
from jrl.datasets._discovery import locate
from jrl.datasets._errors import blame
from jrl.datasets._formats import batches
from jrl.datasets._options import FOR_COLUMNS, Options
from jrl.specs import Spec


def load(
    path: str | os.PathLike[str] | Mapping[str, Any],
    *,
    columns: Mapping[str, Any] | None = None,
    split: str | None = None,
    action_spec: Spec = None,
    infos: bool = False,
    max_episode_steps: int | None = None,
    autoreset: Literal["next_step", "same_step", "disabled"] | None = None,
    checkpoints: Iterable[int] | None = None,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = True,
    masks: bool = True,
) -> Dataset:
    """Open a dataset, recognising its format. Nothing is downloaded or unpickled.

    Args:
        path: A file, a folder, a folder above or inside the dataset's, or a local Minari id. Or a
            dict of arrays, with D4RL's keys or as a flat batch; its arrays are not copied.
        columns: Which columns are the `"observation"`, `"action"`, `"reward"`,
            `"next_observation"`, `"terminated"`, `"truncated"`, `"done"`, `"start"`, `"episode"`,
            `"env"` and `"step"`. Each is a name, a list of names to join into a vector, a dict of
            those, or None for none. `*` in a name matches any text, and `~` before a flag's name
            negates it. Keys that are left out go by the conventional names.
        split: robomimic: the list in the file's `mask` whose demos to read, such as `"train"`.
        action_spec: The env's, in place of the one that is stored or inferred.
        infos: Also read the other columns that have a row for each step, into `infos`.
        max_episode_steps: The env's time limit, for columns that do not record time-outs. No
            episode is then longer.
        autoreset: How the logged env was reset, as in Gymnasium's `AutoresetMode`. By default the
            data must show it.
        checkpoints: Atari: the numbers of the checkpoints to read from each run. By default, all.
        cache: Atari: where frames are unpacked. By default `$JRL_CACHE`, or `~/.cache/jrl`.
        progress: Atari: whether to show a bar while unpacking.
        masks: Whether an `action_mask` among the columns or Minari's infos says which discrete
            actions are legal.

    Raises:
        FileNotFoundError: There is no such path.
        DatasetError: The data is damaged, in no known format, or can be read in two ways.

    Examples:
        >>> load({
        ...     "observations": [[0.0], [1.0], [2.0]],
        ...     "actions": [1, 0, 1],
        ...     "rewards": [0.0, 0.0, 1.0],
        ...     "terminals": [False, False, True],
        ...     "timeouts": [False, False, False],
        ... })
        Dataset('the dict', 3 transitions, 1 episodes)
    """
    if max_episode_steps is not None:
        check_count(max_episode_steps, "max_episode_steps")
    if autoreset not in (None, "next_step", "same_step", "disabled"):
        raise ValueError(f"autoreset is {autoreset!r}, not 'next_step', 'same_step' or 'disabled'")
    if not isinstance(path, str | os.PathLike | Mapping):
        raise TypeError(
            f"expected a path or a dict of columns, but got a {type(path).__name__}. For a list of "
            "rows, pass {key: [row[key] for row in rows] for key in rows[0]}."
        )
    if columns is not None:
        roles.check(columns)
    options = Options(
        columns=columns or {},
        split=split,
        action_spec=action_spec,
        infos=infos,
        max_episode_steps=max_episode_steps,
        autoreset=autoreset,
        checkpoints=None if checkpoints is None else list(checkpoints),
        cache=None if cache is None else Path(cache).expanduser(),
        progress=progress,
        masks=masks,
    )
    if isinstance(path, Mapping):
        with blame("the dict"):
            _refuse_ignored(options, FOR_COLUMNS, "a dict")
            return _assemble(batches.read_dict(path, "the dict", options), options)
    format, place = locate(path, options)
    with blame(place), contextlib.ExitStack() as stack:
        _refuse_ignored(options, format.options, f"{format.name} data".strip())
        found = format.read(place, options, stack)
        steps = found if isinstance(found, Steps) else named.read(found, place.name, options)
        return _assemble(steps, options)


def _assemble(steps: Steps, options: Options) -> Dataset:
    if options.action_spec is not None:
        steps.metadata = dataclasses.replace(steps.metadata, action_spec=options.action_spec)
    return assemble(steps)


def _refuse_ignored(options: Options, taken: tuple[str, ...], kind: str) -> None:
    for name in (*FOR_COLUMNS, "split", "checkpoints"):
        if name not in taken and getattr(options, name) not in (None, {}):
            raise ValueError(f"`{name}` would be ignored, since it does not apply to {kind}")
