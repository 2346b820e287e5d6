"""The return and length so far of each env's open episode."""

from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jrl._common.moments import add
from jrl.batch import Batch

LONGEST = 2**31 - 1


class RunningReturn(NamedTuple):
    """The return and length so far, each `[N]`.

    Attributes:
        return_error: What rounding has taken from the total. Without it, a float32 sum of equal
            rewards would stall after 2²⁴ steps.
    """

    total: Any
    length: Any
    return_error: Any

    @classmethod
    def zero(cls, num_envs: int, xp: ModuleType) -> Self:
        """That of envs that have just been reset. `xp` is `numpy` or `jax.numpy`."""
        real = jax.dtypes.canonicalize_dtype(float)
        return cls(*(xp.zeros(num_envs, dtype) for dtype in (real, np.int32, real)))

    def after(self, reward: Any, done: Any, xp: Any) -> tuple["RunningReturn", Batch]:
        """Add a step. Give what to carry on with, and the totals. The length stops at 2³¹ - 1."""
        total, error = add(self.total, self.return_error, reward)
        length = self.length + (self.length < LONGEST)
        # An infinite return has no error to carry: it would turn into NaN.
        error = xp.where(done | xp.isinf(total), 0, error)
        running = RunningReturn(xp.where(done, 0, total), xp.where(done, 0, length), error)
        return running, {"episode_return": total, "episode_length": length}
