"""Twin delayed DDPG."""

import functools

import jax

from jrl import losses
from jrl.agents._agent import AgentState, static
from jrl.agents._ddpg import DDPG
from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Info, Loss
from jrl.networks import Networks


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
        return losses.td3(state.nets, state.targets, batch, key, **self._options(state))

    def _options(self, state: AgentState) -> dict:
        return {
            "gamma": self.gamma,
            "policy_noise": self.policy_noise,
            "noise_clip": self.noise_clip,
            "low": state.bounds[0],
            "high": state.bounds[1],
            "scale_noise": True,
            "loss_function": "l2",
        }

    def _update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        if self.policy_delay == 1:
            return super()._update(state, batch, key, progress)
        if not isinstance(state.nets, Networks):
            raise ValueError("one module for both roles needs policy_delay=1")
        critic_alone = functools.partial(self._descend, roles=["critic"])
        due = (state.updates + 1) % self.policy_delay == 0
        return jax.lax.cond(due, super()._update, critic_alone, state, batch, key, progress)
