"""Rows that are copies of others, in both features and targets.

A copy is no second observation. On both sides of a split, or in one likelihood, it passes for proof of no noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Vector, dense, is_sparse
from bigkrr.rows.sources import Rows

SAMPLE_ROWS = 2_000_000  # Of more rows, about so many are searched before all are.
LEAST_DISTINCT = 10  # Fewer rows cannot be validated on.
CONFLICTING_SHARE = (
    0.2  # Of the conflicts that chance alone would give. Real observations have at least so many.
)
LEAST_EXPECTED = 5  # Conflicts. Their absence proves nothing where fewer are expected.
LARGE_SET = (
    10  # Rows of equal features. Where such sets are usual, a tenth of those conflicts is proof enough.
)
LOOKUP_ROWS, LOOKUP_REPEATS, CODE_REPEATS, FEW_VALUES = 100, 5, 20, 12
ODD = np.uint64(0x9E3779B97F4A7C15)


class Copies(NamedTuple):
    """Which rows are copies of which."""

    originals: Indices  # The rising numbers of the rows that are no copy of an earlier one.
    codes: Indices  # For each row, its original's place among those.

    @property
    def repeats(self) -> Indices:
        """The rising numbers of all the other rows."""
        return np.delete(np.arange(len(self.codes)), self.originals)


def find_copies(X: Rows, Y: Rows, coded: Sequence[int] = ()) -> Copies | None:
    """The copies among these rows, or `None`. The columns `coded` of X hold the codes of levels.

    Rows that agree by chance, as those of a few categories do, are no copies.
    """
    if len(X) > SAMPLE_ROWS and not _has_ties(_sampled_hashes(X)):
        return None
    if not _has_ties(of_features := row_hashes(X)):
        return None
    of_targets = row_hashes(Y)
    _, first, inverse, counts = np.unique(
        of_features + ODD * of_targets, return_index=True, return_inverse=True, return_counts=True
    )
    if not LEAST_DISTINCT <= len(first) < len(X) or _is_lookup_table(X, first, coded):
        return None
    _, sets, sizes = np.unique(of_features, return_inverse=True, return_counts=True)
    is_conflicting = np.bincount(sets[first]) > 1
    # If the whole table is repeated, then of any equal rows only so many are observations.
    observed = counts // np.gcd.reduce(counts)
    if not _agree_by_chance(of_targets, sizes[sizes > 1], is_conflicting.sum()):
        observed[~is_conflicting[sets[first]]] = 1
    order, starts = np.argsort(inverse, kind="stable"), (np.cumsum(counts) - counts)[inverse]
    copies = Copies(
        *np.unique(order[starts + (np.argsort(order) - starts) % observed[inverse]], return_inverse=True)
    )
    return copies if len(copies.originals) < len(X) else None


def _agree_by_chance(targets: Vector, sizes: Indices, n_conflicting: int) -> bool:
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


def _sampled_hashes(X: Rows) -> Vector:
    """The hashes of a sample of rows. It is drawn by hash, so it has all of a row's copies or none."""
    blocks = (_hashes_of(X.read(span)) for span in X.spans())
    return np.concatenate([hashes[hashes % (len(X) // SAMPLE_ROWS + 1) == 0] for hashes in blocks])


def _hashes_of(block: Block) -> Vector:
    if not is_sparse(block):
        return _mixed(block, np.arange(block.shape[1])).sum(axis=1)
    sums = np.concatenate([np.zeros(1, np.uint64), _mixed(block.data, block.indices).cumsum()])
    return np.diff(sums[block.indptr])


def _mixed(values: Vector, columns: Indices) -> Vector:
    """Hash each value with its column. Zero stays zero, so that dense and sparse rows agree."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0.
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
