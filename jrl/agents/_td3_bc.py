"""TD3 with behaviour cloning, for offline data."""

import jax

from jrl import losses
from jrl.agents._agent import AgentState
from jrl.agents._td3 import TD3
from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Loss


class TD3BC(TD3):
    """Trains `jrl.losses.td3_bc`.

    Attributes:
        alpha: The weight of Q against cloning. Poor data wants a larger one.
    """

    learning_rate: Scalar = 3e-4
    alpha: Scalar = 2.5

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        options = self._options(state)
        return losses.td3_bc(state.nets, state.targets, batch, key, alpha=self.alpha, **options)
