"""The bases of agents that learn from stored transitions."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jrl import losses, networks
from jrl.agents._agent import Agent, AgentState, only, static
from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Info, Nets
from jrl.replay import FrameStack, Sampler
from jrl.specs import Discrete, Spec


class OfflineAgent(Agent):
    """An agent that takes one gradient step for each batch of transitions, then moves its targets.

    Attributes:
        batch_size: Transitions in a batch.
        tau: How far the targets move towards the online networks at each update.
    """

    batch_size: int = static(256)
    tau: Scalar = 0.005

    @jax.jit
    def update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar = 0.0
    ) -> tuple[AgentState, Info]:
        """Learn from a batch of transitions. `info` is the loss's, with `td_error`."""
        return self._update(state, batch, key, progress)

    def _update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        state, info = self._descend(state, batch, key, progress)
        return dataclasses.replace(state, targets=self._moved_targets(state)), info

    def _moved_targets(self, state: AgentState) -> Nets:
        return losses.soft_update(state.nets, state.targets, tau=self.tau)

    def _delayed(self, nets: Nets) -> Nets:
        return only(nets, "critic", "q")

    def _critics(
        self, observation_spec: Spec, action_spec: Spec, count: int, rngs: nnx.Rngs
    ) -> Any:
        head: type = networks.Q if isinstance(action_spec, Discrete) else networks.Critic
        size = action_spec.n if isinstance(action_spec, Discrete) else action_spec.shape[0]
        members = [self._head(head, observation_spec, size, rngs=rngs) for _ in range(count)]
        return networks.Ensemble(members)

    def _stochastic_actor(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Any:
        if not isinstance(action_spec, Discrete):
            return self._bounded(networks.TanhGaussianActor, observation_spec, action_spec, rngs)
        choices = self._choices(action_spec)
        return self._head(networks.CategoricalActor, observation_spec, choices, rngs=rngs)


class OffPolicyAgent(OfflineAgent):
    """An agent that can also fill a replay buffer itself, from an env.

    Attributes:
        buffer_size: The buffer's capacity, or the run's length if that is less.
        sampler: How to draw from it; uniformly by default. The β of `Prioritized` rises to 1 over
            the run.
        frames: Which observations are stacks of frames, so that each frame is stored once.
        n_step: How many steps a sampled transition spans.
        warmup_steps: Env steps with random actions before the first update.
        rollout_steps: How many steps each env takes between two rounds of updates.
        updates_per_step: Updates for each env step. A round has at least one.
    """

    buffer_size: int = static(1_000_000)
    sampler: Sampler | None = None
    frames: FrameStack | tuple[FrameStack, ...] = static(())
    n_step: int = static(1)
    warmup_steps: int = static(1_000)
    rollout_steps: int = static(1)
    updates_per_step: float = static(1.0)
