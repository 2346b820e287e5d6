"""Truncated quantile critics."""

from typing import Any

import jax
from flax import nnx

from jrl import losses
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.agents._off_policy.sac import CLASSIC_CONTROL, SAC
from jrl.batch import Batch
from jrl.losses import Loss
from jrl.specs import Spec


class TQC(SAC):
    """Trains `jrl.losses.tqc`.

    Attributes:
        n_quantiles: How many each critic has.
        top_quantiles_to_drop_per_net: The more are dropped, the more pessimistic the target is.
    """

    num_critics: int = 5
    output_scale: float = 0.01
    n_quantiles: int = static(25, least=1, needs="make_networks")
    top_quantiles_to_drop_per_net: int = static(2, least=0)

    PRESETS = {
        "classic_control": CLASSIC_CONTROL
        | {"num_critics": 2, "learning_rate": 2e-3, "anneal": True, "n_step": 3},
        "mujoco": {"learning_rate": 3e-4, "critic_hidden": (512, 512, 512), "output_scale": 1.0},
    }

    _takes_discrete_actions = False

    def critic_options(self, rngs: nnx.Rngs) -> dict[str, Any]:
        return super().critic_options(rngs) | {"n_quantiles": self.n_quantiles}

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.tqc(
            state.nets,
            state.targets,
            batch,
            key,
            gamma=self.gamma,
            top_quantiles_to_drop_per_net=self.top_quantiles_to_drop_per_net,
            target_entropy=self.target_entropy,
            fixed_alpha=self.fixed_alpha,
        )

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        return ignored | {"sub_sample_len": "TQC pools the quantiles of all its critics"}
