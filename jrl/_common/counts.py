"""The checks of an argument that counts something."""

from typing import Any

import numpy as np


def check_count(value: Any, name: str, least: int = 1) -> int:
    """Return `value` as an int, or raise if it is not a whole number, `least` or more."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"'{name}' is {value!r}; expected a whole number of at least {least}")
    return int(value)


def check_steps(value: Any, name: str) -> int:
    """`check_count` for a number of steps, which is often written as a float such as `1e5`."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return check_count(int(value) if is_whole else value, name)
