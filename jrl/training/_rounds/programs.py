"""What a run compiles: its first state, and its rounds, many in one call or one at a time."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp

from jrl import collectors
from jrl._common import transfer
from jrl._common.flat import Flat
from jrl._common.seeds import key_from
from jrl.batch import shard_batch
from jrl.envs import Env
from jrl.training import _mesh
from jrl.training._rounds.loops import Constants, Drawn, Loop, Online
from jrl.training._rounds.metrics import Readings, Totals
from jrl.training._state import RunState

# With AVX-512, XLA's default of 256 bits makes a small PPO round a tenth slower. Its default level
# of 3 takes a fifth longer to compile, and runs no faster. What the user has chosen holds.
_CPU_OPTIONS = {
    name: x
    for name, x in {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 2}.items()
    if name not in os.environ.get("XLA_FLAGS", "")
}


def first_state(loop: Loop, jax_env: Env | None, agent: Any, key: jax.Array) -> RunState:
    """A run's first state, as a pure function. A host env has yet to be reset."""
    state = loop.first_state(agent, key)
    return state if jax_env is None else _reset(jax_env, state, explorer(agent, state))


# It runs once, so optimising it fully would cost more than it saves.
@jax.jit(static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 1})
def seeded_state(loop: Loop, jax_env: Env | None, agent: Flat, seed: Any) -> RunState:
    """One program builds all the weights far sooner than one small program for each."""
    return first_state(loop, jax_env, agent.tree, key_from(seed))


def explorer(agent: Any, state: RunState) -> Flat:
    return Flat.of(agent.policy(state.agent, explore=True))


@jax.jit
def episode_key(key: jax.Array, rounds: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, rounds), 2**31)


def _reset(env: Env, state: RunState, policy: Flat | None = None) -> RunState:
    """Reset a JAX env. The first time, the `policy` gives the shape of its memory."""
    key = episode_key(state.key, state.rounds)
    collector = collectors.start(env, key, statistics=state.collector, policy=policy)
    # A weak type would turn strong in the first round, and the program would compile again.
    collector = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), collector)
    return state.replace(collector=collector)


reset_in_place = jax.jit(_reset, static_argnums=0, donate_argnums=1)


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


@jax.jit(static_argnums=0)
def request(loop: Loop, constants: Constants, flat: Flat) -> Flat | None:
    """The policy for a host env. Data on the host does not wait for a request."""
    if not isinstance(loop, Online):
        return None
    return _mesh.replicate(Flat.of(loop.request(constants, flat.tree)))


@jax.jit(static_argnums=0)
def learn(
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


def _host_round(
    loop: Loop, constants: Constants, flat: Flat, totals: Totals, gathered: Any, drawn: Drawn | None
) -> tuple[Flat, Totals, Flat | None, Any]:
    """Learn from what the host gathered and drew. Give the next request, and new priorities."""
    learned, readings, after = learn(loop, constants, flat, gathered, drawn)
    totals = _mesh.replicate(totals.add(readings, flat.tree.rounds))
    return learned, totals, request(loop, constants, learned), after and after.errors


def _in_place(function: Any) -> dict[bool, Any]:
    """It with its state donated, by whether it runs on a CPU."""
    jit = functools.partial(jax.jit, function, static_argnums=0, donate_argnums=2)
    return {True: jit(compiler_options=_CPU_OPTIONS), False: jit()}


ROUNDS, HOST_ROUND = _in_place(rounds), _in_place(_host_round)
