"""A matrix that is read a few rows at a time, wherever it lives."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, is_sparse, spans
from bigkrr.errors import InputError

EVERYTHING = slice(None)
BLOCK_BYTES = 8_000_000


class Rows(ABC):
    """An (n, p) matrix of finite numbers. Blocks come as float32 or float64, dense or CSR, not to be changed."""

    is_sparse = False
    in_memory = False
    is_checked = False  # Known to be finite, and out of the caller's reach.
    chunk_rows = 1  # Reads that start at multiples of this waste nothing.
    staged_bytes = 0  # Disk that bigkrr took to hold these rows.
    names: Any = None  # The `Names` of the features, if an encoding made them.

    def __init__(self, shape: Sequence[int], dtype: Any, name: str) -> None:
        if np.dtype(dtype).kind not in "fiub":
            raise InputError(f"{name} must hold real numbers, but its type is {dtype}.")
        if len(shape) not in (1, 2):
            raise InputError(f"{name} must have one or two dimensions, but its shape is {tuple(shape)}.")
        self.shape = (int(shape[0]), int(shape[1]) if len(shape) == 2 else 1)
        self.is_vector = len(shape) == 1
        self.dtype = np.dtype(np.float32 if dtype == np.float32 else np.float64)
        self.name = name

    @abstractmethod
    def _read(self, rows: slice, columns: slice) -> Block:
        """A two-dimensional block, of any numeric type."""

    def stamp(self) -> Hashable | None:
        """A value that is equal in any process that sees the same storage; `None` if only this one can."""
        return None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def read(self, rows: slice = EVERYTHING, columns: slice = EVERYTHING) -> Block:
        rows = slice(*rows.indices(len(self))[:2])
        block = self._read(rows, columns).astype(self.dtype, copy=False)
        if not self.is_checked:
            _require_finite(block, self.name, rows.start, columns.start or 0)
        return block

    def spans(self, block_bytes: int = BLOCK_BYTES) -> Iterator[slice]:
        return spans(len(self), self.block_rows(block_bytes))

    def block_rows(self, block_bytes: int = BLOCK_BYTES) -> int:
        """Rows in a block of about this size; whole chunks, unless they are far larger."""
        rows = max(block_bytes // max(self.row_bytes, 1), 1)
        if self.chunk_rows > 4 * rows:
            return 4 * rows
        return max(rows // self.chunk_rows, 1) * self.chunk_rows

    def take(self, indices: Indices) -> Block:
        """These rows, in this order."""
        taken = np.empty((len(indices), self.shape[1]), self.dtype)
        order, size = np.argsort(indices), self.block_rows()
        rising = indices[order]
        for start, stop in pairwise(np.unique(np.searchsorted(rising, range(0, len(self) + size, size)))):
            first, last = int(rising[start]), int(rising[stop - 1])
            taken[order[start:stop]] = self.read(slice(first, last + 1))[rising[start:stop] - first]
        return taken

    def load(self) -> "Rows":
        """A copy in memory."""
        array = self.read().copy() if self.is_sparse else np.empty(self.shape, self.dtype)
        for span in () if self.is_sparse else self.spans():
            array[span] = self.read(span)
        loaded = MemoryRows(array[:, 0] if self.is_vector else array, self.name)
        loaded.is_checked = True
        return loaded

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Matrix:
        return np.asarray(self.load().read(), dtype)


# Gives a function's result for each of the `spans` of a matrix, in order, wherever it has run.
BlockMap = Callable[[Rows, Callable[[Block], Any]], Iterable[Any]]


def map_blocks(rows: Rows, function: Callable[[Block], Any]) -> Iterator[Any]:
    """The `BlockMap` that runs in the calling thread."""
    return (function(rows.read(span)) for span in rows.spans())


class DerivedRows(Rows):
    """Rows that are made from others as they are read, and so live where those do. By default, of their shape."""

    def __init__(self, rows: Rows, dtype: Any = None, shape: Sequence[int] | None = None) -> None:
        super().__init__(
            shape or rows.shape[: 2 - rows.is_vector], rows.dtype if dtype is None else dtype, rows.name
        )
        self._rows, self.is_sparse, self.in_memory = rows, rows.is_sparse, rows.in_memory
        self.chunk_rows, self.staged_bytes = rows.chunk_rows, rows.staged_bytes

    @property
    def row_bytes(self) -> int:
        return self._rows.row_bytes if self.is_sparse else super().row_bytes

    def stamp(self) -> Hashable | None:
        return self._rows.stamp()


class MemoryRows(Rows):
    """A NumPy array or a SciPy sparse matrix, not copied."""

    in_memory = True

    def __init__(self, array: Any, name: str = "X") -> None:
        super().__init__(array.shape, array.dtype, name)
        self.is_sparse = is_sparse(array)
        if self.is_sparse:
            from scipy.sparse import csr_array

            array = csr_array(array)
            if not array.has_canonical_format:
                array = array.copy()
                array.sum_duplicates()
        self.array = array[:, None] if self.is_vector else array

    @property
    def row_bytes(self) -> int:
        if self.is_sparse:
            return 8 + 16 * self.array.nnz // max(len(self), 1)
        return super().row_bytes

    def _read(self, rows: slice, columns: slice) -> Block:
        return self.array[rows] if columns == EVERYTHING else self.array[rows, columns]

    def take(self, indices: Indices) -> Block:
        taken = self.array[indices].astype(self.dtype, copy=False)
        if not _is_finite(taken):
            for span in self.spans():
                self.read(span)  # Raises, with the place.
        return taken


class MappedRows(Rows):
    """A `numpy.memmap`, whose pages are given back after each read: they count as the process's memory."""

    def __init__(self, array: Any, name: str = "X") -> None:
        super().__init__(array.shape, array.dtype, name)
        self._array = array[:, None] if self.is_vector else array

    def _read(self, rows: slice, columns: slice) -> Block:
        source = self._array[rows, columns]
        block = np.empty(source.shape, self.dtype)
        mapping: Any = getattr(self._array, "_mmap", None)
        # The system maps pages in large runs, so a strided read can make far more resident than it copies.
        axis = int(abs(source.strides[1]) > abs(source.strides[0]))
        for span in spans(source.shape[axis], max(4 * BLOCK_BYTES // max(abs(source.strides[axis]), 1), 1)):
            part = (EVERYTHING, span) if axis else span
            block[part] = source[part]
            if hasattr(mapping, "madvise") and hasattr(mmap, "MADV_DONTNEED") and self._array.mode != "c":
                mapping.madvise(mmap.MADV_DONTNEED)
        return block


def _is_finite(block: Block) -> bool:
    return bool(np.isfinite(block.data if is_sparse(block) else block).all())


def _require_finite(block: Block, name: str, first_row: int, first_column: int) -> None:
    if _is_finite(block):
        return
    from scipy.sparse import coo_array

    cells = coo_array(block)
    bad = np.flatnonzero(~np.isfinite(cells.data))[0]
    what = "NaN" if np.isnan(cells.data[bad]) else "infinity"
    raise InputError(
        f"{name} contains {what} at row {first_row + cells.row[bad]}, column {first_column + cells.col[bad]} "
        "(counting from 0). Remove or fill in such values."
    )
