"""TD3 with behaviour cloning, for offline data."""

import jax

from jrl import losses
from jrl._common.ranges import NON_NEGATIVE
from jrl.agents._base.settings import static, traced
from jrl.agents._base.state import AgentState
from jrl.agents._off_policy.ddpg import TD3
from jrl.batch import Batch, Scalar
from jrl.losses import Loss


class TD3BC(TD3):
    """Trains `jrl.losses.td3_bc`.

    Attributes:
        alpha: The weight of Q against cloning. Poor data wants a larger one.
        scale_cloning: Whether the cloning error is in halves of the action's range, so that
            `alpha` means the same for any bounds. The paper's actions lie in ±1. If False it is in
            the env's units, as in TorchRL.
    """

    output_scale: float = 1.0
    alpha: Scalar = traced(2.5, NON_NEGATIVE)
    scale_cloning: bool = static(True)

    PRESETS = {"d4rl": {"normalize_observations": True}}

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        options = self.loss_options(state) | {"scale_cloning": self.scale_cloning}
        return losses.td3_bc(state.nets, state.targets, batch, key, alpha=self.alpha, **options)
