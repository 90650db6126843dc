"""Training rows that a model keeps without copying them. Checksums refuse them once their owner has changed them."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import xxhash

from bigkrr.arrays import Block, Indices, Vector, is_sparse, spans
from bigkrr.errors import InputError
from bigkrr.rows.sources import EVERYTHING, DerivedRows, Rows

GROUP_BYTES = 64_000  # Under one checksum.
COPIED_BYTES = 4_000_000

# For each run of rows: their number, that in a block, and the sum of the blocks' checksums.
Runs = tuple[tuple[int, int, int], ...]


class GuardedRows(DerivedRows):
    """Rows with checksums, which take one pass. Reading any that have changed since raises `InputError`."""

    def __init__(self, rows: Rows, pulse: Callable[[], None] = lambda: None) -> None:
        super().__init__(rows)
        self.is_checked, self._group = True, max(GROUP_BYTES // rows.row_bytes, 1)
        parts = []
        for span in spans(len(rows), -(-rows.block_rows() // self._group) * self._group):
            parts.append(self._checksums_of(rows.read(span)))
            pulse()
        self._checksums = np.concatenate(parts)

    def take(self, indices: Indices) -> Block:
        if not self.in_memory:
            return super().take(indices)
        for first in np.unique(indices // self._group) * self._group:
            self.read(slice(first, first + 1))
        return self._rows.take(indices)

    def _read(self, rows: slice, columns: slice) -> Block:
        first, last = rows.start // self._group, -(-rows.stop // self._group)
        start = first * self._group
        block = self._rows.read(slice(start, last * self._group))
        if not np.array_equal(self._checksums_of(block), self._checksums[first:last]):
            raise _changed(self.name)
        block = block[rows.start - start : rows.stop - start]
        return block if columns == EVERYTHING else block[:, columns]

    def _checksums_of(self, block: Block) -> Vector:
        groups = spans(block.shape[0], self._group)
        if not is_sparse(block):
            return np.array([checksum([block[span]]) for span in groups], np.uint64)
        ends, counts = block.indptr, np.diff(block.indptr).astype(np.int64)
        entries = ((span, slice(ends[span.start], ends[span.stop])) for span in groups)
        parts = (
            [counts[span], block.data[own], block.indices[own].astype(np.int64)] for span, own in entries
        )
        return np.array(list(map(checksum, parts)), np.uint64)


class TrainingData:
    """X, the weights and the targets of a fit that predicts without them.

    With the `runs` of the fit's own pass, large ones are not read until they are asked for.
    """

    def __init__(self, X: Rows, weights: Rows | None, Y: Rows, runs: Runs = ()) -> None:
        self.is_small = X.nbytes + Y.nbytes <= COPIED_BYTES
        self._given, self._runs = (X, weights, Y), () if self.is_small else runs
        if not self._runs:
            self._given = self.members

    @cached_property
    def members(self) -> tuple[Rows, Rows | None, Rows]:
        X, weights, Y = self._given
        keep = Rows.load if self.is_small else _guarded
        members, first = (keep(X), weights and keep(weights), keep(Y)), 0
        for count, block_rows, total in self._runs:
            own = (slice(first + span.start, first + span.stop) for span in spans(count, block_rows))
            if total != sum(checksum(rows and rows.read(span) for rows in self._given) for span in own):
                raise _changed("X, y or sample_weight")
            first += count
        return members


def _guarded(rows: Rows) -> Rows:
    """The rows under checksums. Staged rows are bigkrr's own, and need none."""
    return rows if rows.staged_bytes else GuardedRows(rows)


def checksum(blocks: Iterable[Block | None]) -> int:
    """The XXH3 hash of one block of each source. Unlike zarr's CRC, it lets other threads run."""
    digest = xxhash.xxh3_64()
    for block in (block for block in blocks if block is not None):
        for part in (block.data, block.indices, block.indptr) if is_sparse(block) else (block,):
            digest.update(xxhash.xxh3_64_digest(np.ascontiguousarray(part).data))
    return digest.intdigest()


def _changed(name: str) -> InputError:
    return InputError(
        f"{name} has changed since the fit, and the model holds no copy of it. Restore the values, or fit again. "
        "A model that was saved before the change does not need them."
    )
