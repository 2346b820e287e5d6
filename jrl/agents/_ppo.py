"""Proximal policy optimisation."""

import jax

from jrl import losses
from jrl.agents._agent import AgentState, static
from jrl.agents._on_policy import OnPolicyAgent
from jrl.batch import Batch, Scalar
from jrl.losses._pieces import Loss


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
            state.nets,
            batch,
            key,
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coeff,
            critic_coeff=self.critic_coeff,
            clip_value=self.clip_value,
            normalize_advantage=self.normalize_advantage,
            loss_function="l2",
        )
