"""A Newton step for many classes: one system, in which each row's Hessian couples the classes."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.solvers.hessians import SoftmaxHessian
from bigkrr.solvers.interfaces import TallMatrix
from bigkrr.solvers.solution import DualSolution, Stop
from bigkrr.solvers.system import ALL, Columns, System

# Each step builds and factorises a matrix whose side is classes × rank.
CORE_SIZE = 6144
CORE_GROWTH = 18  # Times √n: building it then costs about as much as the step's sweeps.


def most_rank(n_rows: int, n_classes: int, memory: int) -> int:
    return min(CORE_SIZE, CORE_GROWTH * math.isqrt(n_rows), math.isqrt(memory // 100)) // n_classes


class SoftmaxSystem(System):
    """All the classes at once, flattened to one column. P keeps Σ c = 0 for an intercept."""

    def __init__(self, hessian: SoftmaxHessian, B: Matrix, alpha: float, fit_intercept: bool) -> None:
        self.hessian, self._B, self._fit_intercept = hessian, B, fit_intercept
        self.alphas, self.groups = np.array([alpha]), np.zeros(1, np.intp)

    @cached_property
    def right_side(self) -> Matrix:
        return self._project(self._B).reshape(-1, 1)

    def lift(self, U: Matrix, columns: Columns = ALL) -> Matrix:
        return self.hessian.root(self._project(U.reshape(self._B.shape)))

    def lower(self, V: Matrix, columns: Columns = ALL) -> Matrix:
        return self._project(self.hessian.root_transposed(V.reshape(self._B.shape))).reshape(-1, 1)

    def solution(self, U: Matrix, products: Matrix, sizes: Vector, stop: Stop, tol: float) -> DualSolution:
        residual, zero = self.errors(self.right_side - self.lower(products) - self.alphas * U), np.zeros(1)
        products = products.reshape(self._B.shape)
        return DualSolution(self.lift(U), zero, self.alphas, residual, zero, stop, products=products)

    def _project(self, U: Matrix) -> Matrix:
        hessian = self.hessian
        return (
            U - hessian.root_transposed(hessian.constant_for(hessian.root(U))) if self._fit_intercept else U
        )

    def factor_products(self, factor: TallMatrix) -> Iterator[Matrix]:
        """With one block for each pair of classes."""
        hessian = self.hessian
        n_classes, rank = hessian.curvature.shape[1], factor.rank
        core, sums = np.zeros((n_classes, rank, n_classes, rank)), np.zeros((n_classes, rank, n_classes))
        for first in range(n_classes):
            pairs = hessian.pair_weights(first)
            for second in range(first):
                if pairs[:, second].any():
                    block = factor.weighted_products(pairs[:, second])
                    core[first, :, second] = core[second, :, first] = -block
                    core[first, :, first] += block
                    core[second, :, second] += block
            if self._fit_intercept:
                sums[first] = -factor.project(pairs)
                sums[first, :, first] = -sums[first].sum(axis=1)
        square, tall = core.reshape(n_classes * rank, -1), sums.reshape(-1, n_classes)
        if self._fit_intercept:
            square -= tall @ hessian.total_inverse @ tall.T
        yield square
