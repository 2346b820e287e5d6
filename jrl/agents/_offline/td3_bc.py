"""TD3 with behaviour cloning, for offline data."""

import math

import jax
import optax

from jrl import losses
from jrl._common.ranges import check_range
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.agents._off_policy.td3 import TD3
from jrl.batch import Batch, Scalar
from jrl.losses import Loss


class TD3BC(TD3):
    """Trains `jrl.losses.td3_bc`.

    Attributes:
        alpha: The weight of Q against cloning. Poor data wants a larger one.
        scale_cloning: Whether the cloning error is in halves of the action's range, so that
            `alpha` means the same for any bounds. If False it is in the env's units.
    """

    learning_rate: Scalar | optax.Schedule = 3e-4
    alpha: Scalar = 2.5
    scale_cloning: bool = static(False)

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        options = self.loss_options(state) | {"scale_cloning": self.scale_cloning}
        return losses.td3_bc(state.nets, state.targets, batch, key, alpha=self.alpha, **options)

    def check_settings(self) -> None:
        super().check_settings()
        check_range(self.alpha, "alpha", 0, math.inf, "[)")
