"""From a call of an ATen operation to a step of the graph."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bridge.modules._schemas import operation_key
from bridge.updates._graph import Node, current_line
from bridge.updates._memory import Memory, cast
from bridge.updates._numbers import Number, Numbers, value_of
from bridge.updates._rewrites import is_mask

# Names whose counterpart has another, once "_foreach_" and the mark of a write in place are gone.
_RENAMED = {"_foreach_norm": "linalg_vector_norm", "_index_put_impl": "index_put"}
_NOT_OPERANDS = {"condition", "mask"}
# Of the pointwise operations that JAX has, those whose result on integers is a float.
_FLOAT_RESULTS = {
    *("acos", "asin", "atan", "atan2", "atanh", "cos", "cosh", "digamma", "div", "erf", "erfc"),
    *("erfinv", "exp", "exp2", "expm1", "lgamma", "log", "log10", "log1p", "log2", "reciprocal"),
    *("rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"),
}


def key_of(operation: Any) -> str | None:
    """That of its counterpart, which returns what the operation would write in place."""
    if operation.namespace != "aten":
        return None
    name, _, overload = operation.__name__.partition(".")
    name = name if name.endswith("__") else name.removesuffix("_")
    name = _RENAMED.get(name, name.removeprefix("_foreach_"))
    return operation_key(f"{name}.{overload}")


def written_by(operation: Any, given: Mapping[str, Any]) -> list[Any]:
    """The arguments that it writes to, which are tensors or lists of them."""
    if (
        operation is torch.ops.aten.native_batch_norm.default and given["training"]
    ):  # Its schema omits them.
        return [x for x in (given["running_mean"], given["running_var"]) if x is not None]
    formal = operation._schema.arguments
    return [given[x.name] for x in formal if x.alias_info and x.alias_info.is_write]


def validity(name: str, given: Mapping[str, Any], memory: Memory) -> Iterator[Node]:
    """What torch checks in a call's values and JAX does not. Each must be true throughout."""

    def within(x: Tensor, low: int, high: int) -> Node:
        node = memory.read(x)
        return Node("logical_and", (Node("ge", (node, low)), Node("le", (node, high))))

    x, name = given.get("self"), name.strip("_")
    if name == "embedding":
        yield within(given["indices"], 0, len(given["weight"]) - 1)
    elif name == "binary_cross_entropy":
        yield from (within(given[key], 0, 1) for key in ("self", "target"))
    elif name in ("floor_divide", "fmod", "remainder") or given.get("rounding_mode"):
        y = given["other"]
        if isinstance(y, Tensor) and not torch.result_type(given["self"], y).is_floating_point:
            yield Node("ne", (memory.read(y), 0))
    elif not isinstance(x, Tensor):
        return
    elif name in ("index", "index_put", "index_put_impl"):
        for index, length in zip(given["indices"], x.shape, strict=False):
            if index is not None and not is_mask(index):
                yield within(index, -length, length - 1)
    elif isinstance(given.get("index"), Tensor) and "dim" in given and x.ndim:
        length = x.shape[given["dim"]]
        yield within(given["index"], -length if name == "index_fill" else 0, length - 1)


def step(
    key: str, given: Mapping[str, Any], is_pointwise: bool, memory: Memory, numbers: Numbers
) -> Node:
    """The operands of a pointwise operation get the dtype that torch computes it in."""
    operands = {k: x for k, x in given.items() if is_pointwise and k not in _NOT_OPERANDS}
    dtype = _common_dtype([*map(value_of, operands.values())]) if key != "copy" else None
    if dtype is not None and key in _FLOAT_RESULTS and not dtype.is_floating_point:
        is_rounded = given.get("rounding_mode") is not None
        dtype = dtype if is_rounded else torch.get_default_dtype()

    if dtype in (torch.float16, torch.bfloat16):
        dtype = torch.float32

    def argument(x: Any, dtype: torch.dtype | None) -> Any:
        if type(x) is Number:
            return numbers.node(x) if dtype is None else cast(numbers.node(x), dtype)
        if isinstance(x, Tensor):
            node = memory.read(x)
            return node if dtype in (None, x.dtype) else cast(node, dtype)
        return tuple(argument(part, None) for part in x) if isinstance(x, list | tuple) else x

    arguments = (argument(x, dtype if name in operands else None) for name, x in given.items())
    return Node(key, tuple(arguments), current_line())


def _common_dtype(operands: list[Any]) -> torch.dtype | None:
    """torch's rule: of the highest kind, tensors with axes count first, and Python numbers last."""
    tensors = sorted((x for x in operands if isinstance(x, Tensor)), key=lambda x: not x.ndim)
    if not tensors:
        return None
    common = tensors[0]
    for x in (*tensors[1:], *(x for x in operands if isinstance(x, int | float))):
        if (dtype := torch.result_type(common, x)) != common.dtype:
            common = torch.empty(common.shape, dtype=dtype, device="meta")
    return common.dtype
