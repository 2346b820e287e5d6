"""Soft actor-critic, and the two algorithms that are settings of it: REDQ and DroQ."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jrl import losses
from jrl._common.ranges import NON_NEGATIVE, check_range
from jrl.agents._base.off_policy import OffPolicyAgent, delaying_the_actor
from jrl.agents._base.settings import check_widths, static, traced
from jrl.agents._base.state import AgentState
from jrl.batch import Batch, Scalar
from jrl.losses import Info, Loss, Nets, PerDimension
from jrl.networks import Networks, make_actor, make_critics
from jrl.specs import Discrete, Spec

CLASSIC_CONTROL = {
    "hidden": (64, 64),
    "gamma": 0.98,
    "batch_size": 128,
    "warmup_steps": 200,
    "output_scale": 1.0,
}
_MUJOCO = {"learning_rate": 3e-4, "warmup_steps": 5_000, "output_scale": 1.0}
_REDQ = _MUJOCO | {"updates_per_step": 20.0, "policy_delay": 20}
_ENTROPIES = {"hopper": -1.0, "half_cheetah": -3.0, "walker": -3.0, "ant": -4.0, "humanoid": -2.0}


class SAC(OffPolicyAgent):
    """Trains `jrl.losses.sac`, or for a discrete action `jrl.losses.discrete_sac`.

    Attributes:
        num_critics: The size of the ensemble.
        sub_sample_len: If given, so many critics are drawn for each target, and the actor follows
            the mean of all: `jrl.losses.redq` in its authors' form. For continuous actions.
        critic_hidden: The widths of the critics, if they are not `hidden`.
        critic_layer_norm: Whether the critics have layer norm, whatever `layer_norm` says.
        critic_dropout: The rate of dropout in the critics.
        output_scale: A factor on the first weights of each network's last layer. A small one keeps
            the actor from following a random critic to where Q is flat.
        policy_delay: The actor and α move once in so many updates. The targets move at each.
        alpha_init: The first entropy weight.
        fixed_alpha: Whether it stays there.
        target_entropy: By default minus the action's size, or for n choices 0.3 ln n. The loss's
            own 0.98 ln n keeps a policy almost uniform. See also `jrl.losses.PerDimension`.
    """

    learning_rate: Scalar | optax.Schedule = 1e-3
    scale_small_rewards: bool = True
    num_critics: int = static(2, least=1, needs="make_networks")
    sub_sample_len: int | None = static(None, least=1)
    critic_hidden: tuple[int, ...] | None = static(None, needs="make_networks")
    critic_layer_norm: bool = static(False, needs="make_networks")
    critic_dropout: float = static(0.0, (0, 1, "[)"), needs="make_networks")
    output_scale: float = static(1.0, NON_NEGATIVE, needs="make_networks")
    policy_delay: int = static(1, least=1)
    alpha_init: Scalar = traced(1.0, needs="make_networks")
    fixed_alpha: bool = static(False)
    target_entropy: Scalar | PerDimension | None = None

    PRESETS = {
        "classic_control": CLASSIC_CONTROL,
        "mujoco": _MUJOCO | {"warmup_steps": 10_000},
        "rlpd": {
            **_MUJOCO,
            "num_critics": 10,
            "sub_sample_len": 2,
            "critic_layer_norm": True,
            "updates_per_step": 20.0,
            "policy_delay": 20,
            "target_entropy": PerDimension(-0.5),
        },
    }

    _takes_discrete_actions: ClassVar[bool] = True

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        takes_discrete = self._takes_discrete_actions and self.sub_sample_len is None
        if isinstance(action_spec, Discrete) and not takes_discrete:
            name = type(self).__name__
            why = " with 'sub_sample_len'" if name == "SAC" else ""
            raise ValueError(f"{name}{why} needs a vector of floats to act; got {action_spec}")
        scale: dict[str, Any] = {"output_scale": self.output_scale}
        return Networks(
            actor=make_actor(observation_spec, action_spec, **scale | self.mlp_options(rngs)),
            critic=make_critics(observation_spec, action_spec, **scale | self.critic_options(rngs)),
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
        if self.critic_hidden is not None:
            check_widths(self.critic_hidden, "critic_hidden")
        check_range(self.alpha_init, "alpha_init", 0, math.inf, "[)" if self.fixed_alpha else "()")
        for entropy in jax.tree.leaves(self.target_entropy):
            check_range(entropy, "target_entropy", ends="()")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if isinstance(self.target_entropy, PerDimension) and isinstance(action_spec, Discrete):
            ignored["target_entropy"] = "a discrete action has no dimensions"
        if self.fixed_alpha:
            ignored["target_entropy"] = "'fixed_alpha' is True"
        return ignored


class REDQ(SAC):
    """Trains `jrl.losses.redq` in its authors' form. They set `updates_per_step` to 20."""

    num_critics: int = 10
    updates_per_step: float = 2.0
    sub_sample_len: int | None = 2

    PRESETS = {"mujoco": _REDQ} | {
        task: _REDQ | {"target_entropy": entropy} for task, entropy in _ENTROPIES.items()
    }


class DroQ(SAC):
    """SAC that makes 20 updates a step, on two critics with dropout and layer norm.

    The method is that of Hiraoka et al. (2022). The loss is `jrl.losses.redq`: the target takes the
    lesser critic, and the actor, which moves once a step, follows their mean.
    """

    updates_per_step: float = 20.0
    sub_sample_len: int | None = 2
    critic_layer_norm: bool = True
    critic_dropout: float = 0.01
    output_scale: float = 0.01
    policy_delay: int = 20

    PRESETS = {
        "classic_control": CLASSIC_CONTROL | {"updates_per_step": 5.0, "policy_delay": 5},
        "mujoco": _MUJOCO,
    }
