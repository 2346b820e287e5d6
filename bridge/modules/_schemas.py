"""Matching a call of an ATen operation with its counterpart in `jrl._aten`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jrl._aten.operations import OPERATIONS

# Arguments that say where or how a result is stored, and not what it is.
STORAGE = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}


def operation_key(overload: str) -> str | None:
    """The key in `OPERATIONS` for a name such as "max.dim"."""
    return next((key for key in (overload, overload.split(".")[0]) if key in OPERATIONS), None)


def bind(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, in the order of its schema and with its defaults."""
    formal = operation._schema.arguments
    given = dict(zip((x.name for x in formal), args, strict=False)) | dict(kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in formal}
