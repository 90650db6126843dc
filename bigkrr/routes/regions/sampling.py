"""Rows as tables of distinct points, and the first pass, which draws a sample of those.

Rows with equal features are one row with their summed weight and mean target: the fit is the same. Each point has a
random key that follows from its features and the seed. So neither a sample nor a table's order depends on the blocks,
the workers or the order of the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, as_view, dense
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.kernel import Combination, Kernel, On
from bigkrr.model.regions import Members
from bigkrr.operators.streamed.passes import total_of
from bigkrr.operators.streamed.sampling import row_uniforms
from bigkrr.routes.folds import Squares
from bigkrr.rows.copies import row_hashes
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.worker_cache import WorkerCache


@dataclass(frozen=True)
class Merger:
    """Merges the rows of a table that the kernel cannot tell apart, and orders them by their keys."""

    n_features: int
    columns: Indices | slice  # Those that the kernel depends on.
    seed: int

    @classmethod
    def of(cls, kernel: Kernel, n_features: int, seed: int) -> "Merger":
        columns = _used_columns(kernel, np.arange(n_features))
        return cls(n_features, as_view(columns if len(columns) else np.arange(1), n_features), seed)

    def keys(self, table: Matrix) -> Vector:
        return row_uniforms(row_hashes(MemoryRows(self._features(table))), [self.seed, 12])

    def merged(self, table: Matrix, most: int | None = None) -> Matrix:
        """The distinct rows, or the `most` of them with the least keys."""
        keys = self.keys(table)
        order = np.argsort(keys)
        is_new = np.diff(keys[order], prepend=-1) > 0
        ties = np.flatnonzero(~is_new)
        is_new[ties] = (self._features(table[order[ties]]) != self._features(table[order[ties - 1]])).any(
            axis=1
        )
        starts = np.append(np.flatnonzero(is_new), len(table))[: None if most is None else most + 1]
        return pooled(table[order[: starts[-1]]], starts[:-1], self.n_features)

    def _features(self, table: Matrix) -> Matrix:
        return table[:, : self.n_features][:, self.columns]


def pooled(table: Matrix, starts: Indices, n_features: int) -> Matrix:
    """One row for each run of rows: the first one's features, the summed weight and the mean targets."""
    if len(starts) == len(table):
        return table
    runs, (_, weights, Y) = table[starts], Members.of(table, n_features)
    _, totals, means = Members.of(runs, n_features)
    totals[:] = np.add.reduceat(weights, starts)
    shares = weights / np.repeat(totals, np.diff(starts, append=len(table)))
    means[:] = np.add.reduceat(shares[:, None] * Y, starts)
    return runs


def _used_columns(kernel: Kernel, columns: Indices) -> Indices:
    if isinstance(kernel, On):
        return np.unique(_used_columns(kernel.kernel, columns[list(kernel.columns)]))
    if isinstance(kernel, Combination):
        return np.unique(np.concatenate([_used_columns(part, columns) for part in kernel.parts]))
    scales = kernel.formula.column_scale if isinstance(kernel, Builtin) else None
    return columns if scales is None or len(scales) != len(columns) else columns[scales != 0]


def tables_of(blocks: Iterator[list[Block]]) -> Iterator[Matrix]:
    """Blocks of X, Y and the weights as tables, without the rows that have no weight."""
    for X, Y, weights in blocks:
        weights = np.ones((X.shape[0], 1)) if weights is None else weights
        table = np.hstack([dense(X), weights, dense(Y)], dtype=np.float64)
        if len(table := table if weights.all() else table[weights[:, 0] > 0]):
            yield table


@dataclass(frozen=True)
class Sample:
    """The distinct rows with the least keys, and sums over all the rows. Samples can be added."""

    merger: Merger
    size: int
    table: Matrix
    n_rows: int
    targets: Squares

    def __add__(self, other: "Sample") -> "Sample":
        table = self.merger.merged(np.concatenate([self.table, other.table]), self.size)
        return Sample(self.merger, self.size, table, self.n_rows + other.n_rows, self.targets + other.targets)

    @property
    def members(self) -> Members:
        return Members.of(self.table, self.merger.n_features)

    @property
    def n_distinct(self) -> int:
        """The number of distinct rows in all the data; an estimate, if they are more than the sample."""
        if len(self.table) < self.size:
            return len(self.table)
        return int(np.clip(self.size / self.merger.keys(self.table[-1:])[0], self.size, self.n_rows))

    @property
    def deviations(self) -> Vector:
        """Each target's weighted standard deviation; its size, or 1, if it is constant."""
        deviations, sizes = self.targets.spread / np.sqrt(self.targets.weight), np.abs(self.targets.mean)
        return np.where(deviations > 0, deviations, np.where(sizes > 0, sizes, 1))


def draw(cache: WorkerCache, blocks: Iterator[list[Block]], merger: Merger, size: int) -> list[Sample]:
    """The task that samples some blocks. It gives no sample if none of their rows has weight."""

    def sample_of(table: Matrix) -> Sample:
        _, weights, Y = Members.of(table, merger.n_features)
        return Sample(merger, size, merger.merged(table, size), len(Y), Squares.of(Y, Y[:, None], weights))

    return joined([total_of(map(sample_of, tables_of(blocks)))], [])


def joined(one: list[Sample], other: list[Sample]) -> list[Sample]:
    total = total_of(iter(one + other))
    return [] if total is None else [total]
