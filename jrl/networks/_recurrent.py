"""Memory, as an encoder whose input is a `History`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jrl._common.counts import check_count
from jrl.batch import History
from jrl.networks._cells import GatedCell, GRUCell, LSTMCell
from jrl.networks._layers import find

Cell: TypeAlias = Literal["gru", "lstm"] | Callable[..., Any]

_CELLS = {"gru": GRUCell, "lstm": LSTMCell}


class Recurrent(nnx.Module):
    """An optional encoder, then a recurrent cell. It serves as the `inputs` of any head.

    Its carry is one array `[..., carry_size]`, which is zero at an episode's start: the arrays of
    each layer's own carry, joined. A policy hands it the observation as the env gives it, so
    whatever must happen before the cell belongs in `inputs`.

    Args:
        inputs: The size of a vector observation, or an encoder.
        size: The size of the cell's hidden state.
        name: Its key in `carry`. No two in one set of networks may share it.
        cell: `"gru"`, `"lstm"`, or a function `(in_features, size, rngs=) -> cell` such as
            `nnx.SimpleCell`. As in Flax, a cell is called as `(carry, x) -> (carry, output)`, and
            `initialize_carry(input_shape, rngs)` gives its carry, of which only shapes are read.
        layers: How many cells are stacked.
        rngs: The source of the initial weights.

    Examples:
        >>> memory = Recurrent(3, 8, name="actor", cell="lstm", rngs=nnx.Rngs(0))
        >>> carry, features = memory.step(History(jnp.ones((5, 3)), None))
        >>> carry.shape, features.shape
        ((5, 16), (5, 8))
        >>> memory(History(jnp.ones((5, 10, 3)), None, first=jnp.zeros((5, 10), bool))).shape
        (5, 10, 8)
    """

    def __init__(
        self,
        inputs: int | Any,
        size: int,
        *,
        name: str,
        cell: Cell = "gru",
        layers: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"'name' is {name!r}; expected a word, such as 'actor'")
        if memories(inputs):
            raise ValueError("'inputs' has memory of its own. To stack cells, pass 'layers'.")
        self.name, self.encoder = name, inputs if callable(inputs) else None
        self.in_features = width = inputs.out_features if callable(inputs) else int(inputs)
        build, size = cell_class(cell), check_count(size, "size")
        self.cells: nnx.List[Any] = nnx.List()
        carries = []
        for _ in range(check_count(layers, "layers")):
            self.cells.append(build(width, size, rngs=rngs))
            carry, width = _shapes(self.cells[-1], width)
            carries.append(carry)
        parts, self._structure = jax.tree.flatten(carries)
        self._parts = tuple((part.shape[1:], part.dtype) for part in parts)
        self.out_features, self.carry_size = width, sum(part.size for part in parts)

    def __call__(self, history: History) -> jax.Array:
        """The features of each step that is not burn-in, or of its successor."""
        if not isinstance(history, History):
            raise TypeError(
                f"the memory '{self.name}' takes a jrl.batch.History; got a bare observation. "
                "See jrl.batch.as_history for a loss, and jrl.agents.policies.with_memory to act."
            )
        if history.first is not None:
            return self._sequences(history)
        carry, features = self.step(history)
        if history.successor is None:
            return features
        return self.step(History(history.successor, {self.name: carry}))[1]

    def step(self, history: History) -> tuple[jax.Array, jax.Array]:
        """Take single steps. Returns the carry after them, and their features."""
        x = self._project(history.observation)
        shape = x.shape[:-1]
        stored = self._stored(history, shape).reshape(-1, self.carry_size)
        carry, features = self._advance(self._unpack(stored), x.reshape(-1, x.shape[-1]))
        return self._pack(carry).reshape(*shape, -1), features.reshape(*shape, -1)

    def shares_of_carry(self) -> dict[str, np.ndarray]:
        """If this is the memory of a team's agents, flags on each one's entries of the carry."""
        agents = getattr(self.encoder, "agents", ())
        if not agents:
            return {}
        sizes = [math.prod(shape) // len(agents) for shape, _ in self._parts]
        owners = np.concatenate([np.repeat(agents, size) for size in sizes])
        return {agent: owners == agent for agent in agents}

    def _sequences(self, history: History) -> jax.Array:
        shape, burn_in = jnp.shape(history.first), history.burn_in
        if not shape or not 0 <= burn_in < shape[-1]:
            raise ValueError(f"'first' has shape {shape}; expected [..., T] with T > {burn_in}")

        def time_major(x: jax.Array) -> jax.Array:
            if x.shape[: len(shape)] != shape:
                raise ValueError(f"the history has shape {x.shape}, where 'first' has {shape}")
            return jnp.swapaxes(x.reshape(-1, *x.shape[len(shape) - 1 :]), 0, 1)

        given = history.observation, self._stored(history, shape), history.first
        given = jax.tree.map(time_major, given)
        carry = self._unpack(given[1][0])
        if burn_in:
            prefix = jax.tree.map(lambda x: x[:burn_in], given)
            carry = jax.lax.stop_gradient(self)._scan(carry, *jax.lax.stop_gradient(prefix))[0]
        _, (carries, features) = self._scan(carry, *jax.tree.map(lambda x: x[burn_in:], given))
        if history.successor is not None:
            ahead = history.successor, history.steps
            successor, steps = jax.tree.map(lambda x: time_major(x)[burn_in:], ahead)
            features = self._one_step_on(carries, successor, steps)
        return jnp.swapaxes(features, 0, 1).reshape(*shape[:-1], len(features), -1)

    def _scan(self, carry: Any, observation: Any, stored: jax.Array, first: jax.Array) -> Any:
        """Over `[T, B]`: the last carry, and each step's carry and features."""

        def step(carry: Any, given: Any) -> Any:
            x, stored, first = given

            def choose(new: jax.Array, old: jax.Array) -> jax.Array:
                return jnp.where(first.reshape(-1, *[1] * (old.ndim - 1)), new, old)

            carry, features = self._advance(jax.tree.map(choose, self._unpack(stored), carry), x)
            return carry, (carry, features)

        return jax.lax.scan(step, carry, (self._project(observation), stored, first))

    def _one_step_on(self, carries: Any, successor: Any, steps: jax.Array | None) -> jax.Array:
        """Each successor follows its own episode's memory, also where that episode ends."""
        x = self._project(successor)
        length, count = x.shape[:2]
        if steps is not None:
            at = jnp.arange(length)[:, None] + steps.astype(jnp.int32) - 1, jnp.arange(count)
            carries = jax.tree.map(lambda part: part.at[at].get(mode="fill"), carries)
        merged = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), (carries, x))
        return self._advance(*merged)[1].reshape(length, count, -1)

    def _project(self, observation: Any) -> jax.Array:
        """All that a step computes from its observation alone."""
        x = observation if self.encoder is None else self.encoder(observation)
        if not hasattr(x, "shape") or x.shape[-1:] != (self.in_features,):
            found = f"shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"
            raise ValueError(
                f"the memory '{self.name}' takes [..., {self.in_features}]; got {found}"
            )
        return self.cells[0].project(x) if isinstance(self.cells[0], GatedCell) else x

    def _advance(self, carry: list[Any], x: jax.Array) -> tuple[list[Any], jax.Array]:
        after = []
        for i, (cell, own) in enumerate(zip(self.cells, carry, strict=True)):
            new, x = (
                cell.advance(own, x) if i == 0 and isinstance(cell, GatedCell) else cell(own, x)
            )
            after.append(jax.tree.map(lambda old, new: new.astype(old.dtype), own, new))
        return after, x

    def _stored(self, history: History, shape: tuple[int, ...]) -> jax.Array:
        shape = (*shape, self.carry_size)
        if history.carry is None:
            return jnp.zeros(shape, jnp.float32)
        names = sorted(history.carry) if isinstance(history.carry, Mapping) else []
        if self.name not in names:
            raise ValueError(f"'carry' has no '{self.name}'; it holds {names}")
        if (carry := history.carry[self.name]).shape != shape:
            raise ValueError(f"'carry.{self.name}' has shape {carry.shape}; expected {shape}")
        return carry

    def _unpack(self, carry: jax.Array) -> Any:
        ends = np.cumsum([math.prod(shape) for shape, _ in self._parts])
        pieces = zip(jnp.split(carry, ends[:-1], -1), self._parts, strict=True)
        parts = [x.reshape(-1, *shape).astype(dtype) for x, (shape, dtype) in pieces]
        return jax.tree.unflatten(self._structure, parts)

    def _pack(self, carry: Any) -> jax.Array:
        parts = [part.reshape(len(part), -1) for part in jax.tree.leaves(carry)]
        return jnp.concatenate(parts, -1, dtype=jnp.result_type(*parts, jnp.float32))


def cell_class(cell: Cell) -> Callable[..., Any]:
    """What builds a cell of this kind."""
    if not callable(cell) and cell not in _CELLS:
        raise ValueError(f"'cell' is {cell!r}; expected 'gru', 'lstm' or a class of cell")
    return cell if callable(cell) else _CELLS[cell]


def memories(nets: Any) -> dict[str, Recurrent]:
    """Every `Recurrent` in a pytree of networks, by its name. Without memory it is empty."""
    return {memory.name: memory for memory in find(nets, Recurrent).values()}


def _shapes(cell: Any, in_features: int) -> tuple[Any, int]:
    """A cell's carry for one row, and the size of its output."""
    if not hasattr(cell, "initialize_carry"):
        raise TypeError(f"a cell needs 'initialize_carry', which {type(cell).__name__} lacks")

    def one_step() -> Any:
        carry = cell.initialize_carry((1, in_features), nnx.Rngs(0))
        return cell(carry, jnp.zeros((1, in_features)))

    carry, output = jax.eval_shape(one_step)
    if any(part.shape[:1] != (1,) for part in jax.tree.leaves(carry)):
        raise ValueError(f"each array of a cell's carry needs a row for each input; got {carry}")
    return carry, output.shape[-1]
