"""One round of each kind of training, as pure functions: on-policy, off-policy and offline.

A round takes a batch, from the env or the data, and learns from it. Its randomness depends only on
the seed and its number, so a run is the same however its rounds are grouped or interrupted.
"""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jrl import collectors, specs
from jrl.agents import Agent, AgentState, OfflineAgent, OffPolicyAgent, OnPolicyAgent
from jrl.batch import Batch, spread
from jrl.collectors import Policy
from jrl.envs import Env
from jrl.replay import Buffer, Prioritized
from jrl.training import _tally
from jrl.training._tally import Tally


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RunState:
    """All that a run needs to go on, as a pytree.

    Attributes:
        agent: The networks, their targets and the optimiser's state.
        key: With `rounds`, the source of each round's randomness.
        rounds: How many rounds are done.
        collector: Where the env stands, with its normalisers. None offline.
        episodes: The return and length of each env's open episode. None offline.
        buffer: An off-policy agent's replay buffer.
    """

    agent: AgentState
    key: jax.Array
    rounds: jax.Array
    collector: Any = None
    episodes: Any = None
    buffer: Any = None


@dataclasses.dataclass(frozen=True)
class Loop(abc.ABC):
    """The sizes of a run. It is static, while the agent's numbers are traced."""

    steps_per_round: int
    total_rounds: int

    @abc.abstractmethod
    def gather(self, agent: Any, state: RunState, data: Any) -> tuple[RunState, Batch]:
        """Take this round's batch, where that can be compiled."""

    @abc.abstractmethod
    def _learn(self, agent: Any, state: RunState, batch: Batch) -> tuple[RunState, Tally]: ...

    def learn(self, agent: Agent, state: RunState, batch: Batch) -> tuple[RunState, Tally]:
        """Learn from this round's batch, and end the round."""
        state, tally = self._learn(agent, state, batch)
        return dataclasses.replace(state, rounds=state.rounds + 1), tally

    def advance(
        self, agent: Agent, state: RunState, data: Any, count: Any
    ) -> tuple[RunState, Tally]:
        """Run `count` rounds as one program, whose size does not depend on `count`."""

        @jax.jit
        def one_round(state: RunState) -> tuple[RunState, Tally]:
            return self.learn(agent, *self.gather(agent, state, data))

        return _repeat(lambda _, state: one_round(state), state, count)

    def _progress(self, state: RunState) -> jax.Array:
        return (state.rounds / self.total_rounds).astype(jnp.float32)

    def _step(self, state: RunState) -> jax.Array:
        """The run's step count at the end of this round."""
        return (state.rounds + 1) * self.steps_per_round

    def _key(self, state: RunState) -> jax.Array:
        return jax.random.fold_in(state.key, state.rounds)

    def _update(self, agent: Agent, state: RunState, batch: Batch, key: jax.Array) -> Any:
        learned, info = agent.update(state.agent, batch, key, self._progress(state))
        state = dataclasses.replace(state, agent=learned)
        return state, _tally.of_info(info, self._step(state)), info


@dataclasses.dataclass(frozen=True)
class Offline(Loop):
    """A round is one update."""

    def gather(self, agent: OfflineAgent, state: RunState, data: Any) -> tuple[RunState, Batch]:
        return state, data.sample(self.sampling_key(state.key, state.rounds), agent.batch_size)

    @staticmethod
    def sampling_key(key: jax.Array, rounds: Any) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(key, rounds), 1)

    def _learn(self, agent: Agent, state: RunState, batch: Batch) -> tuple[RunState, Tally]:
        return self._update(agent, state, batch, self._key(state))[:2]


@dataclasses.dataclass(frozen=True)
class Online(Loop):
    """A round collects one rollout, and improves on it."""

    env: Env

    def behaviour(self, agent: Agent, state: RunState) -> Policy:
        """The policy that collects this round."""
        return agent.policy(state.agent, explore=True, progress=self._progress(state))

    def gather(self, agent: Any, state: RunState, data: Any) -> tuple[RunState, Batch]:
        policy = self.behaviour(agent, state)
        collector, batch = collectors.collect(
            self.env, policy, state.collector, agent.rollout_steps
        )
        return dataclasses.replace(state, collector=collector), batch

    def _learn(self, agent: Any, state: RunState, batch: Batch) -> tuple[RunState, Tally]:
        batch = spread(batch, axis=1)
        running, episodes = collectors.track_episodes(state.episodes, batch)
        state, tally = self._improve(agent, dataclasses.replace(state, episodes=running), batch)
        return state, tally | _tally.of_episodes(episodes)

    @abc.abstractmethod
    def _improve(self, agent: Any, state: RunState, batch: Batch) -> tuple[RunState, Tally]: ...


@dataclasses.dataclass(frozen=True)
class OnPolicy(Online):
    """A round makes one `update` on its rollout."""

    def _improve(self, agent: Any, state: RunState, batch: Batch) -> tuple[RunState, Tally]:
        return self._update(agent, state, batch, self._key(state))[:2]


@dataclasses.dataclass(frozen=True)
class OffPolicy(Online):
    """A round adds one rollout to the buffer, then updates on samples from it."""

    def new_buffer(self, agent: OffPolicyAgent) -> Buffer:
        observation, flag = specs.zeros(self.env.observation_spec), jnp.zeros((), bool)
        after = {"observation": observation, "reward": jnp.zeros(())}
        after |= dict.fromkeys(("done", "terminated", "truncated"), flag)
        example = {"observation": observation, "action": specs.zeros(self.env.action_spec)}
        capacity = min(agent.buffer_size, self.steps_per_round * self.total_rounds)
        return Buffer.create(
            example | {"next": after},
            capacity,
            agent.sampler,
            num_envs=self.env.num_envs,
            frames=agent.frames,
        )

    def behaviour(self, agent: Any, state: RunState) -> Policy:
        warming_up = state.rounds * self.steps_per_round < agent.warmup_steps
        return _WarmingUp(super().behaviour(agent, state), warming_up, self.env)

    def _improve(self, agent: Any, state: RunState, batch: Batch) -> tuple[RunState, Tally]:
        after = {key: x for key, x in batch["next"].items() if key not in self.env.extras_spec}
        rows = {"observation": batch["observation"], "action": batch["action"], "next": after}
        state = dataclasses.replace(state, buffer=state.buffer.add(rows))

        @jax.jit
        def update(i: jax.Array, state: RunState) -> tuple[RunState, Tally]:
            sample_key, key = jax.random.split(jax.random.fold_in(self._key(state), i))
            beta = None
            if isinstance(agent.sampler, Prioritized):
                beta = agent.sampler.beta + (1 - agent.sampler.beta) * self._progress(state)
            buffer, batch = state.buffer.sample(
                sample_key, agent.batch_size, n_step=agent.n_step, gamma=agent.gamma, beta=beta
            )
            state, tally, info = self._update(agent, state, batch, key)
            if beta is not None:
                buffer = buffer.update_priority(batch["index"], info["td_error"])
            return dataclasses.replace(state, buffer=buffer), tally

        count = max(1, round(self.steps_per_round * agent.updates_per_step))
        return _repeat(update, state, jnp.where(self._step(state) >= agent.warmup_steps, count, 0))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["policy", "active"], meta_fields=["env"]
)
@dataclasses.dataclass(frozen=True)
class _WarmingUp:
    """A policy that acts at random while `active`."""

    policy: Policy
    active: jax.Array
    env: Env

    def __call__(self, observation: Any, key: jax.Array) -> Any:
        random = specs.sample(self.env.action_spec, key, (self.env.num_envs,))
        chosen = self.policy(observation, key)
        return jax.tree.map(
            lambda r, c: jnp.where(self.active, r, c.astype(r.dtype)), random, chosen
        )


def plan(agent: Agent, env: Env | None, steps: int) -> Loop:
    """Choose the loop. `steps` is rounded down to whole rounds, of which there is at least one."""
    name = type(agent).__name__
    if env is None:
        if not isinstance(agent, OfflineAgent):
            raise TypeError(f"{name} learns from its own actions, so it needs a jrl.envs.Env")
        return Offline(1, steps)
    if not isinstance(agent, OnPolicyAgent | OffPolicyAgent):
        raise TypeError(f"{name} is an offline agent: give it a dataset or batches, not an env")
    size = agent.rollout_steps * env.num_envs
    kind = OnPolicy if isinstance(agent, OnPolicyAgent) else OffPolicy
    return kind(size, max(1, steps // size), env)


def _repeat(step: Any, state: RunState, count: Any) -> tuple[RunState, Tally]:
    """Apply `(i, state) -> (state, tally)` `count` times. A jitted `step` is traced only once."""

    def body(i: jax.Array, carry: tuple[RunState, Tally]) -> tuple[RunState, Tally]:
        state, tally = step(i, carry[0])
        return state, _tally.merge(carry[1], tally)

    names = jax.eval_shape(step, jnp.int32(0), state)[1]
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(count), body, (state, _tally.empty(names)))
