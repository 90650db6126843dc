"""The dual ridge system, with weights and an intercept.

With S = √W, and P the projection away from √w if there is an intercept, it is (P S K S P + αI) u = P S y, and
the coefficients are c = S P u.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, as_view, column_dots, column_norms, compact, ratio
from bigkrr.solvers.bulk import VOUCHED, Bulk
from bigkrr.solvers.interfaces import TallMatrix
from bigkrr.solvers.solution import FLOOR_FACTOR, DualSolution, Stop, judged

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

    def errors(self, R: Matrix, columns: Columns = ALL) -> Vector:
        """What a solve has to bring under `tol`, for these residuals."""
        return ratio(column_norms(R), self._scale[columns])

    def effect_of(self, errors: Matrix) -> Vector:
        """On the relative residuals, of these errors in K c."""
        return ratio(column_norms(self.lower(errors)), self._scale)

    def residuals(self, U: Matrix, products: Matrix) -> Matrix:
        """Given the products K S P U."""
        R = self.lower(products)
        R += self.alphas * U
        return np.subtract(self.right_side, R, out=R)

    @cached_property
    def _scale(self) -> Vector:
        return column_norms(self.right_side)


@dataclass(frozen=True)
class RidgeSystem(System):
    """Independent columns that share K: targets, penalties or folds. A fold gives its held-out rows zero weight."""

    Y: Matrix  # (n_samples, n_columns)
    alphas: Vector  # (n_columns,)
    weights: Matrix  # (n_samples, n_groups)
    groups: Indices  # (n_columns,): the weights that each column uses
    fit_intercept: bool = False
    has_targets: bool = False  # Y is the user's, so that its bulk counts too.

    @classmethod
    def of(
        cls,
        Y: Matrix,
        alphas: Vector,
        weights: Vector | None,
        fit_intercept: bool = False,
        has_targets: bool = False,
    ) -> "RidgeSystem":
        """Columns that all use the same weights."""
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

    @cached_property
    def roots(self) -> Matrix:
        return self.weights if self._is_unweighted else np.sqrt(self.weights)

    @cached_property
    def right_side(self) -> Matrix:
        centred = self.Y - self.means(self.Y) if self.fit_intercept else self.Y
        return self.lower(centred)

    def lift(self, U: Matrix, columns: Columns = ALL) -> Matrix:
        roots = self._roots_of(columns)
        C = self._project(U.astype(np.float64), roots)
        C *= roots
        return C

    def lower(self, V: Matrix, columns: Columns = ALL) -> Matrix:
        roots = self._roots_of(columns)
        return self._project(roots * V, roots)

    def unknowns(self, coefficients: Matrix) -> Matrix:
        """The inverse of `lift`."""
        roots = self._roots_of(ALL)
        return self._project(ratio(coefficients, roots), roots)

    def means(self, V: Matrix) -> Vector:
        """The weighted mean of each column."""
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, self.groups]
        return (weights * V).sum(axis=0) / weights.sum(axis=0)

    def factor_products(self, factor: TallMatrix) -> Iterator[Matrix]:
        """A fold's is the whole less its held-out rows, which are fewer."""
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

    def errors(self, R: Matrix, columns: Columns = ALL) -> Vector:
        plain = super().errors(R, columns)
        return (
            np.maximum(plain, self._as_targets(R, columns) / self._bulk.half[columns])
            if self.has_targets
            else plain
        )

    def solution(self, U: Matrix, products: Matrix, sizes: Vector, stop: Stop, tol: float) -> DualSolution:
        R = self.residuals(U, products)
        residual, bulk = ratio(column_norms(R), self._scale), self._as_targets(R)
        del R
        C = self.lift(U)
        rounding = FLOOR_FACTOR * column_norms(sizes[:, None] * C)
        noise = column_norms(sizes[:, None] * self.roots)[self.groups] * rounding
        floor = ratio(noise + FLOOR_FACTOR * self.alphas * column_norms(U), self._scale)
        if self.has_targets and (is_hidden := (bulk := bulk / self._bulk.most) > max(tol, VOUCHED)).any():
            noise = np.linalg.norm(sizes) * rounding + FLOOR_FACTOR * column_norms(self.Y)
            residual = np.maximum(residual, bulk * is_hidden)
            floor = np.maximum(floor, noise / self._bulk.most * is_hidden)
        stop = judged(stop, residual, floor, tol)
        if stop == "tolerance" and (floor > max(tol, DOUBTFUL_FLOOR)).any():
            stop = "precision"
        intercept = self.means(self.Y - products) if self.fit_intercept else np.zeros(len(residual))
        return DualSolution(C, intercept, self.alphas, residual, floor, stop, products=products)

    @cached_property
    def _bulk(self) -> Bulk:
        norms = np.empty((2, len(self.alphas)))
        for group, weights in enumerate(self.weights.T):
            norms[:, self.groups == group] = Bulk.of(
                self.Y[:, as_view(np.flatnonzero(self.groups == group), len(self.groups))], weights > 0
            )
        return Bulk(*norms)

    @cached_property
    def _is_unweighted(self) -> bool:
        return bool(((self.weights == 0) | (self.weights == 1)).all())

    def _as_targets(self, R: Matrix, columns: Columns = ALL) -> Vector:
        """The norm of the change in y that would leave no residual."""
        return column_norms(R if self._is_unweighted else ratio(R, self._roots_of(columns)))

    def _roots_of(self, columns: Columns) -> Matrix:
        return self.roots if self.roots.shape[1] == 1 else self.roots[:, self.groups[columns]]

    def _project(self, V: Matrix, roots: Matrix) -> Matrix:
        """In place."""
        if self.fit_intercept:
            along = column_dots(np.broadcast_to(roots, V.shape), V) / column_dots(roots, roots)
            V -= compact(roots) * along
        return V
