"""Advantage actor-critic."""

import jax

from jrl import losses
from jrl.agents._base.on_policy import OnPolicyAgent
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.batch import Batch, Scalar
from jrl.losses import Loss
from jrl.networks import encode_once


class A2C(OnPolicyAgent):
    """Trains `jrl.losses.a2c`, with one gradient step for each short rollout.

    Attributes:
        normalize_advantage: Whether each rollout's advantages are standardised.
    """

    rollout_steps: int = 8
    lmbda: Scalar = 1.0
    normalize_advantage: bool = static(False)

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.a2c(
            *encode_once(state.nets, batch),
            key,
            entropy_coeff=self.entropy_coeff,
            critic_coeff=self.critic_coeff,
            normalize_advantage=self.normalize_advantage,
            loss_function="l2",
        )
