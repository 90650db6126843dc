"""A table's staged values, and their features, as they are read."""

from collections.abc import Hashable
from typing import Literal

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.derived import places_of
from bigkrr.data.encoding.enriching import Enrichment
from bigkrr.data.encoding.sampling import EMPTY
from bigkrr.rows.sources import EVERYTHING, Rows

CACHED_CELLS, LEAST_ROWS = 64_000, 2000


class StagedValues(Rows):
    """The staged columns `used`, with NaN for empty cells. `recodes` turns their spellings' codes into levels'."""

    is_checked = True

    def __init__(self, staged: Rows, used: list[int], recodes: dict[int, Vector]) -> None:
        super().__init__((len(staged), len(used)), staged.dtype, staged.name)
        self.staged, self.chunk_rows = staged, staged.chunk_rows
        self._recodes = {place: recodes[index] for place, index in enumerate(used) if index in recodes}
        self._used = None if used == list(range(staged.shape[1])) else used

    @property
    def row_bytes(self) -> int:
        return self.staged.row_bytes

    def take(self, indices: Indices) -> Matrix:
        return self.recoded(self.staged.take(indices))

    def _read(self, rows: slice, columns: slice) -> Matrix:
        return self.recoded(self.staged.read(rows))[:, columns]

    def recoded(self, staged: Matrix, order: Literal["K", "F"] = "K") -> Matrix:
        values = np.array(staged if self._used is None else staged[:, self._used], order=order)
        np.copyto(values, np.nan, where=values == EMPTY)
        for index, recode in self._recodes.items():
            codes = values[:, index]
            values[:, index] = np.where(np.isnan(codes), np.nan, recode[places_of(codes)])
        return values


class EncodedRows(Rows):
    """Training rows come with the `Enrichment`, for the level effects of the other folds."""

    def __init__(self, values: StagedValues, encoding: TableEncoding, rich: Enrichment | None = None) -> None:
        super().__init__((len(values.staged), encoding.n_features), np.float64, values.staged.name)
        self._values, self._encoding, self._rich = values, encoding, rich
        self.staged_bytes = values.staged.staged_bytes

    def stamp(self) -> Hashable | None:
        return self._values.staged.stamp()

    def take(self, indices: Indices) -> Matrix:
        X = np.empty((len(indices), self.shape[1]))
        self._encode(self._values.staged.take(indices), indices, EVERYTHING, X)
        return X

    def _read(self, rows: slice, columns: slice) -> Matrix:
        X = np.empty((max(rows.stop - rows.start, 0), len(range(*columns.indices(self.shape[1])))))
        for span in spans(len(X), 2 * self._values.staged.block_rows()):
            own = slice(rows.start + span.start, rows.start + span.stop)
            self._encode(self._values.staged.read(own), own, columns, X[span])
        return X

    def _encode(self, staged: Matrix, rows: slice | Indices, columns: slice, out: Matrix) -> None:
        """Write the features of these staged rows, a few at a time, so that the steps work inside the cache."""
        rich, size = (
            self._rich,
            min(max(CACHED_CELLS // self.shape[1], LEAST_ROWS), self._encoding.block_rows),
        )
        folds = rich.folds[rows] if rich and rich.folds is not None else None
        for span in spans(len(staged), size):
            values, effects = self._values.recoded(staged[span], "F"), None
            if rich and folds is not None:
                effects = {
                    i: table[folds[span], places_of(values[:, i])] for i, table in rich.by_fold.items()
                }
            if columns == EVERYTHING:
                self._encoding.features(values, effects, out[span])
            else:
                out[span] = self._encoding.features(values, effects)[:, columns]
