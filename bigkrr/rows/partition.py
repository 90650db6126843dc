"""Rows cut into numbered blocks. All arithmetic on blocks is here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from bigkrr.arrays import Indices


@dataclass(frozen=True)
class Partition:
    n_rows: int
    starts: Sequence[int]  # A range or a tuple, so that it can be hashed. A range travels in a few bytes.

    @classmethod
    def even(cls, n_rows: int, size: int) -> "Partition":
        """The last block may be shorter."""
        return cls(n_rows, range(0, n_rows, size))

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[slice]:
        return map(self.span, range(len(self)))

    @cached_property
    def size(self) -> int:
        """Of the largest block."""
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

    def deal(self, n_hands: int) -> list[range]:
        """The blocks, in so many runs of about equal length."""
        ends = [-(-hand * len(self) // n_hands) for hand in range(n_hands + 1)]
        return [range(*pair) for pair in pairwise(ends)]

    def only(self, blocks: Iterable[int]) -> "Partition":
        """These blocks alone, one below another."""
        *starts, n_rows = accumulate(map(self.count, blocks), initial=0)
        return Partition(n_rows, tuple(starts))

    def _edge(self, block: int) -> int:
        return self.starts[block] if block < len(self.starts) else self.n_rows
