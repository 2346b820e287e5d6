"""CrossQ."""

from typing import Any, Literal

import jax
import optax
from flax import nnx

from jrl import losses
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.agents._off_policy.sac import CLASSIC_CONTROL, SAC
from jrl.batch import Batch
from jrl.losses import Loss, Nets
from jrl.specs import Spec


class CrossQ(SAC):
    """Trains `jrl.losses.crossq`, with batch renorm in the actor and the critics.

    It has no target networks and no memory. Its Adam has β₁ = 0.5, as in the paper.

    Attributes:
        batch_norm: The authors' renorm, on the input and after each activation, or a `"renorm"` or
            a `"batch"` norm before each activation. See `jrl.networks.MLP`.
    """

    output_scale: float = 0.01
    policy_delay: int = 3
    batch_norm: Literal["crossq", "renorm", "batch"] = static("crossq", needs="make_networks")

    PRESETS = {
        "classic_control": CLASSIC_CONTROL,
        "mujoco": {"critic_hidden": (2048, 2048), "warmup_steps": 5_000, "output_scale": 1.0},
    }

    _takes_discrete_actions = False

    def mlp_options(self, rngs: nnx.Rngs) -> dict[str, Any]:
        return super().mlp_options(rngs) | {"batch_norm": self.batch_norm}

    def make_targets(self, nets: Nets) -> Nets:
        return None

    def _default_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate, b1=0.5)

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.crossq(state.nets, batch, key, **self.loss_options())

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        ignored |= dict.fromkeys(("tau", "sub_sample_len"), "CrossQ has no target networks")
        ignored |= dict.fromkeys(("layer_norm", "critic_layer_norm"), "CrossQ has batch renorm")
        return ignored | {"memory": "CrossQ joins s and s' in one batch, which no memory can read"}
