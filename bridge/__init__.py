"""Moves data, envs and functions between torch and JAX. Needs jrl's `torch` extra.

Names load on first use, so a DataLoader worker pays only for what it touches.
"""

from jrl._extras import require
from jrl._lazy import lazy_attributes

require("torch", "torch")
require("tensordict", "torch")

_HOMES = {
    "from_torchrl": ".envs",
    "to_torchrl": ".envs",
}

__getattr__ = lazy_attributes(__name__, {name: f"{home}:{name}" for name, home in _HOMES.items()})
