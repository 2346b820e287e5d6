"""Text tables, as programs and spreadsheets save them."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jrl.batch import Shape
from jrl.datasets._io.files import reserve
from jrl.datasets._io.source import Columns

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100
_CELLS_AT_ONCE = 2**14
_TEXT = np.dtypes.StringDType()
_WORDS = {
    **dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), "nan"),
    **dict.fromkeys(("true", "yes"), "1"),
    **dict.fromkeys(("false", "no"), "0"),
}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}([,.'\s]\d{3})+([,.]\d+)?")
_DECIMAL = re.compile(r"[-+]?\d+([,.])\d+")


class CsvTable(Columns):
    """The rows below the line that names the most wanted columns. Empty cells are NaN.

    Args:
        wanted: How many of a line's cells are names of columns that have a role.
    """

    is_table = True

    def __init__(self, path: Path, wanted: Callable[[list[str]], int]) -> None:
        # Bytes that are not UTF-8 can only be in text, which stays distinct under its escapes.
        with path.open(encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            top = list(itertools.islice(file, _HEADER_WITHIN))
            skipped, self._separator, self._header = _header(top, wanted)
            width, most = len(self._header), _most_rows(file, len(self._header))
            self._cells, self._lines = np.empty((most, width), _TEXT), np.empty(most, int)
            short, size = np.empty(most, bool), 0
            rows = self._rows(itertools.islice(file, skipped, None), skipped)
            while batch := list(itertools.islice(rows, 1 + _CELLS_AT_ONCE // width)):
                place, size = slice(size, size + len(batch)), size + len(batch)
                self._lines[place], short[place], self._cells[place] = zip(*batch, strict=True)
        if not size:
            raise ValueError("it has a header, but no rows")
        self._cells, self.short_rows = self._cells[:size], short[:size]

    def names(self) -> list[str]:
        return [name for name in self._header if name]

    def shape(self, name: str) -> Shape:
        is_vector = np.strings.startswith(self._cells[:, self._header.index(name)], "[").any()
        return (len(self._cells), -1) if is_vector else (len(self._cells),)

    def labels(self, name: str) -> np.ndarray:
        if (count := self._header.count(name)) > 1:
            raise ValueError(f"{count} columns are called '{name}'")
        return np.strings.strip(self._cells[:, self._header.index(name)])

    def place(self, row: int) -> str:
        return f"line {self._lines[row]:,}"

    def read(self, name: str) -> np.ndarray:
        cells = self.labels(name)
        if np.strings.startswith(cells, "[").any():
            return self._vectors(name, cells)
        try:
            column = np.strings.replace(cells, ",", ".").astype(float)
        except ValueError:
            column = np.fromiter((self._number(name, *cell) for cell in enumerate(cells)), float)
        self._check_marks(name, cells)
        return column

    def _rows(self, lines: Iterator[str], skipped: int) -> Iterator[tuple[int, bool, list[str]]]:
        """Each row's first line, whether it is short, and its cells."""
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        width, line = len(self._header), skipped + 1
        try:
            for row in reader:
                if skipped + reader.line_num > line and any(map(self._holds_rows, row)):
                    raise csv.Error(f"a cell runs on to line {skipped + reader.line_num:,}")
                if "".join(row[width:]).strip():
                    raise ValueError(f"line {line:,}: it has {len(row)} cells, the header {width}")
                if "".join(row).strip():
                    yield line, len(row) < width, row[:width] + [""] * (width - len(row))
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line:,} has a stray or unclosed quote: {error}") from error

    def _holds_rows(self, cell: str) -> bool:
        """Whether a cell has swallowed a row, as the text between two stray quotes does."""
        is_vector = re.fullmatch(r"\[[^][]*\]", cell)
        is_wide = cell.count(self._separator) >= len(self._header) - 1
        return is_wide and not is_vector and ("\n" in cell or "\r" in cell)

    def _check_marks(self, name: str, cells: np.ndarray) -> None:
        """Refuse a column in which a point or a comma may group thousands."""
        marked = {x: rows for x in ".," if (rows := np.strings.find(cells, x) >= 0).any()}
        found = ", but ".join(self._cell(name, int(rows.argmax())) for rows in marked.values())
        if len(marked) > 1:
            raise ValueError(f"{found}. Save the numbers with one decimal mark, and no grouping.")
        for mark, rows in marked.items():
            if all(map(_THOUSANDS.fullmatch, cells[rows])) and mark != self._decimal_mark:
                raise ValueError(
                    f"{found}, where '{mark}' may mark decimals or thousands. Save the numbers "
                    "with decimal points and without grouping, and with commas between the cells."
                )

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        """The one that the first rows show. Semicolons between cells hint at decimal commas."""
        cells = (cell.strip() for row in self._cells[:_CELLS_AT_ONCE] for cell in row.tolist())
        matches = (_DECIMAL.fullmatch(x) for x in cells if not _THOUSANDS.fullmatch(x))
        shown = {match[1] for match in matches if match}
        if self._separator == ";":
            return next((mark for mark in ",." if mark in shown), None)
        return "," if shown == {","} else "."

    def _number(self, name: str, row: int, text: str) -> float:
        try:
            return float(_WORDS.get(text.lower(), text).replace(",", ".").replace("−", "-"))
        except ValueError:
            advice = ". Save it without grouping." if _GROUPED.fullmatch(text) else ""
            raise ValueError(f"{self._cell(name, row)}, which is no number{advice}") from None

    def _vectors(self, name: str, cells: np.ndarray) -> np.ndarray:
        """Cells such as `[0.5, 1]` and `[0.5 1. ]`, as pandas writes lists and arrays."""

        def entries(cell: str) -> list[str]:
            if re.search(r"\d,\d", cell) and ", " in cell:
                return [cell]  # Its commas both mark decimals and part entries: it is no number.
            parts = cell.strip("[]").split("," if "," in cell else None)
            return [] if _WORDS.get(cell.lower()) == "nan" else [part.strip() for part in parts]

        width = len(entries(cells[np.strings.startswith(cells, "[").argmax()]))
        reserve(32 * len(cells) * width, f"The column '{name}'")
        column = np.full((len(cells), width), np.nan)
        for row, cell in enumerate(cells):
            numbers = [self._number(name, row, entry) for entry in entries(cell)]
            if len(numbers) not in (0, width):
                raise ValueError(f"{self._cell(name, row)}, where others have {width} entries")
            column[row] = numbers or np.nan
        return column

    def _cell(self, name: str, row: int) -> str:
        text = self._cells[row, self._header.index(name)].strip()
        return f"'{name}' holds {text[:60]!r} in {self.place(row)}"


def _most_rows(file: TextIO, width: int) -> int:
    """Count the lines, check that their cells and the numbers made of them fit, and rewind."""
    file.seek(0)
    lines = characters = 0
    for line in file:
        lines, characters = lines + 1, characters + len(line)
    file.seek(0)
    reserve(lines * (48 * width + 128) + 4 * characters, "This table", "Save it as Parquet.")
    return lines


def _header(lines: list[str], wanted: Callable[[list[str]], int]) -> tuple[int, str, list[str]]:
    """The line that names the most wanted columns: its number, its separator and its names."""
    if any("\0" in line for line in lines):
        raise ValueError("it holds NUL bytes, as UTF-16 does. Save it as CSV in UTF-8.")

    def cells(number: int, separator: str) -> list[str]:
        line = lines[number].lstrip("#% ")  # `np.savetxt` writes the header as a comment.
        try:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise ValueError(f"line {number + 1}: {error}") from error
        return [cell.strip() for cell in row]

    def score(choice: Any) -> tuple[int, int]:
        names = list(filter(None, cells(*choice)))
        return wanted(names), len(names)

    choices = list(itertools.product(range(len(lines)), _SEPARATORS))
    if not choices or not score(best := max(choices, key=score))[1]:
        raise ValueError("it has no header")
    (number, separator), names = best, cells(*best)
    while not names[-1]:
        names.pop()
    for above in range(number):
        numbers = [x for x in cells(above, separator) if re.fullmatch(r"[-+]?\d[\d.,eE+-]*", x)]
        if 2 * len(numbers) > len(names):
            raise ValueError(f"line {above + 1} holds data, above the header in line {number + 1}")
    return number + 1, separator, names
