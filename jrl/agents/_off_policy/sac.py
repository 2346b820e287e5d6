"""Soft actor-critic."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jrl import losses
from jrl._common.counts import check_count
from jrl._common.ranges import check_range
from jrl.agents._base.off_policy import OffPolicyAgent, delaying_the_actor
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState
from jrl.batch import Batch, Scalar
from jrl.losses import Info, Loss, Nets, PerDimension
from jrl.networks import Networks, make_actor, make_critics
from jrl.specs import Discrete, Spec


class SAC(OffPolicyAgent):
    """Trains `jrl.losses.sac`, or for a discrete action `jrl.losses.discrete_sac`.

    Attributes:
        num_critics: The size of the ensemble.
        sub_sample_len: If given, so many critics are drawn for each target, and the actor follows
            the mean of all: `jrl.losses.redq` in its authors' form. For continuous actions.
        critic_hidden: The widths of the critics, if they are not `hidden`.
        critic_layer_norm: Whether the critics have layer norm, whatever `layer_norm` says.
        critic_dropout: The rate of dropout in the critics.
        policy_delay: The actor and α move once in so many updates. The targets move at each.
        alpha_init: The first entropy weight.
        fixed_alpha: Whether it stays there.
        target_entropy: By default minus the action's size, or for n choices 0.3 ln n. The loss's
            own 0.98 ln n keeps a policy almost uniform. See also `jrl.losses.PerDimension`.
    """

    learning_rate: Scalar | optax.Schedule = 1e-3
    num_critics: int = static(2)
    sub_sample_len: int | None = static(None)
    critic_hidden: tuple[int, ...] | None = static(None)
    critic_layer_norm: bool = static(False)
    critic_dropout: float = static(0.0)
    policy_delay: int = static(1)
    alpha_init: Scalar = 1.0
    fixed_alpha: bool = static(False)
    target_entropy: Scalar | PerDimension | None = None

    @property
    def _takes_discrete_actions(self) -> bool:
        return self.sub_sample_len is None

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        if isinstance(action_spec, Discrete) and not self._takes_discrete_actions:
            name = type(self).__name__
            why = " with 'sub_sample_len'" if name == "SAC" else ""
            raise ValueError(f"{name}{why} needs a vector of floats to act; got {action_spec}")
        return Networks(
            actor=make_actor(observation_spec, action_spec, **self.mlp_options(rngs)),
            critic=make_critics(observation_spec, action_spec, **self.critic_options(rngs)),
            log_alpha=jnp.log(self.alpha_init),
        )

    def critic_options(self, rngs: nnx.Rngs) -> dict[str, Any]:
        """The keywords for `jrl.networks.make_critics`, from the settings."""
        return self.mlp_options(rngs) | {
            "count": self.num_critics,
            "hidden": self.hidden if self.critic_hidden is None else self.critic_hidden,
            "layer_norm": self.layer_norm or self.critic_layer_norm,
            "dropout": self.critic_dropout,
        }

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        given, options = (state.nets, state.targets, batch), self.loss_options()
        if (size := self.sub_sample_len) is not None:
            options |= {"sub_sample_len": size, "min_alpha": None, "max_alpha": None}
            return losses.redq(*given, key, form="paper", **options)
        if not state.continuous:
            return losses.discrete_sac(*given, target_entropy_weight=0.3, **options)
        return losses.sac(*given, key, **options)

    def loss_options(self) -> dict[str, Any]:
        """The keywords that `sac`, `discrete_sac` and `redq` share."""
        return {
            "gamma": self.gamma,
            "target_entropy": self.target_entropy,
            "fixed_alpha": self.fixed_alpha,
            "loss_function": "l2",
        }

    def learn(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar
    ) -> tuple[AgentState, Info]:
        if self.policy_delay == 1:
            return super().learn(state, batch, key, progress)
        given = state, batch, key, progress
        state, info = delaying_the_actor(self, self.policy_delay, self.gradient_step, *given)
        return state.replace(targets=self.update_targets(state)), info

    def check_settings(self) -> None:
        super().check_settings()
        check_count(self.num_critics, "num_critics")
        if self.sub_sample_len is not None:
            check_count(self.sub_sample_len, "sub_sample_len")
        if not isinstance(self.critic_hidden, tuple | None):
            raise ValueError(f"'critic_hidden' is {self.critic_hidden!r}; expected widths or None")
        for width in self.critic_hidden or ():
            check_count(width, "critic_hidden")
        check_range(self.critic_dropout, "critic_dropout", 0, 1, "[)")
        check_count(self.policy_delay, "policy_delay")
        check_range(self.alpha_init, "alpha_init", 0, math.inf, "[)" if self.fixed_alpha else "()")
        for entropy in jax.tree.leaves(self.target_entropy):
            check_range(entropy, "target_entropy", ends="()")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if self.networks is not None:
            of_critics = "num_critics", "critic_hidden", "critic_layer_norm", "critic_dropout"
            ignored |= dict.fromkeys((*of_critics, "alpha_init"), "'networks' is given")
        if isinstance(self.target_entropy, PerDimension) and isinstance(action_spec, Discrete):
            ignored["target_entropy"] = "a discrete action has no dimensions"
        if self.fixed_alpha:
            ignored["target_entropy"] = "'fixed_alpha' is True"
        return ignored
