"""What a fit is given: staged examples and their encoding; and the sample of them on which that is chosen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, dense
from bigkrr.data.encoding.encoding import Encoding
from bigkrr.data.staging import MEMORY_SHARE, Part, Stages, joined_parts, part_size
from bigkrr.errors import InputError
from bigkrr.rows.copies import Copies, find_copies, row_hashes
from bigkrr.rows.sources import BlockMap, MemoryRows, Rows, map_blocks
from bigkrr.rows.views import remaining
from bigkrr.runtime.budget import Budget

# An empty cell among staged values. NaN would not do, since a lost chunk reads as that.
EMPTY = float(np.finfo(np.float32).min)

SAMPLE_ROWS = 300_000
SAMPLE_BYTES = 48_000_000
MOST_CLASSES = 20  # The commonest stand for the target.
FEW_COMBINATIONS, FEW_ROWS_A_LEVEL = 20, 5


@dataclass(frozen=True)
class Examples:
    """The same rows of X, y, the weights and the groups, which are its *members*."""

    X: Rows
    y: Rows
    weights: Rows | None = None
    groups: Rows | None = None  # A number for each row. Those with the same one are never parted.

    def viewed(self, view: Callable[[Rows], Rows]) -> "Examples":
        """This view of each member; a copy of it, for one that is in memory."""
        views = {name: view(rows) for name, rows in vars(self).items() if rows is not None}
        return Examples(**{name: rows.load() if rows.in_memory else rows for name, rows in views.items()})

    def parts(self) -> Iterator[Part]:
        members = {name: rows for name, rows in vars(self).items() if rows is not None}
        for span in max(members.values(), key=lambda rows: rows.row_bytes).spans():
            yield {
                name: rows.read(span)[:, 0] if rows.is_vector else rows.read(span)
                for name, rows in members.items()
            }


@dataclass(frozen=True)
class TrainingSet:
    train: Examples
    test: Examples | None
    encoding: Encoding
    is_encoded_as_before: bool = False  # Whether the features are those of an earlier model.
    mapper: BlockMap = map_blocks  # For passes over these rows, where they are held.


def staged(
    parts: Iterable[Part], budget: Budget, name: str, joins: bool = True, share: float = MEMORY_SHARE
) -> Examples:
    """All the rows of these parts. Unless it `joins` them, blocks of X that are in memory stay apart."""
    stages, n_rows = Stages(budget, share), 0
    for order, part in enumerate(joined_parts(parts)):
        stages.put(order, part)
        n_rows += part_size(part)
    require_rows(n_rows, name)
    return Examples(**stages.finish(joins=joins))


def require_rows(n_rows: int, name: str) -> None:
    if not n_rows:
        raise InputError(f"{name} has no rows to fit: none at all, or none left after dropping empty cells.")


class RowSample:
    """Random rows, without their copies. Nothing is read until it is needed.

    `source` has a value for each column of the training rows, and its columns `keys` hold levels or IDs.
    """

    def __init__(
        self,
        source: Rows,
        train: Examples,
        keys: Sequence[int],
        has_labels: bool,
        seed: int,
        mapper: BlockMap,
    ) -> None:
        self.train, self.has_labels = train, has_labels
        self._source, self._keys, self._mapper = source, list(keys), mapper
        self.random = np.random.default_rng([seed, 3])
        self._size = min(SAMPLE_ROWS, max(SAMPLE_BYTES // (train.X.row_bytes + train.y.row_bytes), 100))

    @cached_property
    def copies(self) -> Copies | None:
        """Rows that hold little but a level repeat because the level does, and are no copies."""
        copies = find_copies(self._source, self.train.y, self._keys, self._mapper)
        if copies is None or not self._keys:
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
