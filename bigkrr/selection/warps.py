"""Input warping: a monotone, piecewise-linear map of each column, whose slopes are learnt with the kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_dots
from bigkrr.kernels.kernel import Kernel, Piecewise
from bigkrr.selection.parametrised import Gradient, ParametrisedKernel, Pullback

BINS = 12
REACH = 1000  # The outer bins go on for so many times the column's range, so that far rows stay far.


class Bins(NamedTuple):
    """The quantile bins of one column."""

    column: int
    knots: Vector
    rises: Vector  # Of the column's rank over each bin, as shares.

    @classmethod
    def of(cls, column: int, values: Vector) -> "Bins":
        """A frequent value counts for less than its rows, so a column of mostly zeros has bins for the others."""
        distinct, counts = np.unique(values, return_counts=True)
        mass = np.minimum(counts, max(len(values) - counts.max(), 1) / 3)
        ranks = (np.cumsum(mass) - mass / 2) / mass.sum()
        places = np.arange(len(distinct))
        if len(distinct) > BINS + 1:
            places = np.unique(np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], BINS + 1)))
        return cls(column, distinct[places], np.diff(ranks[places]))


def bins_for(X: Matrix) -> list[Bins]:
    """The bins of the columns that have more than two values."""
    return [bins for column, values in enumerate(X.T) if len((bins := Bins.of(column, values)).rises) > 1]


def piecewise(kernel: Kernel, bins: list[Bins], log_slopes: Vector | float = 0.0) -> Piecewise:
    """The kernel on warped columns. With log slopes of 0, they become their ranks."""
    rises, maps = np.concatenate([one.rises for one in bins]) * np.exp(log_slopes), []
    for (column, knots, _), own in zip(bins, np.split(rises, _starts(bins)[1:]), strict=True):
        values, reach = np.append(0, np.cumsum(own)), REACH * np.ptp(knots)
        below, above = reach * (own / np.diff(knots))[[0, -1]]
        maps.append(
            (column, [knots[0] - reach, *knots, knots[-1] + reach], [-below, *values, values[-1] + above])
        )
    return Piecewise(kernel, maps)


def _starts(bins: list[Bins]) -> Vector:
    return np.cumsum([0, *(len(one.rises) for one in bins[:-1])])


@dataclass(frozen=True)
class LearntWarps(ParametrisedKernel):
    """A kernel of distances on warped columns. After its parameters come the log slopes in all the bins."""

    inner: ParametrisedKernel
    bins: list[Bins]

    @cached_property
    def is_column_scale(self) -> Vector:
        return np.append(self.inner.is_column_scale, np.zeros(len(self._by_bin[0]), bool))

    def precisions(self, column_deviation: float) -> Vector:
        """The log slopes have a standard normal prior."""
        return np.append(self.inner.precisions(column_deviation), np.ones(len(self._by_bin[0])))

    def kernel(self, theta: Vector, scale_factor: float = 1.0) -> Kernel:
        own, log_slopes = np.split(theta, [self.inner.size])
        return piecewise(self.inner.kernel(own, scale_factor), self.bins, log_slopes)

    def evaluate(self, theta: Vector, X: Block) -> tuple[Matrix, Pullback]:
        own, log_slopes = np.split(theta, [self.inner.size])
        (columns, left, width, rises, least, most), starts = self._by_bin, _starts(self.bins)
        parts = np.clip((X[:, columns] - left) / width, least, most) * (rises * np.exp(log_slopes))
        warped = X.copy()
        warped[:, columns[starts]] = np.add.reduceat(parts, starts, axis=1)
        K, pullback = self.inner.evaluate(own, warped)

        def through_warps(G: Matrix) -> Gradient:
            inner = pullback(G)
            return Gradient(np.append(inner.theta, column_dots(parts, inner.rows[:, columns])))

        return K, through_warps

    @cached_property
    def _by_bin(self) -> list[Vector]:
        """Each bin's column, left end, width and rise; and the shares of that rise that a row can have."""

        def of_column(column: int, knots: Vector, rises: Vector) -> tuple[Vector, ...]:
            widths, least, most = np.diff(knots), np.zeros(len(rises)), np.ones(len(rises))
            least[0], most[-1] = [0, 1] + REACH * np.ptp(knots) / widths[[0, -1]] * [-1, 1]
            return np.full(len(rises), column), knots[:-1], widths, rises, least, most

        return [np.concatenate(parts) for parts in zip(*(of_column(*one) for one in self.bins), strict=True)]
