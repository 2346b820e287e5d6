"""Soft actor-critic."""

import jax
import jax.numpy as jnp
from flax import nnx

from jrl import losses
from jrl.agents._agent import AgentState, static
from jrl.agents._off_policy import OffPolicyAgent
from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Loss, Nets
from jrl.networks import Networks
from jrl.specs import Spec


class SAC(OffPolicyAgent):
    """Trains `jrl.losses.sac`, or for a discrete action `jrl.losses.discrete_sac`.

    Attributes:
        num_critics: The size of the ensemble.
        alpha_init: The first entropy weight.
        fixed_alpha: Whether it stays there.
        target_entropy: By default minus the action's size, or for n choices 0.3 ln n. The loss's
            own 0.98 ln n keeps a policy almost uniform.
    """

    learning_rate: Scalar = 1e-3
    num_critics: int = static(2)
    alpha_init: Scalar = 1.0
    fixed_alpha: bool = static(False)
    target_entropy: Scalar | None = None

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        return Networks(
            actor=self._stochastic_actor(observation_spec, action_spec, rngs),
            critic=self._critics(observation_spec, action_spec, self.num_critics, rngs),
            log_alpha=jnp.log(self.alpha_init),
        )

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        given, options = (state.nets, state.targets, batch), self._options()
        if state.bounds is None:
            return losses.discrete_sac(*given, target_entropy_weight=0.3, **options)
        return losses.sac(*given, key, **options)

    def _options(self) -> dict:
        return {
            "gamma": self.gamma,
            "target_entropy": self.target_entropy,
            "fixed_alpha": self.fixed_alpha,
            "loss_function": "l2",
        }
