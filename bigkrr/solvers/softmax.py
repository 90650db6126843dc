"""A Newton step for many classes: one system, in which each row's Hessian couples the classes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.solvers.hessians import SoftmaxHessian
from bigkrr.solvers.woodbury import LEAST_SHIFT

# Each step builds and factorises a matrix whose side is classes × rank.
CORE_SIZE = 6144
CORE_GROWTH = 18  # Times √n: building it then costs about as much as the step's sweeps.
DENSE_CORE_SIZE = 1024  # Sweeps over a Gram matrix in memory are too cheap to be worth more.


def most_rank(n_rows: int, n_classes: int, memory: int) -> int:
    return min(CORE_SIZE, CORE_GROWTH * math.isqrt(n_rows), math.isqrt(memory // 100)) // n_classes


class DenseFactor:
    """The leading pivoted Cholesky columns of a Gram matrix in memory, in place of a `Factor`."""

    def __init__(self, K: Matrix, n_classes: int) -> None:
        triangle, pivots, rank, _ = lapack.dpstrf(K, lower=True)
        self.rank = min(rank, min(DENSE_CORE_SIZE, len(K) + 100) // n_classes)
        self._F = np.tril(triangle[:, : self.rank])[np.argsort(pivots)]

    def project(self, V: Matrix) -> Matrix:
        return self._F.T @ V

    def expand(self, C: Matrix) -> Matrix:
        return self._F @ C

    def weighted_products(self, weights: Vector) -> Matrix:
        return self._F.T @ (weights[:, None] * self._F)


class SoftmaxOperator:
    """P SᵀK S P + αI on all the classes at once, flattened to one column. P keeps Σ c = 0 for an intercept."""

    def __init__(
        self,
        multiply: Callable[[Matrix, bool], Matrix],
        factor: Any,
        hessian: SoftmaxHessian,
        alpha: float,
        fit_intercept: bool,
        is_rough: bool,
    ) -> None:
        """`multiply` takes the vectors, and whether float32 will do."""
        self._multiply, self._factor, self._hessian = multiply, factor, hessian
        self._alpha, self._fit_intercept = alpha, fit_intercept
        self.is_rough = is_rough
        self.products = np.zeros(hessian.curvature.shape)  # The last exact K c.
        self._core: Any
        self._shift, self._core = self._factorise() if factor.rank else (alpha, None)

    def lift(self, U: Matrix) -> Matrix:
        return self._hessian.root(self.project(U.reshape(self.products.shape)))

    def project(self, U: Matrix) -> Matrix:
        hessian = self._hessian
        if not self._fit_intercept:
            return U
        return U - hessian.root_transposed(hessian.constant_for(hessian.root(U)))

    def apply(self, V: Matrix, columns: Indices) -> Matrix:
        return self._lower(self._multiply(self.lift(V), self.is_rough)) + self._alpha * V

    def apply_exactly(self, V: Matrix, columns: Indices) -> Matrix:
        self.products = self._multiply(self.lift(V), False)
        return self._lower(self.products) + self._alpha * V

    def precondition(self, R: Matrix, columns: Indices) -> Matrix:
        """Woodbury's identity, with K replaced by F Fᵀ for every class."""
        if self._core is None:
            return R / self._shift
        C = self._factor.project(self.lift(R)).T
        C = linalg.cho_solve(self._core, C.ravel(), check_finite=False).reshape(C.shape)
        return (R - self._lower(self._factor.expand(np.ascontiguousarray(C.T)))) / self._shift

    def _lower(self, V: Matrix) -> Matrix:
        return self.project(self._hessian.root_transposed(V)).reshape(-1, 1)

    def _factorise(self) -> tuple[float, Any]:
        core = self._products()
        diagonal = core.diagonal().copy()
        shift = max(self._alpha, LEAST_SHIFT * np.abs(diagonal).sum())
        while True:
            np.fill_diagonal(core, diagonal + shift)
            try:
                return shift, linalg.cho_factor(core.T, lower=True, check_finite=False)
            except linalg.LinAlgError:
                shift *= 10  # Rounding made the matrix indefinite.

    def _products(self) -> Matrix:
        """GᵀG for G = P SᵀF, with one block for each pair of classes."""
        hessian, factor = self._hessian, self._factor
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
        return square
