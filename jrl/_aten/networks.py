"""A graph with its weights as a network, and networks that have weights in common."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jrl._aten.graph import Graph
from jrl._common.fixed import Fixed, as_leaves
from jrl.batch import Shape
from jrl.networks import Ensemble, Networks

Path = tuple[Any, ...]


class Frozen(nnx.Variable):
    """A buffer or a frozen parameter. It gets no gradient, and agents leave it as it is."""


@dataclasses.dataclass(frozen=True)
class Input:
    """Where to find an input among a call's arguments, and what one sample of it is like.

    Attributes:
        path: The position of the argument, then the keys within it.
        alone: Whether the argument may be this array itself, as it is the only one read there.
    """

    path: Path
    alone: bool
    shape: Shape
    is_float: bool

    def read(self, arguments: Sequence[Any]) -> jax.Array:
        x, keys = arguments[self.path[0]], self.path[1:]
        if self.alone and not isinstance(x, Mapping | Sequence):
            keys = ()
        for key in keys:
            if not (key in x if isinstance(x, Mapping) else isinstance(x, Sequence)):
                found = sorted(x) if isinstance(x, Mapping) else "one array"
                raise KeyError(f"the network reads {self.name}; got {found}")
            x = x[key]
        x = jnp.asarray(x)
        if x.shape[max(x.ndim - len(self.shape), 0) :] != self.shape:
            raise ValueError(
                f"{self.name} has shape {x.shape}; expected [..., *{self.shape}], as in the "
                "example, whose first axis was taken for the batch"
            )
        if jnp.issubdtype(x.dtype, jnp.floating) != self.is_float:
            raise TypeError(
                f"{self.name} is {x.dtype}, but the example held {'' if self.is_float else 'no '}"
                "floats. Convert it, or convert the module on an example of this dtype."
            )
        return x

    @property
    def name(self) -> str:
        keys = ".".join(map(str, self.path[1:]))
        return f"'{keys}'" if keys else f"argument {self.path[0]}"


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """All of a `TorchNetwork` but its weights.

    Attributes:
        structure: That of the result, whose leaves are the graph's outputs.
        head: A function of the result, or of its parts if it is a tuple, that finishes it.
    """

    graph: Graph
    inputs: tuple[Input, ...]
    structure: Any
    head: Callable[..., Any] | None

    def __repr__(self) -> str:
        return f"Program({len(self.graph.steps)} steps)"


class TorchNetwork(nnx.Module):
    """What a torch module computes, in JAX, for any batch axes.

    Attributes:
        weights: By torch's names and in its layouts. Those to train are `nnx.Param`s.
    """

    def __init__(self, program: Program, weights: Mapping[str, nnx.Variable]) -> None:
        self.program = nnx.static(program)
        self.weights = nnx.data(dict(weights))

    def __call__(self, *arguments: Any) -> Any:
        result, head = self._result(arguments), self.program.head
        if head is None:
            return result
        return head(*result) if isinstance(result, tuple) else head(result)

    def _result(self, arguments: Sequence[Any]) -> Any:
        inputs = self.program.inputs
        if len(arguments) != (count := 1 + max(entry.path[0] for entry in inputs)):
            raise TypeError(f"the network takes {count} arguments; got {len(arguments)}")
        pairs = [(entry, entry.read(arguments)) for entry in inputs]
        batch_shapes = {entry.name: x.shape[: x.ndim - len(entry.shape)] for entry, x in pairs}
        batch_shape, *others = set(batch_shapes.values())
        if others:
            raise ValueError(f"the inputs differ in their batch axes: {batch_shapes}")
        rows = [x.reshape(math.prod(batch_shape), *entry.shape) for entry, x in pairs]
        weights = {name: _read(variable) for name, variable in self.weights.items()}
        outputs = self.program.graph(weights, rows)
        return self.program.structure.unflatten(
            y.reshape(batch_shape + y.shape[1:]) for y in outputs
        )


def _read(variable: nnx.Variable) -> jax.Array:
    value = jnp.asarray(variable.get_value())
    return value if isinstance(variable, nnx.Param) else jax.lax.stop_gradient(value)


class TorchEnsemble(Ensemble):
    """An ensemble whose members' buffers may be `Fixed`, with the ensemble axis in front."""

    def __call__(self, *inputs: Any) -> jax.Array:
        return Ensemble.__call__(as_leaves(self), *inputs)


def with_fixed_buffers(nets: Any) -> Any:
    """The networks with no leaves but those to train, so that weight decay spares the others."""

    def is_frozen(node: Any) -> bool:
        return isinstance(node, Frozen)

    return jax.tree.map(
        lambda x: Frozen(Fixed(x.get_value())) if is_frozen(x) else x, nets, is_leaf=is_frozen
    )


@dataclasses.dataclass(frozen=True)
class Tie:
    """A weight that `role` calls `name`, and that `owner` holds as `owners_name`."""

    role: str
    name: str
    owner: str
    owners_name: str
    trains: bool


@jax.tree_util.register_pytree_with_keys_class
class SharedNetworks:
    """Networks by role that have weights in common. Each is held once, by its first role."""

    def __init__(self, held: Networks, ties: Iterable[Tie]) -> None:
        self.held, self.ties = held, tuple(ties)

    def __getattr__(self, role: str) -> Any:
        if role.startswith("_") or role in ("held", "ties"):
            raise AttributeError(role)
        net = getattr(self.held, role)
        borrowed = {}
        for tie in (tie for tie in self.ties if tie.role == role):
            value = member(getattr(self.held, tie.owner)).weights[tie.owners_name].get_value()
            if isinstance(net, Ensemble):
                shape = len(jax.tree.leaves(as_leaves(net))[0]), *value.shape
                is_fixed = isinstance(value, Fixed)
                value = (
                    Fixed(np.broadcast_to(value, shape))
                    if is_fixed
                    else jnp.broadcast_to(value, shape)
                )
            borrowed[tie.name] = (nnx.Param if tie.trains else Frozen)(value)
        return with_weights(net, member(net).weights | borrowed) if borrowed else net

    def __repr__(self) -> str:
        return f"Shared{self.held!r}"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, roles = self.held.tree_flatten_with_keys()
        return children, (roles, self.ties)

    @classmethod
    def tree_unflatten(cls, static: Any, nets: Sequence[Any]) -> Self:
        roles, ties = static
        return cls(Networks.tree_unflatten(roles, nets), ties)


def member(net: TorchNetwork | Ensemble) -> TorchNetwork:
    """The network itself, or an ensemble's, whose weights have the ensemble axis in front."""
    return net.members if isinstance(net, Ensemble) else net


def with_weights(net: Any, weights: Mapping[str, nnx.Variable]) -> Any:
    """A copy of a network or an ensemble that holds these weights and no others."""
    changed = TorchNetwork(member(net).program, weights)
    return jax.tree.map(lambda _: changed, net, is_leaf=lambda x: isinstance(x, TorchNetwork))
