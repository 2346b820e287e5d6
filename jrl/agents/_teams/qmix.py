"""Q-learning for teams that share a reward."""

from typing import Literal, TypeAlias

import jax
from flax import nnx

from jrl import losses
from jrl._common.ranges import check_choice
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState, select_roles
from jrl.agents._off_policy.dqn import DQN
from jrl.agents._teams.mappo import ignored_sharing
from jrl.batch import Batch
from jrl.losses import Loss, Nets
from jrl.networks import Networks, QMixer, TeamQ, VDNMixer
from jrl.specs import Spec

Mixer: TypeAlias = Literal["qmix", "vdn"]


class QMIX(DQN):
    """Trains `jrl.losses.qmix` on the team's reward. Each agent is ε-greedy by its own Q.

    The env's observation and action are dicts by agent name, and each action is one `Discrete`.

    Attributes:
        n_step: 1 by default. Longer returns count the other agents' exploration against an action.
        mixer: `"qmix"` for a `QMixer`, which reads the global state, or `"vdn"` for the plain sum.
        mixer_size: The width of the `QMixer`.
        share_weights: Whether agents with equal observation and action specs have one network.
        agent_ids: Whether agents that share one also see which of them they are.
    """

    learns_from = ("replay",)

    n_step: int | None = 1
    mixer: Mixer = static("qmix", needs="make_networks")
    mixer_size: int = static(32, least=1, needs="make_networks")
    share_weights: bool = static(True, needs="make_networks")
    agent_ids: bool = static(True, needs="make_networks")

    PRESETS = {}

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        specs, options = (observation_spec, action_spec), self.mlp_options(rngs)
        options |= {"share_weights": self.share_weights, "agent_ids": self.agent_ids}
        q = TeamQ(*specs, dueling=self.dueling, noisy=self.noisy, **options)
        mixer = VDNMixer() if self.mixer == "vdn" else QMixer(*specs, self.mixer_size, rngs=rngs)
        return Networks(q=q, mixer=mixer)

    def make_targets(self, nets: Nets) -> Nets:
        return select_roles(nets, "q", "mixer")

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.qmix(
            state.nets,
            state.targets,
            batch,
            gamma=self.gamma,
            double_dqn=self.double_dqn,
            loss_function=self.loss_function,
            priority="l1",
        )

    def check_settings(self) -> None:
        super().check_settings()
        check_choice(self.mixer, "mixer", Mixer)
        for name in ("support", "n_quantiles"):
            if getattr(self, name) is not None:
                raise ValueError(f"'{name}' would be ignored, since a mixer takes expected returns")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online) | ignored_sharing(self)
        if self.mixer == "vdn":
            ignored["mixer_size"] = "VDN's mixer has no weights"
        return ignored
