"""Conservative Q-learning."""

import jax
import jax.numpy as jnp
from flax import nnx

from jrl import losses
from jrl.agents import _policies
from jrl.agents._agent import AgentState, only, static
from jrl.agents._off_policy import OfflineAgent
from jrl.batch import Batch, Scalar
from jrl.collectors import Policy
from jrl.losses._pieces import Loss, Nets
from jrl.networks import Networks, Q
from jrl.specs import Discrete, Spec


class CQL(OfflineAgent):
    """Trains `jrl.losses.cql`, or for a discrete action `jrl.losses.discrete_cql`.

    Attributes:
        min_q_weight: The weight of the conservative term. The rest is for continuous actions.
        num_random: Candidate actions from each of the three sources.
        lagrange_thresh: If given, the weight is tuned to hold the conservative term there.
        max_q_backup: Whether the target is the best of `num_random` actions.
        bc_warmup_steps: For so many updates the actor clones the data instead.
    """

    min_q_weight: Scalar = 1.0
    num_random: int = static(10)
    lagrange_thresh: Scalar | None = None
    max_q_backup: bool = static(False)
    bc_warmup_steps: int = static(0)

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        if isinstance(action_spec, Discrete):
            return Networks(
                q=self._head(Q, observation_spec, self._choices(action_spec), rngs=rngs)
            )
        nets = Networks(
            actor=self._stochastic_actor(observation_spec, action_spec, rngs),
            critic=self._critics(observation_spec, action_spec, 2, rngs),
            log_alpha=jnp.zeros(()),
        )
        return nets if self.lagrange_thresh is None else nets.replace(log_alpha_prime=jnp.zeros(()))

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        given = (state.nets, state.targets, batch)
        if state.bounds is None:
            return losses.discrete_cql(
                *given, gamma=self.gamma, min_q_weight=self.min_q_weight, double_dqn=True
            )
        return losses.cql(
            *given,
            key,
            gamma=self.gamma,
            min_q_weight=self.min_q_weight,
            num_random=self.num_random,
            low=state.bounds[0],
            high=state.bounds[1],
            max_q_backup=self.max_q_backup,
            with_lagrange=self.lagrange_thresh is not None,
            lagrange_thresh=0.0 if self.lagrange_thresh is None else self.lagrange_thresh,
            bc_warmup=state.updates < self.bc_warmup_steps,
            loss_function="l2",
        )

    def policy(self, state: AgentState, *, explore: bool = False, progress: Scalar = 0.0) -> Policy:
        if state.bounds is None:
            return jax.tree_util.Partial(_policies.greedy, only(state.nets, "q"), None, None)
        return super().policy(state, explore=explore)
