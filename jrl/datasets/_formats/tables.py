"""Tables of one's own: CSV, Parquet and Arrow."""

from contextlib import ExitStack
from pathlib import Path

from jrl.datasets._columns import roles
from jrl.datasets._io.arrow import ArrowTable
from jrl.datasets._io.csv import CsvTable
from jrl.datasets._io.files import head, starts_with
from jrl.datasets._options import Options


def detect_arrow(path: Path, options: Options) -> bool:
    return starts_with(path, b"PAR1", b"ARROW1")


def read_arrow(path: Path, options: Options, stack: ExitStack) -> ArrowTable:
    return ArrowTable([path])


def detect_csv(path: Path, options: Options) -> bool:
    """Text has no signature, so it is known by its name, or by the user's naming its columns."""
    is_named = path.suffix.lower() in (".csv", ".tsv", ".txt")
    return path.is_file() and (is_named or (bool(options.columns) and b"\0" not in head(path)))


def read_csv(path: Path, options: Options, stack: ExitStack) -> CsvTable:
    return CsvTable(path, lambda names: roles.count_known(names, options.columns))
