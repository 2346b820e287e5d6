"""The protocol that every env follows, whatever its source."""

import abc
from collections.abc import Mapping
from types import MappingProxyType, ModuleType
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from jrl import specs
from jrl.batch import Batch
from jrl.specs import Box, Discrete, Spec, entries

Step: TypeAlias = tuple[Any, Batch, Any]

FLAG = Discrete(2, (), bool)


class Env(abc.ABC):
    """`num_envs` copies of an environment, which step together and restart as they end.

    Every array has the leading axis `[num_envs]`. A JAX env is pure: what changes is in `state`,
    a pytree, so its calls work under `jit`, `scan` and `vmap`. A host env takes the same calls and
    returns NumPy arrays, but it cannot go back: it accepts only the state that it last returned.
    No env may write to an array after returning it.

    Attributes:
        num_envs: How many copies there are.
        observation_spec: The observation of one copy.
        action_spec: The action of one copy.
        extras_spec: Any entries of `next` beyond the five standard ones, by name.
        jittable: Whether this is a JAX env.
    """

    num_envs: int
    observation_spec: Spec
    action_spec: Spec
    extras_spec: Mapping[str, Spec] = MappingProxyType({})
    jittable: bool

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Start an episode in every copy, and return `(state, observation)`.

        The key also seeds all the episodes that follow.
        """

    @abc.abstractmethod
    def step(self, state: Any, action: Any, truncate: Any = None) -> Step:
        """Take one step in every copy.

        Args:
            state: What `reset` or the last `step` returned.
            action: Continuous actions outside the spec's bounds reach the simulator clipped.
            truncate: Optional flags `[num_envs]`: the episodes to cut short after this step.

        Returns:
            `(state, next, observation)`. `next` holds the true successor `observation`, and
            `reward`, `terminated`, `truncated` and `done`, each `[num_envs]`. The last result is
            what to act on: the successor, or the new episode's first observation where `done`.
        """

    def close(self) -> None:  # noqa: B027
        """Release simulators and worker processes. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Adapter(Env):
    """An env that stands between jrl and a simulator.

    Attributes:
        check: Whether every step compares the simulator's own output, before any cast, with what
            the simulator declares.
    """

    check: bool
    _id: str | None = None  # What it was built from, by which a resumed run tells envs apart.


def successor(observation: Any, reward: Any, terminated: Any, truncated: Any) -> Batch:
    """Lay out the standard entries of `next`."""
    return {
        "observation": observation,
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }


def narrowed(spec: Spec) -> Spec:
    """Give a spec the dtypes that JAX holds: 32 bits, unless x64 is on."""

    def narrow(leaf: Box | Discrete) -> Box | Discrete:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        if isinstance(leaf, Discrete):
            return Discrete(leaf.n, leaf.shape, dtype)
        return Box(leaf.shape, dtype, leaf.low, leaf.high)

    return jax.tree.map(narrow, spec)


def admit_actions(spec: Spec, action: Any, num_envs: int, xp: ModuleType) -> list[Any]:
    """Check a batch of actions' form, and return its leaves, clipped to the bounds of each Box."""
    leaves = []
    for name, leaf, value in entries(spec, action, "action"):
        if isinstance(value, dict):
            raise ValueError(f"'{name}' is a dict of {list(value)}; expected {leaf}")
        value = xp.asarray(value)
        if value.shape != (shape := (num_envs, *leaf.shape)):
            raise ValueError(f"'{name}' has shape {value.shape}; expected {shape}")
        if leaf.dtype.kind != "f" and value.dtype.kind not in "iub":
            raise ValueError(f"'{name}' has dtype {value.dtype}; expected integers for {leaf}")
        if isinstance(leaf, Box):
            value = xp.minimum(xp.maximum(value, leaf.low), leaf.high)
        leaves.append(value)
    return leaves


def check_action_values(spec: Spec, leaves: list[Any]) -> None:
    """Raise if admitted actions are still invalid: NaN, or a choice that does not exist."""
    for (name, leaf, _), value in zip(entries(spec, spec, "action"), leaves, strict=True):
        dtype = np.int64 if isinstance(leaf, Discrete) else leaf.dtype
        allowed = Box(leaf.shape, dtype, leaf.low, leaf.high)
        specs.check(allowed, np.asarray(value, dtype), (len(value),), name=name)


def check_signals(reward: Any, terminated: Any, truncated: Any) -> None:
    """Raise unless each env gave one finite reward and two boolean flags."""
    for value in reward:
        array = np.asarray(value)
        if array.shape or array.dtype.kind not in "iuf" or not np.isfinite(array):
            raise ValueError(f"'next.reward' is {value!r}; expected one finite number")
    for name, flags in (("next.terminated", terminated), ("next.truncated", truncated)):
        for flag in flags:
            specs.check(FLAG, flag, name=name)
