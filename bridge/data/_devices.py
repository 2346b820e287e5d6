"""Which way data takes between a torch device and JAX's devices."""

import enum
from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

import jax
import torch

Placement: TypeAlias = Any  # A jax.Device, a jax.sharding.Sharding, or None for JAX's default.


class Route(enum.Enum):
    DLPACK = "stays on the GPU; DLPack makes the reader's stream wait for the writer's"
    HOST = "through host memory, with blocking copies"
    HOST_NON_BLOCKING = "through host memory; torch's copies overlap, and `wait` completes them"


def route(torch_device: torch.device, jax_devices: Collection[Any]) -> Route:
    """Choose the way between a torch device and JAX devices of one platform, in either direction.

    Only CUDA's copies may be non-blocking, because it has streams that can be awaited one by one.
    """
    if torch_device.type != "cuda":
        return Route.HOST
    if any(d.platform == "gpu" and torch_device.index == d.local_hardware_id for d in jax_devices):
        return Route.DLPACK
    return Route.HOST_NON_BLOCKING


def wait(torch_devices: Iterable[torch.device]) -> None:
    """Block until the work that this thread has queued on these GPUs is complete."""
    for device in torch_devices:
        torch.cuda.current_stream(device).synchronize()


def same_gpu(jax_devices: Collection[Any]) -> torch.device | None:
    """torch's name for the one GPU that holds an array, if there is one and torch can use it."""
    if len(jax_devices) == 1:
        (device,) = jax_devices
        if device.platform == "gpu" and device.local_hardware_id < torch.cuda.device_count():
            return torch.device("cuda", device.local_hardware_id)
    return None


def platform_devices(placement: Placement) -> list[Any]:
    """This process's JAX devices on the platform that `placement` selects."""
    if placement is None:
        placement = jax.default_device.value
        if placement is None or isinstance(placement, str):
            return jax.local_devices(backend=placement)
    if isinstance(placement, jax.sharding.Sharding):
        placement = next(iter(placement.device_set))
    if not isinstance(placement, jax.Device):
        raise TypeError(
            f"device must be a sharding or a jax.Device like jax.devices()[0], not {placement!r}"
        )
    return jax.local_devices(backend=placement.platform)
