"""The base of agents that learn from their latest rollout."""

import math

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import Partial

from jrl._common.permutation import permutation
from jrl._common.pytrees import jit
from jrl._common.ranges import FINITE, FRACTION, NON_NEGATIVE
from jrl.agents import policies
from jrl.agents._base.agent import Agent
from jrl.agents._base.settings import static, traced
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, History, Scalar, as_history, get, padding_mask, per_sample
from jrl.collectors import Policy
from jrl.estimators import gae
from jrl.losses import Info, Nets
from jrl.networks import Activation, Networks, make_actor, make_value, memories
from jrl.specs import Spec


class OnPolicyAgent(Agent):
    """An `actor` and a `value` that take epochs of minibatch steps on GAE's advantages.

    Any action spec works. Nested and multi-discrete actions are independent given the observation.

    Attributes:
        rollout_steps: How many steps each env takes between updates.
        epochs: Passes over a rollout.
        minibatches: Gradient steps in a pass. Samples that do not fill one sit that pass out.
        sequence_length: With memory, each env's rollout is cut into sequences of at most so many
            steps, and a minibatch is whole sequences. Gradients stop at a cut; the memory does not.
        lmbda: GAE's λ.
        entropy_coeff: The weight of the entropy bonus.
        critic_coeff: The weight of the squared value error. Adam undoes most of a constant factor,
            so this matters mainly where `actor` and `value` share layers.
    """

    learns_from = ("rollouts",)

    hidden: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    learning_rate: Scalar | optax.Schedule = 1e-3
    max_grad_norm: Scalar | None = 0.5
    anneal: bool = True
    rollout_steps: int = static(128, least=1)
    epochs: int = static(1, least=1)
    minibatches: int = static(1, least=1)
    sequence_length: int = static(16, least=1, needs="memory")
    lmbda: Scalar = traced(0.95, FRACTION)
    entropy_coeff: Scalar = traced(0.0, FINITE)
    critic_coeff: Scalar = traced(0.5, NON_NEGATIVE)

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        options = self.mlp_options(rngs)
        actor = make_actor(
            observation_spec, action_spec, kind="gaussian", output_scale=0.01, **options
        )
        return Networks(actor=actor, value=make_value(observation_spec, **options))

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        act = policies.sample_and_score if explore else policies.mode
        return Partial(act, select_roles(state.nets, "actor"))

    @jit()
    def update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar = 0.0
    ) -> tuple[AgentState, Info]:
        """Learn from a rollout `[T, N]` of the exploring policy. `info` is the steps' mean."""
        # Observations are scaled as the policy saw them, and join the statistics only afterwards.
        state = self._observe_rewards(state, batch)
        samples = self.prepare_rollout(state, self.normalize(state, batch))
        state, info = self.learn(state, samples, key, progress)
        return self.observe(state, batch), info

    def learn(
        self, state: AgentState, samples: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        """Take epochs of gradient steps on minibatches of what `prepare_rollout` gave."""
        count = len(jax.tree.leaves(samples)[0])
        if count < self.minibatches:
            unit = "sequences" if memories(state.nets) else "samples"
            raise ValueError(f"'minibatches' is {self.minibatches}, with only {count} {unit}")

        def step(state: AgentState, given: tuple[jax.Array, jax.Array]) -> tuple[AgentState, Info]:
            rows, key = given
            minibatch = jax.tree.map(lambda x: x[rows], samples)
            return self.gradient_step(state, minibatch, key, progress)

        def shuffled(key: jax.Array) -> jax.Array:
            rows = permutation(key, count) if self.minibatches > 1 else jnp.arange(count)
            return rows[: count - count % self.minibatches]

        steps = self.epochs * self.minibatches
        keys = jax.random.split(key, self.epochs + steps)
        rows = jax.vmap(shuffled)(keys[: self.epochs]).reshape(steps, -1)
        state, info = jax.lax.scan(step, state, (rows, keys[self.epochs :]))
        return state, jax.tree.map(jnp.mean, info)

    def prepare_rollout(self, state: AgentState, batch: Batch) -> Batch:
        """The rollout as `[T · N]` samples, with what the on-policy losses read.

        With memory they are sequences `[B, sequence_length]`, and `observation` is a `History`.
        """
        shape = jnp.shape(get(batch, "next.reward"))[:2]
        if len(shape) < 2:
            raise ValueError(f"'next.reward' has shape {shape}; expected a rollout [T, N]")
        seen, following = get(batch, "observation"), get(batch, "next.observation")
        if remembers := bool(memories(state.nets)):  # With each step's carry, no scan is needed.
            carry = get(batch, "carry")
            seen, following = History(seen, carry), History(seen, carry, successor=following)
        names = ("reward", "done", "terminated")
        after = {key: per_sample(get(batch, f"next.{key}"), shape, f"next.{key}") for key in names}
        after = batch["next"] | after | {"observation": following}
        samples = {key: x for key, x in batch.items() if key != "next"}
        samples |= self.estimate(state, batch | {"observation": seen, "next": after})
        if remembers:
            samples["next"] = {key: after[key] for key in ("done", "agents") if key in after}
            return as_history(_cut(samples, self.sequence_length))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), samples)

    def estimate(self, state: AgentState, rollout: Batch) -> Batch:
        """What the loss reads beside a rollout `[T, N]`: GAE's advantages, targets and values."""
        after = rollout["next"]
        value, next_value = (
            per_sample(state.nets.value(x), after["reward"].shape, "the result of 'value'")
            for x in (rollout["observation"], after["observation"])
        )
        advantage, target = gae(
            after["reward"],
            value,
            next_value,
            after["done"],
            after["terminated"],
            gamma=self.gamma,
            lmbda=self.lmbda,
            time_axis=0,
        )
        return {"advantage": advantage, "value_target": target, "state_value": value}


def _cut(rollout: Batch, most: int) -> Batch:
    """`[T, N]` as sequences `[B, length]`. Where T is no multiple, the last ones are padded."""
    shape = rollout["next"]["done"].shape
    length = math.ceil(shape[0] / math.ceil(shape[0] / most))
    if missing := -shape[0] % length:
        mask = padding_mask(rollout)
        rollout = rollout | {"mask": jnp.ones(shape, bool) if mask is None else mask}

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1))
        return jnp.swapaxes(x, 0, 1).reshape(-1, length, *x.shape[2:])

    return jax.tree.map(cut, rollout)
