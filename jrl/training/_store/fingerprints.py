"""A few numbers that tell networks, losses, optimisers, envs and data apart, where settings cannot.

Functions are probed on fixed inputs. Unlike a digest of their code, that survives a new release of
JAX, a renamed class, and weights that each call of a script draws anew.
"""

import dataclasses
import hashlib
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jrl import agents
from jrl._common.flat import Flat
from jrl.batch import Batch, History, key_name
from jrl.envs.adapters import checksum_of_code
from jrl.losses import Nets
from jrl.networks import memories
from jrl.specs import Box, Spec
from jrl.training import _mesh
from jrl.training._plan import Plan
from jrl.training._rounds import loaders, loops
from jrl.training._state import RunState
from jrl.training._store.arrays import bits_of, is_key

_SAMPLES = 4
_STEP_COUNTS = (0, 10, 1_000, 100_000, 10_000_000)
_CHECKED_BYTES, _CHUNK_BYTES = 2**28, 2**24
# What tracing raises for arguments of the wrong number, structure or shape.
_OTHER_INPUTS = (TypeError, ValueError, LookupError, AssertionError, NotImplementedError)
# An optimiser that moves nothing, and whose state is the sum of the gradients.
_SUMMING = optax.chain(optax.trace(1.0), optax.set_to_zero())
# A probe runs once, so optimising it would cost more than it saves.
_jit_once = jax.jit(compiler_options={"xla_backend_optimization_level": 0})


def of_networks(nets: Nets, observation_spec: Spec, action_spec: Spec) -> dict[str, list[float]]:
    """What each role gives with fixed weights. Only the shapes of its own are read."""
    random = np.random.RandomState(0)  # Unlike a Generator, it never changes.

    def example(leaf: Any) -> np.ndarray:
        pixels = isinstance(leaf, Box) and leaf.dtype == np.uint8
        low, high = (-1, 1) if leaf.dtype.kind == "f" else (0, 256 if pixels else 2)
        return random.uniform(low, high, (_SAMPLES, *leaf.shape)).astype(leaf.dtype)

    observation, action = jax.tree.map(example, (observation_spec, action_spec))
    if memories(nets):  # Two steps, so that the second depends on the first.
        observation = History(observation, None, successor=observation)
    inputs = (observation, action) if isinstance(action_spec, Box) else (observation,)
    with jax.set_mesh(None), jax.default_matmul_precision("highest"):
        found = _outputs(Flat.of(_with_fixed_weights(nets)), inputs)
    return _as_lists(found)


def _with_fixed_weights(nets: Nets) -> Nets:
    def fixed(leaf: Any) -> Any:
        if is_key(leaf):
            return jnp.broadcast_to(jax.random.key(0), leaf.shape)
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return np.zeros(leaf.shape, leaf.dtype)
        # Vectors are positive, since they may be variances.
        limit = math.sqrt(3 / max(math.prod(leaf.shape[:-1]), 1))
        bounds = (-limit, limit) if len(leaf.shape) > 1 else (0.1, 0.6)
        random = np.random.RandomState(math.prod(leaf.shape) % 2**32)
        return random.uniform(*bounds, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(fixed, nets)


@_jit_once
def _outputs(nets: Flat, inputs: tuple[Any, ...]) -> dict[str, jax.Array]:
    found = {}
    for role in ("actor", "critic", "q", "value"):
        if not callable(network := getattr(nets.tree, role, None)):
            continue
        try:
            result = network(*inputs[: 2 if role == "critic" else 1])
            if hasattr(result, "log_prob") and callable(getattr(result, "mode", None)):
                result = result.mode(), result.log_prob(result.mode())
        except _OTHER_INPUTS:  # Its agent calls it otherwise, as that of a flow or a team does.
            continue
        found[role] = _magnitudes(result)
    return found


def _magnitudes(tree: Any) -> jax.Array:
    leaves = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    floats = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([jnp.abs(x).mean(dtype=jnp.float32) for x in floats])


def _as_lists(found: dict[str, jax.Array]) -> dict[str, list[float]]:
    return {name: np.ravel(numbers).tolist() for name, numbers in found.items()}


def of_loss(plan: Plan, state: RunState) -> dict[str, list[float]]:
    """The size and sign of each role's gradient in one update, with fixed weights and batch."""
    random, constants = np.random.RandomState(0), plan.constants()

    def example(path: jax.tree_util.KeyPath, leaf: Any) -> np.ndarray:
        if "mask" in key_name(path) or key_name(path) == "steps_to_next_obs":
            return np.ones(leaf.shape, leaf.dtype)
        if leaf.dtype == bool:
            return (np.arange(leaf.size) % 3 == 2).reshape(leaf.shape)
        low, high = (-1, 1) if jnp.issubdtype(leaf.dtype, jnp.floating) else (0, 2)
        return random.uniform(low, high, leaf.shape).astype(leaf.dtype)

    with loops.naming_missing_rewards(plan.agent, "the data"):
        batch = jax.tree.map_with_path(example, _batch_shapes(plan, state))
        agent = constants.agent.replace(optimizer=_SUMMING, max_grad_norm=None)
        nets, targets, extra = _with_fixed_weights(
            (state.agent.nets, state.agent.targets, state.agent.extra)
        )
        with jax.set_mesh(None), jax.default_matmul_precision("highest"):
            fixed = _mesh.local_copy(state.agent).replace(nets=nets, targets=targets, extra=extra)
            return _as_lists(_gradients(Flat.of(agent), Flat.of(fixed), batch))


def of_class(agent: agents.Agent) -> dict[str, dict[str, str]]:
    """The code and the constants that the user's classes add to jrl's.

    No probe finds every edit, such as one that acts only late in a run.
    """
    members: dict[str, list[Any]] = {}
    covered = {"PRESETS", "_abc_impl", *(field.name for field in dataclasses.fields(agent))}
    for kind in type(agent).__mro__:
        if not kind.__module__.startswith("jrl."):
            for name, x in vars(kind).items():
                if name not in covered and not name.startswith("__"):
                    members.setdefault(name, []).append(_function_of(x))
    return checksum_of_code(members)


def _function_of(member: Any) -> Any:
    if isinstance(member, classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _batch_shapes(plan: Plan, state: RunState) -> Batch:
    """Those of the batches that the agent's `update` gets in this run."""
    loop, agent, key = plan.loop, plan.agent, state.key
    if isinstance(loop, loops.OffPolicy):
        state = state.replace(collector=None, buffer=state.buffer.as_pytree())
        return jax.eval_shape(loop.sample, plan.constants(), state, key)[1]
    if isinstance(loop, loops.Online):
        sizes = agent.rollout_steps, loop.num_envs
        example = jax.eval_shape(lambda: loop.example(agent, state))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape, x.dtype), example)
    assert isinstance(loop, loops.Offline)
    drawn = plan.source.first_batch
    if drawn is None:
        steps = loop.span.burn_in + (loop.span.sequence_length or loop.span.n_step)
        drawn = loaders.read(plan.source.data, np.zeros((steps, agent.batch_size), int), loop.span)
    return jax.eval_shape(lambda drawn: loop.samples_from(drawn, loop.span, agent), drawn)


@_jit_once
def _gradients(flat_agent: Flat, flat_state: Flat, batch: Batch) -> dict[str, jax.Array]:
    agent, state = flat_agent.tree, flat_state.tree
    weights = agents.trainable(state.nets)
    optimizer = {role: agent.make_optimizer(role).init(weights[role]) for role in weights}
    # Targets unlike the networks, so that it shows which of the two a loss reads.
    targets = jax.tree.map(lambda x: x if is_key(x) else (0.9 * x).astype(x.dtype), state.targets)
    state = state.replace(optimizer=optimizer, targets=targets)
    state, _ = agent.update(state, batch, jax.random.key(0), 0.5)
    rises = {f"the sign of {k}": jax.tree.map(jax.nn.relu, x) for k, x in state.optimizer.items()}
    return {name: _magnitudes(sums).sum() for name, sums in (state.optimizer | rises).items()}


def of_optimizers(agent: agents.Agent, nets: Nets) -> dict[str, list[float]]:
    """The size of each role's steps on fixed gradients, early and late in a run."""
    if agent.optimizer is None and not callable(agent.learning_rate):
        return {}
    with jax.set_mesh(None):
        found = _steps(agent.replace(networks=None), agents.trainable(_with_fixed_weights(nets)))
    return _as_lists(found)


@_jit_once
def _steps(agent: agents.Agent, params: Any) -> dict[str, jax.Array]:
    def of_role(role: str, count: jax.Array) -> jax.Array:
        optimizer, weights, sizes = agent.make_optimizer(role), params[role], []
        state = jax.tree.map_with_path(
            lambda path, x: count if key_name(path[-1:]) == "count" else x, optimizer.init(weights)
        )
        for scale in (1e-6, 100.0, -10.0):
            gradient = jax.tree.map(lambda x, scale=scale: scale * x, weights)
            step, state = optimizer.update(gradient, state, weights)
            sizes.append(sum(jnp.abs(x).mean(dtype=jnp.float32) for x in jax.tree.leaves(step)))
        return jnp.array(sizes)

    counts = jnp.array(_STEP_COUNTS, jnp.int32)
    return {role: jax.lax.map(lambda n, role=role: of_role(role, n), counts) for role in params}


def of_dataset(dataset: Any) -> str:
    """A checksum of its rows: all of them up to 256 MiB, and beyond that an even spread."""
    row_bytes = sum(x.nbytes for x in jax.tree.leaves(dataset[np.zeros(1, np.int32)]))
    count = min(len(dataset), max(1, _CHECKED_BYTES // row_bytes))
    rows = np.linspace(0, len(dataset) - 1, count).round().astype(np.int32)
    chunks = np.array_split(rows, math.ceil(count * row_bytes / _CHUNK_BYTES))
    return digest(leaf for chunk in chunks for leaf in jax.tree.leaves(dataset[chunk]))


def digest(arrays: Iterable[Any]) -> str:
    checksum = hashlib.sha256()
    for array in arrays:
        checksum.update(np.asarray(bits_of(array)).tobytes())
    return checksum.hexdigest()[:16]


def edited_members(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Compare two results of `of_class`. Code can be compared only on one version of Python."""
    return [
        f"the agent's class has another '{name}'"
        for python in stored.keys() & given.keys()
        for name in sorted(stored[python].keys() | given[python].keys())
        if stored[python].get(name) != given[python].get(name)
    ]


def differences(stored: dict[str, Any], given: dict[str, Any], name: str) -> list[str]:
    """Name the roles that both have, and whose numbers differ by more than rounding."""

    def alike(a: list[float] | str, b: list[float] | str) -> bool:
        if isinstance(a, str) or isinstance(b, str):  # A checksum, or an env's setting.
            return a == b
        return len(a) == len(b) and np.allclose(a, b, rtol=1e-3, atol=1e-12, equal_nan=True)

    def difference(role: str) -> str:
        if isinstance(given[role], str) and role != "step":
            return f"in '{name}', '{role}' was {stored[role]} and is {given[role]}"
        return f"'{name}' computes something else for '{role}'"

    roles = sorted(stored.keys() & given.keys())
    return [difference(role) for role in roles if not alike(stored[role], given[role])]
