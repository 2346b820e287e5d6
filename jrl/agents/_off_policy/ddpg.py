"""Deep deterministic policy gradient."""

import math

import jax
import optax
from flax import nnx
from jax.tree_util import Partial

from jrl import losses
from jrl._common.counts import check_count
from jrl._common.ranges import check_range
from jrl.agents import policies
from jrl.agents._base.off_policy import NO_ENV, OffPolicyAgent
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, Scalar
from jrl.collectors import Policy
from jrl.losses import Loss, Nets
from jrl.networks import Networks, make_actor, make_critics
from jrl.specs import Box, Spec


class DDPG(OffPolicyAgent):
    """Trains `jrl.losses.ddpg`, with a target actor as in the paper.

    Attributes:
        num_critics: The size of the ensemble.
        exploration_noise: The deviation of the noise on actions, in halves of their range.
    """

    learning_rate: Scalar | optax.Schedule = 1e-3
    num_critics: int = static(1)
    exploration_noise: Scalar = 0.1

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        options = self.mlp_options(rngs)
        if not isinstance(action_spec, Box):
            name = type(self).__name__
            raise ValueError(f"{name} needs a vector of floats to act; got {action_spec}")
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

    def check_settings(self) -> None:
        super().check_settings()
        check_count(self.num_critics, "num_critics")
        check_range(self.exploration_noise, "exploration_noise", 0, math.inf, "[)")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if self.networks is not None:
            ignored["num_critics"] = "'networks' is given"
        return ignored if online else ignored | {"exploration_noise": NO_ENV}
