"""Values from the Arrow cells of any table, for an encoding that is already fitted."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding.watch import Watch
from bigkrr.data.tables.cells import ColumnReader
from bigkrr.data.tables.frames import FrameTable
from bigkrr.data.tables.levels import Levels
from bigkrr.data.tables.table import Batch, ReadOptions, Table
from bigkrr.rows.sources import Rows

if TYPE_CHECKING:
    from bigkrr.data.encoding.columns import TableEncoding


class ValueReader:
    """Reads a fitted encoding's columns from a table, by name. `watch` counts what is amiss in them."""

    def __init__(self, encoding: "TableEncoding", table: Table, watch: Watch | None = None) -> None:
        self._columns = encoding.columns
        self._readers = [
            ColumnReader(table, table.columns.find(c.name), c.kind, Levels(c.levels), c.spelling)
            for c in encoding.columns
        ]
        self.names = [reader.name for reader in self._readers]
        self.watch = watch or Watch(encoding.expected)

    def read(self, batch: Batch) -> Matrix:
        values = np.empty((batch.n_rows, len(self._readers)), order="F")
        for index, (column, reader) in enumerate(zip(self._columns, self._readers, strict=True)):
            values[:, index] = reader.read(batch)
            if column.kind == "text":
                self.watch.unseen_examples[index] = reader.levels.unseen_example
            elif column.mean is None:
                advice = "Fill it in: this model has no mean to put there."
                reader.require_filled(values[:, index], batch, advice)
        self.watch.add(values)
        return values


def read_features(encoding: "TableEncoding", Z: Any, watch: Watch) -> Matrix:
    """Of a frame, or of `Rows`."""
    options = ReadOptions(at_fit=encoding.reading)
    table = encoding.as_table(Z) if isinstance(Z, Rows) else FrameTable(Z, encoding.names, options)
    reader = ValueReader(encoding, table, watch)
    blocks = [encoding.features(reader.read(batch)) for batch in table.batches(reader.names)]
    return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty((0, encoding.n_features)), *blocks])
