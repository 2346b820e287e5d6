"""TD-MPC2, which learns a world model and plans in it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jrl import losses
from jrl.agents._base.off_policy import OffPolicyAgent
from jrl.agents._base.settings import static, traced
from jrl.agents._base.state import AgentState
from jrl.agents._off_policy.planner import Planner
from jrl.batch import Batch, Scalar, get
from jrl.collectors import Policy
from jrl.losses import Info, Loss, Nets
from jrl.networks import Activation, make_world_model, rekey
from jrl.replay import Slices
from jrl.specs import Box, Spec


class TDMPC2(OffPolicyAgent):
    """Trains `jrl.losses.tdmpc2` on slices, and acts by planning in the model that it learns.

    The defaults are the paper's model of 1M weights. The networks, your own too, see actions in ±1.

    Attributes:
        horizon: The steps of a plan, and of each slice in a batch.
        latent_size: See `jrl.networks.make_world_model`, as for the next five.
        encoder_hidden: The widths of the encoder.
        num_critics: The size of the ensemble.
        num_bins: How many logits a reward or a value has.
        critic_dropout: The rate of dropout in the critics.
        episodic: Whether the model predicts terminations. A task that has any needs it.
        vmax: Rewards and values are clipped to ±(exp(`vmax`) − 1).
        encoder_rate: The encoder's steps, relative to those of the other networks.
        rho: See `jrl.losses.tdmpc2`, as for the next two.
        consistency_coef: The weight of the error in the next latent.
        entropy_coef: The weight of the actor's entropy.
        iterations: How often the planner draws plans, and refits its Gaussian to the best.
        num_samples: How many it draws each time.
        num_pi_trajs: How many of those are the actor's.
        num_elites: How many count as the best.
        temperature: Their weights are softmax(`temperature` · return).
        min_std: The Gaussian's least deviation, in halves of the action's range.
        max_std: Its greatest, and its first.
    """

    hidden: tuple[int, ...] = (384, 384)
    activation: Activation = "mish"
    layer_norm: bool = True
    max_grad_norm: Scalar | None = 20.0
    tau: Scalar = 0.01
    horizon: int = static(3, least=1)
    latent_size: int = static(128, least=1, needs="make_networks")
    encoder_hidden: tuple[int, ...] = static((256,), needs="make_networks")
    num_critics: int = static(2, least=1, needs="make_networks")
    num_bins: int = static(101, least=2, needs="make_networks")
    critic_dropout: float = static(0.01, (0, 1, "[)"), needs="make_networks")
    episodic: bool = static(True, needs="make_networks")
    vmax: Scalar = traced(10.0, (0, 80, "(]"))
    encoder_rate: Scalar = traced(0.3, (0, math.inf, "[)"))
    rho: Scalar = traced(0.5, (0, 1, "[]"))
    consistency_coef: Scalar = traced(20.0, (0, math.inf, "[)"))
    entropy_coef: Scalar = traced(1e-4, (0, math.inf, "[)"))
    iterations: int = static(6, least=1)
    num_samples: int = static(512, least=1)
    num_pi_trajs: int = static(24, least=1)
    num_elites: int = static(64, least=1)
    temperature: Scalar = traced(0.5, (0, math.inf, "[)"))
    min_std: Scalar = traced(0.05, (0, math.inf, "[)"))
    max_std: Scalar = traced(2.0, (0, math.inf, "()"))

    tied_to_bounds = True
    PRESETS = {
        "classic_control": {
            "hidden": (64, 64),
            "encoder_hidden": (64,),
            "latent_size": 32,
            "num_bins": 51,
            "critic_dropout": 0.0,
            "learning_rate": 2e-3,
            "anneal": True,
            "tau": 0.02,
            "gamma": 0.975,
            "batch_size": 64,
            "warmup_steps": 200,
            "iterations": 3,
            "num_samples": 64,
            "num_pi_trajs": 8,
            "num_elites": 8,
        },
    }

    def for_run(self, online: bool) -> Self:
        return self.replace(sampler=Slices(self.horizon))

    def init(self, key: jax.Array, observation_spec: Spec, action_spec: Spec) -> AgentState:
        is_vector = isinstance(action_spec, Box) and len(action_spec.shape) == 1
        span = action_spec.high - action_spec.low if is_vector else np.zeros(1)
        if span.dtype.kind != "f" or not np.all(np.isfinite(span) & (span > 0)):
            raise ValueError(
                f"{type(self).__name__} needs a vector of floats to act, with finite bounds and "
                f"'low' < 'high'; got {action_spec}"
            )
        return super().init(key, observation_spec, action_spec)

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        return make_world_model(
            observation_spec,
            action_spec.shape[0],
            latent_size=self.latent_size,
            encoder_hidden=self.encoder_hidden,
            num_critics=self.num_critics,
            num_bins=self.num_bins,
            critic_dropout=self.critic_dropout,
            episodic=self.episodic,
            **self.mlp_options(rngs),
        )

    def make_optimizer(self, role: str) -> optax.GradientTransformation:
        optimizer = super().make_optimizer(role)
        if role != "encoder":
            return optimizer
        return optax.chain(optimizer, optax.scale(self.encoder_rate))

    def make_extra(self, nets: Nets) -> jax.Array:
        """The running scale of Q."""
        return jnp.ones(())

    def update_extra(self, state: AgentState, info: Info) -> jax.Array:
        return info["pi_scale"]

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        action, (low, high) = get(batch, "action"), state.bounds
        if action.shape[1:] != (self.horizon, *low.shape):
            raise ValueError(
                f"'action' has shape {action.shape}; expected slices of as many steps as "
                f"'horizon', [B, {self.horizon}, {len(low)}]"
            )
        return losses.tdmpc2(
            state.nets,
            rekey(state.targets, None),  # The targets have no dropout.
            batch | {"action": (2 * action - high - low) / (high - low)},
            key,
            gamma=self.gamma,
            rho=self.rho,
            consistency_coef=self.consistency_coef,
            entropy_coef=self.entropy_coef,
            scale=state.extra,
            vmax=self.vmax,
        )

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        numbers = ("gamma", "vmax", "temperature", "min_std", "max_std")
        sizes = ("horizon", "iterations", "num_samples", "num_elites", "num_pi_trajs")
        settings: dict[str, Any] = {name: getattr(self, name) for name in sizes}
        settings |= {name: jnp.asarray(getattr(self, name), "float32") for name in numbers}
        return Planner(state.nets, state.bounds, explore=explore, **settings)

    def check_settings(self) -> None:
        super().check_settings()
        if self.sampler not in (None, Slices(self.horizon)):
            raise ValueError(f"'sampler' is {self.sampler}; leave it out, and set 'horizon'")
        if self.memory is not None or self.n_step != 1 or self.goals is not None:
            raise ValueError(
                "'memory', 'n_step' and 'goals' would be ignored, since a world model learns from "
                "slices of single steps. Leave them out."
            )
        pairs = (
            ("num_pi_trajs", "num_samples"),
            ("num_elites", "num_samples"),
            ("min_std", "max_std"),
        )
        for lesser, greater in pairs:
            low, high = getattr(self, lesser), getattr(self, greater)
            if not isinstance(above := low > high, jax.core.Tracer) and above:
                raise ValueError(f"'{lesser}' is {low}, which is above '{greater}', {high}")

    def unfit_settings(self, metrics: Mapping[str, float]) -> dict[str, str]:
        if "loss_termination" in metrics or not metrics.get("termination_rate", 0) > 0:
            return {}
        return {
            "episodic": "episodes terminate, and plans would run on past their ends. Set it to "
            "True, or give your own networks a 'termination'."
        }
