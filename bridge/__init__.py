"""Moves data, envs and functions between torch and JAX. Needs jrl's `torch` extra.

Names load on first use, so a DataLoader worker pays only for what it touches.
"""

from typing import TYPE_CHECKING

from jrl._common.extras import require
from jrl._common.lazy import lazy_attributes

require("torch", "torch")
require("tensordict", "torch")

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
    from bridge.conversion import to_jax, to_torch
    from bridge.datasets import TorchDataset
    from bridge.envs import from_torchrl, to_torchrl
    from bridge.estimators import GAE, TDLambdaEstimator
    from bridge.functions import torch_function
    from bridge.loaders import data_loader
    from bridge.modules.losses import from_loss
    from bridge.modules.networks import from_module
    from bridge.modules.policies import to_module
    from bridge.policies import TorchPolicy
    from bridge.replay import from_replay_buffer, to_replay_buffer
    from bridge.sources import prefetch
    from bridge.updates import jit
    from bridge.weights import weights_to_jax, weights_to_torch
else:
    _HOMES = {
        ".conversion": ("to_jax", "to_torch"),
        ".datasets": ("TorchDataset",),
        ".envs": ("from_torchrl", "to_torchrl"),
        ".estimators": ("GAE", "TDLambdaEstimator"),
        ".functions": ("torch_function",),
        ".loaders": ("data_loader",),
        ".modules.losses": ("from_loss",),
        ".modules.networks": ("from_module",),
        ".modules.policies": ("to_module",),
        ".policies": ("TorchPolicy",),
        ".replay": ("from_replay_buffer", "to_replay_buffer"),
        ".sources": ("prefetch",),
        ".updates": ("jit",),
        ".weights": ("weights_to_jax", "weights_to_torch"),
    }
    _NEED_TORCHRL = (".envs", ".estimators", ".modules.losses", ".policies", ".replay")
    _load = lazy_attributes(
        __name__, {name: f"{home}:{name}" for home, names in _HOMES.items() for name in names}
    )

    def __getattr__(name: str) -> object:
        if any(name in _HOMES[home] for home in _NEED_TORCHRL):
            require("torchrl", "torch")
        return _load(name)


def __dir__() -> list[str]:
    return __all__
