"""Blocks of rows, as tasks fetch them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, dense
from bigkrr.rows.partition import Partition
from bigkrr.rows.sources import Rows


@dataclass(frozen=True)
class Window:
    """Rows too wide to hold at once; the kernels read them as `window[:, columns]`."""

    rows: Rows
    span: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.span.stop - self.span.start, self.rows.shape[1]

    def __getitem__(self, index: tuple[slice, slice]) -> Block:
        return self.rows.read(self.span, index[1])

    def __reduce__(self) -> Any:
        return np.asarray, (self.rows.read(self.span),)  # Only sent to a worker that cannot read the rows.

    def __sizeof__(self) -> int:
        return self.shape[0] * self.rows.row_bytes


@dataclass(frozen=True)
class RowBlocks:
    """A `Supply`."""

    rows: Rows
    partition: Partition
    by_columns: bool = False
    is_reused: bool = True

    def __getitem__(self, index: int) -> Block:
        span = self.partition.span(index)
        return Window(self.rows, span) if self.by_columns else self.rows.read(span)

    def stamp(self) -> Hashable | None:
        return self.rows.stamp()


class NumberedRows(Rows):
    """A precomputed Gram matrix, with each row's number in one more column: the form its kernel takes."""

    def __init__(self, rows: Rows) -> None:
        super().__init__((len(rows), rows.shape[1] + 1), np.float64, rows.name)
        self._rows = rows
        self.chunk_rows, self.in_memory = rows.chunk_rows, rows.in_memory

    def _read(self, rows: slice, columns: slice) -> Block:
        return np.column_stack([dense(self._rows.read(rows)), np.arange(rows.start, rows.stop)])[:, columns]

    def take(self, indices: Indices) -> Block:
        return np.column_stack([dense(self._rows.take(indices)), indices]).astype(np.float64, copy=False)

    def stamp(self) -> Hashable | None:
        return self._rows.stamp()
