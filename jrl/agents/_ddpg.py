"""Deep deterministic policy gradient."""

import jax
from flax import nnx

from jrl import losses
from jrl.agents import _policies
from jrl.agents._agent import AgentState, only, static
from jrl.agents._off_policy import OffPolicyAgent
from jrl.batch import Batch, Scalar
from jrl.collectors import Policy
from jrl.losses._pieces import Loss, Nets
from jrl.networks import DeterministicActor, Networks
from jrl.specs import Spec


class DDPG(OffPolicyAgent):
    """Trains `jrl.losses.ddpg`, with a target actor as in the paper.

    Attributes:
        num_critics: The size of the ensemble.
        exploration_noise: The deviation of the noise on actions, in halves of their range.
    """

    learning_rate: Scalar = 1e-3
    num_critics: int = static(1)
    exploration_noise: Scalar = 0.1

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        return Networks(
            actor=self._bounded(DeterministicActor, observation_spec, action_spec, rngs),
            critic=self._critics(observation_spec, action_spec, self.num_critics, rngs),
        )

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.ddpg(state.nets, state.targets, batch, gamma=self.gamma, delay_actor=True)

    def policy(self, state: AgentState, *, explore: bool = False, progress: Scalar = 0.0) -> Policy:
        if not explore:
            return super().policy(state)
        actor = only(state.nets, "actor")
        return jax.tree_util.Partial(_policies.noisy, actor, self.exploration_noise, state.bounds)

    def _delayed(self, nets: Nets) -> Nets:
        return only(nets, "actor", "critic")
