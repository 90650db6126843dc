"""A table's staged values, and their features, as they are read."""

from collections.abc import Hashable

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.derived import places_of
from bigkrr.data.encoding.enriching import Enrichment
from bigkrr.data.encoding.sampling import EMPTY
from bigkrr.rows.sources import Rows


class StagedValues(Rows):
    """The staged columns `used`, with NaN for empty cells. `recodes` turns their spellings' codes into levels'."""

    is_checked = True

    def __init__(self, staged: Rows, used: list[int], recodes: dict[int, Vector]) -> None:
        super().__init__((len(staged), len(used)), staged.dtype, staged.name)
        self.staged, self._recodes, self.chunk_rows = staged, recodes, staged.chunk_rows
        self._used = None if used == list(range(staged.shape[1])) else used

    @property
    def row_bytes(self) -> int:
        return self.staged.row_bytes

    def take(self, indices: Indices) -> Matrix:
        return self._recoded(self.staged.take(indices))

    def _read(self, rows: slice, columns: slice) -> Matrix:
        return self._recoded(self.staged.read(rows))[:, columns]

    def _recoded(self, values: Matrix) -> Matrix:
        if (is_empty := values == EMPTY).any() or self._recodes:
            values = np.where(is_empty, np.nan, values)
        for index, recode in self._recodes.items():
            is_filled = ~is_empty[:, index]
            values[is_filled, index] = recode[values[is_filled, index].astype(np.intp)]
        return values if self._used is None else values[:, self._used]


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
