"""The values of new rows' cells, for an encoding that is already fitted.

Plain Python and NumPy cells are read without Arrow or pandas, whose import outlasts a prediction. Whatever is in any
doubt is left to the Arrow readers, which also word all errors.
"""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import partial
from math import isfinite, nan
from typing import TYPE_CHECKING, Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding.drift import DriftCheck, require_degrees
from bigkrr.data.encoding.encoding import Column
from bigkrr.data.tables.spelling import NO_NUMBER, UNSEEN, Kind, Levels, Spelling, codes_in, emptied

if TYPE_CHECKING:
    from bigkrr.data.tables.table import Batch, Table

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}([eE].*)?")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?", re.ASCII)
REALS = (float, int, np.floating, np.integer, np.bool_)
EPOCH, UTC_EPOCH, SECOND = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC), timedelta(seconds=1)


class ValueReader:
    """Reads a fitted encoding's columns from a table, by name. `drift` counts what is amiss in them."""

    def __init__(self, columns: Sequence[Column], table: "Table", drift: DriftCheck) -> None:
        from bigkrr.data.tables.column_reader import ColumnReader

        self._columns, self._drift = columns, drift
        self._readers = [
            ColumnReader(
                table,
                table.columns.find(c.name),
                c.kind,
                Levels(c.levels, table.options.na_values),
                c.spelling,
            )
            for c in columns
        ]
        self.names = [reader.name for reader in self._readers]

    @property
    def spellings(self) -> list[Spelling]:
        """What the cells have settled so far."""
        return [reader.spelling for reader in self._readers]

    def read(self, batch: "Batch") -> Matrix:
        """The (rows, columns) values of a batch, which `TableEncoding.features` takes."""
        values = np.empty((batch.n_rows, len(self._readers)), order="F")
        for index, (column, reader) in enumerate(zip(self._columns, self._readers, strict=True)):
            values[:, index] = reader.read(batch)
            if column.kind == "text":
                self._drift.unseen_examples[index] = reader.levels.unseen_example
            elif column.mean is None:
                advice = "Fill it in: this model has no mean to put there."
                reader.require_filled(values[:, index], batch, advice)
        if self._drift.expected.lat_lon:
            require_degrees(self._readers, batch, values)
        self._drift.add(values)
        return values


class _NotPlain(ValueError):
    pass


class PlainReader:
    """Reads a fitted encoding's columns from plain Python and NumPy cells."""

    def __init__(self, columns: Sequence[Column], na_values: Sequence[str] = ()) -> None:
        self._kinds = [column.kind for column in columns]
        self._readers = [_cell_reader(column, na_values) for column in columns]
        self._codes = {
            i: codes
            for i, c in enumerate(columns)
            if c.kind != "text" and (codes := codes_in(na_values, c.kind))
        }
        self._must_be_filled = [i for i, c in enumerate(columns) if c.kind != "text" and c.mean is None]

    def read(self, Z: Any, drift: DriftCheck) -> Matrix | None:
        """The values of a dict of the columns in order, or of a matrix of numbers; `None` if they are not plain."""
        if type(Z) is np.ndarray:
            drift.add(values := self._emptied(Z))
            return None if self._codes and np.isnan(values[:, self._must_be_filled]).any() else values
        if type(Z) is not dict:
            return None
        columns = list(Z.values())
        try:
            if isinstance(columns[0], list | tuple | np.ndarray):
                values = np.array(list(map(self._column, self._kinds, self._readers, columns)), np.float64).T
            else:
                values = np.array([[read(cell) for read, cell in zip(self._readers, columns, strict=True)]])
        except (ValueError, OverflowError):
            return None
        values = self._emptied(values)
        if self._must_be_filled and np.isnan(values[:, self._must_be_filled]).any():
            return None
        drift.add(values)
        if drift.is_unusual:
            for index, kind in enumerate(self._kinds):
                if kind == "text" and (is_unseen := values[:, index] == UNSEEN).any():
                    cell = np.array(columns[index], object, ndmin=1)[is_unseen.argmax()]
                    drift.unseen_examples[index] = str(cell).strip()
        return values

    def _emptied(self, values: Matrix) -> Matrix:
        values = values.astype(np.float64) if self._codes else values
        for index, codes in self._codes.items():
            values[:, index] = emptied(values[:, index], codes)
        return values

    @staticmethod
    def _column(kind: Kind, read: Callable[[Any], float], cells: Any) -> Any:
        if type(cells) is np.ndarray and cells.ndim == 1:
            if kind == "number" and cells.dtype.kind in "fiub" and not np.isinf(cells).any():
                return cells
        elif not isinstance(cells, list | tuple):
            raise _NotPlain
        return list(map(read, cells))


def _cell_reader(column: Column, na_values: Sequence[str]) -> Callable[[Any], float]:
    if column.kind == "text":
        return partial(_code, Levels(column.levels, na_values))
    return _seconds if column.kind == "date" else partial(_number, column.spelling)


def _number(spelling: Spelling, cell: Any) -> float:
    if type(cell) is float and isfinite(cell):
        return cell
    if isinstance(cell, str):
        cell = cell.strip(" ")
        may_differ = spelling.unit == "%" or (spelling.decimal == "," and MAY_BE_THOUSANDS.fullmatch(cell))
        if may_differ or not NUMBER.fullmatch(cell):
            return _empty(cell)
    elif not isinstance(cell, REALS) or isinstance(cell, np.timedelta64):
        return _empty(cell)
    return value if isfinite(value := float(cell)) else _empty(value)


def _seconds(cell: Any) -> float:
    if isinstance(cell, str) and ISO_DATE.fullmatch(cell):
        cell = datetime.fromisoformat(cell)
    if isinstance(cell, datetime):
        return (cell - (EPOCH if cell.tzinfo is None else UTC_EPOCH)) / SECOND
    if isinstance(cell, date):
        return (cell - EPOCH.date()) / SECOND
    if isinstance(cell, np.datetime64):
        return float((cell - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    return _empty(cell)


def _code(levels: Levels, cell: Any) -> float:
    if isinstance(cell, str):
        return levels.code(cell.strip())
    if isinstance(cell, int | np.integer | np.bool_):
        return _code(levels, str(cell).lower())
    # Beyond these sizes, Python and Arrow spell a float in different ways.
    if isinstance(cell, float | np.floating) and (cell == 0 or 1e-4 <= abs(float(cell)) < 1e10):
        return _code(levels, np.format_float_positional(cell, trim="-"))
    return _empty(cell)


def _empty(cell: Any) -> float:
    if cell is None or (isinstance(cell, str) and cell.strip(" ").lower() in NO_NUMBER):
        return nan
    if isinstance(cell, float | np.floating) and cell != cell:
        return nan
    raise _NotPlain
