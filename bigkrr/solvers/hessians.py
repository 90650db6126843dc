"""A loss's Hessian H = S Sᵀ, row by row, and the linear system of a Newton step for many classes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import linalg

from bigkrr.arrays import Matrix, Vector, ratio
from bigkrr.solvers.interfaces import TallMatrix
from bigkrr.solvers.solution import DualSolution, Stop
from bigkrr.solvers.system import ALL, Columns, System

FLAT = 1e-4  # Of the largest curvature. Dividing by less would drown the other rows.

# Each step builds and factorises a matrix whose side is classes × rank.
CORE_SIZE = 6144
CORE_GROWTH = 18  # Times √n: building it then costs about as much as the step's sweeps.


class Hessian(ABC):
    """A loss's second derivatives, which act on each row of an (n_samples, n_outputs) array."""

    def __init__(self, curvature: Matrix, weights: Matrix) -> None:
        self.curvature, self.weights = curvature, weights
        self.roots = np.sqrt(weights * curvature)
        self._is_curved = curvature > FLAT * curvature.max()

    @abstractmethod
    def root(self, U: Matrix) -> Matrix:
        """S U"""

    @abstractmethod
    def root_transposed(self, V: Matrix) -> Matrix:
        """SᵀV"""

    @abstractmethod
    def split(self, G: Matrix) -> tuple[Matrix, Matrix]:
        """A and a remainder, with G = S A + remainder. The remainder is that of the flat entries."""

    @abstractmethod
    def constant_for(self, V: Matrix) -> Vector:
        """The constant row b for which H b has the column sums of V."""

    def times(self, V: Matrix) -> Matrix:
        return self.root(self.root_transposed(V))


class RowwiseHessian(Hessian):
    """The Hessian of a loss with one output: one number for each row."""

    def root(self, U: Matrix) -> Matrix:
        return self.roots * U

    def root_transposed(self, V: Matrix) -> Matrix:
        return self.roots * V

    def split(self, G: Matrix) -> tuple[Matrix, Matrix]:
        return ratio(G, self.roots * self._is_curved), G * ~self._is_curved

    def constant_for(self, V: Matrix) -> Vector:
        return V.sum(axis=0) / np.sum(self.roots**2)


class SoftmaxHessian(Hessian):
    """w (diag(p) − p pᵀ) for each row, with S = √w (diag(√p) − p √pᵀ). The probabilities are `curvature`."""

    def root(self, U: Matrix) -> Matrix:
        scaled = self.roots * U
        return scaled - self.curvature * scaled.sum(axis=1, keepdims=True)

    def root_transposed(self, V: Matrix) -> Matrix:
        return self.roots * (V - (self.curvature * V).sum(axis=1, keepdims=True))

    def split(self, G: Matrix) -> tuple[Matrix, Matrix]:
        flat = G * ~self._is_curved
        # The rows of G sum to zero, and so do those of any S A.
        return ratio(G, self.roots * self._is_curved), flat - self.curvature * flat.sum(axis=1, keepdims=True)

    def constant_for(self, V: Matrix) -> Vector:
        return self.total_inverse @ V.sum(axis=0)

    def pair_weights(self, first: int) -> Matrix:
        """w p[first] p[other] for each class, and zero for `first` itself: H is the Laplacian of these."""
        pairs = self.weights * self.curvature[:, [first]] * self.curvature
        pairs[:, first] = 0
        return pairs

    @cached_property
    def total_inverse(self) -> Matrix:
        """The pseudo-inverse of H summed over the rows."""
        pairs = (self.weights * self.curvature).T @ self.curvature
        np.fill_diagonal(pairs, 0)
        return linalg.pinvh(np.diag(pairs.sum(axis=1)) - pairs, rtol=1e-13)


def most_rank(n_rows: int, n_classes: int, memory: int) -> int:
    """The largest rank of a low-rank preconditioner for a softmax system."""
    return min(CORE_SIZE, CORE_GROWTH * math.isqrt(n_rows), math.isqrt(memory // 100)) // n_classes


class SoftmaxSystem(System):
    """A Newton step's system for all the classes, flattened to one column. P keeps Σ c = 0 for an intercept."""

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
        """GᵀG, with one block for each pair of classes."""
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
