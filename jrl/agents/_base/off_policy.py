"""The bases of agents that learn from stored transitions."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jrl import losses
from jrl._common.counts import check_count
from jrl._common.ranges import check_range
from jrl.agents._base.agent import Agent, Experience, is_declared_here
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, Scalar, as_history
from jrl.datasets import Dataset
from jrl.losses import Info, Nets
from jrl.networks import Networks, memories
from jrl.replay import FrameStack, Goals, Sampler, Uniform
from jrl.specs import Spec

NO_ENV = "there is no env when it learns from data"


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

    batch_size: int = static(256)
    sequence_length: int = static(16)
    burn_in: int = static(4)
    tau: Scalar = 0.005
    goals: Goals | None = None

    @property
    def learns_from_windows(self) -> bool:
        """Whether a batch's observations have an axis of history that their spec does not."""
        return False

    @jax.jit
    def update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar = 0.0
    ) -> tuple[AgentState, Info]:
        """Learn from a batch of transitions. `info` is the loss's, with `td_error`.

        With memory the batch is `[B, T]`, and the first `burn_in` steps have no `td_error`.
        """
        state = self.observe(state, batch)
        batch = self.normalize(state, batch)
        if memories(state.nets):
            batch = as_history(batch, burn_in=self.burn_in)
        return self.learn(state, batch, key, progress)

    def learn(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        """What `update` does with a normalised batch: `gradient_step`, then `update_targets`."""
        state, info = self.gradient_step(state, batch, key, progress)
        return state.replace(targets=self.update_targets(state)), info

    def validate(self, state: AgentState, batch: Batch, key: jax.Array) -> jax.Array:
        """The total loss on a batch of raw data, without dropout and without learning from it."""
        batch = self.normalize(state, batch)
        if memories(state.nets):
            batch = as_history(batch, burn_in=self.burn_in)
        return self.loss(state, batch, key)[0]

    def make_samples(self, dataset: Dataset) -> Any:
        """What batches are drawn from, given a dataset: itself, or for instance its `windows`."""
        return dataset.with_goals(self.goals) if isinstance(self.goals, Goals) else dataset

    def make_targets(self, nets: Nets) -> Nets:
        return select_roles(nets, "critic", "q")

    def update_targets(self, state: AgentState) -> Nets:
        """The targets after a gradient step."""
        return losses.soft_update(state.nets, state.targets, tau=self.tau)

    def check_settings(self) -> None:
        super().check_settings()
        check_count(self.batch_size, "batch_size")
        check_count(self.sequence_length, "sequence_length")
        check_count(self.burn_in, "burn_in", 0)
        check_range(self.tau, "tau", 0, 1)
        if isinstance(self.goals, Goals):
            self.goals.check()
        elif self.goals is not None and is_declared_here(type(self), "goals"):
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
            the run.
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

    buffer_size: int = static(1_000_000)
    sampler: Sampler | None = None
    frames: FrameStack | tuple[FrameStack, ...] = static(())
    n_step: int = static(1)
    warmup_steps: int = static(1_000)
    rollout_steps: int = static(1)
    updates_per_step: float = static(1.0)
    updates_per_round: int | None = static(None)

    @property
    def n_step_on_data(self) -> int:
        """How many steps a transition spans when it learns from a dataset alone."""
        return self.n_step

    def check_settings(self) -> None:
        super().check_settings()
        check_count(self.buffer_size, "buffer_size")
        check_count(self.n_step, "n_step")
        check_count(self.warmup_steps, "warmup_steps", 0)
        check_count(self.rollout_steps, "rollout_steps")
        check_range(self.updates_per_step, "updates_per_step", 0, math.inf, "()")
        if self.updates_per_round is not None:
            check_count(self.updates_per_round, "updates_per_round")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if online and self.updates_per_round is not None:
            ignored["updates_per_step"] = "'updates_per_round' is given"
        if online:
            return ignored
        if not isinstance(self.sampler, Uniform):
            ignored["sampler"] = "data is sampled uniformly"
        names = ("buffer_size", "frames", "warmup_steps", "rollout_steps", "updates_per_step")
        return ignored | dict.fromkeys((*names, "updates_per_round"), NO_ENV)
