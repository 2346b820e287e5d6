"""Calling a run's programs: many rounds in one call, or from the host one at a time."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrl import agents, collectors
from jrl._common import transfer
from jrl._common.flat import Flat
from jrl._common.seeds import seed_words
from jrl.datasets import DeviceDataset
from jrl.training import _mesh
from jrl.training._plan import Plan
from jrl.training._policy import final_policy
from jrl.training._rounds import loaders, programs
from jrl.training._rounds.host_replay import HostReplay, empty_buffer
from jrl.training._rounds.loops import Loop, Offline
from jrl.training._rounds.metrics import Totals, Watch, fails_on_bad_rows
from jrl.training._state import RunState

# `state.rounds` is an int32. It counts this far, and then from 0 again with a new key.
COUNTER_LIMIT = 2**31 - 1
# A batch up to this size goes to the device as one array.
_PACKED_BYTES = 1 << 16


def begin(plan: Plan, seed: int, compile_rounds: bool) -> RunState:
    """A run's first state, with its env reset.

    Args:
        compile_rounds: Whether to compile them meanwhile, where the shapes alone allow that.
    """
    given = plan.loop, plan.jax_env, Flat.of(plan.agent), seed_words(seed)
    if compile_rounds and plan.env is not None and not plan.parts_on_host and plan.mesh is None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(programs.seeded_state.lower(*given).compile)
            _compile_first_rounds(plan, Flat.of(programs.seeded_state.eval_shape(*given)))
    state = programs.seeded_state(*given)
    if plan.replays_on_host:
        state = state.replace(buffer=empty_buffer(plan))
    return restart_episodes(plan, state) if plan.on_host_env else state


def _compile_first_rounds(plan: Plan, shapes: Flat) -> None:
    """JAX keeps the program, and the driver's first call finds it."""
    constants, loader = Flat.of(plan.constants()).on_device().tree, compiled_loader(plan)
    totals = Totals.of(*programs.whole_round.eval_shape(plan.loop, constants, shapes, loader)[1])
    loop = plan.loop.idle if plan.loop.idle_rounds else plan.loop
    given = loop, constants, shapes, totals, loader, np.int32(0)
    programs.ROUNDS[plan.on_cpu].lower(*given).compile()


def restart_episodes(plan: Plan, state: RunState) -> RunState:
    """Begin new episodes. Normalisers go on from `state`."""
    assert plan.env is not None
    if plan.env.jittable:
        return programs.reset_in_place(plan.env, state.replace(buffer=None)).replace(
            buffer=state.buffer
        )
    process, processes = _mesh.share_of_this_process(plan.mesh)
    with jax.set_mesh(None):
        key = programs.episode_key(_mesh.local_key(state.key), int(state.rounds))
        key = jax.random.fold_in(key, process) if processes > 1 else key
        # Its shapes are enough to give the state a carry, if it has memory.
        policy = jax.eval_shape(lambda: programs.explorer(plan.agent, state))
        collector = collectors.start(plan.env, key, statistics=state.collector, policy=policy)
    if state.collector is None:
        return state.replace(collector=collector)
    return state.replace(collector=collector, episodes=jax.tree.map(jnp.zeros_like, state.episodes))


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
                self._find_metrics(programs.whole_round, self._loader)
            self._flat, self.totals = programs.ROUNDS[self._plan.on_cpu](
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
            self._find_metrics(programs.learn, given, replay and parts["buffer"].as_pytree())
        self._flat, self.totals, self._request, errors = programs.HOST_ROUND[self._plan.on_cpu](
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
            self._request = programs.request(plan.loop, self._constants, self._flat)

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
