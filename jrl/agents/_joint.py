"""A policy over nested actions: independent choices, such as those of several agents."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jrl.distributions import Categorical, Normal, SampleShape
from jrl.networks._mlp import Features, Head
from jrl.specs import Box, Discrete, Spec


@dataclasses.dataclass(frozen=True)
class Joint:
    """One distribution for each leaf of an action spec. Log-probabilities and entropies add up."""

    parts: list[Any]
    specs: tuple[Box | Discrete, ...]
    structure: Any
    batch_shape: tuple[int, ...]

    def sample(self, *, seed: jax.Array, sample_shape: SampleShape = ()) -> Any:
        keys = jax.random.split(seed, len(self.parts))
        pairs = zip(self.parts, keys, strict=True)
        return self._action(
            [part.sample(seed=key, sample_shape=sample_shape) for part, key in pairs]
        )

    def log_prob(self, value: Any) -> jax.Array:
        pairs = zip(self.parts, self.structure.flatten_up_to(value), strict=True)
        return self._total([part.log_prob(x.reshape(part.mode().shape)) for part, x in pairs])

    def entropy(self) -> jax.Array:
        return self._total([part.entropy() for part in self.parts])

    def mode(self) -> Any:
        return self._action([part.mode() for part in self.parts])

    def _action(self, flat: list[jax.Array]) -> Any:
        pairs = zip(flat, self.specs, strict=True)
        return self.structure.unflatten(
            x.reshape(x.shape[:-1] + spec.shape).astype(spec.dtype) for x, spec in pairs
        )

    def _total(self, values: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([x.reshape(*self.batch_shape, -1) for x in values], -1).sum(-1)


class JointActor(Head):
    """observation -> `Joint`: a Gaussian for each `Box`, a categorical for each choice."""

    def __init__(self, inputs: int | Features, spec: Spec, **options: Any) -> None:
        leaves, self._structure = jax.tree.flatten(spec)
        self._specs = tuple(leaves)
        for leaf in leaves:
            if isinstance(leaf, Box) and leaf.dtype.kind != "f":
                raise ValueError(f"an action must be Discrete or a Box of floats; got {leaf}")
        super().__init__(inputs, sum(map(_outputs_for, leaves)), **options)
        sizes = [math.prod(leaf.shape) * isinstance(leaf, Box) for leaf in leaves]
        self.log_scales = nnx.List(nnx.Param(jnp.zeros(size)) if size else None for size in sizes)

    def __call__(self, observation: Any) -> Joint:
        outputs = self._outputs(observation)
        pieces = jnp.split(outputs, np.cumsum([*map(_outputs_for, self._specs)])[:-1], -1)
        parts: list[Any] = []
        for spec, log_scale, x in zip(self._specs, self.log_scales, pieces, strict=True):
            if log_scale is not None:
                parts.append(Normal(x, jnp.exp(log_scale[...])))
            else:
                logits = x.reshape(*x.shape[:-1], -1, np.max(spec.n))
                legal = np.arange(logits.shape[-1]) <= spec.high.reshape(-1, 1)
                parts.append(Categorical(logits, np.broadcast_to(legal, logits.shape)))
        return Joint(parts, self._specs, self._structure, outputs.shape[:-1])


def _outputs_for(spec: Box | Discrete) -> int:
    return math.prod(spec.shape) * (1 if isinstance(spec, Box) else int(np.max(spec.n)))
