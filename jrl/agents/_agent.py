"""What all agents share: settings, state, and one gradient step."""

import abc
import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jrl._counts import check_count
from jrl.agents import _parameters, _policies
from jrl.batch import Batch, Scalar, spread
from jrl.collectors import Policy
from jrl.losses._pieces import Info, Loss, Nets
from jrl.networks import Encoder, Networks
from jrl.networks._mlp import Activation
from jrl.networks._roles import check_pure
from jrl.specs import Box, Discrete, Spec


def static(default: Any) -> Any:
    """Declare a setting that is structure, such as a size: a new value compiles anew."""
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AgentState:
    """All that an agent has learned, as a pytree.

    Attributes:
        nets: The networks.
        targets: Their delayed copies, or None.
        optimizer: The optimiser's state for each role.
        updates: How many gradient steps have been taken.
        bounds: `(low, high)` of a continuous action, or None.
    """

    nets: Nets
    targets: Nets
    optimizer: dict[str, optax.OptState]
    updates: jax.Array
    bounds: Any


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Settings:
    """Makes each subclass a frozen dataclass and a pytree."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        inherited = dict(getattr(cls, "__dataclass_fields__", {}))
        for name, field in inherited.items():  # A new default leaves a static setting static.
            if field.metadata.get("static") and name in inspect.get_annotations(cls):
                default = vars(cls)[name]
                setattr(cls, name, static(getattr(default, "default", default)))
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))


class Agent(_Settings, abc.ABC):
    """The base of all agents. A subclass gives `make_networks` and `loss`.

    Attributes:
        networks: Your own networks, in place of those that `make_networks` builds. They are copied.
        hidden: The widths of the MLPs that the agent builds.
        activation: Their activation.
        optimizer: An optax optimiser, or a dict of one for each role, in place of Adam. Each role
            has a state of its own. Only `nnx.Param`s and plain float arrays are trained.
        learning_rate: Adam's.
        max_grad_norm: Each role's gradient is clipped to this norm, unless it is None.
        anneal: Whether the optimiser's steps shrink linearly to 0 as the run goes on.
        gamma: The discount.
    """

    networks: Any = None
    hidden: tuple[int, ...] = static((256, 256))
    activation: Activation = static("relu")
    optimizer: Any = static(None)
    learning_rate: Scalar = 3e-4
    max_grad_norm: Scalar | None = None
    anneal: bool = static(False)
    gamma: Scalar = 0.99

    def __post_init__(self) -> None:
        # What is static must be hashable.
        if isinstance(self.optimizer, Mapping):
            object.__setattr__(self, "optimizer", _parameters.ByRole.of(self.optimizer))
        for field in dataclasses.fields(self):
            if field.metadata.get("static") and isinstance(getattr(self, field.name), list):
                object.__setattr__(self, field.name, tuple(getattr(self, field.name)))

    def replace(self, **settings: Any) -> Self:
        """Return a copy with other settings."""
        return dataclasses.replace(self, **settings)

    @abc.abstractmethod
    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        """Build fresh networks for these specs."""

    @abc.abstractmethod
    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        """Return `(total, info)` for `state.nets`, with respect to which it is differentiated."""

    @abc.abstractmethod
    def update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar = 0.0
    ) -> tuple[AgentState, Info]:
        """Learn from a batch. `progress`, from 0 to 1, drives the schedules."""

    def init(self, key: jax.Array, observation_spec: Spec, action_spec: Spec) -> AgentState:
        """Build the first state. No two of its arrays are one, so it can be donated."""
        self._check()
        nets = self.networks
        if nets is None:
            nets = self.make_networks(observation_spec, action_spec, nnx.Rngs(key))
        check_pure(nets)
        nets = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), nets)
        moments = {
            role: self._optimizer(role).init(leaves)
            for role, leaves in _parameters.trainable(nets).items()
        }
        targets = jax.tree.map(jnp.copy, self._delayed(nets))
        bounds = None
        if isinstance(action_spec, Box):
            bounds = jnp.array(action_spec.low), jnp.array(action_spec.high)
        return AgentState(nets, targets, moments, jnp.zeros((), jnp.int32), bounds)

    def policy(self, state: AgentState, *, explore: bool = False, progress: Scalar = 0.0) -> Policy:
        """The policy to evaluate, or with `explore` the one to collect with."""
        act = _policies.sample if explore else _policies.mode
        return jax.tree_util.Partial(act, only(state.nets, "actor"))

    def _descend(
        self,
        state: AgentState,
        batch: Batch,
        key: jax.Array,
        progress: Scalar,
        roles: Collection[str] | None = None,
    ) -> tuple[AgentState, Info]:
        """Take one gradient step, for all roles or for some."""
        batch, params = spread(batch), _parameters.trainable(state.nets)
        params = {role: params[role] for role in params if roles is None or role in roles}

        def objective(params: _parameters.Params) -> Loss:
            nets = _parameters.insert(state.nets, params)
            return self.loss(dataclasses.replace(state, nets=nets), batch, key)

        grads, info = jax.grad(objective, has_aux=True)(params)
        moments = dict(state.optimizer)
        for role, grad in grads.items():
            if self.max_grad_norm is not None:
                grad = optax.projections.projection_l2_ball(grad, self.max_grad_norm)
            step, moments[role] = self._optimizer(role).update(grad, moments[role], params[role])
            step = optax.tree.scale(1 - progress, step) if self.anneal else step
            params[role] = optax.apply_updates(params[role], step)
        nets = _parameters.insert(state.nets, params)
        return AgentState(nets, state.targets, moments, state.updates + 1, state.bounds), info

    def _optimizer(self, role: str) -> optax.GradientTransformation:
        if isinstance(self.optimizer, _parameters.ByRole):
            return self.optimizer.for_role(role)
        return self.optimizer or optax.adam(self.learning_rate)

    def _delayed(self, nets: Nets) -> Nets:
        """The networks that have targets."""
        return None

    def _check(self) -> None:
        for field in dataclasses.fields(self):
            if field.metadata.get("static") and field.type is int:
                least = 0 if field.name.endswith("warmup_steps") else 1
                check_count(getattr(self, field.name), field.name, least)

    def _head(self, head: Any, spec: Spec, *sizes: int, rngs: nnx.Rngs, **options: Any) -> Any:
        """One of `jrl.networks`' heads, behind an encoder unless the observation is a vector."""
        inputs = spec.shape[0] if is_vector(spec) else Encoder(spec, rngs=rngs)
        mlp = {"hidden": self.hidden, "activation": self.activation, "rngs": rngs}
        return head(inputs, *sizes, **mlp, **options)

    def _choices(self, action_spec: Spec) -> int:
        """The number of discrete actions."""
        if not isinstance(action_spec, Discrete) or action_spec.shape:
            raise ValueError(f"{type(self).__name__} needs one Discrete action; got {action_spec}")
        return int(action_spec.n)

    def _bounded(self, head: Any, observation_spec: Spec, spec: Spec, rngs: nnx.Rngs) -> Any:
        """An actor that squashes a vector into the action's bounds."""
        if not is_vector(spec):
            raise ValueError(f"{type(self).__name__} needs a vector of floats to act; got {spec}")
        limits = {"low": spec.low, "high": spec.high}
        return self._head(head, observation_spec, *spec.shape, rngs=rngs, **limits)


def is_vector(spec: Spec) -> bool:
    return isinstance(spec, Box) and len(spec.shape) == 1 and spec.dtype.kind == "f"


def only(nets: Nets, *roles: str) -> Nets:
    """Those of the roles that `nets` has. One module with a method for each role stays whole."""
    if not isinstance(nets, Networks):
        return nets
    return Networks(**{role: net for role, net in vars(nets).items() if role in roles})
