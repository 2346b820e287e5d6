"""`Columns`: all that the reader of a format with named arrays has to provide."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from jrl.batch import Shape


class Columns(abc.ABC):
    """Arrays by name. A slash in a name nests it.

    Attributes:
        roles: What the format takes its columns for, in the form of `columns=`.
        lengths: The rows of each episode, if the format records them.
        lengths_from: Where it records them, for the dataset's description.
        is_table: Whether it is a table of someone's own, with no convention behind it.
        short_rows: Whether each row has fewer cells than the header, in a text table.
        final_rows: Whether each row holds only a final observation, if the format says so.
    """

    roles: Mapping[str, Any] = {}
    lengths: np.ndarray | None = None
    lengths_from = ""
    is_table = False
    short_rows: np.ndarray | None = None
    final_rows: np.ndarray | None = None

    @abc.abstractmethod
    def names(self) -> list[str]: ...

    @abc.abstractmethod
    def read(self, name: str) -> Any:
        """A column's numbers: an array, or for images `OnDisk`."""

    def shape(self, name: str) -> Shape | None:
        """A column's shape, or None if it is no array. A size that only reading tells is -1."""
        try:
            return np.shape(self.read(name))
        except ValueError:
            return None

    def labels(self, name: str) -> np.ndarray:
        """A column that may hold text."""
        return np.asarray(self.read(name))

    def place(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"row {row:,}"


class InMemory(Columns):
    """A nested dict as `Columns`."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data: dict[str, Any] = {}
        for key, value in data.items():
            if _is_group(value):
                self.data |= {f"{key}/{name}": x for name, x in InMemory(value).data.items()}
            elif isinstance(key, str):
                self.data[key] = value

    def names(self) -> list[str]:
        return list(self.data)

    def read(self, name: str) -> Any:
        return self.data[name]


def _is_group(value: Any) -> bool:
    """Whether this is a dict whose keys survive being joined by slashes."""
    return isinstance(value, Mapping) and all(isinstance(x, str) and "/" not in x for x in value)
