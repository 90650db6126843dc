"""Rows cut into numbered blocks, which tasks fetch. All arithmetic on blocks is here."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices
from bigkrr.rows.sources import Rows


@dataclass(frozen=True)
class Partition:
    """The edges of the row blocks, even or not."""

    n_rows: int
    starts: Sequence[int]  # A range or a tuple, so that it can be hashed. A range travels in a few bytes.

    @classmethod
    def even(cls, n_rows: int, size: int) -> "Partition":
        """Blocks of `size` rows. The last may be shorter."""
        return cls(n_rows, range(0, n_rows, size))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[slice]:
        return map(self.span, range(len(self)))

    @cached_property
    def size(self) -> int:
        """The number of rows in the largest block."""
        return max(map(self.count, range(len(self))))

    def span(self, block: int, count: int = 1) -> slice:
        return slice(self._edge(block), self._edge(block + count))

    def span_from(self, first: int, block: int) -> slice:
        """A block's rows, counted from the start of the block `first`."""
        return slice(self.count(first, block - first), self.count(first, block + 1 - first))

    def count(self, block: int, count: int = 1) -> int:
        return self._edge(block + count) - self._edge(block)

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each row's block, and its place in it."""
        starts = np.asarray(self.starts)
        blocks = np.searchsorted(starts, indices, "right") - 1
        return blocks, indices - starts[blocks]

    def deal(self, n_parts: int) -> list[range]:
        """Split the blocks into `n_parts` runs of about equal length."""
        ends = [-(-part * len(self) // n_parts) for part in range(n_parts + 1)]
        return [range(*pair) for pair in pairwise(ends)]

    def only(self, blocks: Iterable[int]) -> "Partition":
        """These blocks alone, one below another."""
        *starts, n_rows = accumulate(map(self.count, blocks), initial=0)
        return Partition(n_rows, tuple(starts))

    def _edge(self, block: int) -> int:
        return self.starts[block] if block < len(self.starts) else self.n_rows


@dataclass(frozen=True)
class WideBlock:
    """A block of rows too wide to hold at once. The kernels read it as `block[:, columns]`."""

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
    """A matrix's blocks by number: a `BlockSource`."""

    rows: Rows
    partition: Partition
    by_columns: bool = False
    is_reused: bool = True

    def __getitem__(self, index: int) -> Block:
        span = self.partition.span(index)
        return WideBlock(self.rows, span) if self.by_columns else self.rows.read(span)

    def stamp(self) -> Hashable | None:
        return self.rows.stamp()
