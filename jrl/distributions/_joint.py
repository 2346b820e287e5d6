"""One distribution for a nested action."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jrl._common.pytrees import pytree
from jrl.batch import Shape
from jrl.distributions._families import Categorical, SampleShape, ending_in
from jrl.specs import Box, Discrete


@pytree
@dataclasses.dataclass(frozen=True)
class Joint:
    """Independent distributions, one for each leaf of an action spec, as `JointActor` returns.

    Actions are nested as the spec is. Log-probabilities, entropies and divergences add up.

    Attributes:
        parts: For each leaf of `size` entries, a `Normal` over `[..., size]`, or a `Categorical`
            with logits `[..., size, n]`.
        specs: The leaves of the spec.
        structure: Its pytree structure.
    """

    parts: tuple[Any, ...]
    specs: tuple[Box | Discrete, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    def sample(self, *, seed: jax.Array, sample_shape: SampleShape = ()) -> Any:
        pairs = zip(self.parts, jax.random.split(seed, len(self.parts)), strict=True)
        return self._nest([part.sample(seed=key, sample_shape=sample_shape) for part, key in pairs])

    def sample_and_log_prob(
        self, *, seed: jax.Array, sample_shape: SampleShape = ()
    ) -> tuple[Any, jax.Array]:
        action = self.sample(seed=seed, sample_shape=sample_shape)
        return action, self.log_prob(action)

    def log_prob(self, value: Any) -> jax.Array:
        leaves = zip(self.parts, self.specs, self.structure.flatten_up_to(value), strict=True)
        return self.total([part.log_prob(_flat(x, spec.shape)) for part, spec, x in leaves])

    def entropy(self) -> jax.Array:
        return self.total([part.entropy() for part in self.parts])

    def mode(self) -> Any:
        return self._nest([part.mode() for part in self.parts])

    def kl_divergence(self, other: "Joint") -> jax.Array:
        """KL(self ‖ other), for equal specs."""
        pairs = zip(self.parts, other.parts, strict=True)
        return self.total([part.kl_divergence(twin) for part, twin in pairs])

    def _nest(self, flat: list[jax.Array]) -> Any:
        pairs = zip(flat, self.specs, strict=True)
        return self.structure.unflatten(
            x.reshape(x.shape[:-1] + spec.shape).astype(spec.dtype) for x, spec in pairs
        )

    def total(self, values: list[jax.Array]) -> jax.Array:
        """Add up what each of `parts` gave, such as its entropy, to one number per sample."""
        pairs = zip(self.parts, values, strict=True)
        columns = [x if isinstance(part, Categorical) else x[..., None] for part, x in pairs]
        return jnp.concatenate(columns, -1).sum(-1)


def _flat(value: ArrayLike, shape: Shape) -> jax.Array:
    """`[..., *shape]` as `[..., size]`."""
    value = ending_in(value, shape)
    return value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape))
