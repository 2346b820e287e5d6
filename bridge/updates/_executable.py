"""A graph compiled by XLA, which reads torch's memory and hands its results back in few pieces."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from bridge.data._memory import ALIGNMENT
from jrl._aten.graph import Graph

# An output of this many values comes alone, since joining it with others would copy it once more.
_LARGE = 1 << 16


class Form(NamedTuple):
    """That of a flat input or output."""

    size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tensor.numel(), tensor.dtype, tensor.device)


@dataclasses.dataclass(frozen=True)
class Executable:
    """Equal ones share one compiled program. The graph's last output is a vector of scalars."""

    graph: Graph
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    device: torch.device
    precision: str

    @functools.cached_property
    def bundles(self) -> list[list[int]]:
        """The outputs that are joined into one array, since each array costs microseconds."""
        bundles = collections.defaultdict(list)
        for index, (size, dtype, device) in enumerate(self.outputs):
            bundles[index if size >= _LARGE else (dtype, device)].append(index)
        return list(bundles.values())

    @functools.cached_property
    def _compiled(self) -> Any:
        def run(*inputs: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            *outputs, scalars = self.graph({}, inputs)
            return scalars, [jnp.concatenate([outputs[i] for i in x]) for x in self.bundles]

        place = jax.sharding.SingleDeviceSharding(jax_device(self.device))
        with jax.enable_x64(), jax.default_matmul_precision(self.precision):
            dtypes = (jnp.dtype(str(x.dtype).removeprefix("torch.")) for x in self.inputs)
            shapes = map(jax.ShapeDtypeStruct, ((x.size,) for x in self.inputs), dtypes)
            return jax.jit(run, in_shardings=place, out_shardings=place).lower(*shapes).compile()

    def __call__(self, arrays: Sequence[jax.Array]) -> tuple[list[float], list[Tensor]]:
        """Run it to the end, and return the scalars and the bundles."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        with jax.enable_x64():
            scalars, bundles = self._compiled(*arrays)
        return scalars.tolist(), [*map(torch.from_dlpack, bundles)]


def jax_device(device: torch.device) -> Any:
    platform = "gpu" if device.type == "cuda" else device.type
    try:
        found = jax.local_devices(backend=platform)
    except RuntimeError as error:
        raise ValueError(
            f"the function's tensors are on {device}, which JAX cannot use here. Install JAX's "
            "build for that device, or move them to the CPU."
        ) from error
    return next(x for x in found if platform == "cpu" or x.local_hardware_id == device.index)


def can_share(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device == device and tensor.data_ptr() % ALIGNMENT == 0


def shared(tensor: Tensor) -> jax.Array:
    """An array over the tensor's own memory, so that it follows every write to the tensor."""
    with jax.enable_x64():
        return jax.dlpack.from_dlpack(tensor, copy=False)
