"""The dual system by dense factorisation, for a Gram matrix that fits in memory."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, column_norms, ratio, spans
from bigkrr.solvers.nogil_lapack import eigh_in_place
from bigkrr.solvers.solution import DualSolution, Stop
from bigkrr.solvers.system import KernelOperator, RidgeSystem

Inverse = Callable[[Matrix], Matrix]

EIGEN_ALPHAS = 12  # One eigendecomposition costs about this many Cholesky factorisations.
REFINEMENTS = 2
EVEN = 100.0


def working_bytes(n_rows: int, n_columns: int, by_eigenvalues: bool) -> int:
    """The memory of a direct solve: K and a factor, or K and what an eigendecomposition takes."""
    return 8 * n_rows * ((4 if by_eigenvalues else 2) * n_rows + 8 * n_columns)


class Factorisations:
    """Factorises the systems of one K, and keeps the last for the next solve. `wait` runs the slowest fallback."""

    def __init__(
        self,
        K: Matrix,
        sizes: Vector,
        positive_definite: bool,
        wait: Callable[[Any], Any] = lambda work: work(),
    ) -> None:
        self.K, self.sizes, self.positive_definite, self.wait = K, sizes, positive_definite, wait
        self.has_failed = False  # Whether a matrix that should be definite had no Cholesky factor.
        self.prefers_eigenvalues = False  # For many solves, each with a few penalties.
        self._matrix: _SystemMatrix | None = None

    def of(self, roots: Vector, fit_intercept: bool) -> "_SystemMatrix":
        if self._matrix is None or not self._matrix.has(roots, fit_intercept):
            self._matrix = _SystemMatrix(weakref.proxy(self), roots, fit_intercept)
        return self._matrix


def solve_directly(
    system: RidgeSystem, operator: KernelOperator, factorisations: Factorisations, tol: float
) -> DualSolution:
    """Factorise the system once for each set of weights and each penalty, and refine the solution."""
    U, products = np.zeros_like(system.Y), np.zeros_like(system.Y)
    stop: Stop = "tolerance"
    for group in np.unique(system.groups):
        matrix = factorisations.of(system.roots[:, group], system.fit_intercept)
        alphas = np.unique(system.alphas[system.groups == group])
        for alpha in alphas:
            columns = np.flatnonzero((system.groups == group) & (system.alphas == alpha))
            matrix.factorise(
                alpha, by_eigenvalues=factorisations.prefers_eigenvalues or len(alphas) > EIGEN_ALPHAS
            )
            stop = "singular" if matrix.is_singular else stop
            remainder = wanted = system.right_side[:, columns]
            for _ in range(1 + REFINEMENTS):
                U[np.ix_(matrix.used, columns)] += matrix.solve(remainder[matrix.used])
                products[:, columns] = operator.matmul(system.lift(U[:, columns], columns))
                remainder = wanted - system.lower(products[:, columns], columns) - alpha * U[:, columns]
                if (system.errors(remainder, columns) <= tol).all():
                    break
    return system.solution(U, products, operator.sizes, stop, tol)


class _SystemMatrix:
    """P S K S P + αI on the rows that have weight."""

    def __init__(self, source: Factorisations, roots: Vector, fit_intercept: bool) -> None:
        self.used = np.flatnonzero(roots)
        self.is_singular = False
        self.solve: Inverse = np.copy
        self._source, self._roots, self._fit_intercept = source, roots[self.used], fit_intercept
        self._sizes = self._roots * source.sizes[self.used]
        self._alpha: float | None = None
        self._eigen: tuple[Vector, Matrix] | None = None

    def has(self, roots: Vector, fit_intercept: bool) -> bool:
        is_alike = fit_intercept == self._fit_intercept and np.count_nonzero(roots) == len(self.used)
        return is_alike and np.array_equal(roots[self.used], self._roots)

    def factorise(self, alpha: float, by_eigenvalues: bool) -> None:
        """Make `solve` apply the inverse for this penalty."""
        if alpha != self._alpha:
            self.solve, self._alpha, self.is_singular = np.copy, None, False  # Frees the last factor first.
            self.solve, self._alpha = self._inverse(alpha, by_eigenvalues), alpha

    def _inverse(self, alpha: float, by_eigenvalues: bool) -> Inverse:
        # Rows of very different sizes are evened out first: scale is not singularity.
        sizes = np.hypot(self._sizes, np.sqrt(alpha))
        is_even = sizes.max() <= EVEN * sizes.min()
        if not (by_eigenvalues and is_even):
            scale = np.ones(len(sizes)) if is_even or not sizes.all() else 1 / sizes
            found = self._cholesky(alpha, scale) if self._source.positive_definite else None
            if (inverse := found or self._lu(alpha, scale)) is not None:
                return partial(_scaled, inverse, scale[:, None], scale * self._roots * self._fit_intercept)
        if self._eigen is None:
            self._eigen = self._source.wait(partial(eigh_in_place, self._build(0, np.ones(len(sizes)))[0]))
        values, vectors = self._eigen
        shifted = values + alpha
        is_kept = np.abs(shifted) > self._negligible * np.abs(values).max()
        self.is_singular = not is_kept.all()
        reciprocals = np.divide(1, shifted, out=np.zeros_like(shifted), where=is_kept)
        return lambda B: vectors @ (reciprocals[:, None] * (vectors.T @ B))

    @property
    def _negligible(self) -> float:
        return 4 * EPSILON * float(np.sqrt(len(self.used)))

    def _cholesky(self, alpha: float, scale: Vector) -> Inverse | None:
        A, norm = self._build(alpha, scale)
        factor, failed = lapack.dpotrf(A, lower=True, overwrite_a=True, clean=False)
        self._source.has_failed |= bool(failed)
        may_be_lost = alpha * scale.min() ** 2 <= self._negligible * norm
        if failed or (may_be_lost and _is_lost(lapack.dpocon(factor, 1.0, "L"), norm)):
            return None
        return lambda B: linalg.cho_solve((factor, True), B, check_finite=False)

    def _lu(self, alpha: float, scale: Vector) -> Inverse | None:
        A, norm = self._build(alpha, scale)
        factor, pivots, failed = lapack.dgetrf(A, overwrite_a=True)
        if failed or _is_lost(lapack.dgecon(factor, 1.0), norm):
            return None
        return lambda B: linalg.lu_solve((factor, pivots), B, check_finite=False)

    def _build(self, alpha: float, scale: Vector) -> tuple[Matrix, float]:
        """The matrix times `scale` on both sides."""
        return system_matrix(
            self._source.K, self.used, self._roots * scale, alpha * scale**2, self._fit_intercept
        )


def system_matrix(
    K: Matrix, used: Indices, roots: Vector, penalties: Vector, fit_intercept: bool
) -> tuple[Matrix, float]:
    """P S K S P + penalties on the rows `used`, in the column order that LAPACK works on in place; and its norm."""
    size = len(used)
    A = K.copy() if size == len(K) else K[np.ix_(used, used)]
    if (roots != 1).any():
        A *= roots
        A *= roots[:, None]
    norm = float(column_norms(A.reshape(-1, 1))[0])
    A.flat[:: size + 1] += penalties
    if fit_intercept:
        # P A P is singular along q, where the solution is zero; an ordinary eigenvalue goes there instead.
        q = roots / np.linalg.norm(roots)
        along = A @ q
        along -= (q @ along + (norm / size or 1) + penalties.min()) / 2 * q
        for span in spans(size, 256):
            A[span] -= np.outer(q[span], along) + np.outer(along[span], q)
    return A.T, norm


def _scaled(inverse: Inverse, scale: Matrix, q: Vector, B: Matrix) -> Matrix:
    """Apply the inverse of the scaled matrix. q is the direction that an intercept takes out, or zero."""
    B = scale * B
    return scale * inverse(B - np.outer(q, ratio(q @ B, q @ q)))


def _is_lost(estimate: tuple[float, int], norm: float) -> bool:
    """Whether a factor is singular to rounding. Given a norm of 1, LAPACK estimates the least singular value."""
    return not estimate[0] > EPSILON * norm
