"""A user's function of the observation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import specs
from jrl._common.masks import MASK, locate
from jrl.batch import Batch
from jrl.envs._env import Step
from jrl.envs._transforms.base import Wrapper, layers
from jrl.specs import Box, Spec


class MapObservation(Wrapper):
    """Observe `function(observation)`.

    The function is part of the env, and no file can hold it. So a trained policy and its export
    take the function's result, and an env for evaluation is refused if it lacks the map.

    Attributes:
        function: A pure function of one copy's observation. It gets JAX arrays from a JAX env, and
            read-only NumPy arrays from a host env.
        spec: That of its result. By default an entry that it passes on keeps its spec, and any
            other is a `Box` without bounds.

    Examples:
        >>> from jrl.envs import from_gymnasium
        >>> MapObservation(from_gymnasium("CartPole-v1"), lambda x: x[::2]).observation_spec
        Box((2,), float32, low=-inf, high=inf)
    """

    _depends_on = ("observation",)

    function: Callable[[Any], Any]
    spec: Spec = dataclasses.field(default=None, repr=False)

    def changed_specs(self) -> dict[str, Spec]:
        inner = self.env.observation_spec
        example = jax.tree.map(lambda x: np.array(np.clip(1, x.low, x.high), x.dtype), inner)
        example = jax.tree.map(jnp.asarray if self.jittable else _read_only, example)
        known = dict(zip(map(id, jax.tree.leaves(example)), jax.tree.leaves(inner), strict=True))
        found = jax.tree.map(
            lambda x: known.get(id(x)) or Box(np.shape(x), jnp.result_type(x)),
            self.function(example),
        )
        spec = found if self.spec is None else specs.narrowed(self.spec)
        if jax.tree.map(lambda x: x.shape, found) != jax.tree.map(lambda x: x.shape, spec):
            raise ValueError(f"'spec' is {spec}, but 'function' gives {found}")
        had, has = (locate(x, self.action_spec) is not None for x in (inner, spec))
        if has != had and has != (MASK in self.env.extras_spec) and (has or self.jittable):
            raise ValueError(
                f"'function' {'adds' if has else 'drops'} '{MASK}', which is the simulator's to "
                "give. Pass that entry on as it is."
            )
        return {"observation_spec": spec}

    def start(self, key: Any, observation: Any, earlier: Any) -> tuple[Any, Any]:
        return (), self._map(observation)

    def after_step(self, own: Any, next_: Batch, observation: Any) -> Step:
        final = self._map(next_["observation"])
        same = not self.jittable and not next_["done"].any()
        return own, next_ | {"observation": final}, final if same else self._map(observation)

    def _map(self, observation: Any) -> Any:
        if self.jittable:
            result = jax.vmap(self.function)(observation)
            return jax.tree.map(lambda s, x: x.astype(s.dtype), self.observation_spec, result)
        rows = [
            self.function(jax.tree.map(lambda x, i=i: _read_only(x[i]), observation))
            for i in range(self.num_envs)
        ]
        return jax.tree.map(lambda s, *x: np.array(x, s.dtype), self.observation_spec, *rows)


def count_maps(env: Any) -> int:
    return sum(isinstance(layer, MapObservation) for layer in layers(env))


def _read_only(x: Any) -> np.ndarray:
    """A write would change the inner env's data, and keep bounds that no longer hold."""
    return np.broadcast_to(x, np.shape(x))
