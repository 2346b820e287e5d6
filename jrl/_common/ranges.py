"""The checks of a number that has a range, and of a name that is one of a few."""

import math
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

Ends: TypeAlias = Literal["[]", "[)", "(]", "()"]
Range: TypeAlias = tuple[float, float, Ends]

FINITE: Range = (-math.inf, math.inf, "()")
POSITIVE: Range = (0, math.inf, "()")
NON_NEGATIVE: Range = (0, math.inf, "[)")
FRACTION: Range = (0, 1, "[]")
LIMIT: Range = (0, math.inf, "[]")  # Infinity lifts it.


def check_range(
    value: Any,
    name: str,
    low: float = -math.inf,
    high: float = math.inf,
    ends: Ends = "[]",
) -> None:
    """Raise unless `value` is a number from `low` to `high`, or an array of such numbers.

    In `ends`, a square bracket includes that end and a round one excludes it, so infinity is
    refused only by a round one. None passes, and so do traced values, which have no numbers yet.
    An array on an accelerator is fetched.

    Examples:
        >>> check_range(0.0, "tau", 0, 1, "(]")
        Traceback (most recent call last):
        ValueError: 'tau' is 0.0; expected a number above 0 and at most 1
    """
    if value is None or isinstance(value, jax.core.Tracer):
        return
    if isinstance(value, float | int) and not isinstance(value, bool):
        if _inside(value, low, high, ends):
            return
        found = f"is {value}"
    elif hasattr(value, "dtype") and _is_real(value.dtype):
        numbers = np.asarray(value).astype(float)
        outside = numbers[~_inside(numbers, low, high, ends)]
        if not outside.size:
            return
        found = f"{'holds' if numbers.ndim else 'is'} {outside[0]:.7g}"
    else:
        found = f"is {value!r}"
    raise ValueError(f"'{name}' {found}; expected {_describe(low, high, ends)}")


def check_choice(value: Any, name: str, choices: Any) -> None:
    """Raise unless `value` is one of those in `choices`, which is a `Literal` type."""
    if not isinstance(value, str | None) or value not in get_args(choices):
        raise ValueError(f"'{name}' is {value!r}; expected one of {get_args(choices)}")


def _inside(x: Any, low: float, high: float, ends: str) -> Any:
    return (x >= low if ends[0] == "[" else x > low) & (x <= high if ends[1] == "]" else x < high)


def _is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def _describe(low: float, high: float, ends: str) -> str:
    limits = []
    if low > -math.inf:
        limits.append(f"{'of at least' if ends[0] == '[' else 'above'} {low}")
    if high < math.inf:
        limits.append(f"{'at most' if ends[1] == ']' else 'below'} {high}")
    finite = (low, ends[0]) == (-math.inf, "(") or (high, ends[1]) == (math.inf, ")")
    return f"a {'finite ' * finite}number {' and '.join(limits)}".rstrip()
