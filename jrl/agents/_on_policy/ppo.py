"""Proximal policy optimisation."""

import math

import jax

from jrl import losses
from jrl._common.ranges import check_range
from jrl.agents._base.on_policy import OnPolicyAgent
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.batch import Batch, Scalar
from jrl.losses import Loss
from jrl.networks import encode_once


class PPO(OnPolicyAgent):
    """Trains `jrl.losses.ppo`. The value error is squared: Huber's learns large returns slowly.

    Attributes:
        clip_epsilon: How far a probability ratio may move from 1.
        clip_value: How far a value may move within an update, or None for any distance.
        normalize_advantage: Whether each minibatch's advantages are standardised.

    Examples:
        >>> import jrl
        >>> env = jrl.envs.from_gymnasium("CartPole-v1", num_envs=2)
        >>> agent, key = PPO(epochs=1), jax.random.key(0)
        >>> state = agent.init(key, env.observation_spec, env.action_spec)
        >>> batch = jrl.collectors.rollout(env, agent.policy(state, explore=True), key, 8)
        >>> state, info = agent.update(state, batch, key)
        >>> int(state.updates)
        4
    """

    epochs: int = 10
    minibatches: int = 4
    clip_epsilon: Scalar = 0.2
    clip_value: Scalar | None = None
    normalize_advantage: bool = static(True)

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.ppo(
            *encode_once(state.nets, batch),
            key,
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coeff,
            critic_coeff=self.critic_coeff,
            clip_value=self.clip_value,
            normalize_advantage=self.normalize_advantage,
            loss_function="l2",
        )

    def check_settings(self) -> None:
        super().check_settings()
        check_range(self.clip_epsilon, "clip_epsilon", 0, 1)
        check_range(self.clip_value, "clip_value", 0, math.inf, "(]")
