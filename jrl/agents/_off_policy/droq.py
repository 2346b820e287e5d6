"""Dropout Q-functions."""

from jrl.agents._off_policy.sac import SAC


class DroQ(SAC):
    """SAC that makes 20 updates a step, on two critics with dropout and layer norm.

    The method is that of Hiraoka et al. (2022). The loss is `jrl.losses.redq`: the target takes the
    lesser critic, and the actor, which moves once a step, follows their mean.
    """

    updates_per_step: float = 20.0
    sub_sample_len: int | None = 2
    critic_layer_norm: bool = True
    critic_dropout: float = 0.01
    policy_delay: int = 20
