"""The one rule that turns stored steps into transitions."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jrl.batch import Batch
from jrl.datasets._columns import roles, values
from jrl.datasets._columns.masks import counted_by_mask, with_masks
from jrl.datasets._dataset import Dataset, Metadata
from jrl.datasets._specs import check_rows, with_actions_as
from jrl.datasets._table import Table


@dataclasses.dataclass
class Steps:
    """What a reader found: S steps in time order, over stored rows.

    Attributes:
        stored: Columns nested as a batch: `observation`, `action`, and optionally
            `next.observation` and others.
        ends: `[S]`, whether a step is its episode's last. The last step always is.
        reward, terminated, truncated: `[S]` as stored, or None where the data has none.
        rows: `[S]`, each step's row of `stored`. By default step i is row i.
        followed: `[S]`, whether a step's successor is stored, in `next.observation` or else in
            the next row. By default all are in the one, and all but an episode's last in the other.
        masks: The columns that may hold the legal actions of each stored row, and of its
            successor. Either may be None.
    """

    metadata: Metadata
    stored: Batch
    ends: np.ndarray
    reward: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    rows: np.ndarray | None = None
    followed: np.ndarray | None = None
    masks: tuple[Any, Any] = (None, None)

    def noting(self, ends: list[str], left_out: list[str]) -> Self:
        """Add to the dataset's description what showed the episodes' ends, and what is unread."""
        notes = {"episode ends": ", ".join([*ends, "1 where the data stops"])}
        notes |= {"left out": roles.some(left_out)}
        metadata = dataclasses.replace(self.metadata, notes={**self.metadata.notes, **notes})
        return dataclasses.replace(self, metadata=metadata)


def assemble(steps: Steps) -> Dataset:
    """Keep the steps that are transitions.

    A step whose successor was never stored is none, unless it is terminal. Each episode's last
    transition that is not terminal is truncated, so that no two episodes ever join.
    """
    size, metadata = len(steps.ends), steps.metadata
    ends = np.append(steps.ends[:-1], True)[:size]
    terminated = np.zeros(size, bool) if steps.terminated is None else steps.terminated
    truncated = np.zeros(size, bool) if steps.truncated is None else steps.truncated
    rows = np.arange(size) if steps.rows is None else steps.rows
    if "next" in steps.stored:
        followed = np.ones(size, bool) if steps.followed is None else steps.followed
        check_alike(steps.stored["observation"], steps.stored["next"]["observation"])
    else:
        followed = ~ends if steps.followed is None else steps.followed
    keep = followed | terminated
    advance = None if "next" in steps.stored else followed[keep].view(np.uint8)
    if not keep.any():
        raise ValueError(f"there is no transition among its {size} steps")
    if rows.max() >= 2**31 - 1:
        raise ValueError(f"its {size:,} steps are more than 32-bit indices can count")

    outcome = {"terminated": terminated[keep], "truncated": truncated[keep]}
    lasts = np.flatnonzero(ends)
    lengths = np.diff(lasts, prepend=-1) - ~keep[lasts]
    lasts, lengths = lasts[lengths > 0], lengths[lengths > 0]
    finals = np.cumsum(lengths) - 1
    outcome["truncated"][finals] |= ~outcome["terminated"][finals]
    lost_rewards = np.full(len(lasts), np.nan)
    if steps.reward is not None:
        outcome["reward"] = steps.reward[keep]
        lost_rewards = np.where(keep[lasts], lost_rewards, steps.reward[lasts])

    table = Table(
        values.tidy(steps.stored), rows[keep].astype(np.int32, copy=False), advance, outcome
    )
    if metadata.observation_spec is not None:
        check_rows(metadata.observation_spec, table.stored["observation"], "observation")
    table, action_spec = with_actions_as(metadata.action_spec, table)
    table = with_masks(table, finals, metadata.action_spec, steps.masks)
    if metadata.action_spec is None:
        action_spec = counted_by_mask(action_spec, table)
    kinds = f"{len(table):,} transitions ({np.count_nonzero(outcome['terminated']):,} terminal)"
    count = f"{size:,}: {kinds}, {size - len(table):,} last observations"
    notes = {**metadata.notes, "rows": count}
    metadata = dataclasses.replace(metadata, action_spec=action_spec, notes=notes)
    return Dataset(table, lengths, lost_rewards, metadata)


def check_alike(observation: Any, successor: Any) -> None:
    shapes = [jax.tree.map(lambda x: list(x.shape), tree) for tree in (observation, successor)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"observations have shape {shapes[0]}, but their successors {shapes[1]}")
