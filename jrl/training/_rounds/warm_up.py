"""The policy of a run that fills its buffer at random first."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import collectors, specs
from jrl._common.acting import Wrapper
from jrl._common.flat import Flat
from jrl._common.pytrees import pytree
from jrl.batch import Batch
from jrl.specs import Box, Discrete


@pytree
@dataclasses.dataclass(frozen=True)
class WarmingUp(Wrapper):
    """A policy that takes random legal actions while `active`. It records the same extras."""

    policy: collectors.Policy
    active: jax.Array
    action_spec: Flat

    def __call__(
        self, observation: Any, key: jax.Array, action_mask: Any = None, carry: Any = None
    ) -> Batch:
        spec, count = self.action_spec.tree, len(jax.tree.leaves(observation)[0])
        output = collectors.act(self.policy, observation, key, action_mask, carry)
        random = {"action": specs.sample(spec, key, (count,), mask=action_mask)}
        if "action_log_prob" in output:
            random["action_log_prob"] = _uniform_log_prob(spec, action_mask, count).reshape(
                output["action_log_prob"].shape
            )

        def choose(drawn: jax.Array, chosen: jax.Array) -> jax.Array:
            return jnp.where(self.active, drawn, chosen.astype(drawn.dtype))

        return output | jax.tree.map(choose, random, {name: output[name] for name in random})


def _uniform_log_prob(spec: specs.Spec, mask: Any, count: int) -> jax.Array:
    """NaN for an unbounded action, which is not drawn uniformly."""

    def of_part(leaf: Box | Discrete, legal: Any) -> Any:
        if legal is not None:
            return -jnp.log(legal.sum(-1)).reshape(count, -1).sum(-1)
        volume = np.log(leaf.high.astype(float) - leaf.low + (leaf.dtype.kind != "f")).sum()
        return -float(volume) if np.isfinite(volume) else np.nan

    masks = jax.tree.map(lambda leaf: None, spec) if mask is None else mask
    return sum(jax.tree.leaves(jax.tree.map(of_part, spec, masks)), jnp.zeros(count))
