"""A whole run as one pure function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl._common.counts import check_count, check_steps
from jrl._common.flat import Flat
from jrl.agents import Agent
from jrl.envs import Env
from jrl.specs import Spec
from jrl.training._plan import PRIOR_FRACTION, make_plan
from jrl.training._policy import final_policy
from jrl.training._rounds import caches, driver, programs
from jrl.training._rounds.driver import COUNTER_LIMIT
from jrl.training._rounds.loops import Constants, Loop
from jrl.training._rounds.metrics import Totals
from jrl.training._state import Run


def fit(
    agent: Agent,
    env: Any,
    key: jax.Array,
    *,
    steps: int | float,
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
    steps = check_steps(steps, "steps")
    plan = make_plan(
        agent, env, steps, action_spec, prior_data=prior_data, prior_fraction=prior_fraction
    )
    if (loader := driver.compiled_loader(plan)) is None:
        raise TypeError("fit needs a JAX env or a dataset that fits the device; use jrl.train")
    if plan.rounds > COUNTER_LIMIT:
        raise ValueError(
            f"'steps' makes {plan.rounds:,} rounds; fit takes {COUNTER_LIMIT:,}. Use jrl.train."
        )
    reports = min(check_count(reports, "reports"), plan.rounds)
    if not isinstance(key, jax.core.Tracer):
        caches.make_room_for(plan, ("fit", reports))
    ends = np.arange(1, reports + 1) * plan.rounds // reports
    given = Flat.of(plan.agent), key, plan.constants(), loader, ends.astype(np.int32)
    flat, metrics = _whole_run(plan.loop, plan.env, *given)
    counts = ends * plan.loop.steps_per_round
    metrics["step"] = jnp.asarray(counts.astype(np.int32 if counts[-1] < 2**31 else np.float32))
    return Run(final_policy(plan, flat.tree), flat.tree, metrics)


@jax.jit(static_argnums=(0, 1))
def _whole_run(
    loop: Loop,
    env: Env | None,
    agent: Flat,
    key: jax.Array,
    constants: Constants,
    loader: Any,
    ends: jax.Array,
) -> tuple[Flat, dict[str, jax.Array]]:
    """The final state, and the metrics up to each of the rounds `ends`."""
    flat = Flat.of(programs.first_state(loop, env, agent.tree, key))
    empty = Totals.of(*programs.whole_round.eval_shape(loop, constants, flat, loader)[1])

    def until(flat: Flat, end: Any) -> tuple[Flat, dict[str, jax.Array]]:
        totals = empty
        if loop.idle_rounds and loop.idle != loop:
            count = jnp.minimum(end, min(loop.idle_rounds, COUNTER_LIMIT)) - flat.tree.rounds
            flat, totals = programs.rounds(loop.idle, constants, flat, totals, loader, count)
        count = end - flat.tree.rounds
        flat, totals = programs.rounds(loop, constants, flat, totals, loader, count)
        return flat, totals.means()

    return jax.lax.scan(until, flat, ends)
