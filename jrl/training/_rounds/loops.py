"""One round of each kind of training, as pure functions: on-policy, off-policy and offline.

A round makes a request, for which a loader gathers a batch, and learns from that. Its randomness
depends only on the seed and its number, so a run is the same however its rounds are grouped or
interrupted. On an accelerator the loops inside a round have a fixed length wherever the settings
allow it, since the device would wait for the host at each turn of any other.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jrl import collectors, estimators, specs
from jrl._common.flat import Flat
from jrl._common.pytrees import pytree
from jrl._common.span import Span
from jrl.agents import AgentState
from jrl.batch import Batch, shard_batch
from jrl.envs import Scaler
from jrl.envs.adapters import RunningReturn, mask_in
from jrl.networks import memories
from jrl.replay import Buffer, HostBuffer, Prioritized, ShardedBuffer, Slices
from jrl.specs import Box
from jrl.training._mesh import replicate
from jrl.training._rounds import loaders, metrics
from jrl.training._rounds.metrics import Readings
from jrl.training._rounds.mixing import mix
from jrl.training._rounds.warm_up import WarmingUp
from jrl.training._state import RunState


class Constants(NamedTuple):
    """What a round reads and never changes. It is traced, so other numbers compile nothing.

    Attributes:
        flat_agent: The agent, without its `networks`.
        total_rounds: The run's length, as a float.
        uncounted_rounds: Those from before `state.rounds` last started again from 0.
        prior_data: A `DeviceDataset` to mix into replay, or None.
    """

    flat_agent: Flat
    total_rounds: Any
    uncounted_rounds: Any
    prior_data: Any

    @property
    def agent(self) -> Any:
        return self.flat_agent.tree

    def rounds(self, state: RunState) -> jax.Array:
        return self.uncounted_rounds + state.rounds.astype(jnp.float32)

    def progress(self, state: RunState) -> jax.Array:
        return self.rounds(state) / self.total_rounds


@jax.jit
def init_agent(agent: Flat, key: jax.Array, specs: Flat) -> AgentState:
    """`agent.init`, jitted so that asking for its shapes and calling it share one trace."""
    return agent.tree.init(key, *specs.tree)


@dataclasses.dataclass(frozen=True)
class Loop(abc.ABC):
    """The sizes of a round. It holds no env, so runs on equal envs share their compiled code.

    Attributes:
        specs: The observation's and the action's.
        reads_mask: Whether observations hold the action mask.
    """

    specs: Flat
    reads_mask: bool
    steps_per_round: int

    def first_state(self, agent: Any, key: jax.Array) -> RunState:
        """The state before the first round, and before any env is reset."""
        init_key, key = jax.random.split(key)
        learned = replicate(init_agent(Flat.of(agent), init_key, self.specs))
        return RunState(learned, key, jnp.zeros((), jnp.int32))

    @abc.abstractmethod
    def request(self, constants: Constants, state: RunState) -> Any:
        """What the loader needs to gather this round's batch."""

    def learn(
        self, constants: Constants, state: RunState, gathered: Any
    ) -> tuple[RunState, Readings]:
        """Learn from what the loader gathered, and end the round."""
        state, readings = self._learn(constants, state, gathered)
        return state.replace(agent=replicate(state.agent), rounds=state.rounds + 1), readings

    @abc.abstractmethod
    def _learn(
        self, constants: Constants, state: RunState, gathered: Any
    ) -> tuple[RunState, Readings]: ...

    @property
    def idle_rounds(self) -> int:
        """How many rounds come before the first update."""
        return 0

    @property
    def idle(self) -> "Loop":
        """The loop of those rounds."""
        return self

    def samples_from(self, drawn: Batch, span: Span, agent: Any) -> Batch:
        """Make what was drawn from a dataset into the samples that replay would give."""
        batch, (observation_spec, action_spec) = dict(drawn), self.specs.tree
        if span.n_step > 1:
            batch = estimators.n_step(batch, n=span.n_step, gamma=agent.gamma, time_axis=0)
        if span.sequence_length:
            batch.pop("carry", None)  # Other weights made it.
            batch = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), batch)
        elif span.n_step > 1:
            batch = jax.tree.map(lambda x: x[0], batch)
        if isinstance(action_spec, Box) and isinstance(action := batch.get("action"), jax.Array):
            in_time = span.sequence_length or isinstance(getattr(agent, "sampler", None), Slices)
            if action.ndim == (2 if in_time else 1) and action_spec.shape == (1,):
                action = action[..., None]
            is_integer = action.dtype.kind in "iu"
            batch["action"] = action.astype(action_spec.dtype) if is_integer else action

        def with_mask(step: Batch) -> Batch:
            if "observation" not in step:
                return step
            mask = mask_in(step["observation"], action_spec, observation_spec)
            return {"action_mask": mask} | step

        if not self.reads_mask:
            return batch
        return with_mask(batch) | ({"next": with_mask(batch["next"])} if "next" in batch else {})


@dataclasses.dataclass(frozen=True)
class Offline(Loop):
    """A round is one update. It requests a batch by a key."""

    span: Span

    def request(self, constants: Constants, state: RunState) -> jax.Array:
        return loaders.sampling_key(state.key, state.rounds)

    def _learn(
        self, constants: Constants, state: RunState, gathered: Batch
    ) -> tuple[RunState, Readings]:
        with naming_missing_rewards(constants.agent, "the data"):
            batch = self.samples_from(gathered, self.span, constants.agent)
            state, readings = _update_once(constants, state, batch)
        return state, metrics.of_data(batch).join(readings)


@dataclasses.dataclass(frozen=True)
class Online(Loop):
    """A round requests a rollout of the exploring policy, and improves on it.

    Attributes:
        extras_spec: What the env records beside its observations, rewards and flags.
    """

    num_envs: int
    info_keys: tuple[str, ...]
    extras_spec: Flat

    def first_state(self, agent: Any, key: jax.Array) -> RunState:
        state = super().first_state(agent, key)
        return state.replace(episodes=RunningReturn.zero(self.num_envs, jnp))

    def request(self, constants: Constants, state: RunState) -> collectors.Policy:
        return constants.agent.policy(state.agent, explore=True, progress=constants.progress(state))

    def _learn(
        self, constants: Constants, state: RunState, gathered: tuple[Batch, Scaler]
    ) -> tuple[RunState, Readings]:
        rollout, scaler = shard_batch(gathered[0], axis=1), gathered[1]
        running, episodes = collectors.track_episodes(state.episodes, rollout)
        state, readings = self._improve(constants, state.replace(episodes=running), rollout, scaler)
        return state, metrics.of_rollout(rollout, episodes, self.info_keys).join(readings)

    @abc.abstractmethod
    def _improve(
        self, constants: Constants, state: RunState, rollout: Batch, scaler: Scaler
    ) -> tuple[RunState, Readings]: ...

    def example(self, agent: Any, state: RunState) -> Batch:
        """One transition of zeros, with all that the env and the policy record."""
        observation, action = self.specs.tree
        recorded = Flat.of(transition_spec(observation, action, self.extras_spec.tree))
        policy = Flat.of(agent.policy(state.agent, explore=True))
        shapes = _first_row.eval_shape(policy, recorded, self.num_envs)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return zeros | specs.zeros(recorded.tree)


@jax.jit(static_argnums=2)  # So that it is traced once.
def _first_row(policy: Flat, recorded: Flat, num_envs: int) -> Batch:
    rows = specs.zeros(recorded.tree, (num_envs,))
    output = collectors.act(policy, rows["observation"], jax.random.key(0), rows.get("action_mask"))
    memory = output.pop("next", {})  # The collector records a carry at the root.
    rows |= output | memory
    for name in rows.keys() - recorded.tree.keys():
        if any(jnp.shape(x)[:1] != (num_envs,) for x in jax.tree.leaves(rows[name])):
            raise ValueError(f"the policy's '{name}' does not have a row for each env")
    return jax.tree.map(lambda x: x[0], rows)


@dataclasses.dataclass(frozen=True)
class OnPolicy(Online):
    """A round makes one `update` on its rollout."""

    def _improve(
        self, constants: Constants, state: RunState, rollout: Batch, scaler: Scaler
    ) -> tuple[RunState, Readings]:
        return _update_once(constants, state, rollout)


@pytree
@dataclasses.dataclass(frozen=True)
class Drawn:
    """Stands in for a buffer on the host during one round, with the batches that it has drawn.

    Attributes:
        batches: `[updates, rows, ...]`.
        errors: `[updates, rows]`, the new priorities for the host to set, or None.
        taken: How many of the batches have been sampled.
    """

    batches: Batch
    errors: Any
    taken: Any
    updates: int = dataclasses.field(metadata={"static": True})

    def add(self, rollout: Batch) -> Self:
        return self  # The host adds it after the round.

    def sample(self, key: jax.Array, batch_size: int, **options: Any) -> tuple[Self, Batch]:
        batch = jax.tree.map(lambda x: x[self.taken], self.batches)
        return dataclasses.replace(self, taken=self.taken + 1), batch

    def update_priority(self, index: jax.Array, td_error: jax.Array) -> Self:
        largest = jnp.abs(td_error).astype(jnp.float32).reshape(len(index), -1).max(1)
        return dataclasses.replace(self, errors=self.errors.at[self.taken - 1].set(largest))


@dataclasses.dataclass(frozen=True)
class OffPolicy(Online):
    """A round adds its rollout to the buffer, then updates on samples from there.

    Attributes:
        capacity: The buffer's.
        buffer_mesh: The devices that the buffer is split over, or None.
        updates: How many a round makes, on average.
        warmup_rounds: How many rounds fill the buffer. Updates begin at the end of the last one.
        random_warmup: Whether their actions are random.
        prior_rows: How many rows of each batch come from the prior data.
        fixed_length: Whether the rounds without updates are a program of their own, so that the
            number of updates is compiled in. A CPU gains nothing by compiling twice.
        on_host: Whether the buffer is a `HostBuffer`, which stays out of the compiled programs.
    """

    capacity: int
    buffer_mesh: Mesh | None
    updates: Fraction
    warmup_rounds: int
    random_warmup: bool
    prior_rows: int
    fixed_length: bool
    on_host: bool = False

    @property
    def idle_rounds(self) -> int:
        return max(self.warmup_rounds - 1, 0)

    @property
    def idle(self) -> Loop:
        return dataclasses.replace(self, updates=Fraction(0)) if self.fixed_length else self

    def first_state(self, agent: Any, key: jax.Array) -> RunState:
        state = super().first_state(agent, key)
        if self.on_host:
            return state
        layout = self.capacity, agent.sampler, self.num_envs, agent.frames, self.buffer_mesh
        return state.replace(buffer=create_buffer(self.example(agent, state), *layout))

    def transition_shapes(self, agent: Any) -> Batch:
        """Those of `example`, before there is a state."""

        def example(agent: Flat) -> Batch:
            return self.example(agent.tree, Loop.first_state(self, agent.tree, jax.random.key(0)))

        return jax.eval_shape(example, Flat.of(agent))

    def request(self, constants: Constants, state: RunState) -> collectors.Policy:
        policy = super().request(constants, state)
        if not (self.random_warmup and self.warmup_rounds):
            return policy
        active = constants.rounds(state) < self.warmup_rounds
        return WarmingUp(policy, active, Flat.of(self.specs.tree[1]))

    def sample(self, constants: Constants, state: RunState, key: jax.Array) -> tuple[Any, Batch]:
        """The buffer after a draw, and a batch whose first rows are from there."""
        agent = constants.agent
        span = span_of(agent, agent.n_step, state.agent)
        options = sampling_options(agent, span, constants.progress(state))
        buffer, batch = state.buffer.sample(key, agent.batch_size - self.prior_rows, **options)
        if not self.prior_rows:
            return buffer, batch
        key = jax.random.fold_in(key, 2**31)
        drawn = loaders.draw(constants.prior_data, key, self.prior_rows, span)
        return buffer, mix(batch, self.samples_from(drawn, span, agent))

    def _improve(
        self, constants: Constants, state: RunState, rollout: Batch, scaler: Scaler
    ) -> tuple[RunState, Readings]:
        agent, progress = constants.agent, constants.progress(state)
        state = state.replace(buffer=state.buffer.add(rollout))
        drawn = isinstance(state.buffer, Drawn)
        if not (state.buffer.updates if drawn else self.updates):
            return state, Readings({}, {})

        @jax.jit  # So that it is traced once, although the loop below needs its shapes first.
        def update(i: Any, state: RunState) -> tuple[RunState, Batch]:
            sample_key, key = jax.random.split(jax.random.fold_in(state.round_key, i))
            buffer, batch = self.sample(constants, state, sample_key)
            learned, info = agent.update(state.agent, scaler.scale(batch), key, progress)
            if isinstance(agent.sampler, Prioritized):
                rows = agent.batch_size - self.prior_rows
                buffer = buffer.update_priority(batch["index"][:rows], info["td_error"][:rows])
            return state.replace(agent=learned, buffer=buffer), metrics.scalars(info)

        def body(i: Any, carry: tuple[RunState, Batch]) -> tuple[RunState, Batch]:
            state, scalars = update(jnp.int32(i), carry[0])
            return state, jax.tree.map(jnp.add, carry[1], scalars)

        zeros = dict.fromkeys(jax.eval_shape(update, jnp.int32(0), state)[1], jnp.float32(0))
        if drawn:
            count = state.buffer.updates
        else:
            count = self.count_updates(state.rounds, constants.rounds(state))
            if isinstance(agent.sampler, Slices):  # No episode may be long enough yet.
                if_ready = functools.partial(jnp.where, state.buffer.can_sample)
                if self.fixed_length:  # The loop keeps its length, and its results are dropped.
                    after, sums = jax.lax.fori_loop(0, count, body, (state, zeros))
                    made, unmade = (after.agent, sums, count), (state.agent, zeros, 0)
                    learned, sums, count = jax.tree.map(if_ready, made, unmade)
                    return after.replace(agent=learned), metrics.of_updates(sums, count)
                count = if_ready(count, 0)
        state, sums = jax.lax.fori_loop(0, count, body, (state, zeros))
        return state, metrics.of_updates(sums, count)

    def count_updates(self, counter: Any, rounds: Any) -> Any:
        """How many updates a round makes: a Python integer, if all rounds make as many.

        Args:
            counter: Its `state.rounds`.
            rounds: How many came before it, with those that the counter has dropped.
        """
        count: Any = int(self.updates)
        share, period = (self.updates - count).as_integer_ratio()
        if share:  # Of every `period` rounds, `share` make one more update, evenly spread.
            place = (counter - self.idle_rounds % period) % period
            count += place * share % period < share
        if self.idle_rounds and not self.fixed_length:
            count *= rounds >= self.idle_rounds
        return count


def sampling_options(agent: Any, span: Span, progress: Any) -> dict[str, Any]:
    """The keywords of a buffer's `sample`, on the device or on the host."""
    sampler = agent.sampler
    is_prioritized = isinstance(sampler, Prioritized)
    beta = sampler.beta + (1 - sampler.beta) * progress if is_prioritized else None
    return {"gamma": agent.gamma, "beta": beta, "goals": agent.goals, **span._asdict()}


def _update_once(constants: Constants, state: RunState, batch: Batch) -> tuple[RunState, Readings]:
    progress = constants.progress(state)
    learned, info = constants.agent.update(state.agent, batch, state.round_key, progress)
    return state.replace(agent=learned), metrics.of_updates(metrics.scalars(info), 1)


def span_of(agent: Any, n_step: int, state: AgentState) -> Span:
    """Networks with memory learn from sequences, and others from transitions."""
    remembers = memories(state.nets)
    return Span(n_step, agent.sequence_length, agent.burn_in) if remembers else Span(n_step)


def transition_spec(observation: specs.Spec, action: specs.Spec, extras: Batch) -> Batch:
    """What an env with these specs records at each step."""
    flags = dict.fromkeys(("done", "terminated", "truncated"), Box((), bool))
    reward = Box((), jax.dtypes.canonicalize_dtype(float))
    after = {**extras, "observation": observation, "reward": reward, **flags}
    masks = {"action_mask": extras["action_mask"]} if "action_mask" in extras else {}
    return masks | {"observation": observation, "action": action, "next": after}


def create_buffer(
    example: Batch, capacity: int, sampler: Any, num_envs: int, frames: Any, place: Any
) -> Any:
    """`place` is a mesh, None for the device, "host", or a directory for memory-mapped files."""
    given, options = (example, capacity, sampler), {"num_envs": num_envs, "frames": frames}
    if place is None:
        return Buffer.create(*given, **options)
    if isinstance(place, str | Path):
        return HostBuffer.create(*given, **options, directory=None if place == "host" else place)
    return ShardedBuffer.create(*given, **options, mesh=place)


@contextlib.contextmanager
def naming_missing_rewards(agent: Any, owner: str) -> Iterator[None]:
    """Only tracing an agent's loss shows whether it needs rewards."""
    try:
        yield
    except KeyError as error:
        if "no 'next.reward'" not in str(error):
            raise
        raise ValueError(
            f"{type(agent).__name__} learns from rewards, and {owner} has none. Name their column "
            "in load(columns=), relabel with 'goals', or clone with jrl.agents.BC or FlowBC."
        ) from error
