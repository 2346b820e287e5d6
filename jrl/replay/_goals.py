"""Goal relabelling: which goal a sample gets, and what follows from it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.counts import check_count
from jrl._common.pytrees import pytree
from jrl._common.ranges import check_range
from jrl.batch import Batch, Scalar, get
from jrl.replay._ops import Array, Ops, expand
from jrl.replay._ring import Ring
from jrl.replay._store import Store

_STATIC = {"static": True}


@pytree
@dataclasses.dataclass(frozen=True, kw_only=True)
class Goals:
    """Gives sampled transitions goals that were reached (Andrychowicz et al., 2017).

    The first four numbers are the shares of the samples that get each kind of goal. The rest keep
    their own. Every sample's reward and `terminated` are then computed from its goal.

    An observation is a dict that holds both goals, as in Gymnasium-Robotics. In a dataset it may
    also have none, as in OGBench. It is then a goal itself, and becomes `{"observation": ...,
    "desired_goal": ...}`. The shares must then add up to 1.

    Attributes:
        future: What this step or a later one of its episode reached.
        final: What the episode's last step reached.
        current: What this step reached.
        random: What any stored step reached.
        discount: With it, a future goal lies k steps ahead with probability (1 − discount)
            discountᵏ, and at most at the episode's end. Without, all steps are equally likely.
        horizon: How many steps, from the sample's own, a future or final goal is looked for in. A
            buffer needs it: give the env's time limit.
        tolerance: A goal is reached where the Euclidean distance to it is at most this.
        reward: A function `(achieved, desired) -> reward` of batches. By default a step earns 0 if
            it reaches the goal, and else −1.
        terminate: Whether reaching the goal ends an episode.
        achieved: The observation's key for the goal that it has reached.
        desired: Its key for the goal to reach.

    Examples:
        >>> hindsight = Goals(future=0.8, horizon=50, tolerance=0.05, terminate=False)
        >>> ogbench = Goals(future=0.5, current=0.2, random=0.3, discount=0.99)
    """

    future: Scalar = 0.0
    final: Scalar = 0.0
    current: Scalar = 0.0
    random: Scalar = 0.0
    discount: Scalar | None = None
    horizon: int | None = dataclasses.field(default=None, metadata=_STATIC)
    tolerance: Scalar = 0.0
    reward: Callable[[Any, Any], Any] | None = dataclasses.field(default=None, metadata=_STATIC)
    terminate: bool = dataclasses.field(default=True, metadata=_STATIC)
    achieved: str = dataclasses.field(default="achieved_goal", metadata=_STATIC)
    desired: str = dataclasses.field(default="desired_goal", metadata=_STATIC)

    def is_in(self, observation: Any) -> bool:
        """Whether an observation, or its spec, holds both goals."""
        return isinstance(observation, Mapping) and {self.achieved, self.desired} <= {*observation}

    def check(self, *, own_goals: bool = True) -> None:
        """Raise `ValueError` for a setting that cannot work on data with or without own goals."""
        shares = {name: getattr(self, name) for name in ("future", "final", "current", "random")}
        for name, share in shares.items():
            check_range(share, name, 0, 1)
        check_range(self.discount, "discount", 0, 1, "()")
        check_range(self.tolerance, "tolerance", 0, math.inf, "[)")
        if self.horizon is not None:
            check_count(self.horizon, "horizon")
        if any(isinstance(share, jax.core.Tracer) for share in shares.values()):
            return
        total = float(sum(shares.values()))
        if not 0 < total < 1 + 1e-6:
            raise ValueError(f"the shares {shares} add up to {total:g}; expected above 0, up to 1")
        if not own_goals and total < 1 - 1e-6:
            raise ValueError(
                f"the shares add up to {total:g}, but the rest cannot keep their goals: the "
                f"observation has no '{self.achieved}' and '{self.desired}'. Make them add up to 1."
            )

    def relabel(
        self, batch: Batch, draws: Array, left: Array, size: Any, reached: Callable[..., Any]
    ) -> Batch:
        """Relabel a batch from any kind of storage. Buffers and datasets call this.

        Args:
            draws: `[3, ...]`, uniform in [0, 1): three numbers for each sample.
            left: How many steps of each sample's episode are stored after it.
            size: How many steps are stored in all.
            reached: `(steps ahead, number of a stored step, whether to take that) -> goal`.
        """
        xp: Any = jnp if isinstance(draws, jax.Array) else np
        kind, when, where = draws
        left = left if self.horizon is None else xp.minimum(left, self.horizon - 1)
        ahead = when * (left + 1)
        if self.discount is not None:
            ahead = xp.log1p(-when) / xp.log(xp.asarray(self.discount, "float32"))
        ahead = xp.minimum(ahead, left).astype("int32")
        ahead = xp.where(kind < self.future, ahead, left * (kind < self.future + self.final))
        from_episode = self.future + self.final + self.current
        number = xp.minimum((where * size).astype("int32"), size - 1)
        goal = reached(ahead, number, (kind >= from_episode) & (self.random > 0))

        before, after = get(batch, "observation"), get(batch, "next.observation")
        terminated = get(batch, "next.terminated") != 0
        flags = terminated.shape
        ends = terminated | (get(batch, "next.done", terminated) != 0)
        if self.is_in(after):
            achieved, own = after[self.achieved], before[self.desired]
            keep = kind >= from_episode + self.random
            goal = jax.tree.map(lambda x, y: xp.where(expand(keep, x), x, y), own, goal)
            if self.terminate:  # An ending for any other cause, such as a fall, stays one.
                terminated &= ~self._reaches(achieved, own, kind.ndim).reshape(flags)
        else:
            achieved, before, after = after, {"observation": before}, {"observation": after}
        success = self._reaches(achieved, goal, kind.ndim).reshape(flags)
        terminated = terminated | success if self.terminate else terminated
        reward = success.astype("float32") - 1
        if self.reward is not None:
            reward = xp.asarray(self.reward(achieved, goal), "float32")
            if reward.shape != kind.shape:
                raise ValueError(f"'reward' returned shape {reward.shape}; expected {kind.shape}")
        outcome = {"reward": reward.reshape(flags), "terminated": terminated}
        outcome |= {"truncated": ends & ~terminated, "done": ends | terminated}
        return batch | {
            "observation": {**before, self.desired: goal},
            "next": batch["next"] | outcome | {"observation": {**after, self.desired: goal}},
        }

    def _reaches(self, achieved: Any, goal: Any, ndim: int) -> Array:
        def squares(x: Array, y: Array) -> Array:
            if x.shape != y.shape:
                raise ValueError(
                    f"'{self.achieved}' has shape {x.shape}, and '{self.desired}' {y.shape}"
                )
            error = x.astype("float32") - y.astype("float32")
            return (error**2).sum(tuple(range(ndim, x.ndim)))

        return sum(jax.tree.leaves(jax.tree.map(squares, achieved, goal))) <= self.tolerance**2


def relabel_rows(
    ops: Ops, store: Store, ring: Ring, goals: Goals, batch: Batch, index: Array, rng: Any
) -> Batch:
    """Relabel what a buffer has read at `index`. An open episode ends at its newest step."""
    if not goals.is_in(get(batch, "next.observation")):
        raise ValueError(
            f"'goals' would be ignored, since the observation has no '{goals.achieved}' and "
            f"'{goals.desired}'"
        )
    if goals.horizon is None:
        raise ValueError(
            "a buffer looks for an episode's end within so many steps: give Goals a 'horizon', "
            "such as the env's time limit"
        )
    store.schema.require_endings("relabelling")
    window = ring.window(ops, index, goals.horizon)
    ends = store.ended(ops, window) | (ring.age(window) < ring.num_envs)
    left = (ends.cumsum(-1) == 0).sum(-1, dtype="int32")

    def reached(ahead: Array, number: Array, anywhere: Array) -> Any:
        later = (index + ahead * ring.num_envs) % ring.capacity
        rows = ops.xp.where(anywhere, ring.slot(ops, ops.xp.maximum(number, 0)), later)
        return store.read(ops, rows)["next"]["observation"][goals.achieved]

    return goals.relabel(batch, ops.uniform(rng, (3, *index.shape)), left, ring.size, reached)
