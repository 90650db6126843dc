"""A table's staged values, and their features, as they are read."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.derived import places_of
from bigkrr.data.encoding.enriching import Enrichment
from bigkrr.data.encoding.sampling import EMPTY
from bigkrr.rows.sources import Rows


@dataclass(frozen=True)
class StagedValues:
    """`used` picks the encoding's columns; `recodes` sorts their levels."""

    staged: Rows
    used: list[int]
    recodes: dict[int, Vector]

    def read(self, span: slice) -> Matrix:
        return self._recoded(read_values(self.staged, span))

    def take(self, indices: Indices) -> Matrix:
        return self._recoded(_with_gaps(np.asarray(self.staged.take(indices), np.float64)))

    def _recoded(self, values: Matrix) -> Matrix:
        if self.recodes:
            values = values.copy()
        for index, recode in self.recodes.items():
            is_filled = ~np.isnan(values[:, index])
            values[is_filled, index] = recode[values[is_filled, index].astype(np.intp)]
        return values[:, self.used] if len(self.used) < values.shape[1] else values


class EncodedRows(Rows):
    """Training rows come with the `Enrichment`, for the level effects of the other folds."""

    def __init__(self, values: StagedValues, encoding: TableEncoding, rich: Enrichment | None = None) -> None:
        super().__init__((len(values.staged), encoding.n_features), np.float64, values.staged.name)
        self._values, self._encoding, self._rich = values, encoding, rich
        self.staged_bytes = values.staged.staged_bytes

    def stamp(self) -> Hashable | None:
        return self._values.staged.stamp()

    def _read(self, rows: slice, columns: slice) -> Matrix:
        X = np.empty((max(rows.stop - rows.start, 0), len(range(*columns.indices(self.shape[1])))))
        for span in spans(len(X), min(self._encoding.block_rows, 2 * self._values.staged.block_rows())):
            own = slice(rows.start + span.start, rows.start + span.stop)
            values, rich, effects = self._values.read(own), self._rich, None
            if rich and rich.folds is not None:
                effects = {
                    i: table[rich.folds[own], places_of(values[:, i])] for i, table in rich.by_fold.items()
                }
            X[span] = self._encoding.features(values, effects)[:, columns]
        return X


def read_values(staged: Rows, span: slice) -> Matrix:
    return _with_gaps(staged.read(span))


def _with_gaps(values: Matrix) -> Matrix:
    return np.where(is_empty, np.nan, values) if (is_empty := values == EMPTY).any() else values
