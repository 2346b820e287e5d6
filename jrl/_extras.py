"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of the project's extras provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there, but something that it needs is not.
        raise ModuleNotFoundError(
            f"this needs '{module}', which comes with jrl's '{extra}' extra. "
            f'In your clone of jrl, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
