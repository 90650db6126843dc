"""The sample of training rows on which the encoding's choices are made."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, dense
from bigkrr.data.encoding.sampling import EMPTY, Examples
from bigkrr.rows.copies import Copies, find_copies, row_hashes
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import remaining

SAMPLE_ROWS = 300_000
SAMPLE_BYTES = 48_000_000
MOST_CLASSES = 20  # The commonest stand for the target.
FEW_COMBINATIONS, FEW_ROWS_A_LEVEL = 20, 5


class RowSample:
    """Random rows, without their copies. Nothing is read until it is needed.

    `source` has a value for each column of the training rows, and its columns `keys` hold levels or IDs.
    """

    def __init__(
        self, source: Rows, train: Examples, keys: Sequence[int], has_labels: bool, seed: int
    ) -> None:
        self.train, self.has_labels = train, has_labels
        self._source, self._keys = source, list(keys)
        self.random = np.random.default_rng([seed, 3])
        self._size = min(SAMPLE_ROWS, max(SAMPLE_BYTES // (train.X.row_bytes + train.y.row_bytes), 100))

    @cached_property
    def copies(self) -> Copies | None:
        """Rows that hold little but a level repeat because the level does, and are no copies."""
        if (copies := find_copies(self._source, self.train.y, self._keys)) is None or not self._keys:
            return copies
        first = remaining(np.arange(min(copies.n_rows - len(copies.repeats), self._size)), copies.repeats)
        values = np.nan_to_num(self._source.take(first), nan=EMPTY)
        n_others = len(np.unique(row_hashes(MemoryRows(np.delete(values, self._keys, axis=1)))))
        n_levels = max(len(np.unique(values[:, key])) for key in self._keys)
        is_bare = n_others < min(FEW_COMBINATIONS, len(values)) and len(values) < FEW_ROWS_A_LEVEL * n_levels
        return None if is_bare else copies

    @cached_property
    def rows(self) -> Indices:
        repeats = self.copies.repeats if self.copies else np.zeros(0, np.intp)
        n_rows = len(self._source) - len(repeats)
        return remaining(self.random.choice(n_rows, min(n_rows, self._size), replace=False), repeats)

    @cached_property
    def values(self) -> Matrix:
        return np.asfortranarray(self._source.take(self.rows), np.float64)

    @cached_property
    def y(self) -> Matrix:
        return np.asarray(dense(self.train.y.take(self.rows)), np.float64)

    @cached_property
    def targets(self) -> Matrix:
        """Numbers as they are, and classes as columns of 0 and 1."""
        if not self.has_labels:
            return self.y
        counts = np.bincount(self.y[:, 0].astype(np.intp))
        return 1.0 * (np.argsort(-counts)[: np.clip(len(counts) - 1, 1, MOST_CLASSES)] == self.y)

    @cached_property
    def weights(self) -> Vector:
        weights = self.train.weights
        return np.ones(len(self.rows)) if weights is None else weights.take(self.rows)[:, 0] + 1e-300
