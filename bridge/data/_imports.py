"""Tensors become JAX arrays.

JAX reads its inputs later, on another thread, and `copy=True` in `from_dlpack` does not stop it
from aliasing them. So memory that torch may still write is either copied here, before JAX sees it,
or lent to JAX only for a call that blocks.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec

from bridge.data import _devices
from bridge.data._devices import Placement, Route
from bridge.data._memory import ALIGNMENT, as_numpy, jax_has, native, private_copy
from jrl._common.dtypes import narrow

Named: TypeAlias = Sequence[tuple[str, Any]]

_NARROWER = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def import_all(leaves: Named, device: Placement, copy: bool, copied: dict[str, str]) -> list[Any]:
    """Move named tensors and arrays to `device` in one transfer.

    `copied` receives the reason for each leaf that did not share its memory though `copy` is off.
    """
    platform = _devices.platform_devices(device)
    on_cpu = platform[0].platform == "cpu"
    staged = borrow(leaves, platform)
    must_wait = not on_cpu
    for i, ((name, leaf), view) in enumerate(zip(leaves, staged, strict=True)):
        if isinstance(leaf, jax.Array):
            continue
        if not copy:
            obstacle = _obstacle(leaf, view, device, on_cpu)
            if obstacle is None:
                continue
            copied.setdefault(name, obstacle)
        if not isinstance(view, np.ndarray):
            staged[i], must_wait = jnp.copy(view), True
        elif on_cpu and (view is leaf or not view.flags.owndata):
            staged[i] = private_copy(view)
    arrays = _put(staged, device, leaves)
    # On an accelerator the transfer is the copy, and torch's memory is read until it is complete.
    return jax.block_until_ready(arrays) if must_wait and (copy or copied) else arrays


def borrow(leaves: Named, platform: Sequence[Any]) -> list[Any]:
    """Views that JAX takes as arguments: NumPy arrays for the host, JAX arrays for a GPU.

    They have JAX's dtypes, checked. The tensors must not change until JAX has finished with them.
    """
    views, in_flight = [], set()
    for name, leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            if leaf.layout is not torch.strided or leaf.is_meta:
                raise TypeError(
                    f"'{name}' is a sparse or meta tensor, and JAX arrays hold dense values. "
                    "Call to_dense() on it, or drop it."
                )
            way = _devices.route(leaf.device, platform)
            if way is Route.DLPACK:
                leaf = _through_dlpack(leaf.detach().resolve_conj().resolve_neg(), name)
            elif way is Route.HOST_NON_BLOCKING:
                in_flight.add(leaf.device)
                leaf = leaf.detach().to("cpu", non_blocking=True)
            elif not leaf.is_cpu:
                leaf = leaf.detach().cpu()
        views.append(leaf)
    _devices.wait(in_flight)
    return [_host_view(view, leaves[i][0]) for i, view in enumerate(views)]


def for_jax(array: np.ndarray, name: str) -> np.ndarray:
    """Give a NumPy array a dtype that JAX holds, checked. It is returned as is if it has one."""
    if not jax_has(array.dtype):
        raise TypeError(f"'{name}' has dtype {array.dtype}, which JAX lacks")
    return narrow(native(array), name)


def _host_view(leaf: Any, name: str) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf if isinstance(leaf, jax.Array) else for_jax(np.asarray(leaf), name)
    try:
        view = as_numpy(leaf)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"'{name}' ({leaf.dtype}) cannot cross to JAX: {error}") from error
    return narrow(view, name) if leaf.dtype in _NARROWER else view


def _through_dlpack(tensor: torch.Tensor, name: str) -> jax.Array:
    """View a GPU tensor. JAX would wrap 64-bit values, and reject or recompile for odd strides."""
    if tensor.dtype in _NARROWER and not jax.enable_x64.value:
        wide, tensor = tensor, tensor.to(_NARROWER[tensor.dtype])
        is_integer = not (wide.is_floating_point() or wide.is_complex())
        lost = tensor.to(wide.dtype) != wide if is_integer else tensor.isinf() & wide.isfinite()
        if lost.any():
            _host_view(wide.cpu(), name)  # Raises.
    if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(tensor):  # torch exports only from the thread's current GPU.
        return jax.dlpack.from_dlpack(tensor)


def _obstacle(leaf: Any, view: Any, device: Placement, on_cpu: bool) -> str | None:
    """Why JAX cannot share this leaf's memory, or None if it can."""
    if view.size == 0:
        return None
    if isinstance(leaf, torch.Tensor):
        if leaf.is_conj() or leaf.is_neg():
            return "a lazy conjugate or negation"
        address, contiguous, host = leaf.data_ptr(), leaf.is_contiguous(), leaf.is_cpu
    elif not leaf.dtype.isnative:
        return "in the other byte order"
    else:
        address, contiguous, host = view.ctypes.data, leaf.flags.c_contiguous, True
    if view.dtype.itemsize != leaf.dtype.itemsize:
        return f"narrowed to {view.dtype}"
    targets = device.device_set if isinstance(device, jax.sharding.Sharding) else {device}
    if isinstance(view, np.ndarray):
        stays = host and on_cpu and len(targets) == 1
    else:
        stays = device is None or targets == view.devices()
    if not stays:
        return "on another device"
    if not contiguous:
        return "not contiguous"
    return f"not aligned to {ALIGNMENT} bytes" if address % ALIGNMENT else None


def _put(staged: list[Any], device: Placement, leaves: Named) -> list[Any]:
    if not isinstance(device, NamedSharding):
        return jax.device_put(staged, device, may_alias=True)
    whole = device.update(spec=PartitionSpec())
    shardings = [device if array.ndim else whole for array in staged]
    for (name, _), array, sharding in zip(leaves, staged, shardings, strict=True):
        try:
            sharding.check_compatible_aval(array.shape)
            sharding.shard_shape(array.shape)
        except ValueError as error:
            raise ValueError(
                f"'{name}' has shape {array.shape}, which {device.spec} cannot split evenly over "
                f"the mesh {dict(device.mesh.shape)}. If it is a short last batch, use drop_last."
            ) from error
    return jax.device_put(staged, shardings, may_alias=True)
