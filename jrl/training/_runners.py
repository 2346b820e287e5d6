"""Drivers that advance a loop: as one compiled program, or from the host a round at a time."""

import dataclasses
from typing import Any

import jax

from jrl import collectors
from jrl.batch import Batch
from jrl.datasets import Dataset
from jrl.training import _tally
from jrl.training._loops import Loop, Offline, Online, RunState
from jrl.training._sources import Source
from jrl.training._tally import Tally


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A pytree, flattened once. Flattening NNX modules for each call costs more than a step."""

    leaves: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        return cls(*jax.tree.flatten(tree))

    @property
    def tree(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def __call__(self, *arguments: Any) -> Any:
        return self.tree(*arguments)


def advance(
    loop: Loop, agent: Any, source: Source, state: RunState, count: int
) -> tuple[RunState, Tally]:
    """Run `count` rounds. `state` is donated."""
    if source.compiled:
        return _compiled(loop, agent, state, source.data, count)
    settings, collector, first = jax.device_put(Flat.of(agent)), state.collector, int(state.rounds)
    key = state.key.copy()
    flat, tally = Flat.of(dataclasses.replace(state, collector=None)), Flat.of({})
    policy = _behaviour(loop, settings, flat)
    for rounds in range(first, first + count):
        if isinstance(loop, Online):
            collector, batch = collectors.collect(loop.env, policy, collector, agent.rollout_steps)
        elif isinstance(source.data, Dataset):
            batch = source.data.sample(_sampling_key(key, rounds), agent.batch_size)
        else:
            batch = next(source.data)
        if rounds == first:
            tally = Flat.of(_tally.empty(_learn.eval_shape(loop, settings, flat, batch)[1]))
        flat, tally, policy = _one_round(loop, settings, flat, tally, batch)
    return dataclasses.replace(flat.tree, collector=collector), tally.tree


_compiled = jax.jit(Loop.advance, static_argnums=0, donate_argnums=2)
_sampling_key = jax.jit(Offline.sampling_key)


@jax.jit(static_argnums=0)
def _behaviour(loop: Loop, agent: Flat, state: Flat) -> Flat | None:
    return Flat.of(loop.behaviour(agent.tree, state.tree)) if isinstance(loop, Online) else None


@jax.jit(static_argnums=0)
def _learn(loop: Loop, agent: Flat, state: Flat, batch: Batch) -> tuple[Flat, Tally]:
    learned, tally = loop.learn(agent.tree, state.tree, batch)
    return Flat(jax.tree.leaves(learned), state.structure), tally


@jax.jit(static_argnums=0, donate_argnums=(2, 3))
def _one_round(
    loop: Loop, agent: Flat, state: Flat, tally: Flat, batch: Batch
) -> tuple[Flat, Flat, Flat | None]:
    state, new = _learn(loop, agent, state, batch)
    merged = Flat(jax.tree.leaves(_tally.merge(tally.tree, new)), tally.structure)
    return state, merged, _behaviour(loop, agent, state)
