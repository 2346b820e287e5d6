"""Rainbow."""

from typing import ClassVar

from jrl.agents._base.agent import Experience
from jrl.agents._off_policy.dqn import DQN
from jrl.batch import Scalar
from jrl.replay import Prioritized, Sampler


class Rainbow(DQN):
    """DQN with six extensions (Hessel et al., 2018), each of which is one of its settings.

    They are `double_dqn`, `dueling`, `noisy`, `support`, `n_step` and a prioritised `sampler`.
    Choose a `support` that spans the task's discounted returns. The default suits clipped rewards.
    """

    learns_from: ClassVar[Experience] = ("replay",)

    sampler: Sampler | None = Prioritized(alpha=0.5, beta=0.4)
    dueling: bool = True
    noisy: bool = True
    support: tuple[float, float, int] | None = (-10.0, 10.0, 51)
    epsilon: Scalar = 0.0
    exploration_fraction: Scalar = 0.0
