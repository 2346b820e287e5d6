"""Behaviour cloning."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import Partial

from jrl import losses
from jrl._common import moments as _moments
from jrl._common.flat import Flat
from jrl._common.pytrees import pytree
from jrl.agents import policies
from jrl.agents._base.off_policy import OfflineAgent
from jrl.agents._base.settings import static
from jrl.agents._base.state import AgentState, select_roles
from jrl.agents._offline.chunks import Chunked, batch_shape
from jrl.batch import Batch, Scalar, get, padding_mask, per_sample
from jrl.collectors import Policy
from jrl.datasets import Dataset
from jrl.distributions import Categorical, masked
from jrl.losses import Distance, Loss, Nets
from jrl.networks import (
    Activation,
    ChunkActor,
    EachStep,
    Networks,
    VectorField,
    is_vector,
    make_actor,
)
from jrl.specs import Discrete, Spec


@pytree
@dataclasses.dataclass(frozen=True)
class _Scaling:
    """A cloning agent's `state.extra`.

    Attributes:
        moments: Those of the actions that it has learned from, or None if it does not scale them.
        specs: The observation's and the action's.
    """

    moments: Any
    specs: Flat

    def scale(self, action: Any) -> Any:
        return _moments.standardize(action, self.moments, jnp.inf, jnp) if self.moments else action

    def unscale(self, action: jax.Array) -> jax.Array:
        if not self.moments:
            return action
        (moments,) = self.moments
        return moments.mean + jnp.sqrt(moments.variance + _moments.EPSILON) * action


class _Cloning(OfflineAgent):
    """What `BC` and `FlowBC` share: windows of the data, and the scaling of both its sides."""

    normalize_observations: bool = True
    learning_rate: Scalar | optax.Schedule = 1e-3
    anneal: bool = True
    history: int = static(1, least=1)
    horizon: int = static(1, least=1)
    execute: int | None = static(None, least=1)
    normalize_actions: bool = static(True)

    @property
    def learns_from_windows(self) -> bool:
        return self.history > 1 or self.horizon > 1

    def init(self, key: jax.Array, observation_spec: Spec, action_spec: Spec) -> AgentState:
        if self.normalize_observations and not any(_moments.priors(observation_spec, jnp)):
            plain = self.replace(normalize_observations=False)  # Encoders scale pixels.
            return plain.init(key, observation_spec, action_spec)
        state = super().init(key, observation_spec, action_spec)
        scaled = self.normalize_actions and is_vector(action_spec)
        moments = _moments.priors(action_spec, jnp) if scaled else None
        return state.replace(extra=_Scaling(moments, Flat.of((observation_spec, action_spec))))

    def make_samples(self, dataset: Dataset) -> Any:
        if self.learns_from_windows:
            return dataset.windows(self.history, self.horizon)
        return super().make_samples(dataset)

    def observe(self, state: AgentState, batch: Batch) -> AgentState:
        if self.learns_from_windows:
            self._check_window(state, batch)
            now = {key: batch[key] for key in ("observation", "action")}
            batch = jax.tree.map(lambda x: x[:, self.history - 1], now)
        state = super().observe(state, batch)
        if not state.extra.moments:
            return state
        action, real = get(batch, "action"), padding_mask(batch)
        if real is not None:
            real = per_sample(real, action.shape[:-1], "mask").reshape(-1, 1)
        rows = action.reshape(-1, action.shape[-1])
        moments = _moments.include(state.extra.moments[0], rows, real)
        return state.replace(extra=dataclasses.replace(state.extra, moments=(moments,)))

    def normalize(self, state: AgentState, batch: Batch) -> Batch:
        """Scale a batch, and make of windows what the networks take and give."""
        batch = super().normalize(state, batch)
        batch = batch | {"action": state.extra.scale(get(batch, "action"))}
        if not self.learns_from_windows:
            return batch
        seen = slice(None) if self.history > 1 else 0
        ahead = slice(self.history - 1, None) if self.horizon > 1 else -1
        return {
            "observation": jax.tree.map(lambda x: x[:, seen], batch["observation"]),
            "action": batch["action"][:, ahead],
            "mask": {"action": get(batch, "mask.action")[:, ahead]},
        }

    def make_targets(self, nets: Nets) -> Nets:
        return None

    def check_settings(self) -> None:
        super().check_settings()
        if self.execute is not None and self.execute > self.horizon:
            raise ValueError(f"'execute' is {self.execute}, more than 'horizon', {self.horizon}")

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        ignored |= dict.fromkeys(
            ("gamma", "tau", "scale_small_rewards"), "cloning learns no values"
        )
        if not is_vector(action_spec):
            ignored["normalize_actions"] = "the action is no vector of floats"
        if self.learns_from_windows:
            ignored |= dict.fromkeys(("memory", "goals"), "it learns from windows")
        return ignored

    def _scales_rewards(self) -> bool:
        return False

    def _inputs(self, spec: Spec, rngs: nnx.Rngs, name: str) -> tuple[Any, dict[str, Any]]:
        """What a head sits on, and the options of its MLP."""
        encoder, options = self._encoder_and_mlp_options(spec, rngs, name)
        return encoder if self.history == 1 else EachStep(encoder, self.history), options

    def _chunked(self, state: AgentState, plan: Policy, choose: Any) -> Policy:
        spec = Flat.of(state.extra.specs.tree[0])
        return Chunked(plan, Partial(choose), spec, self.history, self.execute or self.horizon)

    def _check_window(self, state: AgentState, batch: Batch) -> None:
        lengths = {"observation": self.history, "action": self.history + self.horizon - 1}
        for (key, length), spec in zip(lengths.items(), state.extra.specs.tree, strict=True):
            if (shape := batch_shape(get(batch, key), spec))[1:] != (length,):
                raise ValueError(
                    f"'{key}' has the leading axes {shape}; expected [B, {length}]. Pass a "
                    f"dataset, or batches of its windows({self.history}, {self.horizon})."
                )


class BC(_Cloning):
    """Trains `jrl.losses.bc`: a distance for a vector of floats, and else the likelihood.

    Attributes:
        history: How many of the latest observations the actor sees, as `[..., history, ...]`. With
            1 there is no such axis.
        horizon: How many actions it predicts at once, as `[..., horizon, ...]`. Likewise.
        execute: How many of those the policy takes before it predicts again. By default, all.
        normalize_actions: Whether a vector of floats is standardised for the networks, by the
            running mean and variance of the data's. The policy gives the data's own units.
        loss_function: The distance, in place of `"l2"` or of the likelihood.
    """

    loss_function: Distance | None = static(None)

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        if not (self.learns_from_windows or is_vector(action_spec)):
            options = self.mlp_options(rngs)
            actor = make_actor(observation_spec, action_spec, kind="gaussian", **options)
            return Networks(actor=actor)
        inputs, options = self._inputs(observation_spec, rngs, "actor")
        horizon = self.horizon if self.horizon > 1 else None
        return Networks(actor=ChunkActor(inputs, action_spec, horizon=horizon, **options))

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.bc(state.nets, batch, loss_function=self.loss_function)

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        given = select_roles(state.nets, "actor"), state.extra
        if not self.learns_from_windows:
            return Partial(_act, *given)
        choose = _best_legal if isinstance(state.extra.specs.tree[1], Discrete) else _as_it_is
        return self._chunked(state, Partial(_plan, *given), choose)

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        ignored = super().ignored_settings(action_spec, online)
        if not is_vector(action_spec):
            ignored["loss_function"] = "the action is no vector of floats"
        return ignored


class FlowBC(_Cloning):
    """Trains `jrl.losses.flow_matching`, on a vector of floats or a chunk of them.

    Where demonstrations do one thing or another, it draws one of them and `BC` their mean. So its
    policy needs a key. It takes `history`, `horizon`, `execute` and `normalize_actions` as `BC`
    does. The `flow` sees a chunk as one vector, in which an episode's last action stands for
    those beyond its end.

    Attributes:
        history: How many of the latest observations the flow sees.
        horizon: How many actions it predicts at once.
        execute: How many of those the policy takes before it predicts again. By default, all.
        normalize_actions: Whether actions are standardised for the networks.
        flow_steps: The Euler steps from noise to an action.
    """

    hidden: tuple[int, ...] = (256, 256, 256)
    activation: Activation = "gelu"
    flow_steps: int = static(10, least=1)

    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        if not is_vector(action_spec):
            raise ValueError(
                f"FlowBC needs an action that is a vector of floats; got {action_spec}"
            )
        inputs, options = self._inputs(observation_spec, rngs, "flow")
        return Networks(flow=VectorField(inputs, self.horizon * action_spec.shape[0], **options))

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        if self.learns_from_windows:
            chunk = batch["action"].reshape(len(batch["action"]), -1)
            batch = {"observation": batch["observation"], "action": chunk}
        return losses.flow_matching(state.nets, batch, key)

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        sizes = self.history, self.horizon, self.flow_steps
        draw = _Draw(select_roles(state.nets, "flow"), state.extra, *sizes)
        return self._chunked(state, draw, _as_it_is) if self.learns_from_windows else draw


@pytree
@dataclasses.dataclass(frozen=True)
class _Draw:
    """A flow's action or, with a `horizon` above 1, its chunk."""

    nets: Nets
    scaling: _Scaling
    history: int = dataclasses.field(metadata={"static": True})
    horizon: int = dataclasses.field(metadata={"static": True})
    flow_steps: int = dataclasses.field(metadata={"static": True})

    def __call__(self, observation: Any, key: jax.Array | None = None) -> jax.Array:
        if key is None:
            raise TypeError("this policy draws its actions, so call it with a key")
        observation_spec, action_spec = self.scaling.specs.tree
        shape, (size,) = batch_shape(observation, observation_spec), action_spec.shape
        shape = shape[:-1] if self.history > 1 else shape
        noise = jax.random.normal(key, (*shape, self.horizon * size))
        action = losses.sample_flow(self.nets.flow, observation, noise, num_steps=self.flow_steps)
        if self.horizon > 1:
            action = action.reshape(*shape, self.horizon, size)
        return self.scaling.unscale(action)


def _act(
    nets: Nets, scaling: _Scaling, observation: Any, key: Any = None, action_mask: Any = None
) -> Any:
    return scaling.unscale(policies.mode(nets, observation, key, action_mask))


def _plan(nets: Nets, scaling: _Scaling, observation: Any, key: Any) -> jax.Array:
    """Actions, or for a choice its logits, since later steps' masks are not known yet."""
    output = nets.actor(observation)
    if isinstance(scaling.specs.tree[1], Discrete):
        return output.logits
    return scaling.unscale(output if isinstance(output, jax.Array) else output.mode())


def _as_it_is(action: jax.Array, action_mask: Any) -> jax.Array:
    return action


def _best_legal(logits: jax.Array, action_mask: Any) -> jax.Array:
    best = masked(Categorical(logits), action_mask).mode()
    return jnp.where(jnp.isnan(logits).any(-1), -1, best)
