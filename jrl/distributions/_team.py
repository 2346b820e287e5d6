"""The distribution of a team's actions, which scores each agent apart."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jrl._common.pytrees import pytree
from jrl.distributions._families import SampleShape

Groups: TypeAlias = tuple[tuple[str, ...], ...]


@pytree
@dataclasses.dataclass(frozen=True)
class PerAgent:
    """Independent distributions for the agents of a team, as a `TeamActor` returns.

    Actions are dicts by agent name. Log-probabilities and entropies are `[..., n_agents]`, in the
    order of the sorted names.

    Attributes:
        parts: For each group a distribution, whose last batch axis runs over the group's agents.
        groups: Their names.
        batch_axes: How many axes come before that one.

    Examples:
        >>> from jrl.distributions import Categorical, Normal
        >>> parts = Categorical(jnp.zeros((5, 2, 3))), Normal(jnp.zeros((5, 1, 4)), 1.0)
        >>> policy = PerAgent(parts, (("left", "right"), ("coach",)), batch_axes=1)
        >>> jax.tree.map(jnp.shape, policy.mode()), policy.entropy().shape
        ({'coach': (5, 4), 'left': (5,), 'right': (5,)}, (5, 3))
    """

    parts: tuple[Any, ...]
    groups: Groups = dataclasses.field(metadata={"static": True})
    batch_axes: int = dataclasses.field(metadata={"static": True})

    def sample(self, *, seed: jax.Array, sample_shape: SampleShape = ()) -> dict[str, Any]:
        keys = [seed] if len(self.parts) == 1 else jax.random.split(seed, len(self.parts))
        pairs = zip(self.parts, keys, strict=True)
        drawn = [part.sample(seed=key, sample_shape=sample_shape) for part, key in pairs]
        sample_axes = 1 if isinstance(sample_shape, int) else len(sample_shape)
        return by_name(drawn, self.groups, sample_axes + self.batch_axes)

    def sample_and_log_prob(
        self, *, seed: jax.Array, sample_shape: SampleShape = ()
    ) -> tuple[dict[str, Any], jax.Array]:
        action = self.sample(seed=seed, sample_shape=sample_shape)
        return action, self.log_prob(action)

    def log_prob(self, value: Mapping[str, Any]) -> jax.Array:
        scores = []
        for part, names in zip(self.parts, self.groups, strict=True):
            given, own = (jax.tree.leaves(x)[0] for x in (value[names[0]], part.mode()))
            sample_axes = jnp.ndim(given) - own.ndim + 1
            scores.append(part.log_prob(stack(value, names, sample_axes + self.batch_axes)))
        return side_by_side(scores, self.groups)

    def entropy(self) -> jax.Array:
        return side_by_side([part.entropy() for part in self.parts], self.groups)

    def mode(self) -> dict[str, Any]:
        return by_name([part.mode() for part in self.parts], self.groups, self.batch_axes)


def stack(values: Mapping[str, Any], names: Sequence[str], axis: int) -> Any:
    """The entries of some agents, which are nested alike, along a new axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *(values[name] for name in names))


def by_name(stacks: Sequence[Any], groups: Groups, axis: int) -> dict[str, Any]:
    """The inverse of `stack`, for every group."""
    return {
        name: jax.tree.map(lambda x, i=i: jax.lax.index_in_dim(x, i, axis, keepdims=False), stacked)
        for stacked, names in zip(stacks, groups, strict=True)
        for i, name in enumerate(names)
    }


def side_by_side(numbers: Sequence[jax.Array], groups: Groups) -> jax.Array:
    """Each group's `[..., size]` as one `[..., n_agents]`, in the order of the sorted names."""
    names = [name for group in groups for name in group]
    if names == sorted(names):
        return jnp.concatenate(numbers, -1)
    return stack(by_name(numbers, groups, -1), sorted(names), -1)
