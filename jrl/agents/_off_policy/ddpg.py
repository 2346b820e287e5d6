"""Deep deterministic policy gradient, and TD3, its twin delayed form."""

from typing import Any

import jax
from flax import nnx
from jax.tree_util import Partial

from jrl import losses
from jrl._common.ranges import LIMIT, NON_NEGATIVE
from jrl.agents import policies
from jrl.agents._base.off_policy import OffPolicyAgent, delaying_the_actor
from jrl.agents._base.settings import static, traced
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, Scalar
from jrl.collectors import Policy
from jrl.losses import Info, Loss, Nets
from jrl.networks import Networks, make_actor, make_critics
from jrl.specs import Spec


class DDPG(OffPolicyAgent):
    """Trains `jrl.losses.ddpg`, with a target actor as in the paper.

    Attributes:
        num_critics: The size of the ensemble.
        exploration_noise: The deviation of the noise on actions, in halves of their range.
        output_scale: A factor on the first weights of each network's last layer. A small one keeps
            the actor from following a random critic to where Q is flat. With a much smaller one, a
            high `learning_rate` drives the actor to the action's bounds.
    """

    scale_small_rewards: bool = True
    num_critics: int = static(1, least=1, needs="make_networks")
    exploration_noise: Scalar = traced(0.1, NON_NEGATIVE, needs="env")
    output_scale: float = static(0.1, NON_NEGATIVE, needs="make_networks")

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        options: dict[str, Any] = {"output_scale": self.output_scale} | self.mlp_options(rngs)
        return Networks(
            actor=make_actor(observation_spec, action_spec, kind="deterministic", **options),
            critic=make_critics(observation_spec, action_spec, count=self.num_critics, **options),
        )

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.ddpg(state.nets, state.targets, batch, gamma=self.gamma, delay_actor=True)

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        if not explore:
            return super().make_policy(state, explore, progress)
        actor = select_roles(state.nets, "actor")
        return Partial(policies.noisy, actor, self.exploration_noise, state.bounds)

    def make_targets(self, nets: Nets) -> Nets:
        return select_roles(nets, "actor", "critic")


class TD3(DDPG):
    """Trains `jrl.losses.td3`.

    Attributes:
        policy_delay: The actor and the targets move once in so many updates. Above 1, `networks`
            must be a `jrl.Networks`, so that the critic can be told apart.
        policy_noise: The deviation of the noise on the target action, in halves of its range.
        noise_clip: That noise's limit.
    """

    num_critics: int = 2
    policy_delay: int = static(2, least=1)
    policy_noise: Scalar = traced(0.2, NON_NEGATIVE)
    noise_clip: Scalar = traced(0.5, LIMIT)

    PRESETS = {"mujoco": {"warmup_steps": 25_000, "output_scale": 1.0}}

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
