"""Parallelised Q-learning."""

import math

import jax
import optax
from flax import nnx
from jax.tree_util import Partial

from jrl import losses
from jrl._common.ranges import check_range
from jrl.agents import policies
from jrl.agents._base.on_policy import OnPolicyAgent
from jrl.agents._base.state import AgentState, select_roles
from jrl.agents._off_policy.dqn import falling
from jrl.batch import Batch, Scalar, get
from jrl.collectors import Policy
from jrl.estimators import q_lambda
from jrl.losses import Loss, Nets
from jrl.networks import Activation, Networks, make_q
from jrl.specs import Discrete, Spec


class PQN(OnPolicyAgent):
    """Trains `jrl.losses.pqn` on the Q(λ) returns of its latest rollout, with RAdam.

    Layer norm and many envs take the place of DQN's target network and replay buffer.

    Attributes:
        lmbda: The λ of `jrl.estimators.q_lambda`.
        epsilon: The final probability of a random action.
        exploration_fraction: The part of the run over which that probability falls from 1.
    """

    hidden: tuple[int, ...] = (128, 128)
    activation: Activation = "relu"
    layer_norm: bool = True
    learning_rate: Scalar | optax.Schedule = 5e-4
    max_grad_norm: Scalar | None = 10.0
    rollout_steps: int = 32
    epochs: int = 2
    minibatches: int = 8
    lmbda: Scalar = 0.65
    epsilon: Scalar = 0.05
    exploration_fraction: Scalar = 0.1

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        if not isinstance(action_spec, Discrete) or action_spec.shape:
            raise ValueError(f"{type(self).__name__} needs one Discrete action; got {action_spec}")
        return Networks(q=make_q(observation_spec, action_spec, **self.mlp_options(rngs)))

    def make_optimizer(self, role: str) -> optax.GradientTransformation:
        if self.optimizer is not None:
            return super().make_optimizer(role)
        return optax.radam(self.learning_rate)

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        epsilon = falling(self.epsilon, self.exploration_fraction, progress) if explore else None
        return Partial(policies.greedy, select_roles(state.nets, "q"), None, epsilon)

    def estimate(self, state: AgentState, rollout: Batch) -> Batch:
        """The Q(λ) returns of a rollout `[T, N]`, as `value_target`."""
        after = rollout["next"]
        target = q_lambda(
            after["reward"],
            state.nets.q(after["observation"]),
            after["done"],
            after["terminated"],
            gamma=self.gamma,
            lmbda=self.lmbda,
            next_action_mask=get(rollout, "next.action_mask") if "action_mask" in rollout else None,
            time_axis=0,
        )
        return {"value_target": target}

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.pqn(state.nets, batch)

    def check_settings(self) -> None:
        super().check_settings()
        check_range(self.epsilon, "epsilon", 0, 1)
        check_range(self.exploration_fraction, "exploration_fraction", 0, math.inf, "[)")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        return ignored | dict.fromkeys(("entropy_coeff", "critic_coeff"), "PQN's loss has one term")
