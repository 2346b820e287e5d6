"""What jrl reads from the `info` of Gymnasium's envs: numbers to record, and action masks."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jrl._common.masks import MASK, as_mask
from jrl.specs import Spec


class Numbers:
    """Reads one number for each key and env. It is NaN where the `info` lacks the key."""

    def __init__(self, keys: tuple[str, ...], dtype: np.dtype) -> None:
        self._keys, self._dtype, self._unseen = keys, dtype, set(keys)

    def read(self, infos: Sequence[Mapping[str, Any]], done: np.ndarray) -> list[np.ndarray]:
        if self._unseen:
            self._watch(infos, done)
        return [
            np.array([as_number(info.get(key), key) for info in infos], self._dtype)
            for key in self._keys
        ]

    def _watch(self, infos: Sequence[Mapping[str, Any]], done: np.ndarray) -> None:
        self._unseen.difference_update(*infos)
        if self._unseen and done.any():
            warnings.warn(
                f"an episode has ended, and no info has had {sorted(self._unseen)} so far, so NaN "
                f"is recorded. The last one has {list(infos[int(done.argmax())])}.",
                stacklevel=2,
            )
            self._unseen.clear()


def as_number(value: Any, key: str) -> float:
    """One entry of an `info`. None stands for a missing one."""
    if value is None:
        return np.nan
    array = np.asarray(None if isinstance(value, Mapping) else value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"info['{key}'] is {value!r}; 'info_keys' records one number or flag")
    return float(array.item())


def read_masks(
    infos: Sequence[Mapping[str, Any]], action_spec: Spec, done: np.ndarray | None
) -> list[np.ndarray]:
    """Stack the envs' masks into leaves. Only an episode's last `info` may lack one."""
    masks = []
    for i, info in enumerate(infos):
        if info.get(MASK) is None and (done is None or not done[i]):
            raise ValueError(
                f"info['{MASK}'] is missing within an episode, though the env's first reset gave "
                "it. Give it on every step, or pass masks=False to ignore it."
            )
        masks.append(jax.tree.leaves(as_mask(info.get(MASK), action_spec, name=f"info.{MASK}")))
    return [np.array(parts) for parts in zip(*masks, strict=True)]


def info_of(infos: Any, i: int) -> dict[str, Any]:
    """One env's part of a vector env's `info`, where `_key` flags the envs that gave `key`."""
    if not isinstance(infos, Mapping):
        return infos[i] or {}
    return {
        key: info_of(value, i) if isinstance(value, Mapping) else _row(value, i)
        for key, value in infos.items()
        if not (str(key).startswith("_") and key[1:] in infos)
        and (f"_{key}" not in infos or infos[f"_{key}"][i])
    }


def _row(value: Any, i: int) -> Any:
    return value[i] if isinstance(value, tuple | list) or np.ndim(value) else value
