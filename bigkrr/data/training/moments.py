"""Column means and spreads of a matrix that is seen a block at a time, and the offsets and scales that follow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import EPSILON, Block, Matrix, Vector, column_dots, is_sparse, ratio
from bigkrr.errors import InputError

# Spreads, relative to the mean, that arithmetic leaves in a constant.
DOUBLE_ROUNDING = 32 * EPSILON
SINGLE_ROUNDING = 2 * float(np.finfo(np.float32).eps)
RANGE_IN_DEVIATIONS = 16  # A rare value that lies further out is no rounding.
LARGEST_WIDENED = 1e4  # Larger numbers may be exact in float32 by design, as 1e6 + 0.25 is.
LEAST_ROUND_BIT = 2.0**-17  # Relative to a number. One with no finer bit was not left by rounding.
LONG_ROW = 1024


class Moments:
    """Merges blocks by the formula of Chan, Golub and LeVeque (1979). NaN cells are left out."""

    def __init__(self, n_columns: int, is_single: Vector | bool = False) -> None:
        """`is_single` tells which columns were stored as float32."""
        self.count = np.zeros(n_columns)
        self.squares = np.zeros(n_columns)  # Of the deviations from the mean.
        self.mean = np.zeros(n_columns)
        self.ranges = np.full((n_columns, 2), np.nan)
        self._is_single = is_single

    @property
    def deviation(self) -> Vector:
        """The standard deviation: zero for a constant column, and infinite or NaN if it overflows."""
        deviation = np.sqrt(ratio(self.squares, self.count))
        return np.where(self.is_constant, 0.0, deviation)

    @property
    def is_constant(self) -> Vector:
        """Whether a column's values differ by rounding at most, as 0.3 and 0.1 + 0.2 do."""
        ends, size = self.ranges, np.abs(self.mean)
        with np.errstate(over="ignore", invalid="ignore"):
            is_widened = (ends.astype(np.float32) == ends).all(axis=1) & (size < LARGEST_WIDENED)
            width = ends[:, 1] - ends[:, 0]
        is_exact = (ends == np.floor(ends)).all(axis=1) & (size <= np.where(self._is_single, 2**24, 2**53))
        rounding = size * np.where(is_widened | self._is_single, SINGLE_ROUNDING, DOUBLE_ROUNDING) * ~is_exact
        deviation = np.sqrt(ratio(self.squares, self.count))
        is_close = (deviation <= rounding) & (width <= RANGE_IN_DEVIATIONS * rounding)
        return ~(width > 0) | is_close | _has_lost_digits(ends, width, size)

    @classmethod
    def of(cls, block: Block) -> "Moments":
        moments = cls(block.shape[1])
        if not block.shape[0]:
            return moments
        with np.errstate(over="ignore", invalid="ignore"):
            moments.count, moments.mean, moments.squares = (_of_sparse if is_sparse(block) else _of_dense)(
                block
            )
        for end, extreme in zip(moments.ranges.T, (np.fmin, np.fmax), strict=True):
            if is_sparse(block):
                extreme.at(end, block.indices, block.data.astype(np.float64))
                has_zeros = np.bincount(block.indices, minlength=len(end)) < block.shape[0]
                extreme(end, 0, out=end, where=has_zeros)
            else:
                end[:] = _extremes(extreme, block)
        return moments

    def add(self, block: Block) -> None:
        self.merge(Moments.of(block))

    def merge(self, later: "Moments") -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            share = ratio(later.count, self.count + later.count)
            step = later.mean - self.mean
            self.squares += later.squares + step * (step * self.count * share)
            self.mean += step * share
            self.count += later.count
        for end, other, extreme in zip(self.ranges.T, later.ranges.T, (np.fmin, np.fmax), strict=True):
            extreme(end, other, out=end)


@dataclass(frozen=True)
class Scaling:
    """Whether columns are centred, and whether they are divided by their standard deviations."""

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


def _extremes(extreme: np.ufunc, block: Matrix) -> Vector:
    """Each column's least or greatest value. NumPy is slow on short rows, so many are laid end to end first."""
    count = LONG_ROW // max(block.shape[1], 1)
    if block.flags.c_contiguous and 1 < count < len(block):
        whole = len(block) // count * count
        folded = extreme.reduce(block[:whole].reshape(whole // count, -1), axis=0)
        block = np.concatenate([folded.reshape(count, -1), block[whole:]])
    return extreme.reduce(block, axis=0)


def _has_lost_digits(ends: Matrix, width: Vector, size: Vector) -> Vector:
    """Whether one end is the other with its last bits rounded off, as float32(0.3) and 1000.1 - 1000 are.

    The ends of a true spread have bits far finer than its width, unless they are round numbers such as 1000.5.
    """
    fractions, exponents = np.frexp(np.nan_to_num(ends))
    bits = np.ldexp(fractions, 53).astype(np.int64)
    last_bit = np.ldexp((bits & -bits).astype(np.float64), exponents - 53)
    is_cut = (width[:, None] / 2 <= last_bit) & (last_bit <= size[:, None] * LEAST_ROUND_BIT)
    return is_cut.any(axis=1) & (width <= size * SINGLE_ROUNDING) & (size < LARGEST_WIDENED)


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
