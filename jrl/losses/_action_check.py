"""Turning the NaN that a discrete action out of range causes into an error, where that can be done.

Compiled code cannot raise, so inside it such an action makes the loss NaN. A direct call on host
data can see the actions, and looks at them unless it can see that the loss is finite.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jrl.batch import Batch, padding_mask
from jrl.losses._pieces import Loss, Nets
from jrl.losses._roles import role

_LossFunction = TypeVar("_LossFunction", bound=Callable[..., Loss])


def checks_actions(name: str) -> Callable[[_LossFunction], _LossFunction]:
    """Decorate a jitted loss whose role `name` scores each discrete action."""
    return lambda loss: cast(Any, _Checked(loss, name))


class _Checked:
    __qualname__: str

    def __init__(self, loss: Any, name: str) -> None:
        functools.update_wrapper(self, loss, updated=())
        self._loss, self._role, self._signature = loss, name, inspect.signature(loss)
        # `jax.export` knows a jitted function by these two.
        self.lower, self.trace = loss.lower, loss.trace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __call__(self, *args: Any, **kwargs: Any) -> Loss:
        total, info = self._loss(*args, **kwargs)
        if not (_on_host(total) and np.isfinite(np.asarray(total))):
            arguments = self._signature.bind(*args, **kwargs).arguments
            _check(arguments["nets"], arguments["batch"], self._role)
        return total, info


def _check(nets: Nets, batch: Batch, name: str) -> None:
    mask = padding_mask(batch)
    if not (_on_host(batch["action"]) and _on_host(mask)):
        return

    def scores(nets: Nets, observation: Any) -> jax.Array | None:
        result = role(nets, name)(observation)
        return result if name == "q" else getattr(result, "logits", None)

    found = jax.eval_shape(scores, nets, batch["observation"])
    if found is None or (count := found.shape[-1]) == 1:
        return
    samples = np.size(batch["advantage"] if "advantage" in batch else batch["next"]["reward"])
    rows = np.reshape(np.asarray(batch["action"]), (samples, -1))
    rows = rows if mask is None else rows[np.asarray(mask).ravel()]
    one_hot = rows.shape[1] > 1
    valid = np.count_nonzero(rows, 1) == 1 if one_hot else np.isin(rows[:, 0], range(count))
    if not valid.all():
        raise ValueError(
            f"'action' holds {rows[np.argmin(valid)].squeeze()}, which is none of the {count} "
            f"actions of '{name}' (0 to {count - 1}, or one-hot)"
        )


def _on_host(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return True
    return not isinstance(x, jax.core.Tracer) and all(d.platform == "cpu" for d in x.devices())
