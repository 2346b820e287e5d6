"""Data that is already in the batch layout: jrl's rollouts and TorchRL's."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jrl.batch import Batch, get, key_name
from jrl.datasets._columns import endings, named, values
from jrl.datasets._columns.order import Order
from jrl.datasets._columns.roles import CONVENTIONAL, FLAGS
from jrl.datasets._columns.steps import Steps, assemble
from jrl.datasets._dataset import Dataset, Metadata
from jrl.datasets._errors import blame
from jrl.datasets._formats import arrays
from jrl.datasets._io.source import InMemory
from jrl.datasets._options import Options
from jrl.specs import Discrete, Spec

# TorchRL's bookkeeping, which is no part of an observation.
_COUNTERS = ("step_count", "is_init", "episode_reward", "traj_count", "action_mask", "collector")
# These describe the step before, or a buffer that the data has left.
_DROPPED = (*FLAGS, "reward", "index", "priority_weight", "_weight")
_MASKS = ("mask", "collector.mask")
_EPISODE_IDS = ("collector.traj_ids", "episode")


def from_rollout(
    batch: Batch, *, time_axis: int = 0, observation_spec: Spec = None, action_spec: Spec = None
) -> Dataset:
    """Make a dataset of a batch with a time axis and an env axis, one env after another.

    Args:
        batch: `[T, N, ...]`, as `jrl.collectors.rollout` returns.
        time_axis: 1 for TorchRL's `[N, T, ...]`.
        observation_spec: The env's. By default it is inferred from the data.
        action_spec: Likewise.
    """
    if time_axis not in (0, 1):
        raise ValueError(f"time_axis must be 0 or 1; got {time_axis!r}")
    with blame("the rollout"):
        batch = values.arrays(batch, "")
        leaves = jax.tree.leaves_with_path(batch)
        for path, leaf in leaves:
            if leaf.ndim < 2 or leaf.shape[:2] != leaves[0][1].shape[:2]:
                raise ValueError(
                    f"expected a time axis and an env axis, but '{key_name(path)}' has shape "
                    f"{leaf.shape}, and '{key_name(leaves[0][0])}' {leaves[0][1].shape}"
                )
        shape = leaves[0][1].shape[:2]
        lanes = np.moveaxis(np.arange(shape[0] * shape[1]).reshape(shape), time_axis, 1)
        batch = jax.tree.map(lambda x: x.reshape(lanes.size, *x.shape[2:]), batch)
        options = Options(action_spec=action_spec, autoreset="disabled")
        steps = read(batch, "rollout", options, lanes)
        steps.metadata = dataclasses.replace(steps.metadata, observation_spec=observation_spec)
        return assemble(steps)


def read_dict(data: Mapping[str, Any], name: str, options: Options) -> Steps:
    """A flat batch if it has `next`, unless `columns=` says what its observations are."""
    if "next" in data and "observation" not in options.columns:
        return read(dict(data), name, options)
    return named.read(arrays.with_layout(InMemory(data), options), name, options)


def read(batch: Batch, name: str, options: Options, lanes: np.ndarray | None = None) -> Steps:
    """Find the episodes of a flat batch.

    Args:
        lanes: `[envs, T]`, each env's rows in time order. By default one env has them all.
    """
    if not options.columns.keys() <= {*FLAGS, "env"}:
        raise ValueError(
            "`columns` would be ignored, since a batch's keys say what its data is. It takes only "
            "the flags and 'env'."
        )
    batch = values.arrays(batch, "")
    size = values.same_length(batch)
    keys = {key: f"next.{key}" for key in FLAGS if key in batch["next"]}
    keys |= options.columns
    absent = [role for role, key in keys.items() if key is None]
    env = keys.pop(
        "env", next((x for x in CONVENTIONAL["env"] if _first(batch, (x,)) is not None), None)
    )
    batch, rows, ends = _in_order(batch, np.arange(size)[None] if lanes is None else lanes, env)
    stored, outcome = _stored(batch), batch["next"]
    flags = {role: values.flags(_column(batch, x), x)[rows] for role, x in keys.items() if x}
    if not flags:
        raise ValueError(f"'next' has none of {FLAGS}, only {sorted(outcome)}")
    unread = {
        f"next.{key}": np.ravel(column[rows])
        for key, column in stored["next"].items()
        if key != "observation" and isinstance(column, np.ndarray) and column.size == len(column)
    }

    action, spec = stored["action"], options.action_spec
    if (spec is None or (isinstance(spec, Discrete) and not spec.shape)) and _one_hot(action):
        stored["action"], spec = action.argmax(1), spec or Discrete(action.shape[1])
    elif spec is None:
        stored["action"] = values.actions(action)
    metadata = Metadata(name, action_spec=spec, notes={"columns": "those of a batch"})
    steps = Steps(metadata, stored, ends, rows=rows)
    if "reward" in outcome:
        steps.reward = values.rewards(outcome["reward"], "next.reward")[rows]
    time = Order(None, ends, False, np.append(ends[:-1], True), {})
    evidence = endings.Evidence(time, flags, absent, unread, np.zeros(len(rows), bool))
    steps, causes = endings.find(steps, evidence, options)
    done = np.logical_or.reduce(list(flags.values()))
    if (done != (done & steps.terminated)).any() and _erased(stored, rows[done]):
        steps.followed = ~done
    if count := np.count_nonzero(ends[:-1]):
        causes.insert(0, f"{count:,} where the env or the episode's id changes")
    return steps.noting(
        causes, [f"{size - len(rows):,} rows of padding"] if size > len(rows) else []
    )


def _in_order(
    batch: Batch, lanes: np.ndarray, env: str | None
) -> tuple[Batch, np.ndarray, np.ndarray]:
    """The batch without padding, its rows in time order, and where that order is cut."""
    rows = lanes.ravel()
    ends = np.arange(1, len(rows) + 1) % max(lanes.shape[1], 1) == 0
    if (mask := _first(batch, _MASKS)) is not None:
        real = mask[rows] != 0
        ends = (ends | ~np.roll(real, -1))[real]
        batch = jax.tree.map(operator.itemgetter(rows[real]), batch)
        rows = np.arange(len(ends))
    if not len(rows):
        raise ValueError("it holds no steps")
    envs = values.scalars(_column(batch, env), env) if env else None
    episodes = _first(batch, _EPISODE_IDS)
    if envs is not None and episodes is not None:  # Each env may count its episodes from 0.
        episodes = np.unique(np.stack([envs, episodes], 1), axis=0, return_inverse=True)[1].ravel()
    if (ids := envs if episodes is None else episodes) is not None:
        # A collector's batches take turns among its envs. This puts the rows of each id together.
        _, firsts, codes = np.unique(ids[rows], return_index=True, return_inverse=True)
        order = np.argsort(firsts[codes], kind="stable")
        rows, ends = rows[order], ends[order]
        ends[:-1] |= ids[rows[1:]] != ids[rows[:-1]]
    return batch, rows, ends


def _column(batch: Batch, key: str) -> np.ndarray:
    if not isinstance(column := get(batch, str(key).removeprefix("~"), None), np.ndarray):
        raise ValueError(f"the batch has no array '{key}'")
    return values.negated(column) if key.startswith("~") else column


def _first(batch: Batch, keys: tuple[str, ...]) -> np.ndarray | None:
    """The first of these keys that holds one number per row."""
    for key in keys:
        if isinstance(value := get(batch, key, None), np.ndarray) and value.size == len(value):
            return values.scalars(value, key)
    return None


def _erased(stored: Batch, finals: np.ndarray) -> bool:
    """Whether every final successor is a vector of zeros, as TorchRL's D4RL reader leaves it."""
    after = stored["next"]["observation"]
    if not isinstance(after, np.ndarray) or after.dtype.kind != "f" or after[0].size < 2:
        return False
    return not after[finals].any() and bool(stored["observation"][finals].any())


def _stored(batch: Batch) -> Batch:
    """Drop the outcomes, and gather the observation if it goes by other names, such as `pixels`."""
    if not isinstance(batch.get("next"), Mapping) or "action" not in batch:
        raise ValueError(f"expected the keys 'action' and 'next', but found {sorted(batch)}")
    root = {key: value for key, value in batch.items() if key not in (*_DROPPED, "next")}
    after = {key: value for key, value in batch["next"].items() if key not in _DROPPED}
    if "observation" not in root or "observation" not in after:
        keys = sorted((root.keys() & after.keys()) - {*_COUNTERS, "action"})
        if not keys or "observation" in root or "observation" in after:
            raise ValueError(
                "expected an observation both at the root and under 'next', "
                f"but found {sorted(root)} and {sorted(after)}"
            )
        for level in (root, after):
            parts = {key: level.pop(key) for key in keys}
            level["observation"] = parts if len(parts) > 1 else parts[keys[0]]
    return root | {"next": after}


def _one_hot(action: Any) -> bool:
    if not isinstance(action, np.ndarray) or action.ndim != 2 or action.dtype.kind not in "biu":
        return False
    return action.shape[1] > 1 and action.min() == 0 and bool((action.sum(1) == 1).all())
