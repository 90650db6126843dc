"""The dual system by dense factorisation, for a Gram matrix that fits in memory."""

from collections.abc import Callable

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Matrix, Vector, spans
from bigkrr.solvers.interfaces import KernelOperator
from bigkrr.solvers.solution import DualSolution, Stop
from bigkrr.solvers.system import RidgeSystem

Inverse = Callable[[Matrix], Matrix]

EIGEN_ALPHAS = 12  # One eigendecomposition costs about this many Cholesky factorisations.
REFINEMENTS = 2


def working_bytes(n_rows: int, n_columns: int, by_eigenvalues: bool) -> int:
    """K and a factor, or K and what an eigendecomposition takes."""
    return 8 * n_rows * ((4 if by_eigenvalues else 2) * n_rows + 8 * n_columns)


class Inverses:
    """Factorises the systems of one K, and keeps the last for the next solve."""

    def __init__(self, K: Matrix, positive_definite: bool) -> None:
        self._K, self._positive_definite = K, positive_definite
        self._matrix: _SystemMatrix | None = None

    def of(self, roots: Vector, fit_intercept: bool) -> "_SystemMatrix":
        if self._matrix is None or not self._matrix.has(roots, fit_intercept):
            self._matrix = _SystemMatrix(self._K, roots, fit_intercept, self._positive_definite)
        return self._matrix


def solve_directly(
    system: RidgeSystem, operator: KernelOperator, inverses: Inverses, tol: float
) -> DualSolution:
    U, products = np.zeros_like(system.Y), np.zeros_like(system.Y)
    stop: Stop = "tolerance"
    for group in np.unique(system.groups):
        matrix = inverses.of(system.roots[:, group], system.fit_intercept)
        alphas = np.unique(system.alphas[system.groups == group])
        for alpha in alphas:
            columns = np.flatnonzero((system.groups == group) & (system.alphas == alpha))
            matrix.factorise(alpha, by_eigenvalues=len(alphas) > EIGEN_ALPHAS)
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
    """P S K S P on the rows that have weight."""

    def __init__(self, K: Matrix, roots: Vector, fit_intercept: bool, positive_definite: bool) -> None:
        self.used = np.flatnonzero(roots)
        self.norm = 0.0
        self.is_singular = False
        self.solve: Inverse = np.copy
        self._alpha: float | None = None
        self._K, self._roots = K, roots[self.used]
        self._fit_intercept, self._positive_definite = fit_intercept, positive_definite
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
        if not by_eigenvalues:
            found = (self._cholesky(alpha) if self._positive_definite else None) or self._lu(alpha)
            if found is not None:
                return found
        if self._eigen is None:
            self._eigen = linalg.eigh(self._build(0), overwrite_a=True, check_finite=False, driver="evd")
        values, vectors = self._eigen
        shifted = values + alpha
        is_kept = np.abs(shifted) > self._negligible * np.abs(values).max()
        self.is_singular = not is_kept.all()
        reciprocals = np.divide(1, shifted, out=np.zeros_like(shifted), where=is_kept)
        return lambda B: vectors @ (reciprocals[:, None] * (vectors.T @ B))

    @property
    def _negligible(self) -> float:
        return 4 * EPSILON * float(np.sqrt(len(self.used)))

    def _cholesky(self, alpha: float) -> Inverse | None:
        factor, failed = lapack.dpotrf(self._build(alpha), lower=True, overwrite_a=True, clean=False)
        if failed or (
            alpha <= self._negligible * self.norm and self._is_lost(lapack.dpocon(factor, 1.0, "L"))
        ):
            return None
        return lambda B: linalg.cho_solve((factor, True), B, check_finite=False)

    def _lu(self, alpha: float) -> Inverse | None:
        factor, pivots, failed = lapack.dgetrf(self._build(alpha), overwrite_a=True)
        if failed or self._is_lost(lapack.dgecon(factor, 1.0)):
            return None
        return lambda B: linalg.lu_solve((factor, pivots), B, check_finite=False)

    def _is_lost(self, estimate: tuple[float, int]) -> bool:
        """Given a norm of 1, LAPACK's condition estimate is about the least singular value."""
        return not estimate[0] > EPSILON * self.norm

    def _build(self, alpha: float) -> Matrix:
        """The matrix plus αI, in the column order that LAPACK works on in place."""
        roots, size = self._roots, len(self.used)
        A = self._K.copy() if size == len(self._K) else self._K[np.ix_(self.used, self.used)]
        if (roots != 1).any():
            A *= roots
            A *= roots[:, None]
        self.norm = float(np.linalg.norm(A))
        if self._fit_intercept:
            # P A P is singular along q, where the solution is zero; an ordinary eigenvalue goes there instead.
            q = roots / np.linalg.norm(roots)
            along = A @ q
            along -= (q @ along + (self.norm / size or 1)) / 2 * q
            for span in spans(size, 256):
                A[span] -= np.outer(q[span], along) + np.outer(along[span], q)
        A.flat[:: size + 1] += alpha
        return A.T
