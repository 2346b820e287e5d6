"""Moves data, envs and functions between torch and JAX. Needs jrl's `torch` extra.

Names load on first use, so a DataLoader worker pays only for what it touches.
"""

import os
from typing import TYPE_CHECKING

from jrl._common.extras import require
from jrl._common.lazy import lazy_attributes

require("torch", "torch")
require("tensordict", "torch")

# JAX would reserve 75% of a GPU at its first use, which leaves torch short.
_MEMORY_CHOICES = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
)
if not any(name in os.environ for name in _MEMORY_CHOICES):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = [
    "GAE",
    "TDLambdaEstimator",
    "TorchDataset",
    "TorchPolicy",
    "data_loader",
    "from_loss",
    "from_module",
    "from_replay_buffer",
    "from_torchrl",
    "jit",
    "prefetch",
    "to_jax",
    "to_module",
    "to_replay_buffer",
    "to_torch",
    "to_torchrl",
    "torch_function",
    "weights_to_jax",
    "weights_to_torch",
]

if TYPE_CHECKING:
    from bridge.data._conversion import to_jax, to_torch
    from bridge.data._datasets import TorchDataset
    from bridge.data._loaders import data_loader
    from bridge.data._prefetch import prefetch
    from bridge.data._replay import from_replay_buffer, to_replay_buffer
    from bridge.envs import from_torchrl, to_torchrl
    from bridge.envs._policy import TorchPolicy
    from bridge.estimators import GAE, TDLambdaEstimator
    from bridge.functions import torch_function
    from bridge.losses._from_loss import from_loss
    from bridge.modules._from_module import from_module
    from bridge.modules._to_module import to_module
    from bridge.updates import jit
    from bridge.weights._copy import weights_to_jax, weights_to_torch
else:
    _HOMES = {
        ".data._conversion": ("to_jax", "to_torch"),
        ".data._datasets": ("TorchDataset",),
        ".data._loaders": ("data_loader",),
        ".data._prefetch": ("prefetch",),
        ".data._replay": ("from_replay_buffer", "to_replay_buffer"),
        ".envs": ("from_torchrl", "to_torchrl"),
        ".envs._policy": ("TorchPolicy",),
        ".estimators": ("GAE", "TDLambdaEstimator"),
        ".functions": ("torch_function",),
        ".losses._from_loss": ("from_loss",),
        ".modules._from_module": ("from_module",),
        ".modules._to_module": ("to_module",),
        ".updates": ("jit",),
        ".weights._copy": ("weights_to_jax", "weights_to_torch"),
    }
    _NEED_TORCHRL = (".data._replay", ".envs", ".envs._policy", ".estimators", ".losses._from_loss")
    _load = lazy_attributes(
        __name__, {name: f"{home}:{name}" for home, names in _HOMES.items() for name in names}
    )

    def __getattr__(name: str) -> object:
        if any(name in _HOMES[home] for home in _NEED_TORCHRL):
            require("torchrl", "torch")
        return _load(name)


def __dir__() -> list[str]:
    return __all__
