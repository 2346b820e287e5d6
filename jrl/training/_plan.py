"""From a call's arguments to the plan of a run. Whatever must be refused is refused here."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrl import envs
from jrl._common.device_memory import default_device, free_bytes
from jrl._common.files import free_memory
from jrl._common.flat import Flat
from jrl._common.ranges import check_choice, check_range
from jrl._common.span import Span
from jrl.agents import Agent, OfflineAgent
from jrl.batch import Batch, get
from jrl.datasets import Dataset, DeviceDataset
from jrl.envs.adapters import layers, mask_in, normalizes
from jrl.replay import Buffer, Slices
from jrl.specs import Box, Spec, narrowed
from jrl.training import _mesh
from jrl.training._rounds import loaders, loops

Replay: TypeAlias = Literal["auto", "device", "host", "disk"]

PRIOR_FRACTION = 0.5
# How much of the free memory a buffer may take unasked. The networks and batches need the rest.
_SHARE_FOR_REPLAY = 0.8
_MANY_ENVS = 256
# The most rounds over which `updates_per_step` is met. The product of two such counts fits int32.
_LONGEST_PERIOD = 2**15


@dataclasses.dataclass(frozen=True)
class Source:
    """What an agent trains on, with its specs.

    Attributes:
        data: What the agent samples of a dataset, or an endless iterator of batches.
        first_batch: The first batch of such an iterator.
    """

    observation_spec: Spec
    action_spec: Spec
    env: envs.Env | None = None
    data: Any = None
    first_batch: Batch | None = None

    @property
    def has_dataset(self) -> bool:
        return self.env is None and self.first_batch is None

    @property
    def reads_mask(self) -> bool:
        """Whether the action mask is part of the observation."""
        if self.env is not None and "action_mask" not in self.env.extras_spec:
            return False
        example = jax.tree.map(lambda leaf: np.zeros(leaf.shape, bool), self.observation_spec)
        return mask_in(example, self.action_spec, self.observation_spec) is not None

    @functools.cached_property
    def has_masks(self) -> bool:
        """Whether there are action masks, in the observation or beside it."""
        if self.env is not None:
            return "action_mask" in self.env.extras_spec
        return self.reads_mask or "action_mask" in (self.first_batch or self.data[np.zeros(1, int)])


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run does, whichever way it is driven.

    Attributes:
        rounds: The run's length.
        env: What it collects from: the source's env. For replay its normalisers scale each sample,
            so that the buffer holds raw rows.
        replay: Where its buffer is, if it has one.
        directory: The run's own.
    """

    agent: Any
    source: Source
    loop: loops.Loop
    rounds: int
    mesh: Mesh | None
    env: envs.Env | None = None
    prior_data: DeviceDataset | None = None
    replay: Replay = "device"
    directory: Path | None = None

    @property
    def replays_on_host(self) -> bool:
        return self.replay != "device"

    @property
    def parts_on_host(self) -> tuple[str, ...]:
        """Those of a `RunState` that stay out of the program that learns."""
        if self.replays_on_host:
            return "collector", "buffer"
        return ("collector",) if self.on_host_env else ()

    @functools.cached_property
    def on_cpu(self) -> bool:
        return _is_cpu(self.mesh)

    @property
    def on_host_env(self) -> bool:
        return self.env is not None and not self.env.jittable

    @property
    def jax_env(self) -> envs.Env | None:
        return None if self.on_host_env else self.env

    def constants(self, uncounted_rounds: int = 0) -> loops.Constants:
        agent = Flat.of(self.agent.replace(networks=None))  # They are in the state.
        rounds = np.float32(self.rounds), np.float32(uncounted_rounds)
        return loops.Constants(agent, *rounds, self.prior_data)


def make_plan(
    agent: Agent,
    given: Any,
    steps: int,
    action_spec: Spec | None,
    *,
    mesh: Mesh | None = None,
    prior_data: Any = None,
    prior_fraction: float = PRIOR_FRACTION,
    inherited_rows: int | None = None,
    resuming: bool = False,
    kept: Collection[str] = (),
) -> Plan:
    """`steps` is rounded down to whole rounds, of which there is at least one.

    Args:
        inherited_rows: If it starts from an earlier run, how many transitions that one replayed.
        resuming: Whether a directory holds the run. It may then go on with arguments that a new
            run would be refused for, since they must equal the stored ones.
        kept: Settings that an earlier run has decided, and that are therefore not refused.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"expected an agent, such as jrl.agents.PPO(); got {agent!r}")
    agent.check_settings()
    kind = _what_it_learns_from(agent, given)
    agent = agent.for_run(online=kind != "data")
    source = _open_source(agent, given, action_spec)
    if not resuming:
        _refuse_ignored_settings(agent, source, kept)
        _refuse_normalized(given, "the dataset")
    if prior_data is None and prior_fraction != PRIOR_FRACTION:
        raise ValueError("'prior_fraction' would be ignored, since there is no 'prior_data'")
    if prior_data is not None and kind != "replay":
        raise ValueError("'prior_data' is mixed into replay, so it needs an env and such an agent")
    specs = Flat.of((source.observation_spec, source.action_spec))
    if source.env is None:
        span = _span_on_data(agent, source, specs)
        _check_goals(agent, given, span)
        _check_slices(agent, source.first_batch or source.data, span, "the data")
        return Plan(agent, source, loops.Offline(specs, source.reads_mask, 1, span), steps, mesh)

    settings: Any = agent
    agent.check_env(source.env, prior_data)
    num_envs = source.env.num_envs * _processes_with_envs(agent, source.env, mesh)
    size = settings.rollout_steps * num_envs
    rounds, extras = max(1, steps // size), Flat.of(dict(source.env.extras_spec))
    online = specs, source.reads_mask, size, num_envs, source.env.info_keys, extras
    if kind == "rollouts":
        return Plan(agent, source, loops.OnPolicy(*online), rounds, mesh, source.env)

    prior_rows = 0 if prior_data is None else _prior_rows(settings, prior_data, prior_fraction)
    divisor = math.gcd(num_envs, settings.batch_size - prior_rows)
    loop = loops.OffPolicy(
        *online,
        capacity=min(settings.buffer_size, rounds * size + (inherited_rows or 0)),
        buffer_mesh=mesh
        if mesh is not None and mesh.size > 1 and divisor % mesh.size == 0
        else None,
        updates=_updates_per_round(settings, size, num_envs),
        warmup_rounds=math.ceil(max(settings.warmup_steps - (inherited_rows or 0), 0) / size),
        random_warmup=inherited_rows is None,
        prior_rows=prior_rows,
        fixed_length=not _is_cpu(mesh),
    )
    if loop.idle_rounds >= rounds:
        warnings.warn(
            f"'warmup_steps' is {settings.warmup_steps:,}, so a run of {rounds * size:,} steps "
            "makes no update",
            stacklevel=3,
        )
    prior = None if prior_data is None else _prior_on_device(agent, prior_data, prior_rows, mesh)
    return Plan(agent, source, loop, rounds, mesh, envs.defer_normalization(source.env), prior)


def place_replay(plan: Plan, replay: Replay, directory: Path | None, before: Replay) -> Plan:
    """Put the buffer where it is asked for, or else where it was `before`, or where it fits."""
    for choice in (replay, before):
        check_choice(choice, "replay", Replay)
    if not isinstance(loop := plan.loop, loops.OffPolicy):
        if replay != "auto":
            raise ValueError("'replay' would be ignored, since this run has no replay buffer")
        return plan
    if replay == "disk" and directory is None:
        raise ValueError("replay='disk' needs a 'directory'")
    if plan.mesh is not None:
        if replay in ("host", "disk"):
            raise ValueError(
                f"replay={replay!r} cannot feed a 'mesh', whose devices hold the buffer"
            )
        return plan
    replay = before if replay == "auto" else replay
    if replay == "auto":
        agent, example = plan.agent, loop.transition_shapes(plan.agent)
        options = {"num_envs": loop.num_envs, "frames": agent.frames}
        needed = Buffer.bytes_needed(example, loop.capacity, agent.sampler, **options)

        def fits(free: int | None) -> bool:
            return free is None or needed <= free * _SHARE_FOR_REPLAY

        in_ram = directory is None or fits(free_memory())
        replay = "device" if fits(free_bytes()) else "host" if in_ram else "disk"
    loop = dataclasses.replace(loop, on_host=replay != "device")
    return dataclasses.replace(plan, loop=loop, replay=replay, directory=directory)


def _is_cpu(mesh: Mesh | None) -> bool:
    return (default_device() if mesh is None else mesh.devices.flat[0]).platform == "cpu"


def _what_it_learns_from(agent: Agent, given: Any) -> str:
    name, online = type(agent).__name__, isinstance(given, envs.Env)
    if isinstance(given, str):
        raise TypeError(
            f"expected an env or a dataset, and not its name. "
            f"Pass jrl.envs.from_gymnasium({given!r}) or jrl.datasets.load({given!r})."
        )
    if isinstance(given, dict) or not isinstance(
        given, envs.Env | Dataset | DeviceDataset | Iterable
    ):
        raise TypeError(
            f"expected a jrl.envs.Env, a dataset or an iterable of batches; got {type(given)}. "
            "See jrl.envs.from_gymnasium, bridge.from_torchrl and jrl.datasets.load."
        )
    for kind in agent.learns_from:
        if (kind != "data") == online:
            return kind
    if not agent.learns_from:
        raise TypeError(f"{name} does not declare what it 'learns_from'")
    if online:
        raise TypeError(f"{name} is an offline agent: give it a dataset or batches, not an env")
    raise TypeError(f"{name} learns from its own actions, so it needs a jrl.envs.Env")


def _open_source(agent: Any, given: Any, action_spec: Spec | None) -> Source:
    if isinstance(given, envs.Env):
        if action_spec is not None:
            raise ValueError("'action_spec' is for data; an env has its own")
        return Source(given.observation_spec, given.action_spec, env=given)
    data, first_batch = given, None
    if isinstance(given, Dataset):
        action_spec = given.action_spec if action_spec is None else action_spec
        data = agent.make_samples(given) if isinstance(agent, OfflineAgent) else given
        spec = getattr(data, "observation_spec", given.observation_spec)
    elif action_spec is None:
        raise ValueError(
            "batches do not say how many actions there are or what bounds them. "
            "Pass action_spec=, such as jrl.specs.Box((6,), low=-1, high=1) or Discrete(4)."
        )
    else:
        if isinstance(given, DeviceDataset):
            example = jax.eval_shape(lambda data: data[jnp.zeros(1, int)], given)
        else:
            batches = _endless(given)
            example = first_batch = next(batches)
            data = itertools.chain([first_batch], batches)
        leading = 2 if isinstance(agent, OfflineAgent) and agent.learns_from_windows else 1
        spec = jax.tree.map(lambda x: Box(x.shape[leading:], x.dtype), get(example, "observation"))
    return Source(narrowed(spec), narrowed(action_spec, inwards=True), None, data, first_batch)


def _endless(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Go through the batches again and again."""
    while True:
        empty = True
        for batch in batches:
            if not isinstance(batch, dict):
                raise TypeError(
                    f"a batch is a dict of arrays; got {type(batch).__name__}. "
                    "Wrap a torch source in bridge.prefetch."
                )
            empty = False
            yield loaders.narrow_batch(batch)
        if empty:
            raise ValueError(
                "the batches ran out before the run's end. "
                "Pass an endless iterator, or something that can be iterated again."
            )


def _refuse_ignored_settings(agent: Agent, source: Source, kept: Collection[str]) -> None:
    ignored = agent.ignored_settings(source.action_spec, source.env is not None)
    if source.first_batch is not None and getattr(agent, "n_step", 1) > 1:
        raise ValueError(
            "'n_step' would be ignored, since batches do not hold the steps that follow theirs. "
            "Leave it out and sample batches that span several steps, or pass a dataset."
        )
    defaults = {field.name: field.default for field in dataclasses.fields(agent)}
    for name, reason in ignored.items():
        value, default = getattr(agent, name), defaults[name]
        if not (name in kept or isinstance(value, jax.core.Tracer) or _equal(value, default)):
            raise ValueError(f"'{name}' would be ignored, since {reason}. Leave it at {default!r}.")


def _equal(value: Any, default: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | jax.Array) and default is not None:
        return bool(np.allclose(value, default, rtol=1e-6, atol=0))
    return bool(value == default)


def is_normalized(data: Any) -> bool:
    return isinstance(data, Dataset | DeviceDataset) and data.observations_normalized


def _refuse_normalized(data: Any, name: str) -> None:
    if is_normalized(data):
        raise ValueError(
            f"{name} has normalised observations, and the policy would not know their scale. "
            "Give the raw dataset to an agent with normalize_observations=True."
        )


def _span_on_data(agent: Any, source: Source, specs: Flat) -> Span:
    n_step = int(getattr(agent, "n_step", 1)) if source.has_dataset else 1
    key = jax.eval_shape(lambda: jax.random.key(0))
    span = loops.span_of(agent, n_step, loops.init_agent.eval_shape(Flat.of(agent), key, specs))
    if span.sequence_length and not source.has_dataset:
        raise ValueError(
            "networks with memory learn from a dataset's episodes, and these are loose batches. "
            "Pass a dataset, or call agent.update on sequences [B, T] in a loop of your own."
        )
    return span


def _check_goals(agent: Any, data: Any, span: Span) -> None:
    if getattr(agent, "goals", None) is None:
        return
    if not isinstance(data, Dataset):
        raise ValueError("'goals' would be ignored, since only a dataset on the host has episodes")
    if not span.is_one_row or isinstance(getattr(agent, "sampler", None), Slices):
        raise ValueError(
            "'goals' would be ignored in the steps that follow a sample's first. It needs single "
            "transitions: an 'n_step' of 1, no memory and no Slices."
        )


def _check_slices(agent: Any, data: Any, span: Span, name: str) -> None:
    """`data` is what the agent samples, or one batch of it."""
    if not isinstance(sampler := getattr(agent, "sampler", None), Slices):
        return
    if not span.is_one_row:
        raise ValueError(f"slices of {name} need an 'n_step' of 1, and networks without memory")
    batch = data if isinstance(data, dict) else data[np.zeros(1, int)]
    if (shape := get(batch, "next.terminated").shape)[1:2] != (sampler.length,):
        raise ValueError(
            f"the sampler is {sampler}, but a batch of {name} has shape {shape} for "
            "'next.terminated'. Pass the dataset, or agent.make_samples(dataset).to_device()."
        )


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


def _updates_per_round(agent: Any, size: int, num_envs: int) -> Fraction:
    if agent.updates_per_round is not None:
        return Fraction(int(agent.updates_per_round))
    wanted = size * float(agent.updates_per_step)
    updates = Fraction(wanted).limit_denominator(_LONGEST_PERIOD)
    if not math.isclose(updates, wanted, rel_tol=0.01):
        raise ValueError(
            f"'updates_per_step' is {agent.updates_per_step:g}, which is less than one update in "
            f"{_LONGEST_PERIOD:,} rounds. Raise it or 'rollout_steps'."
        )
    if num_envs >= _MANY_ENVS and agent.updates_per_step == type(agent).updates_per_step:
        warnings.warn(
            f"with {num_envs:,} envs, the default 'updates_per_step' makes {wanted:,.0f} updates "
            "in each round, which takes away the speed of so many envs. Set 'updates_per_round', "
            "such as to 8, and a larger 'batch_size'.",
            stacklevel=4,
        )
    return updates


def _prior_rows(agent: Any, data: Any, fraction: float) -> int:
    if not isinstance(data, Dataset | DeviceDataset):
        raise TypeError(f"'prior_data' is a {type(data).__name__}; see jrl.datasets.load")
    _refuse_normalized(data, "'prior_data'")
    _check_goals(agent, data, Span(1))
    check_range(fraction, "prior_fraction", 0, 1, "()")
    if not 0 < (rows := round(fraction * agent.batch_size)) < agent.batch_size:
        raise ValueError(
            f"'prior_fraction' is {fraction}, which is {rows} of the {agent.batch_size} rows of a "
            "batch; the data and the buffer each need one"
        )
    return rows


def _prior_on_device(agent: Any, data: Any, rows: int, mesh: Mesh | None) -> DeviceDataset:
    data = agent.make_samples(data) if isinstance(data, Dataset) else data
    _check_slices(agent, data, Span(agent.n_step), "'prior_data'")
    if not isinstance(data := loaders.to_device(data, rows, mesh), DeviceDataset):
        raise MemoryError(
            "'prior_data' is too large to move to the device unasked. "
            "Pass prior_data.to_device() if there is room, or select fewer episodes."
        )
    return data
