"""The inverse of a penalised Hessian in a few features, as a preconditioner. Row 0 of a point is its intercept."""

from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Matrix, Vector

MOST_FACTORS = 3  # For more penalties, one eigendecomposition is cheaper.
COUPLED_SIDE, COUPLED_CLASSES = 3000, 12


def is_coupled(n_classes: int, width: int) -> bool:
    """Whether a softmax gets its whole Hessian, from a matrix for each pair of classes, or one block for each."""
    return n_classes * (1 + width) <= COUPLED_SIDE and n_classes <= COUPLED_CLASSES


def count_grams(n_classes: int, width: int) -> int:
    """One class stands for any loss that is not a softmax."""
    return max(n_classes * (n_classes - 1) // 2, 1) if is_coupled(n_classes, width) else n_classes


class Curvature:
    """From the lower triangles of Σ share [1, φ][1, φ]ᵀ: one for all the columns, or those of a softmax."""

    def __init__(self, grams: Matrix, n_columns: int, fit_intercept: bool, is_softmax: bool = False) -> None:
        self._grams, self._n_columns, self._side = grams, n_columns, grams.shape[1]
        self._fit_intercept, self._is_softmax = fit_intercept, is_softmax
        self._roots: dict[tuple[int, float], Matrix] = {}
        if not fit_intercept:
            grams[:, :, 0], grams[:, 0, 0] = 0, 1

    def solve(self, R: Matrix, alphas: Vector) -> Matrix:
        if self._is_softmax:
            return self._solve_softmax(R, float(alphas[0]))
        if len(distinct := np.unique(alphas)) > MOST_FACTORS:
            return self._solve_by_eigenvalues(R, alphas)
        solved = np.empty(R.shape)
        for alpha in distinct:
            solved[:, alphas == alpha] = _solve(self.root(alpha), R[:, alphas == alpha])
        return solved

    def root(self, alpha: float, index: int = 0) -> Matrix:
        """The upper triangular R with RᵀR = H."""
        if (index, alpha) not in self._roots:
            self._roots[index, alpha] = _root(self._grams[index], self._penalties(alpha))
        return self._roots[index, alpha]

    def unwhiten(self, noise: Matrix, alpha: float) -> Matrix:
        """Points whose covariance is H⁻¹, from standard normal ones."""
        points = linalg.solve_triangular(self.root(alpha), noise, check_finite=False)
        points[0] *= self._fit_intercept
        return points

    def _penalties(self, alpha: float) -> Vector:
        return np.r_[0.0, np.full(self._side - 1, alpha)]

    def _solve_by_eigenvalues(self, R: Matrix, alphas: Vector) -> Matrix:
        total, means, values, vectors = self._spectrum
        slopes = vectors @ (vectors.T @ (R[1:] - np.outer(means, R[0])) / (values[:, None] + alphas))
        return np.vstack([R[0] / total - means @ slopes, slopes])

    @cached_property
    def _spectrum(self) -> tuple[float, Vector, Vector, Matrix]:
        """Of the centred features, which leaves the unpenalised intercept out."""
        gram = self._grams[0]
        means = gram[1:, 0] / gram[0, 0]
        values, vectors = np.linalg.eigh(gram[1:, 1:] - np.outer(means, gram[1:, 0]))
        return gram[0, 0], means, np.maximum(values, EPSILON * np.trace(gram[1:, 1:])), vectors

    def _solve_softmax(self, R: Matrix, alpha: float) -> Matrix:
        if is_coupled(self._n_columns, self._side - 1):
            if not self._roots:
                self._roots[0, alpha] = self._coupled_root(alpha)
            solved = _solve(self._roots[0, alpha], R.T.ravel()).reshape(R.T.shape).T
        else:
            solved = np.column_stack([_solve(self.root(alpha, i), column) for i, column in enumerate(R.T)])
        # What all the classes share changes no probability.
        return solved - solved.mean(axis=1, keepdims=True)

    def _coupled_root(self, alpha: float) -> Matrix:
        n_classes, side = self._n_columns, self._side
        H = np.zeros((n_classes, side, n_classes, side))
        for (a, b), lower in zip(combinations(range(n_classes), 2), self._grams, strict=True):
            gram = np.tril(lower) + np.tril(lower, -1).T
            H[a, :, a] += gram
            H[b, :, b] += gram
            H[b, :, a] = -gram
        H[:, 0, :, 0] += np.trace(H[:, 0, :, 0]) / n_classes**2  # The intercepts' common shift is free.
        return _root(H.reshape(n_classes * side, -1), np.tile(self._penalties(alpha), n_classes))


def _root(lower: Matrix, penalties: Vector) -> Matrix:
    """Where a penalty drowns in the matrix's rounding, the diagonal is raised until it factorises."""
    for share in (0, *EPSILON * 16.0 ** np.arange(1, 14)):
        H = lower.copy()
        H.flat[:: len(H) + 1] += penalties + share * lower.diagonal() + np.finfo(float).tiny
        root, failed = lapack.dpotrf(H.T, overwrite_a=True)
        if not failed:
            break
    return root


def _solve(root: Matrix, R: Matrix) -> Matrix:
    return linalg.cho_solve((root, False), R, check_finite=False)
