"""The dual ridge system, with weights and an intercept.

With S = √W, and P the projection away from √w if there is an intercept, it is (P S K S P + αI) u = P S y, and
the coefficients are c = S P u.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, column_dots, column_norms, ratio

Stop = Literal["tolerance", "precision", "singular", "max_iter", "stagnation"]
Columns = Indices | slice

ALL = slice(None)
FLOOR_FACTOR = 4 * EPSILON
DOUBTFUL_FLOOR = 1e-3  # Past this, a small residual may only show that a badly rounded K was solved well.


@dataclass(frozen=True)
class RidgeSystem:
    """Independent columns that share K: targets, penalties or folds. A fold gives its held-out rows zero weight."""

    Y: Matrix  # (n_samples, n_columns)
    alphas: Vector  # (n_columns,)
    weights: Matrix  # (n_samples, n_groups)
    groups: Indices  # (n_columns,): the weights that each column uses
    fit_intercept: bool = False

    @classmethod
    def of(
        cls, Y: Matrix, alphas: Vector, weights: Vector | None, fit_intercept: bool = False
    ) -> "RidgeSystem":
        """Columns that all use the same weights."""
        column = np.ones((len(Y), 1)) if weights is None else weights[:, None]
        return cls(Y, alphas, column, np.zeros(Y.shape[1], np.intp), fit_intercept)

    def select(self, columns: Columns) -> "RidgeSystem":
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
        return np.sqrt(self.weights)

    @cached_property
    def right_side(self) -> Matrix:
        centred = self.Y - self.means(self.Y) if self.fit_intercept else self.Y
        return self.lower(centred)

    def lift(self, U: Matrix, columns: Columns = ALL) -> Matrix:
        """S P U: from unknowns to coefficients."""
        roots = self._roots_of(columns)
        return roots * self._project(U, roots)

    def lower(self, V: Matrix, columns: Columns = ALL) -> Matrix:
        """P S V"""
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

    def solution(
        self, U: Matrix, products: Matrix, gram_norm: float, n_iter: int, stop: Stop, tol: float
    ) -> "DualSolution":
        """Judge unknowns U, given the float64 products K S P U and the norm of S K S."""
        scale = column_norms(self.right_side)
        residual = ratio(column_norms(self.right_side - self.lower(products) - self.alphas * U), scale)
        floor = ratio(FLOOR_FACTOR * (gram_norm + self.alphas) * column_norms(U), scale)
        if (residual <= tol).all():
            is_doubtful = (floor > max(tol, DOUBTFUL_FLOOR)).any()
            stop = "singular" if stop == "singular" else "precision" if is_doubtful else "tolerance"
        elif stop in ("tolerance", "stagnation"):
            stop = "precision" if (residual <= np.maximum(floor, tol)).all() else "stagnation"
        intercept = self.means(self.Y - products) if self.fit_intercept else np.zeros(len(scale))
        return DualSolution(self.lift(U), intercept, products, residual, floor, n_iter, stop)

    def _roots_of(self, columns: Columns) -> Matrix:
        return self.roots if self.roots.shape[1] == 1 else self.roots[:, self.groups[columns]]

    def _project(self, V: Matrix, roots: Matrix) -> Matrix:
        if not self.fit_intercept:
            return V
        return V - roots * (column_dots(np.broadcast_to(roots, V.shape), V) / column_dots(roots, roots))


@dataclass(frozen=True)
class DualSolution:
    """The last iterate for a `RidgeSystem`, and how far to trust it."""

    coefficients: Matrix  # c: (n_samples, n_columns)
    intercept: Vector
    products: Matrix  # K c in float64, on every row, held out or not
    residual: Vector  # True and relative, for each column
    floor: Vector  # About the least residual that float64 allows
    n_iter: int
    stop: Stop

    @classmethod
    def join(cls, parts: list["DualSolution"]) -> "DualSolution":
        """Solutions of neighbouring columns, side by side. The worst stop counts."""
        order = ["tolerance", "precision", "singular", "stagnation", "max_iter"]
        return cls(
            np.hstack([part.coefficients for part in parts]),
            np.hstack([part.intercept for part in parts]),
            np.hstack([part.products for part in parts]),
            np.hstack([part.residual for part in parts]),
            np.hstack([part.floor for part in parts]),
            max(part.n_iter for part in parts),
            max((part.stop for part in parts), key=order.index),
        )
