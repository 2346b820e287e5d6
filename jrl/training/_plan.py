"""From a call's arguments to a plan of the run, with all that can be refused refused."""

import dataclasses
import math
import warnings
from collections.abc import Collection
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jrl import envs
from jrl._common.counts import check_count
from jrl._common.device_memory import default_device
from jrl._common.flat import Flat
from jrl._common.ranges import check_range
from jrl.agents import CQL, Agent
from jrl.datasets import Dataset, DeviceDataset
from jrl.envs.adapters import layers, normalizes
from jrl.networks import memories
from jrl.replay import Slices
from jrl.specs import Spec
from jrl.training import _feeds, _format_1, _mesh
from jrl.training._loops import Constants, Loop, Offline, OffPolicy, OnPolicy
from jrl.training._samples import Span
from jrl.training._sources import Source, goals_of, open_source, samples_for

PRIOR_FRACTION = 0.5
_MANY_ENVS = 256
# Programs that were released pass these beside the settings that override them.
_ONLY_WARNED = ("hidden", "activation", "num_critics", "dueling", "alpha_init", "tau")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does, whichever way it is driven.

    Attributes:
        rounds: The run's length.
        env: What it collects from: the source's env, which for replay leaves scaling till later.
        capacity: That of its replay buffer, or 0.
        sharded: Whether the buffer is split over the mesh.
        kept: The names of the settings whose earlier defaults it keeps.
    """

    agent: Any
    source: Source
    loop: Loop
    rounds: int
    mesh: Mesh | None
    env: envs.Env | None = None
    capacity: int = 0
    sharded: bool = False
    prior_data: DeviceDataset | None = None
    kept: tuple[str, ...] = ()

    @property
    def on_host_env(self) -> bool:
        return self.env is not None and not self.env.jittable

    def constants(self, uncounted_rounds: int = 0) -> Constants:
        agent = Flat.of(self.agent.replace(networks=None))  # They are in the state.
        rounds = np.float32(self.rounds), np.float32(uncounted_rounds)
        return Constants(agent, *rounds, self.prior_data)


def make_plan(
    agent: Agent,
    given: Any,
    steps: int,
    action_spec: Spec | None,
    *,
    mesh: Mesh | None = None,
    device: Any = None,
    prior_data: Any = None,
    prior_fraction: float = PRIOR_FRACTION,
    inherited_rows: int | None = None,
    first_format: Literal["own", "start"] | None = None,
    kept: Collection[str] = (),
) -> Plan:
    """`steps` is rounded down to whole rounds, of which there is at least one.

    Args:
        device: One of those that the run is for, if they are not the mesh's or the default.
        inherited_rows: If it starts from an earlier run, how many transitions that one replayed.
        first_format: Whether the run's own directory, or the run that it starts from, began in
            format 1. It then keeps the networks of that time, and its own keeps its settings too.
        kept: Settings that a stored run has decided, and that are therefore not refused.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"expected an agent, such as jrl.agents.PPO(); got {agent!r}")
    steps = check_count(steps, "steps")
    agent.check_settings()
    kind = _what_it_learns_from(agent, isinstance(given, envs.Env))
    source = open_source(agent, given, action_spec)
    if first_format:
        spec = _format_1.observation_spec(source.observation_spec)
        source = dataclasses.replace(source, observation_spec=spec)
    kept = tuple(sorted(kept))
    if first_format != "own":
        _refuse_ignored_settings(agent, source, kept)
    if prior_data is None and prior_fraction != PRIOR_FRACTION:
        raise ValueError("'prior_fraction' would be ignored, since there is no 'prior_data'")
    if prior_data is not None and kind != "replay":
        raise ValueError("'prior_data' is mixed into replay, so it needs an env and such an agent")
    if isinstance(agent, CQL) and agent.calibrate:
        source, prior_data = _with_reward_to_go(agent, source, prior_data)
    common = Flat.of((source.observation_spec, source.action_spec)), source.reads_mask
    if source.env is None:
        n_step = 1 if first_format == "own" else _n_step_on_data(agent, source)
        span = Span.of(agent, n_step, _remembers_on_data(agent, source))
        _check_goals(agent, given, span)
        return Plan(agent, source, Offline(*common, 1, span), steps, mesh, kept=kept)

    settings: Any = agent
    num_envs = source.env.num_envs * _processes_with_envs(agent, source.env, mesh)
    size = settings.rollout_steps * num_envs
    online, rounds = (*common, size, num_envs, source.env.info_keys), max(1, steps // size)
    if kind == "rollouts":
        return Plan(agent, source, OnPolicy(*online), rounds, mesh, source.env, kept=kept)

    prior_rows = 0 if prior_data is None else _prior_rows(settings, prior_data, prior_fraction)
    if prior_data is not None:
        _check_goals(agent, prior_data, Span(1))
        prior_data = (
            samples_for(agent, prior_data) if isinstance(prior_data, Dataset) else prior_data
        )
    loop = OffPolicy(
        *online,
        updates=_updates_per_round(settings, size, num_envs),
        warmup_rounds=math.ceil(max(settings.warmup_steps - (inherited_rows or 0), 0) / size),
        random_warmup=inherited_rows is None,
        prior_rows=prior_rows,
        fixed_length=(device or _first_device(mesh)).platform != "cpu",
    )
    if loop.idle_rounds >= rounds:
        warnings.warn(
            f"'warmup_steps' is {settings.warmup_steps:,}, so a run of {rounds * size:,} steps "
            "makes no update",
            stacklevel=3,
        )
    rows = settings.batch_size - prior_rows
    return Plan(
        agent,
        source,
        loop,
        rounds,
        mesh,
        envs.defer_normalization(source.env),
        capacity=min(settings.buffer_size, rounds * size + (inherited_rows or 0)),
        sharded=mesh is not None and mesh.size > 1 and math.gcd(num_envs, rows) % mesh.size == 0,
        prior_data=None if prior_data is None else _on_device(prior_data, prior_rows, mesh),
        kept=kept,
    )


def _first_device(mesh: Mesh | None) -> Any:
    return default_device() if mesh is None else mesh.devices.flat[0]


def _what_it_learns_from(agent: Agent, online: bool) -> str:
    name = type(agent).__name__
    for kind in agent.learns_from:
        if (kind != "data") == online:
            return kind
    if not agent.learns_from:
        raise TypeError(f"{name} does not declare what it 'learns_from'")
    if online:
        raise TypeError(f"{name} is an offline agent: give it a dataset or batches, not an env")
    raise TypeError(f"{name} learns from its own actions, so it needs a jrl.envs.Env")


def _refuse_ignored_settings(agent: Agent, source: Source, kept: Collection[str]) -> None:
    defaults = {field.name: field.default for field in dataclasses.fields(agent)}
    for name, reason in agent.ignored_settings(source.action_spec, source.env is not None).items():
        value, default = getattr(agent, name), defaults[name]
        if name in kept or isinstance(value, jax.core.Tracer) or _equal(value, default):
            continue
        message = f"'{name}' would be ignored, since {reason}. Leave it at {default!r}."
        if name not in _ONLY_WARNED:
            raise ValueError(message)
        warnings.warn(message, stacklevel=4)


def _equal(value: Any, default: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array) and default is not None:
        return bool(np.allclose(value, default, rtol=1e-6, atol=0))
    return bool(value == default)


def _with_reward_to_go(agent: CQL, source: Source, prior_data: Any) -> tuple[Source, Any]:
    """Give Cal-QL's data its returns. Data in any other form must come with them."""

    def complete(data: Any) -> Any:
        if not isinstance(data, Dataset):
            return data
        if isinstance(agent.gamma, jax.core.Tracer):
            raise ValueError("'calibrate' needs the data's returns, so 'gamma' cannot be traced")
        return data.with_reward_to_go(gamma=float(agent.gamma))

    if goals_of(agent) is not None:
        raise ValueError("'calibrate' reads the data's own returns, which 'goals' would change")
    if source.env is None:
        return dataclasses.replace(source, data=complete(source.data)), prior_data
    if prior_data is None:
        raise ValueError("'calibrate' would be ignored, since there is no 'prior_data'")
    if any(isinstance(layer, envs.NormalizeReward) for layer in layers(source.env)):
        raise ValueError("'calibrate' reads the data's own returns, which NormalizeReward rescales")
    return source, complete(prior_data)


def _check_goals(agent: Agent, data: Any, span: Span) -> None:
    if goals_of(agent) is None:
        return
    if not isinstance(data, Dataset):
        raise ValueError("'goals' would be ignored, since only a dataset on the host has episodes")
    if not span.is_one_row:
        raise ValueError(
            "'goals' would be ignored in the steps that follow a sample's first. It needs single "
            "transitions: an 'n_step' of 1, and no memory."
        )


def _n_step_on_data(agent: Agent, source: Source) -> int:
    n_step = int(getattr(agent, "n_step_on_data", 1))
    if n_step > 1 and not source.has_dataset:
        raise ValueError(
            "'n_step' would be ignored, since batches do not hold the steps that follow theirs. "
            "Leave it out and sample batches that span several steps, or pass a dataset."
        )
    if source.scaled:
        if agent.normalize_observations:
            raise ValueError("the dataset is normalised already; give the agent the raw one")
        warnings.warn(
            "the dataset's observations are normalised, so the policy will need its input scaled "
            "by hand. For one that does so itself, give the raw dataset to an agent with "
            "normalize_observations=True.",
            stacklevel=4,
        )
    return n_step


def _remembers_on_data(agent: Agent, source: Source) -> bool:
    """Whether its networks have memory. Only the user's own must be built to find that out."""
    remembers = agent.memory is not None
    if agent.networks is not None or not type(agent).__module__.startswith("jrl."):
        specs = source.observation_spec, source.action_spec
        state = jax.eval_shape(lambda: agent.init(jax.random.key(0), *specs))
        remembers = bool(memories(state.nets))
    if remembers and not source.has_dataset:
        raise ValueError(
            "networks with memory learn from a dataset's episodes, and these are loose batches. "
            "Pass a dataset, or call agent.update on sequences [B, T] in a loop of your own."
        )
    return remembers


def _processes_with_envs(agent: Agent, env: envs.Env, mesh: Mesh | None) -> int:
    """Each process steps host envs of its own, while a JAX env is shared out."""
    if agent.normalize_observations and normalizes(env):
        raise ValueError(
            "both the env and the agent's 'normalize_observations' normalise. Keep one of them."
        )
    processes = 1 if env.jittable else _mesh.share_of_this_process(mesh)[1]
    for layer in layers(env):
        if processes > 1 and isinstance(layer, envs.NormalizeObservation | envs.NormalizeReward):
            raise ValueError(
                f"on several hosts, each one's {type(layer).__name__} would have statistics of its "
                "own. Use the agent's normalize_observations=True, and a fixed scale for rewards."
            )
    return processes


def _updates_per_round(agent: Any, size: int, num_envs: int) -> int:
    if getattr(agent, "updates_per_round", None) is not None:
        return agent.updates_per_round
    wanted = size * agent.updates_per_step
    updates = max(1, round(wanted))
    if num_envs >= _MANY_ENVS and agent.updates_per_step == type(agent).updates_per_step:
        warnings.warn(
            f"with {num_envs:,} envs, the default 'updates_per_step' makes {updates:,} updates in "
            "each round, which takes away the speed of so many envs. Set 'updates_per_round', "
            "such as to 8, and a larger 'batch_size'.",
            stacklevel=4,
        )
    if not math.isclose(updates, wanted, rel_tol=0.1):
        warnings.warn(
            f"'updates_per_step' is {agent.updates_per_step:g}, but a round of {size} steps makes "
            f"a whole number of updates, {updates}. Raise 'rollout_steps' to get that ratio.",
            stacklevel=4,
        )
    return updates


def _prior_rows(agent: Any, data: Any, fraction: float) -> int:
    if not isinstance(data, Dataset | DeviceDataset):
        raise TypeError(f"'prior_data' is a {type(data).__name__}; see jrl.datasets.load")
    if getattr(data, "observations_normalized", False):
        raise ValueError("'prior_data' is normalised, unlike what the env gives; pass the raw data")
    if isinstance(agent.sampler, Slices):
        raise ValueError("'prior_data' gives single transitions, and the sampler gives slices")
    check_range(fraction, "prior_fraction", 0, 1, "()")
    if not 0 < (rows := round(fraction * agent.batch_size)) < agent.batch_size:
        raise ValueError(
            f"'prior_fraction' is {fraction}, which is {rows} of the {agent.batch_size} rows of a "
            "batch; the data and the buffer each need one"
        )
    return rows


def _on_device(prior_data: Any, rows: int, mesh: Mesh | None) -> DeviceDataset:
    data = _feeds.to_device(prior_data, rows, mesh)
    if not isinstance(data, DeviceDataset):
        raise MemoryError(
            "'prior_data' is too large to move to the device unasked. "
            "Pass prior_data.to_device() if there is room, or select fewer episodes."
        )
    return data
