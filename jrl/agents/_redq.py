"""Randomised ensembled double Q-learning."""

import jax

from jrl import losses
from jrl.agents._agent import AgentState, static
from jrl.agents._sac import SAC
from jrl.batch import Batch
from jrl.losses._pieces import Loss


class REDQ(SAC):
    """Trains `jrl.losses.redq` in its authors' form. They set `updates_per_step` to 20.

    Attributes:
        sub_sample_len: How many of the critics give each target.
    """

    num_critics: int = 10
    updates_per_step: float = 2.0
    sub_sample_len: int = static(2)

    def loss(self, state: AgentState, batch: Batch, key: jax.Array) -> Loss:
        return losses.redq(
            state.nets,
            state.targets,
            batch,
            key,
            sub_sample_len=self.sub_sample_len,
            min_alpha=None,
            max_alpha=None,
            form="paper",
            **self._options(),
        )
