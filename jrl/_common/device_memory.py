"""How much room a device has."""

from typing import Any

import jax

from jrl._common import files as _files


def free_bytes(device: Any = None) -> int | None:
    """The free memory of one device, by default the default one, or None if it does not say.

    For a CPU device that is the free RAM, which all of a host's CPU devices share.
    """
    device = default_device() if device is None else device
    if device.platform == "cpu":
        return _files.free_memory()
    try:
        stats = device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:  # Another process's device, or one only to compile for.
        return None
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def default_device() -> Any:
    """Where this thread's new arrays go."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined, unused-ignore]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def require_room(count: int, what: str, advice: str, devices: Any = None) -> None:
    """Raise `MemoryError` unless each of `devices`, or the default one, has `count` bytes free."""
    devices = [default_device()] if devices is None else devices
    if in_ram := sum(device.platform == "cpu" for device in devices):
        _files.require_memory(count * in_ram, what, advice)
    for device in devices:
        if (free := free_bytes(device)) is not None and count > free:
            raise MemoryError(
                f"{what} needs {_files.format_bytes(count)} on {device}, "
                f"but only {_files.format_bytes(free)} is free. {advice}"
            )
