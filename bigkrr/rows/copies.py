"""Rows that are copies of others, in both features and targets.

A copy is no second observation. On both sides of a split, or in one likelihood, it passes for proof of no noise.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, is_sparse, spans
from bigkrr.errors import StorageError
from bigkrr.rows.sources import BlockMap, Rows, map_blocks
from bigkrr.rows.views import Submatrix

SAMPLE_ROWS = 1_000_000  # More rows are searched in partitions of about so many.
MOST_PARTITIONS = 200  # Each is an open file.
LEAST_DISTINCT = 10  # Fewer rows cannot be validated on.
# Of the conflicts that chance alone would give. Real observations have at least so many.
CONFLICTING_SHARE = 0.2
LEAST_EXPECTED = 5  # Conflicts. Their absence proves nothing where fewer are expected.
LARGE_SET = 10  # Rows of equal features. Where such sets are usual, a tenth of those conflicts is enough.
LOOKUP_ROWS, LOOKUP_REPEATS, CODE_REPEATS, FEW_VALUES = 100, 5, 20, 12
CACHED_CELLS = 32_000  # So many are hashed at once, inside the processor's cache.
ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Copies:
    """Which rows are copies of which. Only `originals` and `codes` take memory for the other rows."""

    n_rows: int
    repeats: Indices  # The rising numbers of the rows that are copies of an earlier one.
    sources: Indices  # The original of each of those.

    @cached_property
    def originals(self) -> Indices:
        """The rising numbers of all the other rows."""
        return np.delete(np.arange(self.n_rows), self.repeats)

    @cached_property
    def codes(self) -> Indices:
        """For each row, its original's place among the originals."""
        return self.spread(np.arange(len(self.originals)))

    def spread(self, of_originals: Vector) -> Vector:
        """A value for each row, from one for each original."""
        values = np.empty(self.n_rows, of_originals.dtype)
        is_original = np.ones(self.n_rows, bool)
        is_original[self.repeats] = False
        values[is_original] = of_originals
        return self.aligned(values)

    def aligned(self, values: Vector) -> Vector:
        """Give each copy its original's value, in place."""
        values[self.repeats] = values[self.sources]
        return values


def find_copies(X: Rows, Y: Rows, coded: Sequence[int] = (), mapper: BlockMap = map_blocks) -> Copies | None:
    """The copies among these rows, or `None`. The columns `coded` of X hold the codes of levels.

    Rows that agree by chance, as those of a few categories do, are no copies. Many rows are partitioned by the
    hash of their features. The first partition decides whether there are copies, and only then are all searched.
    """
    n_partitions = min(-(-len(X) // SAMPLE_ROWS), MOST_PARTITIONS)
    rows, features = _first_partition(X, n_partitions, mapper)
    if not _has_ties(features):
        return None
    targets = _hashes_at(Y, rows)
    ties = _Ties(features, targets)
    if not LEAST_DISTINCT <= len(ties.first) < len(rows) or _is_lookup_table(X, rows[ties.first], coded):
        return None
    # If the whole table is repeated, then of any equal rows only so many are observations.
    multiple = int(np.gcd.reduce(ties.counts))
    by_chance = _agree_by_chance(targets, ties.set_sizes, ties.n_conflicting)
    found = ties.copies(multiple, by_chance)
    if not found.size:
        return None
    if n_partitions == 1:
        return Copies(len(X), *found)
    del rows, features, targets, ties, found
    dtype = np.int32 if len(X) < 2**31 else np.intp
    parts = [
        own[_Ties(features, targets).copies(multiple, by_chance)].astype(dtype)
        for own, features, targets in _partitions(X, Y, n_partitions, mapper)
    ]
    repeats = np.concatenate([part[0] for part in parts])
    repeats.sort()
    sources = np.empty_like(repeats)
    for part in parts:
        sources[np.searchsorted(repeats, part[0])] = part[1]
    return Copies(len(X), repeats, sources)


class _Ties:
    """The rows that agree in both hashes, and whether others have their features and different targets."""

    def __init__(self, features: Vector, targets: Vector) -> None:
        keys = features + ODD * targets
        self._order = np.argsort(keys, kind="stable")
        keys = keys[self._order]
        self._starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        self.first, self.counts = self._order[self._starts], np.diff(self._starts, append=len(keys))
        sets = np.unique(features[self.first], return_inverse=True)[1]
        sizes, is_conflicting = np.bincount(sets, self.counts), np.bincount(sets) > 1
        self.set_sizes, self.n_conflicting = sizes[sizes > 1], int(is_conflicting.sum())
        self._is_conflicting = is_conflicting[sets]

    def copies(self, multiple: int, by_chance: bool) -> Matrix:
        """The rising places of the copies, above those of their originals."""
        observed = -(-self.counts // multiple)
        if not by_chance:
            observed[~self._is_conflicting] = 1
        surplus = self.counts - observed
        ties = np.repeat(np.arange(len(surplus)), surplus)
        ranks = np.arange(len(ties)) - (np.cumsum(surplus) - surplus)[ties]
        starts, observed = self._starts[ties], observed[ties]
        pairs = self._order[np.stack([starts + observed + ranks, starts + ranks % observed])]
        return pairs[:, np.argsort(pairs[0])]


def _first_partition(X: Rows, n_partitions: int, mapper: BlockMap) -> tuple[Indices, Vector]:
    """The rows of one partition, and their hashes. It is drawn by hash, so it has all of a row's copies or none."""
    rows, hashes = [np.zeros(0, np.intp)], [np.zeros(0, np.uint64)]
    found = mapper(X, partial(_in_first_partition, n_partitions))
    for span, (places, own) in zip(X.spans(), found, strict=True):
        rows.append(span.start + places)
        hashes.append(own)
        if sum(map(len, rows)) > 2 * len(X) / n_partitions:  # Very many rows have the same features.
            break
    return np.concatenate(rows), np.concatenate(hashes)


def _in_first_partition(n_partitions: int, block: Block) -> tuple[Indices, Vector]:
    hashes = _hashes_of(block)
    return (places := np.flatnonzero(hashes % n_partitions == 0)), hashes[places]


def _hashes_at(Y: Rows, rows: Indices) -> Vector:
    """The hashes of the rows of these rising numbers."""
    hashes = np.empty(len(rows), np.uint64)
    for span in Y.spans():
        own = slice(*np.searchsorted(rows, [span.start, span.stop]))
        hashes[own] = _hashes_of(Y.read(span)[rows[own] - span.start])
    return hashes


def _partitions(X: Rows, Y: Rows, count: int, mapper: BlockMap) -> Iterator[Matrix]:
    """Each partition's row numbers, above the hashes of their features and targets. They wait in temporary files.

    A partition that very many equal rows have swollen comes in pieces, each of which then keeps an original.
    """
    from dask import config

    directory = config.get("temporary-directory", None) or tempfile.gettempdir()
    with ExitStack() as stack:
        try:
            files = [stack.enter_context(tempfile.TemporaryFile(dir=directory)) for _ in range(count)]
            _deal(X, Y, files, mapper)
        except OSError as error:
            raise StorageError(
                f"Cannot write to {directory}, to look for copies of rows: {error.strerror}. "
                "Free some space there, or point DASK_TEMPORARY_DIRECTORY at a larger disk."
            ) from None
        for file in files:
            file.seek(0)
            while len(records := np.fromfile(file, np.uint64, 6 * (len(X) // count))):
                yield records.reshape(-1, 3).T


def _deal(X: Rows, Y: Rows, files: Sequence[IO[bytes]], mapper: BlockMap) -> None:
    for span, features in zip(X.spans(), mapper(X, _hashes_of), strict=True):
        numbers = np.arange(span.start, span.stop, dtype=np.uint64)
        partitions = (features % len(files)).astype(np.uint8)
        records = np.column_stack([numbers, features, row_hashes(Submatrix(Y, span))])
        ends = np.cumsum(np.bincount(partitions, minlength=len(files)))[:-1]
        for file, own in zip(
            files, np.split(records[np.argsort(partitions, kind="stable")], ends), strict=True
        ):
            file.write(own.tobytes())
            file.flush()


def _agree_by_chance(targets: Vector, sizes: Vector, n_conflicting: int) -> bool:
    """Whether sets of equal features, of these sizes, differ in their targets as often as real observations do."""
    alike = np.square(np.unique(targets, return_counts=True)[1] / len(targets)).sum()
    expected = (1 - alike ** (sizes - 1.0)).sum()  # If the features told nothing of the targets.
    if alike > 0.5 and expected < LEAST_EXPECTED:
        return True
    return bool(
        n_conflicting
        >= expected * (CONFLICTING_SHARE / 10 if np.median(sizes) >= LARGE_SET else CONFLICTING_SHARE)
    )


def weightless_rows(weights: Rows) -> Indices:
    """The rising numbers of the rows of weight zero."""
    return np.concatenate([span.start + np.flatnonzero(weights.read(span) == 0) for span in weights.spans()])


def row_hashes(*members: Rows) -> Vector:
    """A 64-bit hash of each row of these matrices, side by side. Dense and sparse rows hash alike."""
    hashes = np.zeros(len(members[0]), np.uint64)
    for rows in members:
        hashes *= ODD
        for span in rows.spans():
            hashes[span] += _hashes_of(rows.read(span))
    return hashes


def _hashes_of(block: Block) -> Vector:
    if not is_sparse(block):
        hashes, columns = np.empty(len(block), np.uint64), np.arange(block.shape[1])[:, None]
        for span in spans(len(block), max(CACHED_CELLS // max(block.shape[1], 1), 1)):
            hashes[span] = _mixed(block[span].T, columns).sum(axis=0)
        return hashes
    sums = np.concatenate([np.zeros(1, np.uint64), _mixed(block.data, block.indices).cumsum()])
    return np.diff(sums[block.indptr])


def _mixed(values: Vector, columns: Indices) -> Vector:
    """Hash each value with its column. Zero stays zero, so that dense and sparse rows agree."""
    bits = np.add(values, 0.0, dtype=np.float64, order="C").view(np.uint64)  # -0.0 becomes 0.0.
    for factor in ((2 * columns.astype(np.uint64) + 1) * ODD, ODD):
        bits ^= bits >> 32
        bits *= factor
    return bits ^ bits >> 32


def _has_ties(hashes: Vector) -> bool:
    ordered = np.sort(hashes)
    return bool((ordered[1:] == ordered[:-1]).any())


def _is_lookup_table(X: Rows, distinct: Indices, coded: Sequence[int]) -> bool:
    """Whether a few combinations of categories recur so often that new rows will be among them too."""
    if len(distinct) > min(LOOKUP_ROWS, len(X) / LOOKUP_REPEATS):
        return False
    values = np.sort(np.delete(dense(X.take(distinct)), list(coded), axis=1), axis=0)
    gaps = np.diff(values, axis=0)
    steps = gaps / np.where(gaps > 0, gaps, np.inf).min(axis=0)
    # Hours, or the numbers of stores, lie on a grid. So may measured settings, which seldom recur as often.
    is_code = (np.abs(steps - np.round(steps)) < 1e-4).all(axis=0) & (len(X) >= CODE_REPEATS * len(distinct))
    return bool((is_code | ((gaps > 0).sum(axis=0) < FEW_VALUES)).all())
