"""Deep Q-learning."""

import jax
import jax.numpy as jnp
from flax import nnx

from jrl import losses, networks
from jrl.agents import _policies
from jrl.agents._agent import AgentState, only, static
from jrl.agents._off_policy import OffPolicyAgent
from jrl.batch import Batch, Scalar
from jrl.collectors import Policy
from jrl.losses._pieces import Distance, Loss, Nets
from jrl.specs import Spec


class DQN(OffPolicyAgent):
    """Trains `jrl.losses.dqn`, or with a `support` `jrl.losses.distributional_dqn`.

    Attributes:
        double_dqn: Whether the online network chooses the next action.
        dueling: Whether Q is a state value plus advantages.
        support: `(least return, greatest return, number of atoms)`, to learn distributions.
        loss_function: The distance, where there is no `support`.
        target_period: Copy the targets once in so many updates, instead of moving them by `tau`.
        epsilon: The final probability of a random action.
        exploration_fraction: The part of the run over which that probability falls from 1.
    """

    hidden: tuple[int, ...] = (128, 128)
    learning_rate: Scalar = 1e-3
    max_grad_norm: Scalar | None = 10.0
    anneal: bool = True
    batch_size: int = 64
    tau: Scalar = 0.01
    n_step: int = 3
    rollout_steps: int = 4
    updates_per_step: float = 0.25
    double_dqn: bool = static(True)
    dueling: bool = static(False)
    support: tuple[float, float, int] | None = static(None)
    loss_function: Distance = static("l2")
    target_period: int | None = None
    epsilon: Scalar = 0.05
    exploration_fraction: Scalar = 0.2

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        head: type = networks.DuelingQ if self.dueling else networks.Q
        options = {}
        if self.support is not None:
            head = networks.CategoricalQ
            options = {"n_atoms": self.support[2], "dueling": self.dueling}
        q = self._head(head, observation_spec, self._choices(action_spec), rngs=rngs, **options)
        return networks.Networks(q=q)

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        given = (state.nets, state.targets, batch)
        if (atoms := self._atoms()) is not None:
            return losses.distributional_dqn(
                *given, support=atoms, gamma=self.gamma, double_dqn=self.double_dqn
            )
        return losses.dqn(
            *given,
            gamma=self.gamma,
            double_dqn=self.double_dqn,
            loss_function=self.loss_function,
            priority="l1",
        )

    def policy(self, state: AgentState, *, explore: bool = False, progress: Scalar = 0.0) -> Policy:
        left = jnp.maximum(1 - progress / jnp.maximum(self.exploration_fraction, 1e-9), 0)
        epsilon = self.epsilon + (1 - self.epsilon) * left if explore else None
        return jax.tree_util.Partial(
            _policies.greedy, only(state.nets, "q"), self._atoms(), epsilon
        )

    def _moved_targets(self, state: AgentState) -> Nets:
        if self.target_period is None:
            return super()._moved_targets(state)
        nets, targets = state.nets, state.targets
        return losses.periodic_update(nets, targets, state.updates, period=self.target_period)

    def _atoms(self) -> jax.Array | None:
        return None if self.support is None else jnp.linspace(*self.support)
