"""What a fit is given: encoded rows and their encoding; and the sample of them on which that is chosen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, dense
from bigkrr.data.encoding.encoding import Encoding
from bigkrr.data.encoding.moments import Moments
from bigkrr.data.encoding.sampling import EMPTY, Examples, Sampling
from bigkrr.data.staging import Stage
from bigkrr.data.tables.spelling import UNSEEN, Levels, level_key
from bigkrr.errors import InputError
from bigkrr.rows.copies import Copies, find_copies, row_hashes
from bigkrr.rows.sources import BlockMap, MemoryRows, Rows, map_blocks
from bigkrr.rows.views import remaining
from bigkrr.runtime.budget import Budget

SAMPLE_ROWS = 300_000
SAMPLE_BYTES = 48_000_000
MOST_CLASSES = 20  # The commonest stand for the target.
FEW_COMBINATIONS, FEW_ROWS_A_LEVEL = 20, 5


@dataclass(frozen=True)
class TrainingSet:
    train: Examples
    test: Examples | None
    encoding: Encoding
    is_encoded_as_before: bool = False  # Whether the features are those of an earlier model.
    mapper: BlockMap = map_blocks  # For passes over these rows, where they are held.


@dataclass(frozen=True)
class Scaling:
    centre: bool = True
    scale: bool = True
    measure: bool = True  # The columns of a precomputed kernel are no features, and have no ranges to keep.

    def of(self, moments: Moments, names: Sequence[str] | None = None) -> tuple[Vector, Vector]:
        """Each column's offset and scale."""
        deviation = moments.deviation
        is_too_small = (deviation == 0) & ~moments.is_constant & self.scale
        for size, is_refused in (("large", ~np.isfinite(deviation)), ("small", is_too_small)):
            if is_refused.any():
                column = int(is_refused.argmax())
                name = f'"{names[column]}"' if names else column
                raise InputError(f"Column {name} holds numbers too {size} to square in float64. Rescale it.")
        # The rounding in a large constant must stay small too.
        of_constant = np.where(np.ptp(moments.ranges, axis=1) > 0, np.maximum(np.abs(moments.mean), 1), 1)
        return (
            moments.mean if self.centre else np.zeros_like(deviation),
            np.where(deviation > 0, deviation, of_constant) if self.scale else np.ones_like(deviation),
        )


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Levels in the order of their features. Numbers sort by value."""

    def rank(level: str) -> tuple[float, str, str]:
        key = level_key(level)
        return float(key) if key.removeprefix("-").replace(".", "", 1).isdecimal() else np.inf, key, level

    return tuple(sorted(levels, key=rank))


def recoding(spellings: Sequence[str], levels: Sequence[str]) -> Vector:
    """The code among `levels` of each spelling, as at predict; and last, that of `UNSEEN` itself."""
    return np.array([*map(Levels(levels).code, spellings), UNSEEN], np.float64)


def count_codes(codes: Rows, n_levels: int) -> Vector:
    counts = np.zeros(n_levels, np.intp)
    for span in codes.spans():
        counts += np.bincount(codes.read(span)[:, 0].astype(np.intp), minlength=n_levels)
    return counts


def order_labels(
    train: Examples, test: Examples | None, spellings: Sequence[str], labels: Sequence[str], budget: Budget
) -> tuple[Examples, Examples | None]:
    """Renumber the targets, which are codes of `spellings`, as codes of the training rows' `labels`."""
    recode = np.nan_to_num(recoding(spellings, labels), nan=UNSEEN)
    if len(labels) < 2:
        raise InputError(f'The target has only one label, "{labels[0]}", so there is nothing to learn.')

    def recoded(examples: Examples) -> Examples:
        stage = Stage(budget, "y")
        for span in examples.y.spans():
            stage.put(span.start, recode[examples.y.read(span)[:, 0].astype(np.intp)])
        return replace(examples, y=stage.finish())

    return recoded(train), test and recoded(test)


def describe_rows(n_rows: int, train: Examples, test: Examples | None, sampling: Sampling) -> str:
    n_test = len(test.X) if test else 0
    note = f"Training rows: {len(train.X):,}"
    if len(train.X) + n_test < n_rows:
        note += f", drawn at random from {n_rows:,} (--max-rows {sampling.max_rows})"
    which = {"shuffled": "", "blocks": ", in whole blocks"}.get(sampling.order, " from the end")
    which += ", in whole groups" * sampling.is_grouped
    return f"{note}. Held out: {n_test:,}{which}." if test else f"{note}."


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
