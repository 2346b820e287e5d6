"""Flow Q-learning."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial

from jrl import losses
from jrl._common.counts import check_count
from jrl._common.flat import Flat
from jrl._common.ranges import check_range
from jrl.agents._base.off_policy import OffPolicyAgent
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState, select_roles
from jrl.agents._offline.chunks import batch_shape
from jrl.batch import Batch, Scalar, get
from jrl.collectors import Policy
from jrl.losses import Loss, Nets
from jrl.networks import Activation, Networks, OneStepActor, VectorField, make_critics, make_encoder
from jrl.specs import Box, Spec


class FQL(OffPolicyAgent):
    """Trains `jrl.losses.fql`, on data and then, with `start=` and `prior_data=`, in an env.

    The networks see actions in [-1, 1], which stand for the bounds of the run that they began in.
    The policy draws noise, so it needs a key.

    Attributes:
        alpha: The weight of staying close to the data. Poor data wants a smaller one.
        flow_steps: The flow's Euler steps.
        q_aggregation: Whether the target is the `"mean"` or the `"min"` of the critics.
        normalize_q_loss: Whether Q is divided by its mean size, so that `alpha` has no unit.
        num_critics: The size of the ensemble.
        critic_layer_norm: Whether the critics have layer norm, whatever `layer_norm` says.
    """

    activation: Activation = "gelu"
    alpha: Scalar = 1.0
    flow_steps: int = static(10)
    q_aggregation: Literal["mean", "min"] = static("mean")
    normalize_q_loss: bool = static(True)
    num_critics: int = static(2)
    critic_layer_norm: bool = static(True)

    def init(self, key: jax.Array, observation_spec: Spec, action_spec: Spec) -> AgentState:
        is_vector = isinstance(action_spec, Box) and len(action_spec.shape) == 1
        width = action_spec.high - action_spec.low if is_vector else np.zeros(1)
        if width.dtype.kind != "f" or not (np.isfinite(width) & (width > 0)).all():
            raise ValueError(f"FQL needs a vector of floats with finite bounds; got {action_spec}")
        state = super().init(key, observation_spec, action_spec)
        # Unlike `bounds`, these go on into a run that starts from this one.
        units = {"middle": jnp.array(action_spec.low + width / 2), "half": jnp.array(width / 2)}
        return state.replace(extra=units | {"observation_spec": Flat.of(observation_spec)})

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        options, (size,) = self.mlp_options(rngs), action_spec.shape
        of_critics: dict[str, Any] = dict(options)
        of_critics["layer_norm"] = self.layer_norm or self.critic_layer_norm
        critic = make_critics(observation_spec, action_spec, count=self.num_critics, **of_critics)
        memory = {key: options.pop(key) for key in ("memory", "cell") if key in options}
        flow, actor = (
            make_encoder(observation_spec, name=name, rngs=rngs, **memory)
            for name in ("flow", "actor")
        )
        return Networks(
            flow=VectorField(flow, size, **options),
            actor=OneStepActor(actor, size, **options),
            critic=critic,
        )

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        action = (get(batch, "action") - state.extra["middle"]) / state.extra["half"]
        return losses.fql(
            state.nets,
            state.targets,
            batch | {"action": action},
            key,
            gamma=self.gamma,
            alpha=self.alpha,
            num_steps=self.flow_steps,
            q_aggregation=self.q_aggregation,
            normalize_q_loss=self.normalize_q_loss,
            priority="l1",
        )

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        return Partial(_act, select_roles(state.nets, "actor"), state.extra)

    def check_settings(self) -> None:
        super().check_settings()
        check_range(self.alpha, "alpha", 0, math.inf, "[)")
        check_count(self.flow_steps, "flow_steps")
        check_count(self.num_critics, "num_critics")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if self.networks is not None:
            ignored |= dict.fromkeys(("num_critics", "critic_layer_norm"), "'networks' is given")
        return ignored


def _act(nets: Nets, extra: dict[str, Any], observation: Any, key: jax.Array) -> jax.Array:
    shape = batch_shape(observation, extra["observation_spec"].tree)
    noise = jax.random.normal(key, (*shape, *extra["half"].shape))
    return extra["middle"] + extra["half"] * jnp.clip(nets.actor(observation, noise), -1, 1)
