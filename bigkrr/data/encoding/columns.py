"""The encoding of a table: named columns of numbers, dates and text become a matrix of features."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.encoding import Encoding, Target
from bigkrr.data.encoding.matrices import as_lazy_matrix
from bigkrr.data.tables.cells import ColumnReader, Kind, quoted
from bigkrr.data.tables.frames import ArrayTable, FrameTable, is_dask_frame, is_frame
from bigkrr.data.tables.levels import Levels
from bigkrr.data.tables.spelling import Spelling
from bigkrr.data.tables.table import Batch, Table
from bigkrr.errors import InputError
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import BLOCK_BYTES, Rows


@dataclass(frozen=True)
class Column:
    """A number or a date is one feature, (value − offset) / scale. Text is one feature for each level."""

    name: str
    kind: Kind = "number"
    mean: float | None = None  # Stands in for an empty cell; without it, an empty cell is an error.
    offset: float = 0.0
    scale: float = 1.0
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()  # Of the training rows at each level: the mean of the one-hot features.
    spelling: Spelling = Spelling()  # noqa: RUF009 (it is frozen)

    @property
    def width(self) -> int:
        return len(self.levels) if self.kind == "text" else 1


@dataclass(frozen=True)
class TableEncoding(Encoding):
    """Rows pass through two steps: cells to *values*, one for each column, and values to features."""

    columns: tuple[Column, ...]
    target: Target
    offered: tuple[str, ...] = ()  # The columns at fit, with those that were then left out.
    notes: tuple[str, ...] = ()

    @classmethod
    def plain(cls, names: Sequence[str], target: Target) -> "TableEncoding":
        """Takes these columns as the numbers that they are."""
        return cls(tuple(map(Column, names)), target)

    @cached_property
    def n_features(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def block_rows(self) -> int:
        return max(2 * BLOCK_BYTES // (8 * self.n_features), 1)

    def apply(self, Z: Any) -> Any:
        nothing = np.empty((0, self.n_features))
        if is_dask_frame(Z):
            ValueReader(self, FrameTable(Z))  # Names a missing column now, not when the result is computed.
            return _map_partitions(self.apply, Z, nothing)
        if (lazy := as_lazy_matrix(Z)) is not None:
            self._names_by_position(lazy.shape, "X")
            return lazy.map_blocks(self.apply, chunks=(lazy.chunks[0], (self.n_features,)), meta=nothing)
        table = FrameTable(Z) if is_frame(Z) else self.as_table(as_rows(Z))
        reader = ValueReader(self, table)
        blocks = [self.features(reader.read(batch)) for batch in table.batches(reader.names)]
        reader.warn_of_unseen_levels()
        return blocks[0] if len(blocks) == 1 else np.concatenate([nothing, *blocks])

    def as_table(self, rows: Rows) -> Table:
        """A matrix has no names, so its columns are taken in the order of the fit."""
        return ArrayTable(rows, self._names_by_position(rows.shape, rows.name))

    def features(self, values: Matrix) -> Matrix:
        """From (n, columns) values, with NaN for empty cells and codes for text, to (n, n_features)."""
        offset, scale, mean, places = self._layout
        is_missing = np.isnan(values)
        numbers = np.subtract(values, offset, order="C")
        numbers /= scale
        if is_missing.any():
            np.copyto(numbers, (mean - offset) / scale, where=is_missing)
        if all(column.kind != "text" for column in self.columns):
            return numbers
        X = np.zeros((len(values), self.n_features))
        X[:, places] = numbers
        for index, (column, start) in enumerate(zip(self.columns, places, strict=True)):
            if column.kind == "text":
                one_hot = X[:, start : start + column.width]
                one_hot[:] = values[:, index, None] == np.arange(column.width)
                one_hot[is_missing[:, index]] = column.shares
        return X

    def to_json(self) -> dict[str, Any]:
        return {"kind": "table", **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TableEncoding":
        def column(levels: list[str], shares: list[float], spelling: dict[str, Any], **rest: Any) -> Column:
            return Column(**rest, levels=tuple(levels), shares=tuple(shares), spelling=Spelling(**spelling))

        columns = tuple(column(**one) for one in stored["columns"])
        return cls(
            columns, Target.from_json(stored["target"]), tuple(stored["offered"]), tuple(stored["notes"])
        )

    @cached_property
    def _layout(self) -> tuple[Vector, Vector, Vector, Vector]:
        """Each column's offset, scale and mean, and the place of its first feature."""
        offset, scale, mean = np.array(
            [(c.offset, c.scale, c.mean) for c in self.columns], np.float64
        ).T.copy()
        return offset, scale, mean, np.cumsum([0, *(column.width for column in self.columns[:-1])])

    def _names_by_position(self, shape: tuple[int, ...], name: str) -> Sequence[str]:
        for names in (self.offered, [column.name for column in self.columns]):
            if tuple(shape[1:]) == (len(names),):
                return names
        if len(shape) == 2 and all(re.fullmatch(r"column\d+", name) for name in self.offered):
            return [f"column{index}" for index in range(shape[1])]  # Laid out as at fit, with the target.
        raise InputError(
            f"{name} has shape {shape}, but the model takes {len(self.columns)} columns: "
            f"{', '.join(column.name for column in self.columns[:30])}. Give a table that names them."
        )


class ValueReader:
    """Reads a fitted encoding's columns from a table, by name."""

    def __init__(self, encoding: TableEncoding, table: Table) -> None:
        self._columns = encoding.columns
        self._readers = [
            ColumnReader(table, table.columns.find(c.name), c.kind, Levels(c.levels), c.spelling)
            for c in encoding.columns
        ]
        self.names = [reader.name for reader in self._readers]

    def read(self, batch: Batch) -> Matrix:
        values = np.empty((batch.n_rows, len(self._readers)), order="F")
        for index, (column, reader) in enumerate(zip(self._columns, self._readers, strict=True)):
            values[:, index] = reader.read(batch)
            if column.mean is None and column.kind != "text":
                reader.require_filled(
                    values[:, index], batch, "Fill it in: this model has no mean to put there."
                )
        return values

    def warn_of_unseen_levels(self) -> None:
        for reader in self._readers:
            if reader.levels.n_unseen:
                warnings.warn(
                    f'Column "{reader.name}" has {reader.levels.n_unseen:,} cell(s) with a level that was '
                    f"not seen at fit, such as {quoted(reader.levels.unseen_example)}. "
                    "They are encoded as zeros.",
                    stacklevel=2,
                )


def _map_partitions(encode: Any, frame: Any, nothing: Matrix) -> Any:
    import dask
    import dask.array

    shape = (np.nan, nothing.shape[1])
    parts = (dask.delayed(encode, name="encode")(part) for part in frame.to_delayed())
    return dask.array.concatenate([dask.array.from_delayed(part, shape, meta=nothing) for part in parts])
