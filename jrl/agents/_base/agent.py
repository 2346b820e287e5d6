"""What all agents share: their settings, their hooks, and one gradient step."""

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.tree_util import Partial

from jrl._common import moments as _moments
from jrl._common.acting import CompletePolicy
from jrl._common.fixed import as_leaves
from jrl._common.ranges import FRACTION, NON_NEGATIVE
from jrl.agents import policies
from jrl.agents._base import rewards
from jrl.agents._base.parameters import ByRole, Params, trainable, with_trainable
from jrl.agents._base.settings import Need, Settings, check_widths, needing, static, traced
from jrl.agents._base.state import AgentState, select_roles
from jrl.batch import Batch, Scalar, align, get, key_name, padding_mask, shard_batch
from jrl.collectors import Policy
from jrl.envs import Env
from jrl.losses import Info, Loss, Nets
from jrl.networks import (
    Activation,
    Cell,
    ComputeDtype,
    check_pure,
    has_statistics,
    is_stochastic,
    make_encoder,
    memories,
    rekey,
    with_compute_dtype,
    with_statistics,
)
from jrl.specs import Box, Discrete, Spec

Experience: TypeAlias = tuple[Literal["rollouts", "replay", "data"], ...]
Presets: TypeAlias = dict[str, dict[str, Any]]

_OBSERVATION_CLIP = 10.0
_MOST_UPDATES = 2**31 - 1
NO_ENV = "there is no env when it learns from data"


class Agent(Settings, abc.ABC):
    """The base of all agents. A subclass gives `make_networks` and `loss`.

    A loop calls `init`, `policy` and `update`. The other methods are hooks, for a subclass to
    override or to build on.

    Attributes:
        learns_from: What `jrl.train` may feed it: its latest `"rollouts"`, a `"replay"` buffer
            that it fills from an env, or stored `"data"`. A class declares this.
        PRESETS: Settings for families of tasks, by name. A class declares these too.
        tied_to_bounds: A class declares it if its networks' actions are relative to `state.bounds`.
            `jrl.train` then refuses a `start` that had other bounds.
        networks: Your own networks, in place of those that `make_networks` builds. They are copied.
            Give a function `(observation_spec, action_spec, key) -> nets`, so that seeds differ.
        hidden: The widths of the MLPs that the agent builds.
        activation: Their activation.
        layer_norm: Whether they normalise before each activation.
        memory: The size of a recurrent cell before each MLP, or None for no memory. An agent whose
            networks hold a `Recurrent`, your own too, learns from sequences.
        cell: `"gru"`, `"lstm"`, or a class of cell. See `jrl.networks.Recurrent`.
        compute_dtype: `"bfloat16"` makes dense layers and convolutions multiply in it, in your own
            networks too. Weights, targets, the optimiser and the losses stay float32.
        normalize_observations: Whether floats are standardised, by the running mean and variance
            of the observations that it has learned from, and clipped to ±10, in policies too.
        scale_small_rewards: Whether the loss sees rewards divided by `state.reward_unit`, which is
            at most 1: the largest size so far of a reward, or of the discounted return that a
            batch's mean reward would make. So a task whose returns are 0.01 is learned as one whose
            returns are 1. Values, losses and temperatures are in that unit; reported returns are
            not.
        optimizer: An optax optimiser, or a dict of one for each role, in place of Adam. Each role
            has a state of its own, and its weights come by name, as `trainable` gives them.
        learning_rate: Adam's, or an optax schedule over gradient steps, which replaces `anneal`.
        max_grad_norm: Each role's gradient is clipped to this norm, unless it is None.
        anneal: Whether the optimiser's steps shrink linearly to 0 as the run goes on.
        gamma: The discount.
    """

    learns_from: ClassVar[Experience] = ()
    # To change a default or a preset, enter it in `changed_defaults`, so that stored runs resume.
    PRESETS: ClassVar[Presets] = {}
    tied_to_bounds: ClassVar[bool] = False

    networks: Any = None
    hidden: tuple[int, ...] = static((256, 256), needs="make_networks")
    activation: Activation = static("relu", needs="make_networks")
    layer_norm: bool = static(False)
    memory: int | None = static(None, least=1, needs=("make_networks", "memory"))
    cell: Cell = static("gru", needs=("make_networks", "memory"))
    compute_dtype: ComputeDtype = static("float32")
    normalize_observations: bool = static(False)
    scale_small_rewards: bool = static(False)
    optimizer: Any = static(None)
    learning_rate: Scalar | optax.Schedule = traced(3e-4, NON_NEGATIVE)
    max_grad_norm: Scalar | None = traced(None, (0, math.inf, "(]"))
    anneal: bool = static(False)
    gamma: Scalar = traced(0.99, FRACTION)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.optimizer, Mapping):
            object.__setattr__(self, "optimizer", ByRole.of(self.optimizer))
        for name in ("networks", "learning_rate"):  # A bare function cannot enter jit.
            if callable(value := getattr(self, name)) and jax.tree_util.all_leaves([value]):
                object.__setattr__(self, name, Partial(value))

    @classmethod
    def preset(cls, name: str, /, **settings: Any) -> Self:
        """An agent with the settings for a family of tasks, and with `settings` over those.

        Examples:
            >>> from jrl.agents import PPO
            >>> PPO.preset("atari", learning_rate=1e-4).clip_epsilon
            0.1
        """
        if name not in (presets := cls.presets()):
            has = f"only {', '.join(map(repr, presets))}" if presets else "nor any other"
            raise ValueError(f"{cls.__name__} has no preset {name!r}, {has}")
        agent = cls(**presets[name] | settings)
        # Drop the preset's settings that would now be refused, such as `hidden` beside `networks`.
        runs = [(spec, online) for spec in (Box(), Discrete(2)) for online in (True, False)]
        unread = set(presets[name]).intersection(*(agent.ignored_settings(*run) for run in runs))
        return cls(**{k: x for k, x in presets[name].items() if k not in unread} | settings)

    @classmethod
    def presets(cls) -> Presets:
        """The settings of each preset. A class of your own has those of the one that it extends."""
        return {name: dict(preset) for name, preset in cls.PRESETS.items()}

    def init(self, key: jax.Array, observation_spec: Spec, action_spec: Spec) -> AgentState:
        """Build the first state. No two of its arrays are one, so it can be donated."""
        self.check_settings()
        nets = self._first_networks(key, observation_spec, action_spec)
        params = trainable(nets)
        if isinstance(self.optimizer, ByRole):
            self.optimizer.check(params)
        leaves, structure = jax.tree.flatten((observation_spec, action_spec))
        state = AgentState(
            nets=nets,
            targets=jax.tree.map(_as_target, self.make_targets(nets)),
            optimizer={role: self.make_optimizer(role).init(params[role]) for role in params},
            updates=jnp.zeros((), jnp.int32),
            bounds=None,
            extra=_own_arrays(self.make_extra(nets)),
            _specs=(tuple(leaves), structure) if self.networks is None else None,
        )
        if isinstance(action_spec, Box):
            state = state.replace(bounds=(jnp.array(action_spec.low), jnp.array(action_spec.high)))
        if self._scales_rewards():
            state = state.replace(reward_unit=jnp.zeros(()))
        if self.normalize_observations:
            state = state.replace(normalizer=_moments.priors(observation_spec, jnp))
            if not any(state.normalizer):
                raise ValueError(f"'normalize_observations' needs floats; got {observation_spec}")
        return state

    def policy(self, state: AgentState, *, explore: bool = False, progress: Scalar = 0.0) -> Policy:
        """The policy to evaluate, or with `explore` the one to collect with."""
        policy = self.make_policy(state, explore, progress)
        if explore:  # The batch records the carry of every role, and not only of those that act.
            policy = policies.with_noise(policies.with_memory(policy, state.nets))
        else:
            policy = policies.with_memory(policy)
        if state.normalizer is None:
            return policy
        moments = tuple(m and _moments.Moments(*m[:3]) for m in state.normalizer)
        return CompletePolicy.of(policy, _moments.Normalizer(moments, _OBSERVATION_CLIP))

    @abc.abstractmethod
    def update(
        self, state: AgentState, batch: Batch, key: jax.Array, progress: Scalar = 0.0
    ) -> tuple[AgentState, Info]:
        """Learn from a batch of raw data. `progress`, from 0 to 1, drives the schedules."""

    @abc.abstractmethod
    def make_networks(self, observation_spec: Spec, action_spec: Spec, rngs: nnx.Rngs) -> Nets:
        """Build fresh networks for these specs."""

    @abc.abstractmethod
    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        """Return `(total, info)` for `state.nets`, with respect to which it is differentiated.

        Dropout and noisy layers have fresh keys here, in the targets too. Networks with batch norm
        go into `info["statistics"]` by role, as `jrl.networks.call_and_update` returned them.
        `state.progress` goes from 0 to 1 over the run, for schedules.
        """

    def mlp_options(self, rngs: nnx.Rngs) -> dict[str, Any]:
        """The keywords for `jrl.networks.make_actor` and its like, from the settings."""
        options: dict[str, Any] = {"hidden": self.hidden, "activation": self.activation}
        if self.memory is not None:
            options |= {"memory": self.memory, "cell": self.cell}
        return options | {"layer_norm": self.layer_norm, "rngs": rngs}

    def _encoder_and_mlp_options(
        self, observation_spec: Spec, rngs: nnx.Rngs, role: str
    ) -> tuple[Any, dict[str, Any]]:
        """The two arguments of a head that no `make_*` function builds."""
        options = self.mlp_options(rngs)
        memory = {key: options.pop(key) for key in ("memory", "cell") if key in options}
        return make_encoder(observation_spec, name=role, rngs=rngs, **memory), options

    def make_targets(self, nets: Nets) -> Nets:
        """The networks that have delayed copies, or None."""
        return None

    def make_extra(self, nets: Nets) -> Any:
        """The first `state.extra`: any pytree of arrays, which is saved but gets no gradient."""
        return None

    def update_extra(self, state: AgentState, info: Info) -> Any:
        """The next `state.extra`, after a gradient step whose loss gave `info`."""
        return state.extra

    def make_optimizer(self, role: str) -> optax.GradientTransformation:
        """The optimiser of one role."""
        if isinstance(self.optimizer, ByRole):
            return self.optimizer.for_role(role)
        return self.optimizer or self._default_optimizer()

    def _default_optimizer(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)

    def make_policy(self, state: AgentState, explore: bool, progress: Scalar) -> Policy:
        """How to act on observations as the loss sees them. See `jrl.agents.policies`."""
        act = policies.sample if explore else policies.mode
        return Partial(act, select_roles(state.nets, "actor"))

    def observe(self, state: AgentState, batch: Batch) -> AgentState:
        """Add a batch to the rewards' unit and to the normaliser, if there are any."""
        state = self._observe_rewards(state, batch)
        if state.normalizer is None:
            return state
        mask = padding_mask(batch)

        def include(moments: _moments.RunningMoments, x: jax.Array) -> _moments.RunningMoments:
            rows = (-1, *moments.mean.shape)
            if mask is None:
                return _moments.include(moments, x.reshape(rows))
            leading = x.shape[: x.ndim - moments.mean.ndim]
            real = align(mask, jnp.empty(leading), "mask", "observation")
            real = jnp.broadcast_to(real, leading).reshape(-1, *[1] * moments.mean.ndim)
            return _moments.include(moments, x.reshape(rows), real)

        pairs = zip(state.normalizer, jax.tree.leaves(get(batch, "observation")), strict=True)
        return state.replace(normalizer=tuple(m and include(m, x) for m, x in pairs))

    def normalize(self, state: AgentState, batch: Batch) -> Batch:
        """Scale a batch by the rewards' unit and by the normaliser, if there are any."""
        if state.reward_unit is not None:
            batch = rewards.in_unit(batch, state.reward_unit)
        if state.normalizer is None:
            return batch
        return _moments.standardize_batch(batch, state.normalizer, _OBSERVATION_CLIP)

    def gradient_step(
        self,
        state: AgentState,
        batch: Batch,
        key: jax.Array,
        progress: Scalar = 0.0,
        roles: Collection[str] | None = None,
    ) -> tuple[AgentState, Info]:
        """Take one step down `loss`, for all roles or for some. The targets stay."""
        batch, params = shard_batch(batch), trainable(state.nets)
        params = {role: params[role] for role in params if roles is None or role in roles}

        def objective(params: Params) -> Loss:
            nets, targets, loss_key = with_trainable(state.nets, params), state.targets, key
            if is_stochastic(nets):
                loss_key, noise_key = jax.random.split(key)
                nets, targets = rekey((nets, targets), noise_key)
            given = state.replace(nets=nets, targets=targets, progress=progress)
            return self.loss(given, batch, loss_key)

        grads, info = jax.grad(objective, has_aux=True)(params)
        statistics = info.pop("statistics", None)
        if has_statistics(state.nets):
            state = state.replace(nets=with_statistics(state.nets, statistics, roles))
        optimizer = dict(state.optimizer)
        for role, grad in grads.items():
            if self.max_grad_norm is not None:
                grad = optax.projections.projection_l2_ball(grad, self.max_grad_norm)
            step, optimizer[role] = self.make_optimizer(role).update(
                grad, optimizer[role], params[role]
            )
            if self.anneal and not callable(self.learning_rate):
                step = optax.tree.scale(1 - progress, step)
            params[role] = optax.apply_updates(params[role], step)
        state = state.replace(
            nets=with_trainable(state.nets, params),
            optimizer=optimizer,
            # The int32 must not overflow, and must stay past any warm-up that is counted by it.
            updates=jnp.where(state.updates == _MOST_UPDATES, 2**30, state.updates + 1),
        )
        return state.replace(extra=self.update_extra(state, info)), info

    def reset_roles(self, state: AgentState, key: jax.Array, roles: Collection[str]) -> AgentState:
        """Give these roles the networks, targets and optimiser state that `init` would.

        It works inside `learn`, under `jax.lax.cond`. An optax schedule begins again too.
        """
        if isinstance(roles, str) or not set(roles) <= state.optimizer.keys():
            raise ValueError(f"'roles' is {roles!r}; expected a list of {sorted(state.optimizer)}")
        if state._specs is None:
            raise ValueError("'networks' cannot be drawn afresh. Build them in 'make_networks'.")
        leaves, structure = state._specs
        fresh, parts = self.init(key, *structure.unflatten(leaves)), {}
        for name in ("nets", "targets", "optimizer"):
            old, structure = jax.tree.flatten_with_path(getattr(state, name))
            pairs = zip(old, jax.tree.leaves(getattr(fresh, name)), strict=True)
            leaves = [new if key_name(path[:1]) in roles else x for (path, x), new in pairs]
            parts[name] = jax.tree.unflatten(structure, leaves)
        return state.replace(**parts)

    def check_settings(self) -> None:
        super().check_settings()
        check_widths(self.hidden, "hidden")
        if self.learning_rate is None:  # optax would take whole steps, and uphill.
            raise ValueError("'learning_rate' is None; expected a number or an optax schedule")
        if self.normalize_observations and type(self).policy is not Agent.policy:
            raise ValueError(
                f"{type(self).__name__} overrides 'policy', which applies "
                "'normalize_observations'. Override 'make_policy' instead."
            )

    def check_env(self, env: Env, prior_data: Any) -> None:
        """Raise `ValueError` if it cannot learn in this env, with this `prior_data` or None."""

    def for_run(self, online: bool) -> Self:
        """The agent that `jrl.train` runs, with the defaults filled in that depend on the run."""
        return self

    def unfit_settings(self, metrics: Mapping[str, float]) -> dict[str, str]:
        """The settings that a report shows to be wrong for the task, each with what to do.

        `jrl.train` raises for them.
        """
        return {}

    def ignored_settings(self, action_spec: Spec, online: bool) -> dict[str, str]:
        """The settings that such a run would not read, each with the reason.

        `jrl.train` refuses those of them that are not at their defaults.
        """
        discrete = isinstance(action_spec, Discrete)
        lacks: dict[Need, str | Literal[False]] = {
            "make_networks": self.networks is not None and "'networks' is given",
            "env": not online and NO_ENV,
            "continuous": discrete and "the action is discrete",
            "discrete": not discrete and "the action is continuous",
        }
        ignored = {x.name: why for need, why in lacks.items() if why for x in needing(self, need)}
        if self.optimizer is not None:
            ignored["learning_rate"] = "'optimizer' is given, and has its own"
        elif callable(self.learning_rate) and self.anneal:
            ignored["anneal"] = "'learning_rate' is a schedule"
        return ignored

    def _observe_rewards(self, state: AgentState, batch: Batch) -> AgentState:
        if state.reward_unit is None:
            return state
        size = jnp.minimum(rewards.size_of_returns(batch, self.gamma), 1)
        return state.replace(reward_unit=jnp.maximum(state.reward_unit, size))

    def _scales_rewards(self) -> bool:
        return self.scale_small_rewards

    def _first_networks(self, key: jax.Array, observation_spec: Spec, action_spec: Spec) -> Nets:
        nets = self.networks
        if nets is None:
            nets = self.make_networks(observation_spec, action_spec, nnx.Rngs(key))
        elif isinstance(nets, Partial):
            nets = nets(observation_spec, action_spec, key)
        nets = as_leaves(nets)  # Only parameters are trained here, and a policy saves its leaves.
        check_pure(nets)
        layers = jax.tree.leaves(nets, lambda node: isinstance(node, nnx.LayerNorm))
        if self.layer_norm and not any(isinstance(layer, nnx.LayerNorm) for layer in layers):
            raise ValueError(
                "'layer_norm' is True, but the networks have no LayerNorm. It reaches those that "
                "are built with the agent's 'mlp_options'; build your own with one, or pass "
                "layer_norm=False."
            )
        if not memories(nets):
            self._refuse_memory_settings()
        if self.compute_dtype != "float32":
            nets = with_compute_dtype(nets, self.compute_dtype)
        return _own_arrays(nets)

    def _refuse_memory_settings(self) -> None:
        for field in needing(self, "memory"):
            if getattr(self, field.name) != field.default:
                raise ValueError(
                    f"'{field.name}' would be ignored, since the networks have no memory. Set "
                    "'memory', which reaches those that are built with the agent's 'mlp_options', "
                    "or build your own with a jrl.networks.Recurrent."
                )


def _as_target(leaf: jax.Array) -> jax.Array:
    """A copy, in float32 at least: in 16 bits a target's small steps would be rounded away."""
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.array(leaf, jnp.promote_types(leaf.dtype, jnp.float32) if is_float else None)


def _own_arrays(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), tree)
