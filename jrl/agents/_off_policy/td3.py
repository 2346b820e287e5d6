"""Twin delayed DDPG."""

import math
from typing import Any

import jax

from jrl import losses
from jrl._common.counts import check_count
from jrl._common.ranges import check_range
from jrl.agents._base.off_policy import delaying_the_actor
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.agents._off_policy.ddpg import DDPG
from jrl.batch import Batch, Scalar
from jrl.losses import Info, Loss


class TD3(DDPG):
    """Trains `jrl.losses.td3`.

    Attributes:
        policy_delay: The actor and the targets move once in so many updates. Above 1, `networks`
            must be a `jrl.Networks`, so that the critic can be told apart.
        policy_noise: The deviation of the noise on the target action, in halves of its range.
        noise_clip: That noise's limit.
    """

    num_critics: int = 2
    policy_delay: int = static(2)
    policy_noise: Scalar = 0.2
    noise_clip: Scalar = 0.5

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.td3(state.nets, state.targets, batch, key, **self.loss_options(state))

    def loss_options(self, state: AgentState) -> dict[str, Any]:
        """The keywords that `td3` and `td3_bc` share."""
        return {
            "gamma": self.gamma,
            "policy_noise": self.policy_noise,
            "noise_clip": self.noise_clip,
            "low": state.bounds[0],
            "high": state.bounds[1],
            "scale_noise": True,
            "loss_function": "l2",
        }

    def learn(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        if self.policy_delay == 1:
            return super().learn(state, batch, key, progress)
        given = state, batch, key, progress
        return delaying_the_actor(self, self.policy_delay, super().learn, *given)

    def check_settings(self) -> None:
        super().check_settings()
        check_count(self.policy_delay, "policy_delay")
        check_range(self.policy_noise, "policy_noise", 0, math.inf, "[)")
        check_range(self.noise_clip, "noise_clip", 0)
