"""Groups of envs in worker processes, on top of Gymnasium's `AsyncVectorEnv`.

Gymnasium sees each group as one env that never ends, whose action and observation are bytes: a
record for each env of the group. So a step is one round trip for each worker, whatever the number
of envs, and all that comes back, final observations included, crosses in shared memory.
"""

import contextlib
import faulthandler
import functools
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import CloudpickleWrapper

from jrl._common.processes import spawning
from jrl.envs._gymnasium.group import Group
from jrl.envs._gymnasium.reader import Outcome, Reader, Recording
from jrl.envs._host import replace_rows

_GRACE_SECONDS = 5.0
_SIGNALS = ["reward", "terminated", "truncated"]


class Workers:
    """Takes a `Group`'s calls, and spreads the envs over processes."""

    def __init__(
        self, makers: Sequence[Callable[[], gymnasium.Env]], workers: int, recording: Recording
    ) -> None:
        with contextlib.closing(Group([makers[0]()], recording)) as example:
            self.reader = example.reader
            if self.reader.mask_in_info is None:
                example.probe()
        self._shares = np.array_split(np.arange(len(makers)), workers)
        # Shares may differ in size by one. Each gets as many records as the largest.
        width = len(self._shares[0])
        self._rows = np.concatenate([i * width + s - s[0] for i, s in enumerate(self._shares)])
        self._records = _Records(self.reader)
        self._orders = np.zeros(workers * width, self._records.order)
        size = width * self._records.outcome.itemsize
        # The recipe goes by a later call: `spawn` hangs if a child dies while a large one is sent.
        parts: Any = makers, self.reader
        recipe = pickle.dumps(CloudpickleWrapper(parts))
        self._vector = AsyncVectorEnv.__new__(AsyncVectorEnv)
        # jrl starts no JAX back end in a worker. If the user's code does, it must not take the GPU.
        with self._watch(), spawning(JAX_PLATFORMS="cpu"):
            AsyncVectorEnv.__init__(
                self._vector,
                [functools.partial(_Member, share, size) for share in self._shares],
                copy=False,
                context="spawn",
                autoreset_mode=AutoresetMode.DISABLED,
            )
            self._raise_first(self._vector.call("build", recipe))
        self._by_worker = self._orders.reshape(workers, width)
        table: Any = np.asarray(self._vector.observations).reshape(-1).view(self._records.outcome)
        self._columns = {field: table[field] for field in table.dtype.names}

    def reset(self, seed: int, check: bool) -> list[np.ndarray]:
        return self._reset(seed, np.ones(len(self._rows), bool), check)

    def restart(self, mask: np.ndarray, check: bool) -> list[np.ndarray]:
        return self._reset(None, mask, check)

    def step(self, actions: list[np.ndarray], check: bool) -> Outcome:
        records, orders, rows = self._records, self._orders, self._rows
        orders["check"] = check
        for field, action in zip(records.action, actions, strict=True):
            orders[field][rows] = action
        with self._watch():
            info = self._vector.step([share.tobytes() for share in self._by_worker])[-1]
            self._raise_first(info.get("error", ()))
        reward, terminated, truncated = self._take(_SIGNALS)
        successor = observation = self._take(records.successor)
        if np.count_nonzero(done := terminated | truncated):
            first = self._take(records.observation, done)
            observation = replace_rows(successor, done, first)
        extras = self._take(records.extras)
        return Outcome(reward, terminated, truncated, successor, extras, observation)

    def render(self) -> np.ndarray:
        with self._watch():
            frame = self._vector.call("draw")[0]
        if isinstance(frame, str):
            raise ValueError(f"{self._name(0)} could not render:\n\n{frame}")
        return frame

    def close(self) -> None:
        if self._vector.closed:
            return
        try:
            # A worker that is dead or stuck is stopped below.
            with contextlib.suppress(Exception):
                self._vector.call_async("release")
                self._vector.call_wait(_GRACE_SECONDS)
                self._vector.close()
        finally:
            self._kill()

    def _reset(self, seed: int | None, mask: np.ndarray, check: bool) -> list[np.ndarray]:
        with self._watch():
            _, info = self._vector.reset(options={"seed": seed, "mask": mask, "check": check})
            self._raise_first(info.get("error", ()))
        return self._take(self._records.observation, mask)

    def _take(self, fields: list[str], mask: Any = ...) -> list[np.ndarray]:
        return [self._columns[field][self._rows[mask]] for field in fields]

    def _name(self, worker: int) -> str:
        return f"worker {worker} (envs {self._shares[worker].tolist()})"

    def _raise_first(self, errors: Any) -> None:
        for worker, error in enumerate(errors):
            if error:
                raise RuntimeError(f"{self._name(worker)} raised an error:\n\n{error}")

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        """Stop every worker if an exchange fails or is interrupted: the pipes are out of step."""
        if self._vector.closed:
            raise RuntimeError("the env is closed: its workers were stopped after an error")
        try:
            yield
        except (EOFError, ConnectionError) as error:
            processes = self._vector.processes
            gone = wait([process.sentinel for process in processes], _GRACE_SECONDS)
            self._kill()
            dead = [
                f"{self._name(i)} died with exit code {process.exitcode}"
                for i, process in enumerate(processes)
                if process.sentinel in gone
            ]
            raise RuntimeError(
                f"{', and '.join(dead) or 'a worker closed its pipe'}. Any traceback is on stderr. "
                "A script that starts workers needs an `if __name__ == '__main__':` guard."
            ) from error
        except BaseException:
            self._kill()
            raise

    def _kill(self) -> None:
        self._vector.closed = True
        started = [p for p in getattr(self._vector, "processes", ()) if p.pid is not None]
        for process in started:
            process.kill()
        for process in started:
            process.join()
        for pipe in filter(None, getattr(self._vector, "parent_pipes", ())):
            pipe.close()


class _Records:
    """The record types of one env's order and outcome, and the names of their fields."""

    def __init__(self, reader: Reader) -> None:
        def fields(prefix: str, specs: list[Any]) -> list[Any]:
            return [(f"{prefix}{i}", spec.dtype, spec.shape) for i, spec in enumerate(specs)]

        action = fields("action", [leaf.spec for leaf in reader.action.leaves])
        extras = fields("extra", reader.extra_leaves())
        successor = fields("successor", reader.observed_leaves())
        observation = fields("observation", reader.observed_leaves())
        signals = list(zip(_SIGNALS, (reader.reward_dtype, bool, bool), strict=True))
        self.order = np.dtype([*action, ("check", bool)], align=True)
        self.outcome = np.dtype([*successor, *observation, *extras, *signals], align=True)
        self.action, self.extras, self.successor, self.observation = (
            [name for name, *_ in group] for group in (action, extras, successor, observation)
        )


class _Bytes(gymnasium.Space):
    """Plain bytes, which cross a pipe several times faster than an array does."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bytes)


class _Member(gymnasium.Env):
    """A group as Gymnasium's worker sees it. Errors go back as text, which always pickles."""

    def __init__(self, share: np.ndarray, outcome_bytes: int) -> None:
        self.metadata = {}
        self.observation_space = gymnasium.spaces.Box(0, 255, (outcome_bytes,), np.uint8)
        self.action_space = _Bytes()
        self._share, self._size = share, len(share)
        self._data = np.zeros(outcome_bytes, np.uint8)

    def build(self, recipe: bytes) -> str:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
        faulthandler.enable()
        try:
            makers, reader = pickle.loads(recipe).fn
            self._group = Group([makers[i]() for i in self._share], reader)
        except Exception:
            return traceback.format_exc()
        self._records = _Records(self._group.reader)
        self._table = self._data.view(self._records.outcome)[: self._size]
        return ""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict]:
        seed, mask, check = options["seed"], options["mask"][self._share], options["check"]
        try:
            if seed is not None:
                first = self._group.reset(seed + int(self._share[0]), check)
                self._put(self._records.observation, first)
            elif mask.any():
                self._put(self._records.observation, self._group.restart(mask, check), mask)
        except Exception:
            return self._data, {"error": traceback.format_exc()}
        return self._data, {}

    def step(self, action: bytes) -> tuple[np.ndarray, float, bool, bool, dict]:
        records, info = self._records, {}
        orders = np.frombuffer(action, records.order, self._size)
        try:
            actions = [orders[field] for field in records.action]
            outcome = self._group.step(actions, orders["check"][0])
            self._put(_SIGNALS, outcome[:3])
            self._put(records.successor, outcome.successor)
            self._put(records.extras, outcome.extras)
            if outcome.observation is not outcome.successor:
                self._put(records.observation, outcome.observation)
        except Exception:
            info = {"error": traceback.format_exc()}
        return self._data, 0.0, False, False, info

    def draw(self) -> np.ndarray | str | None:
        try:
            return None if self._share[0] else self._group.render()
        except Exception:
            return traceback.format_exc()

    def release(self) -> None:
        self._group.close()

    def _put(self, fields: list[str], arrays: Any, rows: Any = ...) -> None:
        for field, array in zip(fields, arrays, strict=True):
            self._table[field][rows] = array
