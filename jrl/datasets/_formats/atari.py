"""The Atari DQN Replay dataset: from Dopamine's ring buffers to steps in time order.

A row is a frame, the action taken, the reward that followed and whether that ended the episode.
Three blank rows precede each episode, so the four frames up to any step are its state.
"""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from jrl.datasets._columns import values
from jrl.datasets._columns.steps import Steps
from jrl.datasets._dataset import Metadata
from jrl.datasets._formats import dopamine
from jrl.datasets._formats.dopamine import Checkpoint, Rows
from jrl.datasets._frames import STACK, Frames
from jrl.datasets._io.files import walk
from jrl.datasets._options import Options

# The files of TorchRL's unpacked copy.
PARTS = r"data(/.*)?|[^/]*\.memmap|meta\.json"

_PADS = STACK - 1
# The published runs end with this checkpoint, which is only partly new.
_PARTIAL = 50


@dataclasses.dataclass
class _Stream:
    """Rows without a gap in time. The first `history` only serve later rows' states."""

    pieces: list[Rows]
    history: int = _PADS


def detect(path: Path, options: Options) -> bool:
    folder = path if path.is_dir() else path.parent
    return (path.is_dir() or dopamine.is_column(path)) and bool(dopamine.find(folder))


def game_of(folder: Path) -> Path:
    """The folder of the game whose checkpoints are in this one."""
    return dopamine.find(folder)[0].game


def read(path: Path, options: Options, stack: ExitStack) -> Steps:
    """Read the checkpoint that a file is part of, or all those in a folder and below it."""
    if path.is_dir():
        sets = [found for folder, _ in walk(path) for found in dopamine.find(folder)]
        sets = [found for found in sets if found.game == sets[0].game]
    else:
        number = re.search(r"(\d+)\.gz$", path.name.lower())
        sets = [x for x in dopamine.find(path.parent) if not number or x.number == int(number[1])]
    if not sets:
        raise ValueError("the other files of its checkpoint are missing")
    streams = list(_streams(dopamine.read(sets, options)))
    shapes = {piece.frames.shape[1:] for stream in streams for piece in stream.pieces}
    if len(shapes) > 1:
        raise ValueError(f"the checkpoints' frames differ in shape: {sorted(shapes)}")
    zeros = np.zeros(_PADS, np.uint8)
    blank = np.zeros((_PADS, *shapes.pop()), np.uint8)
    padding = Rows(blank, zeros == 0, zeros, zeros, zeros, zeros != 0)

    pieces, served, withheld = [], [], []
    for stream in streams:
        own = [padded for piece in stream.pieces for padded in _with_pads(piece, padding)]
        mask = ~_pads(own)
        mask[: stream.history] = False
        pieces += [*own, padding]
        served += [mask, np.zeros(_PADS, bool)]
        # The newest row waits for a successor, so Dopamine withholds it even if it is terminal.
        newest = np.arange(len(mask)) == len(mask) - 1
        withheld += [newest & _joined(own, "invalid"), padding.invalid]
    is_step = np.concatenate(served)
    rows = np.flatnonzero(is_step)
    terminated = values.flags(_joined(pieces, "terminal")[rows], "terminal")
    terminated &= ~np.concatenate(withheld)[rows]
    ends = ~is_step[1:][rows]
    notes = {
        "checkpoints": ", ".join(map(str, options.checkpoints or sorted({x.number for x in sets}))),
        "episode ends": "at terminal steps, at blank frames, and where the checkpoints have a gap",
        "left out": "blank frames between episodes, and unwritten or stale rows",
    }
    return Steps(
        Metadata(sets[0].game.name, notes=notes),
        {"observation": Frames([p.frames for p in pieces]), "action": _actions(pieces, is_step)},
        ends,
        values.rewards(_joined(pieces, "reward")[rows], "reward"),
        terminated,
        rows=rows,
        followed=~ends | terminated,  # As in Dopamine, a blank frame follows a terminal step.
    )


def _streams(checkpoints: list[tuple[Checkpoint, Rows, int | None]]) -> Iterator[_Stream]:
    """Put each ring in time order, and join those that `add_count` shows to follow one another."""
    stream = _Stream([])
    previous: tuple[Checkpoint, Rows, int | None] | None = None
    for checkpoint in checkpoints:
        files, rows, count = checkpoint
        if previous and previous[0].run != files.run:
            previous = None
        if count is None or rows.frames.ndim > 3:
            follows = previous and previous[0].number == files.number - 1
            rows = _without_count(files, rows, previous[1] if previous and follows else None)
            if rows.frames.ndim > 3:
                envs = range(rows.frames.shape[1])
                yield from (_Stream([rows[:, env]]) for env in envs)
            else:
                yield _Stream([rows])
            previous = (files, checkpoint[1], None)
            continue
        capacity = len(rows)
        new = count - previous[2] if previous and previous[2] is not None else -1
        held = min(count, capacity)
        if previous and 0 <= new <= held and _continues(previous[1], rows, count - new, held - new):
            stream.pieces += _latest(rows, count, new)
        else:
            # Dopamine never samples the four oldest rows of a full ring.
            stream = _Stream(_latest(rows, count, held), STACK if count >= capacity else _PADS)
            yield stream
        previous = checkpoint


def _latest(rows: Rows, count: int, size: int) -> list[Rows]:
    """The last `size` of the `count` rows that were written to a ring, oldest first."""
    cursor = count % len(rows)
    return [rows[len(rows) - max(size - cursor, 0) :], rows[max(cursor - size, 0) : cursor]]


def _continues(before: Rows, after: Rows, count: int, shared: int) -> bool:
    """Whether two rings agree on the last `shared` of the first `count` rows, as one run's do."""
    if len(before) != len(after):
        return False
    pairs = zip(_latest(before, count, shared), _latest(after, count, shared), strict=True)
    return all(np.array_equal(a.action, b.action) for a, b in pairs)


def _without_count(files: Checkpoint, rows: Rows, before: Rows | None) -> Rows:
    """The rows that are sure to be in time order, given how the published data was saved."""
    if rows.frames.ndim > 3:
        return rows
    stop = len(rows) - 1  # The last row is the oldest, or was never written.
    if before is not None and before.frames.shape == rows.frames.shape:
        stop = min(stop, _stale_from(before, rows))
    elif files.number == _PARTIAL:
        raise ValueError(
            f"checkpoint {_PARTIAL} is only partly new, and without add_count nothing in it shows "
            f"where the rest begins, which repeats checkpoint {_PARTIAL - 1}. Load the folder that "
            f"holds both, with checkpoints=[{_PARTIAL - 1}, {_PARTIAL}]."
        )
    written = np.flatnonzero(~rows.blank[:stop])
    return rows[: written[-1] + 1 if len(written) else 0]


def _stale_from(before: Rows, rows: Rows) -> int:
    """The first of the final rows that still hold what they did a checkpoint earlier."""
    changed = (before.action != rows.action) | (before.terminal != rows.terminal)
    changed = np.flatnonzero((changed | (before.reward != rows.reward))[:-1])
    start, stop = changed[-1] + 1 if len(changed) else 0, len(rows) - 1
    last = np.s_[max(stop - 2 * STACK, 0) : stop]  # Fewer rows could agree by chance.
    if start > last.start or not np.array_equal(before.frames[last], rows.frames[last]):
        return stop
    while not np.array_equal(before.frames[start], rows.frames[start]):
        start += 1
    return int(start or stop)


def _with_pads(rows: Rows, padding: Rows) -> Iterator[Rows]:
    """Add the blank rows between episodes to data that was not written with them."""
    starts = np.flatnonzero(rows.terminal[:-1]) + 1
    if rows.blank[starts].any():
        starts = starts[:0]
    for start, stop in zip([0, *starts], [*starts, len(rows)], strict=True):
        yield from (padding, rows[start:stop]) if start else (rows[:stop],)


def _pads(pieces: list[Rows]) -> np.ndarray:
    """Which rows are padding: the three after a terminal step, and any three alone that are zero.

    The second kind is the only trace of an episode that ended without a terminal step.
    """
    terminal = _joined(pieces, "terminal") != 0
    zero = _joined(pieces, "blank") & ~terminal
    zero &= (_joined(pieces, "action") == 0) & (_joined(pieces, "reward") == 0)
    edges = np.flatnonzero(np.diff(zero, prepend=False, append=False))
    starts = edges[::2][edges[1::2] - edges[::2] == _PADS]
    starts = np.concatenate([starts, np.flatnonzero(terminal) + 1])
    pads = np.zeros(len(terminal) + _PADS, bool)
    pads[starts[:, None] + np.arange(_PADS)] = True
    return pads[:-_PADS]


def _actions(pieces: list[Rows], is_step: np.ndarray) -> np.ndarray:
    action = np.where(is_step, _joined(pieces, "action"), 0)
    if (
        action.min() < 0
        or action.max() >= 2**31
        or (action.dtype.kind == "f" and (action % 1).any())
    ):
        raise ValueError(f"actions should count from 0, but span {action.min()} to {action.max()}")
    return action.astype(np.int32, copy=False)


def _joined(pieces: list[Rows], name: str) -> np.ndarray:
    return np.concatenate([getattr(piece, name) for piece in pieces])
