"""JAX arrays become tensors."""

from typing import Any

import jax
import numpy as np
import torch

from bridge.data import _devices
from bridge.data._devices import Route
from bridge.data._memory import SMALL, as_tensor, native, private_copy, torch_has


class Exporter:
    """Converts one tree's arrays. The tensors may be read once `finish` has returned.

    Attributes:
        copied: The reason for each leaf that did not share its memory though `copy` is off.
    """

    def __init__(self, copy: bool) -> None:
        self.copied: dict[str, str] = {}
        self._copy = copy
        # What torch's streams are still reading, and JAX must not reuse yet.
        self._in_flight: dict[torch.device, list[torch.Tensor]] = {}

    def tensor(
        self, array: Any, name: str, device: torch.device | None, dtype: torch.dtype | None
    ) -> torch.Tensor:
        """Export `array` to `device`, by default the one it is on, and restore `dtype`."""
        source, shared = self._source(array, name, device)
        tensor = source
        if dtype not in (None, source.dtype) and _kind(dtype) == _kind(source.dtype):
            tensor = _cast(source, dtype, name)
            if tensor.numel():
                self.copied.setdefault(name, f"cast to {dtype}")
        if device is not None and device != tensor.device:
            overlap = _devices.route(device, ()) is Route.HOST_NON_BLOCKING
            tensor = tensor.to(device, non_blocking=overlap)
            if overlap:
                self._in_flight.setdefault(tensor.device, []).append(source)
            if tensor.device != source.device:
                self.copied.setdefault(name, "on another device")
        if shared and self._copy and tensor is source:
            tensor = source.clone(memory_format=torch.contiguous_format)
        if source.is_cuda and tensor is not source:
            self._in_flight.setdefault(source.device, []).append(source)
        return tensor

    def finish(self) -> None:
        _devices.wait(self._in_flight)
        self._in_flight.clear()

    def _source(
        self, array: Any, name: str, device: torch.device | None
    ) -> tuple[torch.Tensor, bool]:
        """The array as a tensor, and whether the two share memory."""
        if isinstance(array, torch.Tensor):
            return array, True
        if not isinstance(array.dtype, np.dtype):  # A typed PRNG key.
            array = jax.random.key_data(array)
        if not torch_has(array.dtype):
            raise TypeError(f"'{name}' has dtype {array.dtype}, which torch lacks")
        if isinstance(array, jax.Array):
            homes = array.devices()
            if len(homes) == 1 and next(iter(homes)).platform == "cpu":
                if self._copy:  # NumPy's way is the cheaper one. Both block until it is ready.
                    return _tensor_copy(np.asarray(array)), False
                return torch.from_dlpack(array.__dlpack__()), True
            if (gpu := _devices.same_gpu(homes)) and (device is None or device.type == "cuda"):
                # torch's stream waits for JAX's. A default stream's number means the current GPU's.
                with torch.cuda.device(gpu):
                    return torch.from_dlpack(array), True
            self.copied.setdefault(name, "on another device")
        elif not array.dtype.isnative:
            array = native(array)
            self.copied.setdefault(name, "in the other byte order")
        elif isinstance(array, np.ndarray):
            if not self._copy and array.flags.writeable and min(array.strides, default=0) >= 0:
                return as_tensor(array), True
            self.copied.setdefault(name, "read-only or reversed")
        return _tensor_copy(np.asarray(array)), False


def _tensor_copy(array: np.ndarray) -> torch.Tensor:
    """An aligned copy. At small sizes, torch's allocator is the quickest way to one."""
    tensor = as_tensor(private_copy(array))
    return tensor.clone() if array.nbytes < SMALL else tensor


def _kind(dtype: Any) -> tuple[bool, bool, bool]:
    return dtype.is_floating_point, dtype.is_complex, dtype is torch.bool


def _cast(tensor: torch.Tensor, dtype: Any, name: str) -> torch.Tensor:
    """Change to a dtype of the same kind. Floats may round; no other value may change."""
    cast = tensor.to(dtype)
    if dtype.itemsize > tensor.dtype.itemsize and dtype.is_signed >= tensor.dtype.is_signed:
        return cast
    back = cast.to(tensor.dtype)
    if dtype.is_floating_point or dtype.is_complex:
        lost = tensor.isfinite() & ~back.isfinite()
    else:
        lost = (back != tensor) | ((cast.float() < 0) != (tensor.float() < 0))
    if lost.any():
        raise ValueError(
            f"'{name}' holds {tensor.cpu()[lost.cpu()][0].item()}, which does not fit {dtype}, "
            "its dtype in `like`."
        )
    return cast
