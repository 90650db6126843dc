"""A loss's second derivatives H = S Sᵀ, which act on each row of an (n_samples, n_outputs) array."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from scipy import linalg

from bigkrr.arrays import Matrix, Vector, ratio

FLAT = 1e-4  # Of the largest curvature. Dividing by less would drown the other rows.


class Hessian(ABC):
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
    """One output, and so one number for each row."""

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
