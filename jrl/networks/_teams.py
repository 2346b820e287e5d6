"""Networks for a team: one part for each agent, and a critic or a mixer that sees them all.

A team's observation and action are dicts by agent name. An entry of the observation that is no
agent's is the global state. Values with an agent axis follow the order of the sorted names.
"""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jrl._common.counts import check_count
from jrl.batch import History
from jrl.distributions import Groups, PerAgent, by_name, side_by_side, stack
from jrl.networks._builders import encoder_for, make_actor, make_q, make_value, with_memory
from jrl.networks._cells import GatedCell
from jrl.networks._encoders import Select
from jrl.networks._mlp import MLP, Head, MLPOptions
from jrl.networks._recurrent import Cell, cell_class, memories
from jrl.specs import Box, Discrete, Spec


def agent_names(observation_spec: Spec, action_spec: Spec) -> tuple[str, ...]:
    """The sorted names of a team's agents, or an error if the specs are not a team's."""
    by_agent = isinstance(action_spec, Mapping) and isinstance(observation_spec, Mapping)
    if by_agent and action_spec and action_spec.keys() <= observation_spec.keys():
        # TorchRL's groups have these keys too, but each holds several agents.
        parts = action_spec.values()
        if not any(isinstance(part, Mapping) and [*part] == ["action"] for part in parts):
            return tuple(sorted(action_spec))
    raise ValueError(
        "a team's observation and action are dicts with an entry for each agent; got "
        f"{observation_spec} and {action_spec}. See jrl.envs.from_pettingzoo, "
        "jrl.envs.from_jaxmarl and bridge.from_torchrl(env, team=True)."
    )


class _Members(nnx.Module):
    """A group's observations -> each member's features, and its one-hot ID, joined end to end."""

    def __init__(self, names: tuple[str, ...], inputs: Any, ids: bool) -> None:
        self.names, self.encoder = names, inputs if callable(inputs) else None
        self.ids = len(names) if ids and len(names) > 1 else 0
        self.features = inputs.out_features if callable(inputs) else inputs
        self.out_features = len(names) * (self.features + self.ids)

    @property
    def agents(self) -> tuple[str, ...]:
        """A `Recurrent` around this gives each of them a part of its carry."""
        return self.names

    def __call__(self, observation: Mapping[str, Any]) -> jax.Array:
        if self.encoder is None:
            x = stack(observation, self.names, -2)
        else:
            x = jnp.moveaxis(self.encoder(stack(observation, self.names, 0)), 0, -2)
        if x.shape[-1] != self.features:
            raise ValueError(
                f"'observation.{self.names[0]}' has {x.shape[-1]} entries; expected {self.features}"
            )
        if self.ids:
            ids = jnp.broadcast_to(jnp.eye(self.ids, dtype=x.dtype), (*x.shape[:-1], self.ids))
            x = jnp.concatenate([x, ids], -1)
        return x.reshape(*x.shape[:-2], self.out_features)


class _SharedCell(GatedCell):
    """One cell for `count` agents whose inputs are joined end to end. Each has its own carry."""

    def __init__(self, cell: Any, count: int) -> None:
        self.cell, self.count = cell, count

    def initialize_carry(self, input_shape: tuple[int, ...], rngs: Any = None) -> Any:
        rows, width = input_shape
        return self._join(
            self.cell.initialize_carry((rows * self.count, width // self.count), rngs)
        )

    def project(self, x: jax.Array) -> jax.Array:
        if not isinstance(self.cell, GatedCell):
            return x
        apart = x.reshape(*x.shape[:-1], self.count, -1)
        return self.cell.project(apart).reshape(*x.shape[:-1], -1)

    def advance(self, carry: Any, projected: jax.Array) -> tuple[Any, jax.Array]:
        step, rows = getattr(self.cell, "advance", self.cell), len(projected)
        carry = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), carry)
        carry, output = step(carry, projected.reshape(rows * self.count, -1))
        return self._join(carry), output.reshape(rows, -1)

    def _join(self, carry: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(-1, self.count, *x.shape[1:]), carry)


class _Grouped(nnx.Module):
    """For each group of agents one head, which runs on each member's own observation."""

    _role: ClassVar[str]

    def __init__(
        self,
        observation_spec: Spec,
        action_spec: Spec,
        *,
        share_weights: bool = True,
        agent_ids: bool = True,
        memory: int | None = None,
        cell: Cell = "gru",
        **options: Unpack[MLPOptions],
    ) -> None:
        groups: dict[Any, list[str]] = {}
        for agent in agent_names(observation_spec, action_spec):
            leaves, structure = jax.tree.flatten((observation_spec[agent], action_spec[agent]))
            groups.setdefault((structure, *leaves) if share_weights else agent, []).append(agent)
        self.groups: Groups = tuple(map(tuple, groups.values()))
        self.encoders: nnx.List[Any] = nnx.List()
        self.heads: nnx.List[Any] = nnx.List()
        for i, names in enumerate(self.groups):
            own = encoder_for(observation_spec[names[0]], options, acts=self._role != "value")
            members = _Members(names, own, agent_ids)
            shared = cell if memory is None else _shared(cell, len(names))
            encoder: Any = with_memory(members, options, memory, shared, f"{self._role}_{i}")
            self.encoders.append(encoder)
            features = Box((encoder.out_features // len(names),))
            self.heads.append(self._head(features, action_spec[names[0]], options))

    @abc.abstractmethod
    def _head(self, features: Box, action_spec: Spec, options: MLPOptions) -> Any:
        """The network of one group."""

    def _outputs(self, observation: Any) -> tuple[list[Any], int]:
        """Each group's results `[..., size, ...]`, and how many batch axes they have."""
        if isinstance(observation, History) and not memories(self.encoders):
            observation = observation.without_past()
        results = []
        for names, encoder, head in zip(self.groups, self.encoders, self.heads, strict=True):
            x = encoder(observation)
            results.append(head(x.reshape(*x.shape[:-1], len(names), -1)))
        return results, x.ndim - 1


def _shared(cell: Cell, count: int) -> Cell:
    def build(in_features: int, size: int, *, rngs: nnx.Rngs) -> _SharedCell:
        return _SharedCell(cell_class(cell)(in_features // count, size, rngs=rngs), count)

    return build


class TeamActor(_Grouped):
    """A team's observation -> `PerAgent`. Each agent acts on its own observation alone.

    Args:
        observation_spec: A dict by agent name. Further entries are not read.
        action_spec: A dict by agent name. Continuous actions are Gaussian.
        share_weights: Whether agents with equal observation and action specs have one network.
        agent_ids: Whether agents that share one also see which of them they are, one-hot.
        memory: The size of a recurrent cell before each MLP. Each agent has its own carry.
        cell: Its kind.
        **options: `rngs`, and `MLP`'s other keywords.

    Examples:
        >>> seen = {"a": Box((3,)), "b": Box((3,)), "c": Box((5,))}
        >>> acts = {"a": Discrete(2), "b": Discrete(2), "c": Box((4,))}
        >>> TeamActor(seen, acts, hidden=(8,), rngs=nnx.Rngs(0)).groups
        (('a', 'b'), ('c',))
    """

    _role = "actor"

    def _head(self, features: Box, action_spec: Spec, options: MLPOptions) -> Any:
        return make_actor(features, action_spec, kind="gaussian", **options)

    def __call__(self, observation: Any) -> PerAgent:
        parts, batch_axes = self._outputs(observation)
        return PerAgent(tuple(parts), self.groups, batch_axes)


class TeamValue(_Grouped):
    """A team's observation -> each agent's V of its own observation, `[..., n_agents]`.

    This is IPPO's critic. The arguments are those of `TeamActor`.
    """

    _role = "value"

    def _head(self, features: Box, action_spec: Spec, options: MLPOptions) -> Any:
        return make_value(features, **options)

    def __call__(self, observation: Any) -> jax.Array:
        return side_by_side(self._outputs(observation)[0], self.groups)


class TeamQ(_Grouped):
    """A team's observation -> a dict of each agent's Q of its own observation, `[..., n_actions]`.

    The arguments are those of `TeamActor`, and `make_q`'s `dueling`.
    """

    _role = "q"

    def __init__(
        self, observation_spec: Spec, action_spec: Spec, *, dueling: bool = False, **options: Any
    ) -> None:
        for agent in agent_names(observation_spec, action_spec):
            if not isinstance(action := action_spec[agent], Discrete) or action.shape:
                raise ValueError(f"'action.{agent}' is {action}; Q needs one Discrete action")
        self.dueling = dueling
        super().__init__(observation_spec, action_spec, **options)

    def _head(self, features: Box, action_spec: Spec, options: MLPOptions) -> Any:
        return make_q(features, action_spec, dueling=self.dueling, **options)

    def __call__(self, observation: Any) -> dict[str, jax.Array]:
        values, batch_axes = self._outputs(observation)
        return by_name(values, self.groups, batch_axes)


def _state_encoder(observation_spec: Spec, action_spec: Spec, options: MLPOptions) -> Select:
    """Reads the global state, or where there is none all the agents' observations."""
    names = agent_names(observation_spec, action_spec)
    keys = sorted(observation_spec.keys() - {*names, "action_mask"}) or names
    return Select(keys, encoder_for({key: observation_spec[key] for key in keys}, options))


class CentralValue(Head):
    """A team's observation -> each agent's V of the global state, `[..., n_agents]`.

    This is MAPPO's critic: one network, with an output for each agent. Without a global state it
    reads all the agents' observations.
    """

    def __init__(
        self,
        observation_spec: Spec,
        action_spec: Spec,
        *,
        memory: int | None = None,
        cell: Cell = "gru",
        **options: Unpack[MLPOptions],
    ) -> None:
        state = _state_encoder(observation_spec, action_spec, options)
        inputs = with_memory(state, options, memory, cell, "value")
        super().__init__(inputs, len(action_spec), **options)

    def __call__(self, observation: Any) -> jax.Array:
        return self._outputs(observation)


class VDNMixer(nnx.Module):
    """(the agents' values `[..., n_agents]`, observation) -> their sum (Sunehag et al., 2018)."""

    def __call__(self, values: jax.Array, observation: Any) -> jax.Array:
        return values.sum(-1)


class QMixer(nnx.Module):
    """(the agents' values, observation) -> the team's (Rashid et al., 2018). TorchRL: `QMixer`.

        Q = elu(q |W₁(s)| + b₁(s)) · |w₂(s)| + V(s)

    The weights are never negative, so each agent's best action is the team's best too. s is the
    global state, or where there is none all the agents' observations.

    Args:
        observation_spec: The team's.
        action_spec: The team's.
        size: The width of the mixing layer, and of V's hidden one.
        rngs: The source of the initial weights.
    """

    def __init__(
        self, observation_spec: Spec, action_spec: Spec, size: int = 32, *, rngs: nnx.Rngs
    ) -> None:
        self.encoder = _state_encoder(observation_spec, action_spec, {"rngs": rngs})
        features, size = self.encoder.out_features, check_count(size, "size")
        self.first_weights = nnx.Linear(features, len(action_spec) * size, rngs=rngs)
        self.first_bias = nnx.Linear(features, size, rngs=rngs)
        self.second_weights = nnx.Linear(features, size, rngs=rngs)
        self.value = MLP(features, 1, hidden=(size,), rngs=rngs)

    def __call__(self, values: jax.Array, observation: Any) -> jax.Array:
        if isinstance(observation, History):
            observation = observation.without_past()
        state = self.encoder(observation)
        weights = jnp.abs(self.first_weights(state)).reshape(*values.shape, -1)
        hidden = jax.nn.elu((values[..., None] * weights).sum(-2) + self.first_bias(state))
        return (hidden * jnp.abs(self.second_weights(state))).sum(-1) + self.value(state)[..., 0]
