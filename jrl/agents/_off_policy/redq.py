"""Randomised ensembled double Q-learning."""

from jrl.agents._off_policy.sac import SAC


class REDQ(SAC):
    """Trains `jrl.losses.redq` in its authors' form. They set `updates_per_step` to 20."""

    num_critics: int = 10
    updates_per_step: float = 2.0
    sub_sample_len: int | None = 2
