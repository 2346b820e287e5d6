"""Messages about bad files, which name the file and the cause."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path


class DatasetError(ValueError):
    """The data cannot be read as a dataset. The message names the file and the cause."""


@contextlib.contextmanager
def blame(source: Path | str, *others: type[Exception]) -> Iterator[None]:
    """Turn a `ValueError`, or one of `others`, into a `DatasetError` that names `source`.

    The innermost source is the one named.
    """
    faults: tuple[type[Exception], ...] = (ValueError, *others)
    try:
        yield
    except DatasetError:
        raise
    except faults as error:
        raise DatasetError(f"{source}: {error}") from error


@contextlib.contextmanager
def hint(advice: str) -> Iterator[None]:
    """Add a way out to the message of a `ValueError` that is not about a damaged file."""
    try:
        yield
    except DatasetError:
        raise
    except ValueError as error:
        raise ValueError(f"{str(error).rstrip('.')}. {advice}") from None


def warn(message: str) -> None:
    """Tell of something harmless that is left out, at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jrl.datasets."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
