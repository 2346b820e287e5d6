"""Recording ATen's operations as a graph, while torch runs them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bridge.modules._schemas import STORAGE, bind
from bridge.updates._graph import Node, NotReplayableError, current_line
from bridge.updates._memory import Memory, cast, storage_id, view_of_flat, whole
from bridge.updates._numbers import Condition, Numbers, replace_numbers, value_of
from bridge.updates._rewrites import DRAWS, rewrite_of
from bridge.updates._steps import key_of, step, validity, written_by

_ON_DTYPES = (torch.ops.aten.promote_types.default, torch.ops.aten.can_cast.default)
_SCALARS = {"number", "float", "List[number]", "Optional[number]"}


@dataclasses.dataclass
class Draw:
    """Random numbers, which torch draws again for each run of the program.

    Attributes:
        again: Makes the same draw, from the generator's present state.
        value: What this call drew.
    """

    node: Node
    again: Callable[[], Tensor]
    value: Tensor
    generator: torch.Generator


class Recorder(TorchDispatchMode):
    """It never stops the function: what it cannot record goes into `failure`.

    Attributes:
        unsupported: Whether the failure is an operation that JAX lacks.
        announced: The torch function that is running, with its arguments, if they hold `Number`s.
        depth: How many operations are running, one inside the other.
        is_item: Whether a read of a number comes from `item`, and so needs no condition.
        scalar: The last number that was read from a tensor.
    """

    supports_higher_order_operators = True

    def __init__(self, numbers: Numbers) -> None:
        super().__init__()
        self.numbers, self.memory = numbers, Memory()
        self.draws: list[Draw] = []
        self.failure: str | None = None
        self.unsupported = False
        self.announced: tuple[str, Any, Any] | None = None
        self.is_item, self.scalar = False, Node()
        self.depth = 0
        self._decomposing: list[Any] = []

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.depth += 1
        try:
            return self._run(operation, args, kwargs or {})
        except Exception:  # It matters only if the function catches the error, and so branches.
            self.failure = self.failure or f"catches an error of torch's from {current_line()}"
            raise
        finally:
            self.depth -= 1

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if isinstance(operation, torch._ops.HigherOrderOperator):
            self._lacks(operation)
        if self.failure or operation.namespace == "profiler" or operation in _ON_DTYPES:
            return operation(*args, **kwargs)
        given = bind(operation, args, kwargs)
        if rewrite := rewrite_of(operation, given):
            with self:
                return rewrite(*given.values())
        written = written_by(operation, given)
        if written:  # Its inputs are read before it overwrites them.
            finish = self._attempt(self._translate, operation, given, written)
            result = operation(*args, **kwargs)
        else:
            result = operation(*args, **kwargs)
            finish = self._attempt(self._translate, operation, given, written, result)
        if finish:
            self._attempt(finish, result)
        return result

    def require(self, node: Node, expected: Any) -> None:
        self.numbers.conditions.append(Condition(node, expected, current_line()))

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except NotReplayableError as error:
            self.failure = self.failure or str(error)
        except Exception as error:  # Raising here would leave the update half done.
            self.failure = self.failure or f"cannot be recorded at {current_line()} ({error!r})"
        return None

    def _translate(
        self, operation: Any, given: dict[str, Any], written: list[Any], result: Any = None
    ) -> Callable[[Any], None] | None:
        """Record a call's inputs. Returns a function that records its result, if need be."""
        name = operation.overloadpacket.__name__
        if name in ("lift_fresh", "_efficientzerotensor"):
            return self.memory.define_constant
        if torch.Tag.inplace_view in operation.tags or _only_views(given, written, result):
            return None
        for tensor in _tensors(written):
            self.memory.before_write(tensor)
        if "empty" in name and not written:
            whole(result).zero_()  # As in the graph, so that the check sees no stray values.
        if name in DRAWS:
            return lambda result: self._draw(operation, given, result)
        if name == "_local_scalar_dense":
            return lambda value: self._read_scalar(given["self"], value)
        if name == "_assert_async":
            return lambda _: self.require(cast(self._scalar(given["self"]), torch.bool), True)
        if name == "_linalg_check_errors":
            return lambda _: self.require(Node("any", (self.memory.read(given["info"]),)), False)
        if name == "nonzero":
            return lambda result: self._nonzero(given["self"], result)
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self._lacks(operation)
            return None
        for node in validity(name, given, self.memory):
            self.require(Node("all", (node,)), True)
        if key := key_of(operation):
            return self._call(key, operation, self._with_numbers(operation, given), written)
        return self._decompose(operation, given, written)

    def _call(
        self, key: str, operation: Any, given: dict[str, Any], written: list[Any]
    ) -> Callable[[Any], None]:
        """One step, or one for each place in the lists of a foreach or fused operation."""
        outs = {x.name for x in operation._schema.arguments if x.is_out}
        given = {name: x for name, x in given.items() if name not in STORAGE | outs | {"unsafe"}}
        if not operation.__name__.startswith(("_foreach_", "_fused_")):
            node = step(
                key, given, torch.Tag.pointwise in operation.tags, self.memory, self.numbers
            )
            return lambda result: self._store(node, written, result)
        if key == "linalg_vector_norm":
            given |= {"dim": None, "keepdim": False}
        count = max(len(x) for x in given.values() if isinstance(x, list))
        rows = [{name: _at(x, row) for name, x in given.items()} for row in range(count)]
        is_pointwise = not key.startswith(("_fused", "linalg"))
        nodes = [step(key, row, is_pointwise, self.memory, self.numbers) for row in rows]

        def store(results: Any) -> None:
            for row, node in enumerate(nodes):
                targets = [_at(tensors, row) for tensors in written]
                if key.startswith("_fused"):
                    targets[1] = None  # The gradient, which only a `GradScaler` changes.
                self._store(node, targets, None if written else results[row])

        return store

    def _store(self, node: Node, written: list[Any], result: Any) -> None:
        targets = written or (result if isinstance(result, list | tuple) else [result])
        is_several = len(written) > 1 or (not written and isinstance(result, list | tuple))
        for index, tensor in enumerate(targets):
            if tensor is not None:
                value = cast(Node("getitem", (node, index)) if is_several else node, tensor.dtype)
                (self.memory.write if written else self.memory.define)(tensor, value)

    def _decompose(
        self, operation: Any, given: dict[str, Any], written: list[Any]
    ) -> Callable[[Any], None] | None:
        """Record torch's definition of the operation in simpler ones, run on copies."""
        simpler = decomposition_table.get(operation) or getattr(operation, "impl_aten", None)
        if simpler is None or operation in self._decomposing:
            self._lacks(operation)
            return None
        formal = operation._schema.arguments
        self._decomposing.append(operation)
        try:
            with self:
                copies = {id(tensor): tensor.clone() for tensor in _tensors(written)}
                given = tree_map_only(Tensor, lambda x: copies.get(id(x), x), given)
                keywords = {x.name: given[x.name] for x in formal if x.kwarg_only}
                twin = simpler(*(given[x.name] for x in formal if not x.kwarg_only), **keywords)
        except Exception:  # The operation itself runs next, and raises what the user should see.
            self._lacks(operation)
            return None
        finally:
            self._decomposing.pop()

        def store(result: Any) -> None:
            for tensor in _tensors(written):
                self.memory.write(tensor, self.memory.read(copies[id(tensor)]))
            for ours, theirs in zip(tree_leaves(twin), tree_leaves(result), strict=False):
                if isinstance(theirs, Tensor) and id(theirs) not in copies and ours is not None:
                    self.memory.define(theirs, cast(self.memory.read(ours), theirs.dtype))

        return store

    def _with_numbers(self, operation: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Put back the `Number`s that the announced call passed to this operation as scalars."""
        if self.announced is None or self.announced[0] != operation.overloadpacket.__name__:
            return given
        _, args, kwargs = self.announced
        scalars = {x.name for x in operation._schema.arguments if str(x.real_type) in _SCALARS}
        named = dict(zip(given, args, strict=False)) | kwargs
        restored = {
            name: list(x) if isinstance(x, list | tuple) else x
            for name, x in named.items()
            if name in scalars and replace_numbers(value_of, x) == given[name]
        }
        others = [x for name, x in named.items() if name not in restored]
        self.announced = "", others, {}
        return given | restored

    def _draw(self, operation: Any, given: dict[str, Any], result: Tensor) -> None:
        def blank(x: Tensor) -> Tensor:
            return x.new_empty_strided(x.shape, x.stride())

        scratch, node = tree_map_only(Tensor, blank, given), Node()
        formal = operation._schema.arguments
        args = [scratch[x.name] for x in formal if not x.kwarg_only]
        kwargs = {x.name: scratch[x.name] for x in formal if x.kwarg_only}
        generator = given.get("generator") or _default_generator(result.device)
        draw = Draw(node, lambda: operation(*args, **kwargs), result.clone(), generator)
        self.draws.append(draw)
        self._store(view_of_flat(node, draw.value), written_by(operation, given), result)

    def _scalar(self, tensor: Tensor) -> Node:
        return Node("reshape", (self.memory.read(tensor), ()))

    def _read_scalar(self, tensor: Tensor, value: Any) -> None:
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        self.scalar = cast(self._scalar(tensor), dtype)
        if not self.is_item or isinstance(value, bool):
            self.require(self.scalar, value)

    def _nonzero(self, tensor: Tensor, result: Tensor) -> None:
        mask = cast(self.memory.read(tensor), torch.bool)
        self.require(Node("sum", (mask,)), len(result))
        self.memory.define(result, Node("nonzero_static", (mask, len(result), 0)))

    def _lacks(self, operation: Any) -> None:
        if self.failure is None:
            outermost = self._decomposing[0] if self._decomposing else operation
            self.failure = (
                f"calls '{outermost}' at {current_line()}, which has no counterpart in JAX"
            )
            self.unsupported = True


def _only_views(given: Mapping[str, Any], written: list[Any], result: Any) -> bool:
    """Whether its results are tensors that hold no new values."""
    if written:
        return all(x.is_meta for x in _tensors(written))
    sources = {storage_id(x) for x in _tensors(list(given.values()))}
    results = list(_tensors([result]))
    return bool(results) and all(x.is_meta or storage_id(x) in sources for x in results)


def _tensors(values: list[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(list(value))
        elif isinstance(value, Tensor):
            yield value


def _at(argument: Any, row: int) -> Any:
    return (argument[row] if argument else None) if isinstance(argument, list) else argument


def _default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
