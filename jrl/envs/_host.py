"""What all envs that step on the host share: seeding, action checks and a guard on the state."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jrl.batch import Batch
from jrl.envs._env import Adapter, Step, admit_actions, check_action_values


class HostEnv(Adapter):
    """An adapter for a simulator that keeps its own state.

    The state that it hands out only counts calls. That is enough to notice a caller who goes on
    after someone else has reset or stepped the env, and who would record false transitions.

    A subclass sets `num_envs`, the specs and `check`, and writes four methods on NumPy arrays. The
    mask in their results is that of the observation beside it, or None if the env has no masks.

    - `_reset(seed) -> (observation, mask)` starts every episode.
    - `_step(actions) -> (next, observation, mask)` takes the action's leaves, and restarts the
      episodes that end.
    - `_restart(rows) -> (observation, mask)` starts new episodes in the flagged copies, and
      returns their rows alone.
    - `_close()` releases the simulator.
    """

    jittable = False
    _mask: Any = None  # That of the observation that was last returned to act on.
    _calls = 0
    _steps: int | None = None  # Since the last reset, if there has been one.
    _closed = False

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        if isinstance(key, jax.core.Tracer):
            raise TypeError("a host env cannot run inside jit, scan or vmap; only a JAX env can")
        self._take_turn()
        seed = int(_bits(key)) >> 2
        observation, self._mask = self._reset(seed)
        self._steps = 0
        return self._calls, observation

    def step(self, state: Any, action: Any, truncate: Any = None) -> Step:
        if state != self._calls and not self._closed:
            raise RuntimeError(
                "this state is out of date: the env has been reset or stepped since, and a host "
                "env cannot go back. Start again, or give each collector an env of its own."
            )
        actions = admit_actions(self.action_spec, action, self.num_envs, np, self._steps)
        if self.check:
            check_action_values(self.action_spec, actions)
        self._take_turn()
        next_, observation, self._mask = self._step(actions)
        self._latest, self._steps = (next_, observation), (self._steps or 0) + 1
        return (self._calls, next_, observation) if truncate is None else self.cut_short(truncate)

    def cut_short(self, truncate: Any) -> Step:
        """End episodes at the step just taken, and return that step's results anew."""
        truncate = np.asarray(truncate, bool)
        if truncate.shape != (self.num_envs,):
            raise ValueError(f"'truncate' has shape {truncate.shape}; expected {(self.num_envs,)}")
        if np.count_nonzero(truncate):
            self._take_turn()
            next_, observation = self._latest
            if (running := truncate & ~next_["done"]).any():
                leaves, structure = jax.tree.flatten((observation, self._mask))
                first = jax.tree.leaves(self._restart(running))
                leaves = replace_rows(leaves, running, first)
                observation, self._mask = jax.tree.unflatten(structure, leaves)
            flags = {name: next_[name] | truncate for name in ("truncated", "done")}
            self._latest = next_ | flags, observation
        return self._calls, *self._latest

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._close()

    def _check_started(self) -> None:
        if self._closed or self._steps is None:
            raise RuntimeError("the env is closed" if self._closed else "reset the env first")

    def _take_turn(self) -> None:
        if self._closed:
            raise RuntimeError("the env is closed")
        self._calls = (self._calls + 1) % 2**31  # So that a state always fits JAX's integers.

    @abc.abstractmethod
    def _reset(self, seed: int) -> tuple[Any, Any]:
        """Start every episode, and return the observation and its mask."""

    @abc.abstractmethod
    def _step(self, actions: list[np.ndarray]) -> tuple[Batch, Any, Any]:
        """Return `next`, and the observation to act on with its mask, all in private memory."""

    @abc.abstractmethod
    def _restart(self, rows: np.ndarray) -> tuple[Any, Any]:
        """Start new episodes in some envs, and return the observation and mask of those alone."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Release the simulator."""


@jax.jit
def _bits(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, dtype=np.uint32)


def replace_rows(
    leaves: Sequence[np.ndarray], rows: np.ndarray, values: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Copy each leaf, with new values in some rows."""
    copies = [leaf.copy() for leaf in leaves]
    for copy, value in zip(copies, values, strict=True):
        copy[rows] = value
    return copies


def cast(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Change dtype, or raise if more is lost than a float's rounding."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"'{name}' has dtype {array.dtype}; expected {dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    if dtype.kind == "f" and not np.count_nonzero(np.isinf(result)):
        return result
    lost = np.isinf(result) & np.isfinite(array) if dtype.kind == "f" else result != array
    if np.count_nonzero(lost):
        raise ValueError(
            f"'{name}' holds {array[lost][0]}, which does not fit {dtype} "
            f"(it came as {array.dtype})"
        )
    return result
