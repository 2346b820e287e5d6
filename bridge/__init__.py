"""Moves data, envs and functions between torch and JAX. Needs jrl's `torch` extra.

Names load on first use, so a DataLoader worker pays only for what it touches.
"""

from typing import TYPE_CHECKING

from jrl._extras import require
from jrl._lazy import lazy_attributes

require("torch", "torch")
require("tensordict", "torch")

__all__ = [
    "TorchDataset",
    "from_replay_buffer",
    "from_torchrl",
    "to_jax",
    "to_replay_buffer",
    "to_torch",
    "to_torchrl",
]

if TYPE_CHECKING:
    from bridge.conversion import to_jax, to_torch
    from bridge.datasets import TorchDataset
    from bridge.envs import from_torchrl, to_torchrl
    from bridge.replay import from_replay_buffer, to_replay_buffer
else:
    _HOMES = {
        ".conversion": ("to_jax", "to_torch"),
        ".datasets": ("TorchDataset",),
        ".envs": ("from_torchrl", "to_torchrl"),
        ".replay": ("from_replay_buffer", "to_replay_buffer"),
    }
    __getattr__ = lazy_attributes(
        __name__, {name: f"{home}:{name}" for home, names in _HOMES.items() for name in names}
    )


def __dir__() -> list[str]:
    return __all__
