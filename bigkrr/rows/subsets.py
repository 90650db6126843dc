"""Parts of a matrix, which are not copied."""

from collections.abc import Hashable, Iterator

import numpy as np

from bigkrr.arrays import Block, Indices, spans
from bigkrr.rows.sources import EVERYTHING, Rows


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


class Window(Rows):
    """A run of rows, and a run of columns. One that is not `checked` may yield NaN."""

    is_checked = True  # The whole does that, and knows the places to name.

    def __init__(
        self, whole: Rows, rows: slice = EVERYTHING, columns: slice = EVERYTHING, checked: bool = True
    ) -> None:
        self._rows, self._columns = range(len(whole))[rows], range(whole.shape[1])[columns]
        super().__init__(
            (len(self._rows), len(self._columns))[: 2 - whole.is_vector], whole.dtype, whole.name
        )
        self._whole, self._has_check = whole, checked
        self.is_sparse, self.in_memory = whole.is_sparse, whole.in_memory

    @property
    def row_bytes(self) -> int:
        return max(self._whole.row_bytes * self.shape[1] // self._whole.shape[1], 1)

    def _read(self, rows: slice, columns: slice) -> Block:
        down, across = self._rows[rows], self._columns[columns]
        columns = EVERYTHING if len(across) == self._whole.shape[1] else slice(across.start, across.stop)
        read = self._whole.read if self._has_check else self._whole._read
        return read(slice(down.start, down.stop), columns)

    def stamp(self) -> Hashable | None:
        return self._whole.stamp()


def column_batches(Y: Rows, width: int) -> Iterator[tuple[slice, Rows]]:
    for span in spans(Y.shape[1], width):
        yield span, Y if width >= Y.shape[1] else Window(Y, columns=span)
