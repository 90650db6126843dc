"""The dual ridge system, how its residual is judged, and what the solvers need of K and of a preconditioner.

With S = √W, and P the projection away from √w if there is an intercept, it is (P S K S P + αI) u = P S y, and
the coefficients are c = S P u.

A residual that is small beside ‖y‖ may still be large beside most rows, if an outlier, a heavy weight or an offset
makes up that norm. So a residual is also taken as a change of the targets, and set against their spread.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, as_view, column_norms, compact, ratio
from bigkrr.solvers.solution import FLOOR_FACTOR, DualSolution, Stop, rkhs_norms, stop_reason
from bigkrr.solvers.vectors import (
    LOCAL,
    Readable,
    Vectors,
    VectorSpace,
    dots,
    norms,
    rowwise,
    space_of,
    sums,
    take,
)

# "low" may be right to a few digits only. "verified" is "full", and trusts nothing that was stored.
Accuracy = Literal["low", "full", "verified"]

SAMPLE_ROWS = 1001
SLACK = 6.0  # Times the median deviation: ordinary targets, heavy-tailed ones too, are judged by ‖y‖ alone.
APART = 100.0  # A tenth of the targets that lie so much closer than the median says are of another scale.
LEAST_CROWD = 8
REACH = 1e-8  # Of ‖y‖: with the usual tol, about what float64 resolves.
LEAST_SPREAD_TOL = 1e-5  # A solve that cannot bring the bulk's residual under `tol` may still pass with this.


class KernelOperator(Protocol):
    """Products with the kernel matrix K. An operator knows no targets, penalties or settings."""

    @property
    def sizes(self) -> Vector:
        """s, with |Kᵢⱼ| about sᵢ sⱼ on average. It tells how a product is rounded."""

    def matmul(self, V: Vectors, accuracy: Accuracy = "verified") -> Vectors: ...

    def invalidate(self) -> bool:
        """Discard whatever may have made K seem indefinite, and say whether there was any."""

    # The rest is for an operator whose verified products are still approximate.
    error_share: float  # Of tol, left for their error.

    def error_estimate(self, C: Vectors, products: Vectors) -> Vectors | None:
        """Vectors whose norms are about those of `products` − K C, under any weights; `None` if that is exact."""

    def tighten(self, factor: float, may_give_up: bool = False) -> bool:
        """Multiply the error by this, or else give way to exact products. False if neither happens."""


class Preconditioner(Protocol):
    """An approximate inverse of one system."""

    rank: int
    is_low_precision: bool  # Whether its own rounding could stall a solve.

    def apply(self, R: Vectors, columns: Indices) -> Vectors:
        """A positive definite approximation of the inverse, for these columns of one system."""


class TallMatrix(Protocol):
    """A low-rank factor F, with K ≈ F Fᵀ."""

    @property
    def rank(self) -> int: ...

    @property
    def is_low_precision(self) -> bool: ...

    def project(self, V: Matrix) -> Matrix:
        """FᵀV"""

    def expand(self, C: Matrix) -> Matrix:
        """F @ C"""

    def weighted_products(self, weights: Vector) -> Matrix:
        """FᵀWF"""


class UsedRows(NamedTuple):
    """The rows that have a weight."""

    size: int
    sample: Indices

    @classmethod
    def of(cls, weights: Matrix) -> "UsedRows":
        """Those of one column of weights."""
        used = None if compact(weights).all() else np.flatnonzero(weights)
        size = len(weights if used is None else used)
        few = (
            np.arange(size)
            if size <= SAMPLE_ROWS
            else np.random.default_rng(0).choice(size, SAMPLE_ROWS, False)
        )
        return cls(size, few if used is None else used[few])


class TargetSpread(NamedTuple):
    """The spread of the ordinary targets, as norms for each column; infinite where the targets do not vary."""

    median: Vector  # If every row varied as the median one does, or a tight minority. A solve aims at this.
    upper: Vector  # If every row varied as that at the 90th percentile does. Missing this warns or raises.

    @classmethod
    def of(cls, Y: Vectors, used: UsedRows, weights: Vectors) -> "TargetSpread":
        few, length = used.sample, norms(Y if used.size == Y.shape[0] else Y * (weights > 0))
        sample = np.sort(take(Y, few), axis=0)
        middle = sample[len(few) // 2]
        deviations = np.sort(np.abs(sample - middle), axis=0)
        # Targets that equal the median say nothing of the scale.
        n_equal = (deviations <= 100 * EPSILON * np.abs(middle)).sum(axis=0)
        n_others, columns = np.maximum(len(few) - n_equal - 1, 0), np.arange(len(middle))
        deviations = np.vstack([deviations, np.full(len(middle), np.inf)]) * (SLACK * np.sqrt(used.size))
        half, most = (deviations[n_equal + (share * n_others).astype(int), columns] for share in (0.5, 0.9))
        crowd = SLACK * np.sqrt(used.size) * _tightest(sample)
        half = np.where(APART * crowd < half, crowd, half)
        return cls(np.maximum(half, REACH * next(length)), most)


def _tightest(ordered: Matrix) -> Vector:
    """The least range that holds a tenth of a column's distinct values. The ordinary rows may be the fewer."""
    is_repeat = np.diff(ordered, axis=0, prepend=-np.inf) <= 100 * EPSILON * np.abs(ordered)
    distinct = np.sort(np.where(is_repeat, np.nan, ordered), axis=0)
    ends = np.arange(len(ordered))[:, None] + np.maximum((~is_repeat).sum(axis=0) // 10, LEAST_CROWD)
    ranges = np.take_along_axis(distinct, np.minimum(ends, len(ordered) - 1), axis=0) - distinct
    return np.where((ends < len(ordered)) & (ranges > 0), ranges, np.inf).min(axis=0)


Columns = Indices | slice

ALL = slice(None)
DOUBTFUL_FLOOR = 1e-3  # Past this, a small residual may only show that a badly rounded K was solved well.


class System(ABC):
    """(P SᵀK S P + αI) U = B, for columns that each have a penalty, and belong to a group that shares S."""

    alphas: Vector
    groups: Indices
    has_targets = False

    @cached_property
    @abstractmethod
    def right_side(self) -> Matrix: ...

    @property
    def shape(self) -> tuple[int, ...]:
        return self.right_side.shape

    @abstractmethod
    def lift(self, U: Matrix, columns: Columns = ALL) -> Matrix:
        """S P U: from unknowns to coefficients."""

    @abstractmethod
    def lower(self, V: Matrix, columns: Columns = ALL) -> Matrix:
        """P SᵀV"""

    @abstractmethod
    def factor_products(self, factor: TallMatrix) -> Iterator[Matrix]:
        """GᵀG for each group, where G = P SᵀF."""

    @abstractmethod
    def solution(self, U: Matrix, products: Matrix, sizes: Vector, stop: Stop, tol: float) -> DualSolution:
        """Judge unknowns U, given the float64 products K S P U and the operator's `sizes`."""

    def scattered(self, space: VectorSpace) -> "System":
        """The system for vectors of this space."""
        return self

    def errors(self, R: Vectors, columns: Columns = ALL) -> Vector:
        """The relative size of each column of residuals, which a solve has to bring under `tol`."""
        return ratio(next(norms(R)), self._scale[columns])

    def effect_of(self, errors: Matrix) -> Vector:
        """How much these errors in K c change each relative residual."""
        return ratio(column_norms(self.lower(errors)), self._scale)

    def residuals(self, U: Vectors, products: Vectors) -> Vectors:
        """The residuals of the unknowns U, given their products K S P U."""
        R = self.lower(products)
        R += self.alphas * U
        return np.subtract(self.right_side, R, out=R)

    @cached_property
    def _scale(self) -> Vector:
        return next(norms(self.right_side))


@dataclass(frozen=True)
class RidgeSystem(System):
    """Independent columns that share K: targets, penalties or folds. A fold gives its held-out rows zero weight."""

    Y: Readable  # (n_samples, n_columns). One in storage can only be `scattered`.
    alphas: Vector  # (n_columns,)
    weights: Matrix  # (n_samples, n_groups)
    groups: Indices  # (n_columns,): the weights that each column uses
    fit_intercept: bool = False
    has_targets: bool = False  # Y is the user's, so that its bulk counts too.

    @classmethod
    def of(
        cls,
        Y: Readable,
        alphas: Vector,
        weights: Vector | None,
        fit_intercept: bool = False,
        has_targets: bool = False,
    ) -> "RidgeSystem":
        """A system whose columns all use the same weights."""
        column = np.broadcast_to(1.0, (len(Y), 1)) if weights is None else weights[:, None]
        return cls(Y, alphas, column, np.zeros(Y.shape[1], np.intp), fit_intercept, has_targets)

    def select(self, columns: Columns) -> "RidgeSystem":
        if isinstance(columns, slice) and len(self.alphas[columns]) == len(self.alphas):
            return self
        used, groups = np.unique(self.groups[columns], return_inverse=True)
        return replace(
            self,
            Y=self.Y[:, columns],
            alphas=self.alphas[columns],
            weights=self.weights[:, used],
            groups=groups,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.Y.shape

    @cached_property
    def roots(self) -> Matrix:
        return self.weights if self._is_unweighted else np.sqrt(self.weights)

    @cached_property
    def right_side(self) -> Matrix:
        centred = self.Y - self.means(self.Y) if self.fit_intercept else self.Y
        return self.lower(centred)

    def scattered(self, space: VectorSpace) -> System:
        if space is LOCAL:
            return self
        moved = replace(self, Y=space.scatter(self.Y), weights=space.scatter(self.weights))
        vars(moved).update(_is_unweighted=self._is_unweighted, _used=self._used)
        return moved

    def lift(self, U: Vectors, columns: Columns = ALL) -> Vectors:
        roots = self._roots_of(columns)
        C = self._project(rowwise(np.array, U, np.float64), roots)
        C *= roots
        return C

    def lower(self, V: Vectors, columns: Columns = ALL) -> Vectors:
        roots = self._roots_of(columns)
        return self._project(roots * V, roots)

    def unknowns(self, coefficients: Matrix) -> Matrix:
        """The inverse of `lift`."""
        roots = self._roots_of(ALL)
        return self._project(ratio(coefficients, roots), roots)

    def means(self, V: Vectors) -> Vector:
        """The weighted mean of each column."""
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, self.groups]
        return np.divide(*sums(weights * V, weights))

    def factor_products(self, factor: TallMatrix) -> Iterator[Matrix]:
        """GᵀG for each group. A fold's is that of all the rows less that of its held-out rows, which are fewer."""
        widest = self.weights.max(axis=1)
        whole = None
        for weights in self.weights.T:
            lacking = widest - weights
            if 0 < 2 * lacking.sum() < weights.sum() and not weights[lacking > 0].any():
                whole = factor.weighted_products(widest) if whole is None else whole
                products = whole - factor.weighted_products(lacking)
            else:
                products = factor.weighted_products(weights)
            if self.fit_intercept:
                sums = factor.project(weights[:, None])
                products -= sums @ sums.T / weights.sum()
            yield products

    def errors(self, R: Vectors, columns: Columns = ALL) -> Vector:
        if not self.has_targets:
            return super().errors(R, columns)
        plain, as_targets = self._norms(R, columns)
        return np.maximum(ratio(plain, self._scale[columns]), as_targets / self._bulk.median[columns])

    def solution(self, U: Vectors, products: Vectors, sizes: Vector, stop: Stop, tol: float) -> DualSolution:
        plain, bulk = self._norms(self.residuals(U, products), ALL)
        residual = ratio(plain, self._scale)
        C, S = self.lift(U), space_of(U).scatter(sizes[:, None])
        of_C, of_roots, of_U = norms(S * C, S * self.roots, U)
        rounding = FLOOR_FACTOR * of_C
        floor = ratio(of_roots[self.groups] * rounding + FLOOR_FACTOR * self.alphas * of_U, self._scale)
        if (
            self.has_targets
            and (is_hidden := (bulk := bulk / self._bulk.upper) > max(tol, LEAST_SPREAD_TOL)).any()
        ):
            of_sizes, of_Y = norms(S, self.Y)
            noise = of_sizes * rounding + FLOOR_FACTOR * of_Y
            residual = np.maximum(residual, bulk * is_hidden)
            floor = np.maximum(floor, noise / self._bulk.upper * is_hidden)
        stop = stop_reason(stop, residual, floor, tol)
        if stop == "tolerance" and (floor > max(tol, DOUBTFUL_FLOOR)).any():
            stop = "precision"
        intercept = self.means(self.Y - products) if self.fit_intercept else np.zeros(len(residual))
        return DualSolution(
            C, intercept, self.alphas, residual, floor, stop, products=products, norms=rkhs_norms(C, products)
        )

    @cached_property
    def _bulk(self) -> TargetSpread:
        spreads = np.empty((2, len(self.alphas)))
        for group, used in enumerate(self._used):
            Y = self.Y[:, as_view(np.flatnonzero(self.groups == group), len(self.groups))]
            spreads[:, self.groups == group] = TargetSpread.of(Y, used, self.weights[:, group : group + 1])
        return TargetSpread(*spreads)

    @cached_property
    def _used(self) -> list[UsedRows]:
        return [UsedRows.of(weights[:, None]) for weights in self.weights.T]

    @cached_property
    def _is_unweighted(self) -> bool:
        weights = compact(self.weights)
        return bool(((weights == 0) | (weights == 1)).all())

    def _norms(self, R: Vectors, columns: Columns) -> list[Vector]:
        """The norms of the residuals, and of the changes in y that would leave none."""
        if self._is_unweighted:
            return [*norms(R)] * 2
        return [*norms(R, rowwise(ratio, R, self._roots_of(columns)))]

    def _roots_of(self, columns: Columns) -> Vectors:
        return self.roots if self.roots.shape[1] == 1 else self.roots[:, self.groups[columns]]

    def _project(self, V: Vectors, roots: Vectors) -> Vectors:
        """Apply P to V, in place."""
        if self.fit_intercept:
            along, squares = dots((roots, V), (roots, roots))
            V -= rowwise(compact, roots) * (along / squares)
        return V
