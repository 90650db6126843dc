"""Column means and spreads of a matrix that is seen a block at a time."""

import numpy as np
from scipy import sparse

from bigkrr.arrays import EPSILON, Block, Matrix, Vector, column_dots, ratio


class Moments:
    """Merges blocks by the formula of Chan, Golub and LeVeque (1979). NaN cells are left out."""

    def __init__(self, n_columns: int) -> None:
        self.count = np.zeros(n_columns)
        self.squares = np.zeros(n_columns)  # Of the deviations from the mean.
        self.mean = np.zeros(n_columns)

    @property
    def deviation(self) -> Vector:
        """The standard deviation: zero for a constant column, and infinite or NaN if it overflows."""
        deviation = np.sqrt(ratio(self.squares, self.count))
        return np.where(deviation <= EPSILON * np.abs(self.mean) / 4, 0.0, deviation)

    def add(self, block: Block) -> None:
        if not block.shape[0]:
            return
        with np.errstate(over="ignore", invalid="ignore"):
            count, mean, squares = _of_sparse(block) if sparse.issparse(block) else _of_dense(block)
            share = ratio(count, self.count + count)
            step = mean - self.mean
            self.squares += squares + step * (step * self.count * share)
            self.mean += step * share
            self.count += count


def _of_dense(block: Matrix) -> tuple[Vector, Vector, Vector]:
    # Measured from one of its own values, a constant column is exactly zero.
    origin = block[0].astype(np.float64)
    shifted = block - origin
    total = shifted.sum(axis=0)
    count = np.full(block.shape[1], float(len(block)))
    gappy = np.flatnonzero(np.isnan(total))
    if len(gappy):
        values = block[:, gappy]
        is_missing = np.isnan(values)
        origin[gappy] = np.nan_to_num(np.fmax.reduce(values, axis=0))
        count[gappy] -= is_missing.sum(axis=0)
        values = np.where(is_missing, 0.0, values - origin[gappy])
        total[gappy] = values.sum(axis=0)
        shifted[:, gappy] = np.where(is_missing, ratio(total[gappy], count[gappy]), values)
    mean = ratio(total, count)
    shifted -= mean
    return count, origin + mean, column_dots(shifted, shifted)


def _of_sparse(block: Block) -> tuple[Vector, Vector, Vector]:
    n_rows, n_columns = block.shape

    def column_sums(values: Vector | None) -> Vector:
        return np.bincount(block.indices, values, n_columns).astype(np.float64)

    mean = column_sums(block.data) / n_rows
    mean += (column_sums(block.data - mean[block.indices]) - (n_rows - column_sums(None)) * mean) / n_rows
    squares = column_sums((block.data - mean[block.indices]) ** 2) + (n_rows - column_sums(None)) * mean**2
    return np.full(n_columns, float(n_rows)), mean, squares
