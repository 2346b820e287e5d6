"""Parquet and Arrow tables, in one file or in several that follow each other."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jrl._common.extras import require
from jrl.batch import Shape
from jrl.datasets._errors import blame
from jrl.datasets._io.files import head, reserve
from jrl.datasets._io.on_disk import OnDisk, by_piece
from jrl.datasets._io.source import Columns

_IMAGES_AT_ONCE = 64


class ArrowTable(Columns):
    """Lists become axes, and nulls NaN. Images in Hugging Face's form stay on disk."""

    is_table = True

    def __init__(self, paths: Sequence[Path]) -> None:
        self._arrow, self._paths = require("pyarrow", "datasets"), list(paths)
        self._schema = read_table(self._paths[0], []).schema

    def names(self) -> list[str]:
        return list(self._schema.names)

    def shape(self, name: str) -> Shape | None:
        kind = self._schema.types[self.names().index(name)]
        is_nested = self._arrow.types.is_nested(getattr(kind, "storage_type", kind))
        return (self._size, -1) if is_nested else (self._size,)

    @functools.cached_property
    def _size(self) -> int:
        flat = (x.name for x in self._schema if not self._arrow.types.is_nested(x.type))
        return len(self._column(next(flat, self._schema.names[0])))

    def labels(self, name: str) -> np.ndarray:
        with blame(f"{self._paths[0]}: '{name}' holds no ids", self._arrow.ArrowException):
            labels = self._column(name).cast(self._arrow.string()).fill_null("")
        return labels.to_numpy(zero_copy_only=False)

    def read(self, name: str) -> Any:
        kind, types = self._schema.types[self.names().index(name)], self._arrow.types
        if types.is_struct(kind) and "bytes" in kind.names:
            return self._images(name)
        values = self._column(name)
        values = getattr(values, "storage", values)  # That of an extension type.
        present = values.is_valid().to_numpy(zero_copy_only=False)
        values, shape = values.drop_null(), list[int]()
        while hasattr(values, "value_lengths"):
            lengths = np.unique(values.value_lengths().fill_null(0))
            if len(lengths) != 1:
                raise ValueError(
                    f"'{name}' holds lists of different lengths, {lengths[:5].tolist()}"
                )
            values, shape = values.flatten(), [*shape, int(lengths[0])]
        array = values.to_numpy(zero_copy_only=False)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"'{name}' is not an array of numbers: its type is {kind}")
        array = array.reshape(np.count_nonzero(present), *getattr(kind, "shape", shape))
        if present.all():
            return array
        whole = np.full((len(present), *array.shape[1:]), np.nan)
        whole[present] = array
        return whole

    def _column(self, name: str) -> Any:
        if (count := self._schema.names.count(name)) > 1:
            raise ValueError(f"{count} columns are called '{name}'")
        tables = [read_table(path, [name]) for path in self._paths]
        with blame(self._paths[0].parent, self._arrow.ArrowException):
            reserve(4 * sum(table.nbytes for table in tables), f"The column '{name}'")
            return self._arrow.concat_tables(tables).column(0).combine_chunks()

    def _images(self, name: str) -> OnDisk:
        groups = []
        for path in self._paths:
            with blame(path, OSError, self._arrow.ArrowException), _open_parquet(path) as file:
                count = file.metadata.num_row_groups
                groups += [(path, i, file.metadata.row_group(i).num_rows) for i in range(count)]
        read = functools.partial(_read_images, groups, name)
        first, size = read(np.zeros(1, int)), sum(rows for *_, rows in groups)
        return OnDisk(read, (size, *first.shape[1:]), first.dtype, self._paths[0].parent, name)


def read_table(path: Path, names: list[str] | None = None) -> Any:
    """These columns of a file, or all. With `[]`, only its schema is of use."""
    arrow, start = require("pyarrow", "datasets"), head(path)
    faults = OSError, KeyError, arrow.ArrowException
    with blame(f"{path}: the file is cut off or damaged", *faults):
        if start.startswith(b"PAR1"):
            with _open_parquet(path) as file:
                if names == []:
                    return file.schema_arrow.empty_table()
                reserve(32 * _count_values(file.metadata, names), f"Reading {path}")
                table = file.read(names, use_threads=False)
        else:
            table = arrow.ipc.open_file(arrow.memory_map(str(path))).read_all()
        table = table.select(names) if names else table
        table.validate(full=True)
    return table


def _count_values(metadata: Any, names: list[str] | None) -> int:
    """The entries of these columns of a Parquet file, those inside lists included."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(metadata.num_columns))
    starts = tuple(f"{name}." for name in names) if names else ""
    return sum(x.num_values for x in chunks if f"{x.path_in_schema}.".startswith(starts))


def _open_parquet(path: Path) -> Any:
    parquet = require("pyarrow.parquet", "datasets")
    return parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def _read_images(groups: list[tuple[Path, int, int]], name: str, rows: np.ndarray) -> np.ndarray:
    """Parquet has no random access, so each row group is streamed up to its last wanted row."""
    pillow, images = require("PIL.Image", "datasets"), []
    for piece, own in by_piece(rows, np.array([count for *_, count in groups])):
        path, group, _ = groups[piece]
        with blame(path, OSError), _open_parquet(path) as file:
            start = 0
            for batch in file.iter_batches(_IMAGES_AT_ONCE, [group], [name], use_threads=False):
                encoded = batch.column(0).field("bytes")
                for row in own[(own >= start) & (own < start + len(batch))].tolist():
                    if (data := encoded[row - start].as_py()) is None:
                        raise ValueError(f"'{name}' has no image inside the file")
                    image = pillow.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF"))
                    image = image.convert("RGB") if image.mode == "P" else image  # A palette.
                    images.append(np.atleast_3d(np.asarray(image)))
                if (start := start + len(batch)) > own[-1]:
                    break
    return np.stack(images)
