"""Implicit Q-learning."""

import jax
from flax import nnx

from jrl import losses
from jrl.agents._agent import AgentState
from jrl.agents._off_policy import OfflineAgent
from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Loss, Nets
from jrl.networks import Networks, Value
from jrl.specs import Spec


class IQL(OfflineAgent):
    """Trains `jrl.losses.iql`, or for a discrete action `jrl.losses.discrete_iql`.

    Attributes:
        expectile: The paper's value for locomotion data.
        temperature: Likewise. It multiplies the advantage.
    """

    expectile: Scalar = 0.7
    temperature: Scalar = 3.0

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        return Networks(
            actor=self._stochastic_actor(observation_spec, action_spec, rngs),
            critic=self._critics(observation_spec, action_spec, 2, rngs),
            value=self._head(Value, observation_spec, rngs=rngs),
        )

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        loss = losses.discrete_iql if state.bounds is None else losses.iql
        return loss(
            state.nets,
            state.targets,
            batch,
            gamma=self.gamma,
            expectile=self.expectile,
            temperature=self.temperature,
            loss_function="l2",
        )
