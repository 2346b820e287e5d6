"""The training call: reports, checkpoints and devices around a loop."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jrl import envs
from jrl._counts import check_count
from jrl.agents import Agent
from jrl.batch import DATA_AXIS
from jrl.collectors import Policy
from jrl.specs import Spec
from jrl.training import _runners, _tally
from jrl.training._directory import Directory, Row
from jrl.training._loops import Loop, RunState, plan
from jrl.training._settings import describe
from jrl.training._sources import Source, first_state, open_source, start_collecting

_REPORTS = 50
_MAX_STEPS = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Run:
    """What training gives.

    Attributes:
        policy: The final policy, without exploration. It holds the env's observation normaliser.
        state: The final pytree. The networks are `state.agent.nets`.
        metrics: Arrays with one entry for each report: `step`, and the means since the last report
            of the loss's scalars, `episode_return` and `episode_length`. A mean of nothing is NaN.
            `train` adds `seconds`.
    """

    policy: Policy
    state: RunState
    metrics: dict[str, Any]


def train(
    agent: Agent,
    env: Any,
    *,
    steps: int,
    seed: int = 0,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = True,
    action_spec: Spec | None = None,
    report_every: int | None = None,
    callback: Callable[[Row], object] | None = None,
    checkpoint_seconds: float = 60.0,
    tensorboard: bool = False,
    mesh: jax.sharding.Mesh | None = None,
) -> Run:
    """Train an agent. On a JAX env or a dataset, all between two reports is one compiled program.

    Args:
        agent: One of `jrl.agents`.
        env: An env or, to learn offline, a dataset or any iterable of batches.
        steps: Env transitions, rounded down to whole rollouts, or offline updates.
        seed: Decides the weights, the episodes and the batches.
        directory: Where to keep settings, metrics, checkpoints and the policy. The same call
            resumes the run that it finds there.
        progress: Whether to show a progress bar.
        action_spec: Needed for batches that come without one, and overrides a dataset's.
        report_every: Steps between reports. By default there are about 50.
        callback: Receives each report's metrics, as a dict of numbers.
        checkpoint_seconds: A report saves a checkpoint if the last one is older than this.
        tensorboard: Whether to write the metrics for TensorBoard too, into `directory`.
        mesh: Devices to split the envs and each batch over, on one host or several.

    Raises:
        FloatingPointError: A loss term became NaN or infinite. The message names it and the step.
        ValueError: `directory` holds a run with other settings. The message names them.
    """
    source, loop = prepare(agent, env, steps, action_spec)
    every = steps // _REPORTS if report_every is None else check_count(report_every, "report_every")
    every = max(1, every // loop.steps_per_round)
    if tensorboard and directory is None:
        raise ValueError("tensorboard=True needs a 'directory'")
    with contextlib.ExitStack() as stack:
        if mesh is not None:
            source = _on_mesh(stack, mesh, source)
        state = _start(agent, source, loop, seed)
        history: list[Row] = []
        folder = None
        if directory is not None:
            settings = describe(agent, source, steps, seed)
            folder = stack.enter_context(Directory(Path(directory), settings, tensorboard))
            state, history = _resume(folder, source, loop, state)
        agent = agent.replace(networks=None)  # They are in the state now.

        size, total, done = loop.steps_per_round, loop.total_rounds, int(state.rounds)
        silent = not progress or jax.process_index() > 0
        bar = stack.enter_context(
            tqdm(total=total * size, initial=done * size, unit="step", disable=silent)
        )
        saved = time.monotonic()
        began = saved - (history[-1]["seconds"] if history else 0)
        while done < total:
            count = min(every, total - done)
            state, tally = _runners.advance(loop, agent, source, state, count)
            tally, done = jax.device_get(tally), done + count
            _tally.check(tally)
            with np.errstate(invalid="ignore"):
                row: Row = {name: float(mean) for name, mean in _tally.means(tally).items()}
            row = {"step": done * size, "seconds": time.monotonic() - began} | row
            history.append(row)
            if np.isfinite(row.get("episode_return", np.nan)):
                bar.set_postfix_str(f"return {row['episode_return']:.1f}", refresh=False)
            bar.update(count * size)
            if folder is not None:
                folder.log(row)
                if done == total or folder.agree(time.monotonic() - saved >= checkpoint_seconds):
                    folder.save(state, history, final_policy(agent, source, state))
                    saved = time.monotonic()
            if callback is not None:
                callback(dict(row))
        metrics = {name: np.array([row[name] for row in history]) for name in history[0]}
        return Run(final_policy(agent, source, state), state, metrics)


def prepare(agent: Agent, env: Any, steps: int, action_spec: Spec | None) -> tuple[Source, Loop]:
    """Check the arguments that `train` and `fit` share."""
    if not isinstance(agent, Agent):
        raise TypeError(f"expected an agent, such as jrl.agents.PPO(); got {agent!r}")
    if check_count(steps, "steps") > _MAX_STEPS:
        raise ValueError(
            f"'steps' is {steps:,}; steps are counted in 32 bits, up to {_MAX_STEPS:,}"
        )
    agent._check()
    loop = plan(agent, env if isinstance(env, envs.Env) else None, int(steps))
    return open_source(env, action_spec), loop


def final_policy(agent: Agent, source: Source, state: RunState) -> Policy:
    policy = agent.policy(state.agent)
    return policy if source.env is None else envs.freeze(source.env, state.collector, policy)


def _start(agent: Agent, source: Source, loop: Loop, seed: int) -> RunState:
    leaves, structure = jax.tree.flatten((source.observation_spec, source.action_spec))
    state = _first_state(agent, seed, loop, tuple(leaves), structure, source.env)
    return start_collecting(source.env, state) if source.env and not source.compiled else state


# It runs once, so optimising it fully would cost more than it saves.
@jax.jit(static_argnums=(2, 3, 4, 5), compiler_options={"xla_backend_optimization_level": 1})
def _first_state(
    agent: Agent, seed: Any, loop: Loop, spec_leaves: Any, structure: Any, env: Any
) -> RunState:
    """One program builds all the weights far sooner than one small program for each."""
    observation_spec, action_spec = structure.unflatten(spec_leaves)
    source = Source(observation_spec, action_spec, env)
    return first_state(agent, source, loop, jax.random.key(seed))


def _resume(
    folder: Directory, source: Source, loop: Loop, state: RunState
) -> tuple[RunState, list[Row]]:
    state, history = folder.restore(state)
    if 0 < state.rounds < loop.total_rounds and source.env is not None and not source.compiled:
        # A simulator's state cannot be saved, so the open episodes end here and new ones begin.
        buffer = None if state.buffer is None else state.buffer.truncate()
        state = start_collecting(source.env, dataclasses.replace(state, buffer=buffer))
    return state, history


def _on_mesh(stack: contextlib.ExitStack, mesh: jax.sharding.Mesh, source: Source) -> Source:
    """Make all of the mesh's devices one axis, along which `jrl.batch.spread` splits data."""
    if mesh.is_multi_process and not source.compiled:
        raise ValueError("a mesh across hosts needs a JAX env, or a dataset that fits the device")
    mesh = jax.sharding.Mesh(mesh.devices.reshape(-1), DATA_AXIS)
    stack.enter_context(jax.set_mesh(mesh))
    if source.env is not None or not source.compiled:
        return source
    data = jax.device_put(jax.device_get(source.data), jax.NamedSharding(mesh, jax.P()))
    return dataclasses.replace(source, data=data)
