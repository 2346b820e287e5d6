"""TorchRL envs as jrl envs, and the reverse."""

from bridge.envs._from_torchrl import from_torchrl
from bridge.envs._to_torchrl import to_torchrl

__all__ = ["from_torchrl", "to_torchrl"]
