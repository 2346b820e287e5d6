"""The bases of agents that learn from stored transitions."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jrl import losses
from jrl._common.pytrees import jit
from jrl._common.ranges import FRACTION, POSITIVE
from jrl.agents._base.agent import Agent, Experience
from jrl.agents._base.settings import static, traced
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, Scalar, as_history
from jrl.datasets import Dataset
from jrl.losses import Info, Nets
from jrl.networks import Networks, memories
from jrl.replay import FrameStack, Goals, Sampler, Slices, Uniform
from jrl.specs import Spec


class OfflineAgent(Agent):
    """An agent that takes one gradient step for each batch of transitions, then moves its targets.

    Attributes:
        batch_size: Transitions in a batch, or with memory sequences.
        sequence_length: With memory, how many steps of each sequence it learns from.
        burn_in: How many steps come before those, only to warm the memory up. It starts from the
            carry that the buffer has stored, or on a dataset from zero.
        tau: How far the targets move towards the online networks at each update.
        goals: How to relabel the goals of what it samples, from a dataset or from its buffer.
    """

    learns_from: ClassVar[Experience] = ("data",)

    batch_size: int = static(256, least=1)
    sequence_length: int = static(16, least=1, needs="memory")
    burn_in: int = static(4, least=0, needs="memory")
    tau: Scalar = traced(0.005, FRACTION)
    goals: Goals | None = None

    @property
    def learns_from_windows(self) -> bool:
        """Whether a batch's observations have an axis of history that their spec does not."""
        return False

    @jit()
    def update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar = 0.0
    ) -> tuple[AgentState, Info]:
        """Learn from a batch of transitions. `info` is the loss's, with `td_error`.

        With memory the batch is `[B, T]`, and the first `burn_in` steps have no `td_error`.
        """
        state = self.observe(state, batch)
        return self.learn(state, self._for_loss(state, batch), key, progress)

    def learn(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        """What `update` does with a normalised batch: `gradient_step`, then `update_targets`."""
        state, info = self.gradient_step(state, batch, key, progress)
        return state.replace(targets=self.update_targets(state)), info

    def validate(self, state: AgentState, batch: Batch, key: jax.Array) -> jax.Array:
        """The total loss on a batch of raw data, without dropout, and with a `progress` of 1."""
        return self.loss(state.replace(progress=1.0), self._for_loss(state, batch), key)[0]

    def _for_loss(self, state: AgentState, batch: Batch) -> Batch:
        batch = self.normalize(state, batch)
        return as_history(batch, burn_in=self.burn_in) if memories(state.nets) else batch

    def make_samples(self, dataset: Dataset) -> Any:
        """What batches are drawn from, given a dataset: itself, or for instance its `windows`."""
        return dataset if self.goals is None else dataset.with_goals(self.goals)

    def make_targets(self, nets: Nets) -> Nets:
        return select_roles(nets, "critic", "q")

    def update_targets(self, state: AgentState) -> Nets:
        """The targets after a gradient step."""
        return losses.soft_update(state.nets, state.targets, tau=self.tau)

    def check_settings(self) -> None:
        super().check_settings()
        if isinstance(self.goals, Goals):
            self.goals.check()
        elif self.goals is not None:
            raise ValueError(f"'goals' is {self.goals!r}; expected a jrl.replay.Goals")


def delaying_the_actor(
    agent: Agent, delay: int, due: Callable[..., Any], state: AgentState, *given: Any
) -> tuple[AgentState, Info]:
    """Call `due(state, *given)` at one update in `delay`. At the others, step the critic alone."""
    if not isinstance(state.nets, Networks):
        raise ValueError("one module for both roles needs policy_delay=1")
    critic_alone = functools.partial(agent.gradient_step, roles=["critic"])
    return jax.lax.cond((state.updates + 1) % delay == 0, due, critic_alone, state, *given)


class OffPolicyAgent(OfflineAgent):
    """An agent that can also fill a replay buffer itself, from an env.

    Attributes:
        buffer_size: The buffer's capacity, or the run's length if that is less.
        sampler: How to draw from it; uniformly by default. The β of `Prioritized` rises to 1 over
            the run. A dataset is sampled uniformly, or in `Slices`.
        frames: Which observations are stacks of frames, so that each frame is stored once.
        n_step: How many steps a sampled transition spans, from the buffer or a dataset.
        warmup_steps: Env steps before the first update. Their actions are random, unless the run
            starts from an earlier one.
        rollout_steps: How many steps each env takes between two rounds of updates.
        updates_per_step: Updates for each env step. A round has at least one.
        updates_per_round: Their number in a round, in place of `updates_per_step`. With thousands
            of envs, that ratio's default would make thousands.
    """

    learns_from: ClassVar[Experience] = ("replay", "data")

    buffer_size: int = static(1_000_000, least=1, needs="env")
    sampler: Sampler | None = None
    frames: FrameStack | tuple[FrameStack, ...] = static((), needs="env")
    n_step: int = static(1, least=1)
    warmup_steps: int = static(1_000, least=0, needs="env")
    rollout_steps: int = static(1, least=1, needs="env")
    updates_per_step: float = static(1.0, POSITIVE, needs="env")
    updates_per_round: int | None = static(None, least=1, needs="env")

    @property
    def learns_from_windows(self) -> bool:
        return isinstance(self.sampler, Slices)

    def make_samples(self, dataset: Dataset) -> Any:
        if isinstance(self.sampler, Slices):
            return dataset.slices(self.sampler.length)
        return super().make_samples(dataset)

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if online and self.updates_per_round is not None:
            ignored["updates_per_step"] = "'updates_per_round' is given"
        if not online and not isinstance(self.sampler, Uniform | Slices):
            ignored["sampler"] = "data is sampled uniformly"
        return ignored
