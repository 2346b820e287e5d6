"""The protocol that every env follows, whatever its source."""

import abc
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self, TypeAlias

import jax

from jrl.batch import Batch
from jrl.specs import Spec

Step: TypeAlias = tuple[Any, Batch, Any]


class Env(abc.ABC):
    """`num_envs` copies of an environment, which step together and restart as they end.

    Every array has the leading axis `[num_envs]`. A JAX env is pure: all that changes is in `state`,
    a pytree, so its calls work under `jit`, `scan` and `vmap`. A host env takes the same calls and
    returns NumPy arrays, but it cannot go back: it accepts only the state that it last returned.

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
