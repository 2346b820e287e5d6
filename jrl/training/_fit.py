"""A whole run as one pure function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.counts import check_count
from jrl._common.flat import Flat
from jrl.agents import Agent
from jrl.specs import Spec
from jrl.training import _programs
from jrl.training._plan import PRIOR_FRACTION, make_plan
from jrl.training._policy import final_policy
from jrl.training._run import Run
from jrl.training._runner import LAP


def fit(
    agent: Agent,
    env: Any,
    key: jax.Array,
    *,
    steps: int,
    reports: int = 20,
    action_spec: Spec | None = None,
    prior_data: Any = None,
    prior_fraction: float = PRIOR_FRACTION,
) -> Run:
    """`train` as a pure function, to `jit` and to `vmap` over seeds and the agent's numbers.

    With `key=jax.random.key(seed)` it is the run that `train` makes. There is no progress bar and
    no checkpoint, and a loss that is not finite shows in `metrics` instead of raising.

    Args:
        agent: One of `jrl.agents`.
        env: A JAX env or a dataset. Under `jit`, pass `dataset.to_device()` as an argument,
            with `action_spec`, so that the data is not compiled in.
        key: Decides the weights, the episodes and the batches.
        steps: As for `train`.
        reports: How many entries each metric has, at most.
        action_spec: As for `train`.
        prior_data: As for `train`. Under `jit`, pass it as you would a dataset.
        prior_fraction: As for `train`.
    """
    plan = make_plan(
        agent, env, steps, action_spec, prior_data=prior_data, prior_fraction=prior_fraction
    )
    if (feed := _programs.compiled_feed(plan)) is None:
        raise TypeError("fit needs a JAX env or a dataset that fits the device; use jrl.train")
    if plan.rounds > LAP:
        raise ValueError(f"'steps' makes {plan.rounds:,} rounds; fit takes {LAP:,}. Use jrl.train.")
    reports = min(check_count(reports, "reports"), plan.rounds)
    ends = np.arange(1, reports + 1) * plan.rounds // reports
    loop, constants = plan.loop, plan.constants()
    flat = Flat.of(_programs.first_state(_programs.Blueprint.of(plan), agent, key))
    empty = _programs.empty_tally(_programs.whole_round, loop, constants, flat, feed)

    def until(flat: Flat, end: Any) -> tuple[Flat, dict[str, jax.Array]]:
        tally = empty
        if loop.idle_rounds and loop.idle != loop:
            count = jnp.minimum(end, min(loop.idle_rounds, LAP)) - flat.tree.rounds
            flat, tally = _programs.rounds(loop.idle, constants, flat, tally, feed, count)
        flat, tally = _programs.rounds(loop, constants, flat, tally, feed, end - flat.tree.rounds)
        return flat, tally.means()

    flat, metrics = jax.lax.scan(until, flat, ends.astype(np.int32))
    counts = ends * loop.steps_per_round
    metrics["step"] = jnp.asarray(counts.astype(np.int32 if counts[-1] < 2**31 else np.float32))
    return Run(final_policy(plan, flat.tree), flat.tree, metrics)
