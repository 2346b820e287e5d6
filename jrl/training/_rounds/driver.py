"""Compiling a run's rounds and calling them: many in one call, or from the host one at a time."""

import dataclasses
import functools
import gc
import sys
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import agents, collectors
from jrl._common import transfer
from jrl._common.flat import Flat
from jrl._common.seeds import key_from, seed_words
from jrl.batch import shard_batch
from jrl.datasets import DeviceDataset
from jrl.envs import Env
from jrl.envs.adapters import layers
from jrl.training import _mesh
from jrl.training._plan import Plan
from jrl.training._policy import final_policy
from jrl.training._rounds import edits, loaders
from jrl.training._rounds.host_replay import HostReplay, empty_buffer
from jrl.training._rounds.loops import Constants, Drawn, Loop, Offline, Online
from jrl.training._rounds.metrics import Readings, Totals, Watch, fails_on_bad_rows
from jrl.training._state import RunState

# `state.rounds` is an int32. It counts this far, and then from 0 again with a new key.
COUNTER_LIMIT = 2**31 - 1
# On a CPU with AVX-512, XLA's default of 256 bits makes a small PPO round a tenth slower.
_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# A batch up to this size goes to the device as one array.
_PACKED_BYTES = 1 << 16
# A run's programs take about a thousand memory mappings, and Linux ends a process at 65,530.
_MOST_COMPILED_RUNS = 16
_compiled_runs: set[Hashable] = set()
_traced_code = edits.Snapshot()


def make_room_for(plan: Plan, also: Hashable = None) -> None:
    """Drop jrl's programs if this run needs new ones, and JAX holds those of many other runs.

    They also go if the user has edited what they were traced from.
    JAX bounds its caches by thousands of entries, which is more than a process can map.

    Args:
        also: Anything else for which the call compiles anew.
    """
    agent, source = Flat.of(plan.agent), plan.source
    shapes = *map(np.shape, agent.leaves), len(source.data) if source.has_dataset else None
    transforms = tuple(map(type, layers(plan.env))) if plan.env else ()
    run = plan.loop, plan.jax_env, plan.mesh, agent.structure, shapes, transforms, also
    code = edits.Snapshot(plan.agent)
    is_edited = _traced_code.is_outdated_by(code)
    if is_edited or (run not in _compiled_runs and len(_compiled_runs) >= _MOST_COMPILED_RUNS):
        own = [x for x in code.objects.values() if is_edited and isinstance(x, edits.JITTED)]
        for function in _jitted_functions() + own:
            function.clear_cache()
        _compiled_runs.clear()
        _traced_code.clear()
        gc.collect()
    _compiled_runs.add(run)
    _traced_code.update(code)


def _jitted_functions() -> list[Any]:
    """Those that jrl's modules and classes define."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jrl.")]
    members = [x for module in modules for x in vars(module).values()]
    members += [x for owner in members if isinstance(owner, type) for x in vars(owner).values()]
    return [x for x in members if type(x) is type(whole_round) and x.__module__.startswith("jrl.")]


def first_state(loop: Loop, jax_env: Env | None, agent: Any, key: jax.Array) -> RunState:
    """A run's first state, as a pure function. A host env has yet to be reset."""
    state = loop.first_state(agent, key)
    return state if jax_env is None else _reset(jax_env, state, _explorer(agent, state))


# It runs once, so optimising it fully would cost more than it saves.
@jax.jit(static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 1})
def seeded_state(loop: Loop, jax_env: Env | None, agent: Flat, seed: Any) -> RunState:
    """One program builds all the weights far sooner than one small program for each."""
    return first_state(loop, jax_env, agent.tree, key_from(seed))


def begin(plan: Plan, seed: int) -> RunState:
    """A run's first state, with its env reset."""
    state = seeded_state(plan.loop, plan.jax_env, Flat.of(plan.agent), seed_words(seed))
    if plan.replays_on_host:
        state = state.replace(buffer=empty_buffer(plan))
    return restart_episodes(plan, state) if plan.on_host_env else state


def restart_episodes(plan: Plan, state: RunState) -> RunState:
    """Begin new episodes. Normalisers go on from `state`."""
    assert plan.env is not None
    if plan.env.jittable:
        return _reset_in_place(plan.env, state.replace(buffer=None)).replace(buffer=state.buffer)
    process, processes = _mesh.share_of_this_process(plan.mesh)
    with jax.set_mesh(None):
        key = _episode_key(_mesh.local_key(state.key), int(state.rounds))
        key = jax.random.fold_in(key, process) if processes > 1 else key
        # Its shapes are enough to give the state a carry, if it has memory.
        policy = jax.eval_shape(lambda: _explorer(plan.agent, state))
        collector = collectors.start(plan.env, key, statistics=state.collector, policy=policy)
    if state.collector is None:
        return state.replace(collector=collector)
    return state.replace(collector=collector, episodes=jax.tree.map(jnp.zeros_like, state.episodes))


def _explorer(agent: Any, state: RunState) -> Flat:
    return Flat.of(agent.policy(state.agent, explore=True))


@jax.jit
def _episode_key(key: jax.Array, rounds: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, rounds), 2**31)


def _reset(env: Env, state: RunState, policy: Flat | None = None) -> RunState:
    """Reset a JAX env. The first time, the `policy` gives the shape of its memory."""
    key = _episode_key(state.key, state.rounds)
    collector = collectors.start(env, key, statistics=state.collector, policy=policy)
    # A weak type would turn strong in the first round, and the program would compile again.
    collector = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), collector)
    return state.replace(collector=collector)


_reset_in_place = jax.jit(_reset, static_argnums=0, donate_argnums=1)


def compiled_loader(plan: Plan) -> Any:
    """The loader that runs inside the program, or None if the source stays on the host."""
    if plan.env is not None:
        return None if plan.parts_on_host else loaders.Rollouts(plan.env, plan.agent.rollout_steps)
    assert isinstance(plan.loop, Offline)
    if not plan.source.has_dataset:
        return None
    data = loaders.to_device(plan.source.data, plan.agent.batch_size, plan.mesh)
    if not isinstance(data, DeviceDataset):
        return None
    return loaders.Samples(data, plan.agent.batch_size, plan.loop.span)


# The programs take the state as a `Flat`, since flattening its modules at each call is slow.


@jax.jit(static_argnums=0)
def whole_round(loop: Loop, constants: Constants, flat: Flat, loader: Any) -> tuple[Flat, Readings]:
    """Gather a batch and learn from it. It is jitted so that it is traced once."""
    state = flat.tree
    collector, gathered = loader.gather(loop.request(constants, state), state.collector)
    if collector is not None:
        observation, carry = shard_batch((collector.observation, collector.carry))
        collector = collector._replace(observation=observation, carry=carry)
    state, readings = loop.learn(constants, state.replace(collector=collector), gathered)
    return Flat(Flat.of(state).leaves, flat.structure), readings


def rounds(
    loop: Loop, constants: Constants, flat: Flat, totals: Totals, loader: Any, count: Any
) -> tuple[Flat, Totals]:
    """Run `count` rounds as one program, whose size does not depend on `count`."""

    def body(_: Any, carry: tuple[Flat, Totals]) -> tuple[Flat, Totals]:
        flat, readings = whole_round(loop, constants, carry[0], loader)
        return flat, carry[1].add(readings, carry[0].tree.rounds)

    flat, totals = jax.lax.fori_loop(jnp.int32(0), count, body, (flat, totals))
    return flat, _mesh.replicate(totals)


rounds_in_place = jax.jit(rounds, static_argnums=0, donate_argnums=2, compiler_options=_OPTIONS)


@jax.jit(static_argnums=0)
def _request(loop: Loop, constants: Constants, flat: Flat) -> Flat | None:
    """The policy for a host env. Data on the host does not wait for a request."""
    if not isinstance(loop, Online):
        return None
    return _mesh.replicate(Flat.of(loop.request(constants, flat.tree)))


@jax.jit(static_argnums=0)
def _learn(
    loop: Loop, constants: Constants, flat: Flat, gathered: Any, buffer: Any
) -> tuple[Flat, Readings, Any]:
    """`buffer` stands in for one on the host, and comes back apart from the state."""
    if isinstance(gathered, transfer.Packed):
        gathered = transfer.unpack_on_device(gathered)
    state = flat.tree if buffer is None else flat.tree.replace(buffer=buffer)
    state, readings = loop.learn(constants, state, gathered)
    if buffer is not None:
        state, buffer = state.replace(buffer=None), state.buffer
    return Flat(Flat.of(state).leaves, flat.structure), readings, buffer


@jax.jit(static_argnums=0, donate_argnums=2, compiler_options=_OPTIONS)
def _host_round(
    loop: Loop, constants: Constants, flat: Flat, totals: Totals, gathered: Any, drawn: Drawn | None
) -> tuple[Flat, Totals, Flat | None, Any]:
    """Learn from what the host gathered and drew. Give the next request, and new priorities."""
    learned, readings, after = _learn(loop, constants, flat, gathered, drawn)
    totals = _mesh.replicate(totals.add(readings, flat.tree.rounds))
    return learned, totals, _request(loop, constants, learned), after and after.errors


class Driver:
    """Owns a run's state, which each call donates, and the metrics since the last report.

    Attributes:
        done: How many rounds are done.
        totals: The metrics since the last report.
        lockstep: Goes round all that can fail in one process alone: envs, data and hooks.
    """

    def __init__(
        self, plan: Plan, state: RunState, done: int, sums: dict[str, Any], device: Any
    ) -> None:
        self._plan, self.done, self._device = plan, done, device
        self.totals, self._has_all_metrics = Totals.of(sums, (), sums), False
        self.watch = Watch(online=plan.env is not None)
        self._layout: transfer.Packing | None = None
        self.lockstep = _mesh.Lockstep()
        self._loader: Any = None
        self._request: Flat | None = None
        self._replay: HostReplay | None = None
        self._on_host = {name: getattr(state, name) for name in plan.parts_on_host}
        self._flat = Flat.of(state.replace(**dict.fromkeys(self._on_host)))
        # Walking the modules takes milliseconds, so the leaves that are read often are found once.
        places = {id(leaf): place for place, leaf in enumerate(self._flat.leaves)}
        roles = agents.trainable(state.agent.nets).values()
        self._weights = {name: places[id(x)] for weights in roles for name, x in weights.items()}
        self._counter = places[id(state.rounds)]

    @property
    def state(self) -> RunState:
        return self._flat.tree.replace(**self._on_host)

    @property
    def step(self) -> int:
        return self.done * self._plan.loop.steps_per_round

    @property
    def idling(self) -> bool:
        """Whether the next round makes no update."""
        return self.done < self._plan.loop.idle_rounds

    def advance(self, most: int) -> None:
        """Run up to `most` rounds, and `finish` them."""
        if self._loader is None:
            self._open()
        ends = (self._plan.loop.idle_rounds, self._uncounted + COUNTER_LIMIT, self.done + most)
        count = min(end for end in ends if end > self.done) - self.done
        loop = self._plan.loop.idle if self.idling else self._plan.loop
        if self._loader.compiled:
            if not self._has_all_metrics:
                self._find_metrics(whole_round, self._loader)
            self._flat, self.totals = rounds_in_place(
                loop, self._constants, self._flat, self.totals, self._loader, np.int32(count)
            )
        else:
            for number in range(self.done, self.done + count):
                self._round_from_host(loop, number)
        self.finish()

    def _round_from_host(self, loop: Loop, number: int) -> None:
        replay, parts = self._replay, self._on_host
        drawing = replay and replay.draw(loop, number % COUNTER_LIMIT, number)
        with self.lockstep:
            collector, gathered = self._loader.gather(self._request, parts.get("collector"))
        given = self._packed(gathered) if self._plan.on_host_env else gathered
        if not self._has_all_metrics:
            self._find_metrics(_learn, given, replay and parts["buffer"].as_pytree())
        self._flat, self.totals, self._request, errors = _host_round(
            loop, self._constants, self._flat, self.totals, given, drawing and drawing.result()
        )
        parts["collector"] = collector
        if replay:
            replay.store(gathered[0], errors)

    def finish(self) -> None:
        """Wait for the rounds that have begun, and count them. Raise if anything went NaN."""
        if self._replay:
            self._replay.wait()
        self.totals, counted = jax.device_get((self.totals, self._flat.leaves[self._counter]))
        uncounted, size, before = self._uncounted, self._plan.loop.steps_per_round, self.step
        self.done = uncounted + int(counted)
        if failures := self.totals.failures():
            steps = {name: (uncounted + at + 1) * size for name, at in failures.items()}
            self.watch.review(steps, functools.partial(self._spoils_replay, self.step - before))
            cleared = np.full_like(self.totals.failed_at, -1)
            self.totals = dataclasses.replace(self.totals, failed_at=cleared)
        if counted == COUNTER_LIMIT:
            state = self._flat.tree
            key = jax.random.fold_in(state.key, COUNTER_LIMIT)
            self._flat = Flat.of(state.replace(key=key, rounds=jnp.zeros_like(state.rounds)))
            self.close()

    def check_weights(self) -> None:
        """The last step of a round can ruin the weights while its loss was still finite."""
        for name, place in self._weights.items():
            if not np.isfinite(np.asarray(self._flat.leaves[place])).all():
                self.watch.fail(f"'{name}' became NaN or infinite by step {self.step:,}.")

    def close(self) -> None:
        """Stop the thread that samples ahead, if there is one."""
        if isinstance(self._loader, loaders.Batches) and self._plan.source.has_dataset:
            self._loader.batches.close()  # type: ignore[attr-defined]
        if self._replay:
            self._replay.close()
        self._loader = self._replay = None

    @property
    def _uncounted(self) -> int:
        """The rounds from before `state.rounds` last started again from 0."""
        return self.done - self.done % COUNTER_LIMIT

    def _open(self) -> None:
        plan = self._plan
        self._constants = Flat.of(plan.constants(self._uncounted)).on_device().tree
        self._loader = compiled_loader(plan) or self._host_loader()
        self._replay = HostReplay(plan, self.state) if plan.replays_on_host else None
        if not self._loader.compiled:
            self._request = _request(plan.loop, self._constants, self._flat)

    def _host_loader(self) -> Any:
        plan = self._plan
        if plan.env is not None:
            rollouts = loaders.Rollouts(plan.env, plan.agent.rollout_steps)
            return loaders.HostRollouts(rollouts, self._device, plan.mesh)
        if not plan.source.has_dataset:
            return loaders.Batches(plan.source.data, plan.mesh)
        assert isinstance(plan.loop, Offline)
        first, sizes = self.done % COUNTER_LIMIT, (plan.agent.batch_size, plan.loop.span)
        with jax.set_mesh(None):
            key = _mesh.local_key(self._flat.tree.key)
            return loaders.sample_ahead(plan.source.data, key, first, *sizes, plan.mesh)

    def _packed(self, gathered: Any) -> Any:
        if self._plan.mesh is not None or not transfer.is_worth_packing(self._flat.leaves):
            return gathered
        self._layout = self._layout or transfer.Packing.of(gathered)
        small = self._layout.nbytes <= _PACKED_BYTES
        return transfer.pack_on_host(gathered, self._layout) if small else gathered

    def _find_metrics(self, program: Any, *given: Any) -> None:
        """Give the totals a place for each metric. Only tracing a round shows their names."""
        readings = program.eval_shape(self._plan.loop, self._constants, self._flat, *given)[1]
        self.totals = Totals.of(readings.sums, readings.faults, self.totals.sums_by_name())
        self._has_all_metrics = True

    def _spoils_replay(self, latest_rows: int) -> bool:
        """Replay would keep a bad row, and every checkpoint with it, until a sample found it."""
        if (buffer := self.state.buffer) is None:
            return False
        rows = buffer.read(buffer.indices().reshape(-1)[-latest_rows:])
        policy = Flat.of(final_policy(self._plan, self.state))
        return bool(fails_on_bad_rows(policy, rows, self._plan.loop.specs))
