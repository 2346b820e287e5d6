"""A run's state, and what training gives back."""

import dataclasses
from typing import Any, Self

import jax

from jrl._common.pytrees import pytree
from jrl.agents import AgentState
from jrl.collectors import Policy


@pytree
@dataclasses.dataclass(frozen=True)
class RunState:
    """All that a run needs to go on, as a pytree.

    Attributes:
        agent: The networks, their targets and the optimiser's state.
        key: With `rounds`, the source of each round's randomness.
        rounds: How many rounds are done. At 2³¹ - 1 it starts again from 0, with a new `key`.
        collector: Where the env stands, with its normalisers. None offline.
        episodes: The return and length of each env's open episode. None offline.
        buffer: An off-policy agent's replay buffer. It holds data as they were before any
            normaliser.
    """

    agent: AgentState
    key: jax.Array
    rounds: jax.Array
    collector: Any = None
    episodes: Any = None
    buffer: Any = None

    @property
    def round_key(self) -> jax.Array:
        """The source of the next round's randomness."""
        return jax.random.fold_in(self.key, self.rounds)

    def replace(self, **parts: Any) -> Self:
        """Return a copy with other parts."""
        return dataclasses.replace(self, **parts)


@pytree
@dataclasses.dataclass(frozen=True)
class Run:
    """What training gives.

    Attributes:
        policy: The final policy, without exploration. It takes the env's raw observations, and
            keeps within the action's bounds.
        state: The final pytree. The networks are `state.agent.nets`.
        metrics: Arrays with one entry for each report: `step`, and the means since the last report
            of the loss's scalars, `episode_return`, `episode_length` and the env's `info_keys`.
            `train` adds `seconds`, and what an evaluation or a hook gives. Where a report has no
            value, it is NaN.
        best_policy: The policy of the highest `evaluation_return`, or None without an evaluation.
        kept_settings: The names of the settings whose defaults or presets have changed since the
            run began, and that keep their earlier values.
    """

    policy: Policy
    state: RunState
    metrics: dict[str, Any]
    best_policy: Policy | None = None
    kept_settings: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
