"""Values from the Arrow cells of any table, for an encoding that is already fitted."""

from typing import Protocol

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding.drift import DriftCheck, Expected, require_degrees
from bigkrr.data.encoding.encoding import Column
from bigkrr.data.tables.cells import ColumnReader
from bigkrr.data.tables.levels import Levels
from bigkrr.data.tables.table import Batch, Table


class FittedColumns(Protocol):
    @property
    def columns(self) -> tuple[Column, ...]: ...

    @property
    def expected(self) -> Expected: ...


class ValueReader:
    """Reads a fitted encoding's columns from a table, by name. `drift` counts what is amiss in them."""

    def __init__(self, encoding: FittedColumns, table: Table, drift: DriftCheck | None = None) -> None:
        self._columns, self._are_places = encoding.columns, encoding.expected.lat_lon
        self._readers = [
            ColumnReader(
                table,
                table.columns.find(c.name),
                c.kind,
                Levels(c.levels, table.options.na_values),
                c.spelling,
            )
            for c in encoding.columns
        ]
        self.names = [reader.name for reader in self._readers]
        self.drift = drift or DriftCheck(encoding.expected)

    def read(self, batch: Batch) -> Matrix:
        values = np.empty((batch.n_rows, len(self._readers)), order="F")
        for index, (column, reader) in enumerate(zip(self._columns, self._readers, strict=True)):
            values[:, index] = reader.read(batch)
            if column.kind == "text":
                self.drift.unseen_examples[index] = reader.levels.unseen_example
            elif column.mean is None:
                advice = "Fill it in: this model has no mean to put there."
                reader.require_filled(values[:, index], batch, advice)
        if self._are_places:
            require_degrees(self._readers, batch, values)
        self.drift.add(values)
        return values
