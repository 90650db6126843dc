"""Rows that are made from other rows as they are read: subsets, stacks and scaled columns."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from bigkrr.arrays import Block, Indices, Vector, dense, spans
from bigkrr.rows.sources import EVERYTHING, DerivedRows, Rows

EXCLUDED_AT_ONCE = 1_000_000
MARKED_AT_ONCE = 65_536

Marks = Callable[[int, int], Vector]  # Whether each row from a start to a stop is marked.


def remaining(places: Indices, excluded: Indices) -> Indices:
    """The numbers of the rows that stand at these places once the rising `excluded` ones are gone."""
    rows = np.array(places, np.intp)
    for span in spans(len(excluded), EXCLUDED_AT_ONCE):
        rows += np.searchsorted(excluded[span] - np.arange(span.start, span.stop), places, "right")
    return rows


def by_run(starts: Indices, indices: Indices) -> Iterator[tuple[int, Indices]]:
    """Each run of rows that holds some of these, with their places among them. `starts` ends with the last's end."""
    order = np.argsort(indices, kind="stable")
    cuts = np.searchsorted(indices[order], starts)
    return ((run, order[cuts[run] : cuts[run + 1]]) for run in np.flatnonzero(np.diff(cuts)).tolist())


class MarkedRows(DerivedRows):
    """The rows of a matrix whose mark is the `wanted` one. It holds no number for each row."""

    def __init__(self, rows: Rows, marks: Marks, wanted: bool) -> None:
        self._marks, self._wanted = marks, wanted
        self._edges = np.append(np.arange(0, len(rows), MARKED_AT_ONCE), len(rows))
        counts = (np.count_nonzero(marks(*ends) == wanted) for ends in pairwise(self._edges.tolist()))
        self._starts = np.cumsum([0, *counts])
        super().__init__(rows, shape=(self._starts[-1], *rows.shape[1 : 2 - rows.is_vector]))
        self.chunk_rows = 1

    def take(self, indices: Indices) -> Block:
        return self._rows.take(self._numbers(indices))

    def _read(self, rows: slice, columns: slice) -> Block:
        numbers = self._numbers(np.arange(rows.start, rows.stop))
        first, end = (int(numbers[0]), int(numbers[-1]) + 1) if len(numbers) else (0, 0)
        if self.is_sparse or end - first <= 2 * max(len(numbers), self._rows.block_rows()):
            return self._rows.read(slice(first, end), columns)[numbers - first]
        return self._rows.take(numbers)[:, columns]  # The rows in between could exhaust the memory.

    def _numbers(self, places: Indices) -> Indices:
        numbers = np.empty(len(places), np.intp)
        for run, own in by_run(self._starts, places):
            first, end = self._edges[run : run + 2].tolist()
            chosen = np.flatnonzero(self._marks(first, end) == self._wanted)
            numbers[own] = first + chosen[places[own] - self._starts[run]]
        return numbers


class RemainingRows(DerivedRows):
    """A matrix without the rows of these rising numbers."""

    def __init__(self, rows: Rows, excluded: Indices) -> None:
        super().__init__(rows, shape=(len(rows) - len(excluded), *rows.shape[1 : 2 - rows.is_vector]))
        self._excluded, self.chunk_rows = excluded, 1

    def _read(self, rows: slice, columns: slice) -> Block:
        if rows.start >= rows.stop:
            return self._rows.read(slice(0, 0), columns)
        first, last = self._n_excluded_before(rows.start), self._n_excluded_before(rows.stop - 1)
        own = slice(rows.start + first, rows.stop + last)
        is_kept = np.ones(own.stop - own.start, bool)
        is_kept[self._excluded[first:last] - own.start] = False
        if self.is_sparse or last - first <= max(rows.stop - rows.start, self._rows.block_rows()):
            block = self._rows.read(own, columns)
            return block if first == last else block[np.flatnonzero(is_kept)]
        # The excluded rows in between could exhaust the memory.
        return self._rows.take(own.start + np.flatnonzero(is_kept))[:, columns]

    def _n_excluded_before(self, place: int) -> int:
        return bisect_right(range(len(self._excluded)), place, key=lambda at: self._excluded[at] - at)

    def take(self, indices: Indices) -> Block:
        return self._rows.take(remaining(indices, self._excluded))


class Submatrix(Rows):
    """A range of rows and a range of columns of a matrix. One that is not `checked` may yield NaN."""

    is_checked = True  # The whole does that, and knows the places to name.

    def __init__(
        self, whole: Rows, rows: slice = EVERYTHING, columns: slice = EVERYTHING, checked: bool = True
    ) -> None:
        self._rows, self._columns = range(len(whole))[rows], range(whole.shape[1])[columns]
        super().__init__(
            (len(self._rows), len(self._columns))[: 2 - whole.is_vector], whole.dtype, whole.name
        )
        self._whole, self._has_check = whole, checked
        self.is_sparse = whole.is_sparse
        self.in_memory = whole.in_memory
        self.staged_bytes = whole.staged_bytes

    @property
    def row_bytes(self) -> int:
        return max(self._whole.row_bytes * self.shape[1] // self._whole.shape[1], 1)

    def _read(self, rows: slice, columns: slice) -> Block:
        down, across = self._rows[rows], self._columns[columns]
        columns = EVERYTHING if len(across) == self._whole.shape[1] else slice(across.start, across.stop)
        read = self._whole.read if self._has_check else self._whole._read
        return read(slice(down.start, down.stop), columns)

    def take(self, indices: Indices) -> Block:
        if self.shape[1] < self._whole.shape[1] or not self._has_check:
            return super().take(indices)
        return self._whole.take(self._rows.start + np.asarray(indices, np.intp))

    def stamp(self) -> Hashable | None:
        return self._whole.stamp()


def column_batches(Y: Rows, width: int) -> Iterator[tuple[slice, Rows]]:
    for span in spans(Y.shape[1], width):
        yield span, Y if width >= Y.shape[1] else Submatrix(Y, columns=span)


class StackedRows(Rows):
    """Several matrices, one below another."""

    def __init__(self, pieces: Sequence[Rows], name: str = "X") -> None:
        first = pieces[0]
        self._pieces = list(pieces)
        self._starts = np.cumsum([0, *map(len, pieces)])
        shape = (self._starts[-1],) if first.is_vector else (self._starts[-1], first.shape[1])
        super().__init__(shape, np.result_type(*{piece.dtype for piece in pieces}), name)

    def _read(self, rows: slice, columns: slice) -> Block:
        first = min(np.searchsorted(self._starts, rows.start, "right") - 1, len(self._pieces) - 1)
        last = max(np.searchsorted(self._starts, rows.stop, "left"), first + 1)
        blocks = [
            piece._read(slice(max(rows.start - start, 0), min(rows.stop - start, len(piece))), columns)
            for piece, start in zip(self._pieces[first:last], self._starts[first:last], strict=True)
        ]
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def stamp(self) -> Hashable | None:
        stamps = tuple(piece.stamp() for piece in self._pieces)
        return None if None in stamps else stamps


class CellwiseRows(DerivedRows):
    """Rows of which each cell follows from the same cell of others."""

    @abstractmethod
    def _changed(self, block: Block, columns: slice) -> Block:
        """The new cells of a block that holds these columns."""

    def _read(self, rows: slice, columns: slice) -> Block:
        return self._changed(self._rows.read(rows, columns), columns)

    def take(self, indices: Indices) -> Block:
        return self._changed(self._rows.take(indices), EVERYTHING)


class ScaledRows(CellwiseRows):
    """(rows − offset) / scale, column by column. Sparse rows are only scaled, so their offset is `None`."""

    def __init__(self, rows: Rows, offset: Vector | None, scale: Vector) -> None:
        super().__init__(rows, np.float64, rows.shape)
        self._offset, self._scale = offset, scale

    def _changed(self, block: Block, columns: slice) -> Block:
        block = block.astype(np.float64)
        if self.is_sparse:
            block.data /= self._scale[columns][block.indices]
            return block
        if self._offset is not None:
            block -= self._offset[columns]
        block /= self._scale[columns]
        return block


class NumberedRows(DerivedRows):
    """A precomputed Gram matrix, with each row's number in one more column: the form its kernel takes."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows, np.float64, (len(rows), rows.shape[1] + 1))
        self.is_sparse = False

    def _read(self, rows: slice, columns: slice) -> Block:
        return np.column_stack([dense(self._rows.read(rows)), np.arange(rows.start, rows.stop)])[:, columns]

    def take(self, indices: Indices) -> Block:
        return np.column_stack([dense(self._rows.take(indices)), indices]).astype(np.float64, copy=False)
