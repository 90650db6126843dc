"""The kernel families that are worth learning for some rows, each starting from scales that suit those rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, are_binary, column_norms, is_sparse, ratio
from bigkrr.data.training.enriching import TAIL_ROWS
from bigkrr.data.training.tails import is_straighter, limits_for, warp_for
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import OF_SQUARES, Abel, Gaussian, Laplacian, Matern, Periodic, RationalQuadratic
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.geometry import MAX_DIMENSIONS
from bigkrr.kernels.kernel import Clipped, Kernel, Mapped, On, Product, Scaled, Sum, Warp, Warped
from bigkrr.kernels.sphere import Sphere, has_sphere
from bigkrr.selection.pairs import Pair
from bigkrr.selection.parametrised import (
    Combined,
    Distance,
    Fixed,
    OnMappedRows,
    ParametrisedKernel,
    VariedField,
    Weighted,
)
from bigkrr.selection.warps import LearntWarps, bins_for, piecewise

DISTANCES = Abel, Gaussian, Laplacian, Matern, RationalQuadratic
PERIOD_UNIT = 0.005  # A period is learnt within about 5% of the one that is given.
MOST_COLUMN_SCALES = 2000  # More share one scale.
ABSOLUTE_COLUMNS = 128  # With more, the Laplacian kernel is far slower than the others.
MAP_ROWS = 20_000  # With so many in up to three columns, only a kernel that a tree can serve is quick.
SAMPLE_ROWS = 2000
WARPED_ROWS, WARPED_COLUMNS = 2000, 512  # With fewer rows or more columns, warps fit the noise.
FEW_ROWS = 3000  # On so few, a scale for each column may only fit the noise.
FREE, TIED = 1.5, 0.0  # Deviations of each column's log scale about the common one.


@dataclass(frozen=True)
class KernelFamily:
    """A named, parametrised kernel, with the prior of its scales."""

    name: str
    parametrised: ParametrisedKernel
    prior_deviation: float  # Of the prior of each column's log scale about the common one.
    is_by_likelihood: bool = True  # Or else it is learnt by its leave-one-out error.
    pairs: tuple[Pair, ...] = ()

    def __str__(self) -> str:
        return self.name + ", a scale for each column" * bool(self.parametrised.is_column_scale.any())

    @property
    def additions(self) -> int:
        """How many of warps and pairs it has, beyond the scales of its columns."""
        return (not self.is_by_likelihood) + bool(self.pairs)

    def clipped(self, limits: list[Any]) -> "KernelFamily":
        """This family, with the same parameters, on winsorised rows."""
        return replace(self, parametrised=OnMappedRows(Clipped(Gaussian(), limits), self.parametrised))

    def with_pairs(self, weights: dict[Pair, float], X: Matrix) -> "KernelFamily":
        """This family, plus an abel term on each pair. Their parameters come last, and start at these weights."""
        total = self.parametrised
        for (first, second), weight in weights.items():
            term = _parametrised(On(Abel(), first + second), X[:SAMPLE_ROWS], True)
            total = Combined(Sum, total, Weighted(term, weight))
        return replace(self, name=f"{self.name}, with pairs", parametrised=total, pairs=tuple(weights))


def families_for(
    kernels: dict[str, Kernel] | None, X: Block, Y: Matrix, n_rows: int, may_warp: bool
) -> tuple[KernelFamily, list[KernelFamily]]:
    """The pilot family, which is learnt first, and all the families from the simplest on. X and Y are a sample."""
    warps = warps_for(X[:TAIL_ROWS], Y[:TAIL_ROWS]) if may_warp else []
    warped = [] if kernels else _warped_families(X, n_rows)
    kernels = kernels or usual_kernels(X, n_rows)

    def families(warps: list[Warp], in_place: bool, deviation: float, suffix: str = "") -> list[KernelFamily]:
        seen = {
            name: Warped(kernel, warps, in_place) if warps else kernel for name, kernel in kernels.items()
        }
        return [
            KernelFamily(name + suffix, _parametrised(kernel, X[:SAMPLE_ROWS], deviation > 0), deviation)
            for name, kernel in seen.items()
        ]

    if suits_tree(X, n_rows, kernels):  # A tree has no room for further columns.
        free = families([], True, FREE) + (families(warps, True, FREE, " of logarithms") if warps else [])
        return free[0], free
    free = families(warps, False, FREE)
    tied = families(warps, True, TIED) if n_rows <= FEW_ROWS else []
    # Where there are no column scales to tie, the tied family would repeat the free one.
    tied = [one for one, other in zip(tied, free, strict=False) if other.parametrised.is_column_scale.any()]
    return free[0], tied + free + warped


def _warped_families(X: Block, n_rows: int) -> list[KernelFamily]:
    """The family that learns a warp for each column, by leave-one-out error, if the rows are enough for that."""
    if is_sparse(X) or X.shape[1] > WARPED_COLUMNS or n_rows <= WARPED_ROWS or suits_tree(X, n_rows):
        return []
    name = "laplacian + matern" if X.shape[1] <= ABSOLUTE_COLUMNS else "abel"
    kernel, bins = usual_kernels(X, n_rows)[name], bins_for(X[:TAIL_ROWS])
    if not bins:
        parametrised = _parametrised(kernel, X[:SAMPLE_ROWS], True)
        return [KernelFamily(f"{name} by leave-one-out error", parametrised, FREE, False)]
    inner = _parametrised(kernel, piecewise(kernel, bins).map(X[:SAMPLE_ROWS]), True)
    return [KernelFamily(f"{name} of warped columns", LearntWarps(inner, bins), FREE, False)]


def usual_kernels(X: Block, n_rows: int) -> dict[str, Kernel]:
    """The kernels that are tried if none is named. The sum has both steps along the axes and smooth slopes."""
    kernels: dict[str, Kernel] = {"matern": Matern(), "abel": Abel(), "rbf": Gaussian()}
    if X.shape[1] <= ABSOLUTE_COLUMNS and not suits_tree(X, n_rows):
        kernels["laplacian + matern"] = Laplacian() + Matern()
    return kernels


def suits_tree(X: Block, n_rows: int, kernels: dict[str, Kernel] | None = None) -> bool:
    """Whether the rows are so many, in so few columns, that their fits go through the tree."""
    is_on_sphere = any(map(has_sphere, (kernels or {}).values()))  # Its two columns are three dimensions.
    return X.shape[1] + is_on_sphere <= MAX_DIMENSIONS and n_rows > MAP_ROWS


def warps_for(X: Block, Y: Matrix) -> list[Warp]:
    """Logarithmic warps for the long-tailed columns."""
    if is_sparse(X) or X.shape[1] > MOST_COLUMN_SCALES:
        return []
    warps = (warp_for(index, column) for index, column in enumerate(X.T))
    return [warp for warp in warps if warp and not is_straighter(warp, X[:, warp.column], Y)]


def winsorising_limits(X: Block) -> list[Any]:
    """Limits for the columns that have a few outlying values."""
    if is_sparse(X) or X.shape[1] > MOST_COLUMN_SCALES:
        return []
    return list(filter(None, (limits_for(index, column) for index, column in enumerate(X[:TAIL_ROWS].T))))


def _parametrised(kernel: Any, X: Block, per_column: bool | None) -> ParametrisedKernel:
    """Parametrise a kernel's scales and weights. If `per_column` is None, the columns share a unit, and keep it."""
    if type(kernel) is Sum:
        left, right = (_parametrised(part, X, per_column) for part in kernel.parts)
        if kernel.left == kernel.right and isinstance(
            right, Distance
        ):  # Equal terms would get equal gradients.
            right = replace(right, start=4 * right.start)
        return Combined(
            Sum, *(part if isinstance(part, Weighted) else Weighted(part, 0.5) for part in (left, right))
        )
    if type(kernel) is Product:
        return Combined(Product, *(_parametrised(part, X, per_column) for part in kernel.parts))
    if type(kernel) is Scaled and kernel.factor > 0:
        return Weighted(_parametrised(kernel.kernel, X, per_column), kernel.factor)
    if isinstance(kernel, Mapped):
        is_map = type(kernel) is Sphere and X.shape[1] == 2
        return OnMappedRows(
            kernel, _parametrised(kernel.kernel, kernel.map(X), None if is_map else per_column)
        )
    if type(kernel) is Periodic:
        return VariedField(VariedField(Fixed(kernel), "gamma"), "period", PERIOD_UNIT)
    if type(kernel) is RationalQuadratic:
        return VariedField(_distance(kernel, X, per_column), "alpha")
    if type(kernel) in DISTANCES:
        return _distance(kernel, X, per_column)
    return Weighted(Fixed(kernel), 1 / (float(np.abs(kernel.diagonal(X[:200])).mean()) or 1))


def _distance(kernel: Any, X: Block, per_column: bool | None) -> Distance:
    """Parametrise a kernel of distances. It starts from its gamma, or if that is 1 from the median distance."""
    is_plain = per_column is None or is_sparse(X) or X.shape[1] > MOST_COLUMN_SCALES
    if kernel.gamma != 1.0:
        start = np.sqrt(kernel.gamma) if type(kernel) in OF_SQUARES else np.asarray(kernel.gamma)
        start = start if is_plain else np.broadcast_to(start, X.shape[1:])
    else:
        start = 1.0 if is_plain else _inverse_spreads(X)
        metric, few = kernel.formula.metric, X[:300] * start
        distances = metrics.measure(Formula(metric, Profile.POWER), few, few)
        typical = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        start = start / (math.sqrt(typical) if metric == Metric.SQUARED else typical)
    return Distance(kernel, start, bool(per_column) and not is_plain and X.shape[1] > 1)


def _inverse_spreads(X: Matrix) -> Vector:
    """One over each column's deviation. A binary column has half its range, or a rare level would weigh most."""
    deviations = column_norms(X - X.mean(axis=0)) / math.sqrt(len(X))
    spreads = np.where(are_binary(X), np.ptp(X, axis=0) / 2, deviations)
    return ratio(np.ones(len(spreads)), spreads)
