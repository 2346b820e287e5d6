"""A whole run as one pure function."""

from typing import Any

import jax
import numpy as np

from jrl._counts import check_count
from jrl.agents import Agent
from jrl.specs import Spec
from jrl.training import _tally
from jrl.training._loops import RunState
from jrl.training._sources import first_state
from jrl.training._train import Run, final_policy, prepare


def fit(
    agent: Agent,
    env: Any,
    key: jax.Array,
    *,
    steps: int,
    reports: int = 20,
    action_spec: Spec | None = None,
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
    """
    source, loop = prepare(agent, env, steps, action_spec)
    if not source.compiled:
        raise TypeError("fit needs a JAX env or a dataset that fits the device; use jrl.train")
    reports = min(check_count(reports, "reports"), loop.total_rounds)
    ends = np.arange(1, reports + 1) * loop.total_rounds // reports

    def until(state: RunState, end: Any) -> tuple[RunState, dict[str, jax.Array]]:
        state, tally = loop.advance(agent, state, source.data, end - state.rounds)
        return state, _tally.means(tally) | {"step": end * loop.steps_per_round}

    state, metrics = jax.lax.scan(until, first_state(agent, source, loop, key), ends)
    return Run(final_policy(agent, source, state), state, metrics)
