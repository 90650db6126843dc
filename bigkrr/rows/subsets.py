"""All but a few of a matrix's rows."""

from collections.abc import Hashable

import numpy as np

from bigkrr.arrays import Block, Indices
from bigkrr.rows.sources import Rows


def remaining(places: Indices, excluded: Indices) -> Indices:
    """The numbers of the rows that stand at these places once the rising `excluded` ones are gone."""
    return places + np.searchsorted(excluded - np.arange(len(excluded)), places, "right")


class RemainingRows(Rows):
    def __init__(self, rows: Rows, excluded: Indices) -> None:
        super().__init__(
            (len(rows) - len(excluded), *rows.shape[1 : 2 - rows.is_vector]), rows.dtype, rows.name
        )
        self._rows, self._excluded = rows, excluded
        self.is_sparse, self.in_memory, self.staged_bytes = rows.is_sparse, rows.in_memory, rows.staged_bytes

    @property
    def row_bytes(self) -> int:
        return self._rows.row_bytes

    def _read(self, rows: slice, columns: slice) -> Block:
        if rows.start >= rows.stop:
            return self._rows.read(slice(0, 0), columns)
        own = remaining(np.arange(rows.start, rows.stop), self._excluded)
        return self._rows.read(slice(own[0], own[-1] + 1), columns)[own - own[0]]

    def take(self, indices: Indices) -> Block:
        return self._rows.take(remaining(indices, self._excluded))

    def stamp(self) -> Hashable | None:
        return self._rows.stamp()
