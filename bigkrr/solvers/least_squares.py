"""Ridge regression from a summary of the rows, which blocks can be added to in any order.

Both summaries describe one matrix A = √W [1, X, Y]. The column of ones is there only with an intercept.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Block, Matrix, Vector, column_norms, dense, ratio
from bigkrr.solvers.solution import FLOOR_FACTOR, Solution, Stop

# The normal equations lose as many digits as their condition number has. Without a penalty, users expect all.
CONDITION_LIMIT = 1e6
UNPENALISED_CONDITION_LIMIT = 30.0
UNEVEN = 1e4


def working_bytes(side: int, n_rows: int) -> int:
    """For one thread that adds so many rows at a time to a summary. QR needs the most."""
    return 8 * side * (3 * side + 2 * n_rows)


@dataclass(frozen=True)
class Products:
    """AᵀA: fast, but it squares the condition number."""

    matrix: Matrix
    name = "cholesky"

    @classmethod
    def of(cls, A: Block) -> "Products":
        return cls(dense(A.T @ A))

    def __add__(self, other: "Products") -> "Products":
        return Products(self.matrix + other.matrix)

    def including(self, A: Block) -> "Products":
        """With more rows. It reuses this summary's memory."""
        self.matrix[...] += Products.of(A).matrix
        return self

    def solve(self, alphas: Vector, fit_intercept: bool) -> Solution | None:
        """One target for each penalty; `None` if digits would be lost."""
        size = len(self.matrix) - len(alphas)
        coefficients = np.empty((size, len(alphas)))
        for alpha in np.unique(alphas):
            A = self.matrix[:size, :size].copy()
            A.flat[:: size + 1] += _penalties(size, alpha, fit_intercept)
            scale = np.sqrt(np.diagonal(A))[:, None]
            if not scale.all():
                return None
            A /= scale
            A /= scale.T
            norm = lapack.dlange("1", A.T)
            factor, failed = lapack.dpotrf(A.T, lower=True, overwrite_a=True, clean=False)
            limit = CONDITION_LIMIT if alpha else UNPENALISED_CONDITION_LIMIT
            if failed or not lapack.dpocon(factor, norm, "L")[0] * limit >= 1:
                return None
            right_side = self.matrix[:size, size:][:, alphas == alpha] / scale
            coefficients[:, alphas == alpha] = (
                linalg.cho_solve((factor, True), right_side, check_finite=False) / scale
            )
        return self.judge(coefficients, alphas, fit_intercept)

    def judge(
        self, coefficients: Matrix, alphas: Vector, fit_intercept: bool, is_singular: bool = False
    ) -> Solution:
        size = len(coefficients)
        A, B = self.matrix[:size, :size], self.matrix[:size, size:]
        penalty = _penalties(size, 1.0, fit_intercept)[:, None] * alphas * coefficients
        scale = column_norms(B)
        floor = FLOOR_FACTOR * size * column_norms(np.abs(A) @ np.abs(coefficients) + np.abs(penalty))
        if is_singular or not fit_intercept:
            floor = np.maximum(floor, FLOOR_FACTOR * np.sqrt(np.trace(A) * np.diagonal(self.matrix)[size:]))
        residual = column_norms(B - A @ coefficients - penalty)
        intercept = coefficients[0] if fit_intercept else np.zeros(len(alphas))
        stop: Stop = "singular" if is_singular else "tolerance"
        slopes = coefficients[int(fit_intercept) :]
        return Solution(slopes, intercept, alphas, ratio(residual, scale), ratio(floor, scale), stop)


@dataclass(frozen=True)
class Triangle:
    """R of A = QR: several times slower, and it keeps the digits."""

    matrix: Matrix
    name = "qr"

    @classmethod
    def of(cls, A: Matrix) -> "Triangle":
        sizes = np.abs(A).max(axis=1)
        if sizes.max() > UNEVEN * np.median(sizes):
            A = A[np.argsort(-sizes)]  # Reflections keep a small row's digits only below the large.
        return cls(np.asarray(np.linalg.qr(A, mode="r")))

    def __add__(self, other: "Triangle") -> "Triangle":
        return self.including(other.matrix)

    def including(self, A: Matrix) -> "Triangle":
        return Triangle.of(np.vstack([self.matrix, A]))

    def solve(self, alphas: Vector, fit_intercept: bool) -> Solution:
        """One target for each penalty. A singular system gets the least coefficients that fit."""
        size = self.matrix.shape[1] - len(alphas)
        coefficients = np.empty((size, len(alphas)))
        is_singular = False
        for alpha in np.unique(alphas):
            chosen = np.flatnonzero(alphas == alpha)
            penalty = np.zeros((size, size + len(chosen)))
            np.fill_diagonal(penalty, np.sqrt(_penalties(size, alpha, fit_intercept)))
            R = Triangle.of(np.vstack([self.matrix[:, np.r_[:size, size + chosen]], penalty])).matrix
            first = int(fit_intercept)
            slopes, lacks_rank = _solve_triangle(R[first:size, first:size], R[first:size, size:])
            coefficients[first:, chosen] = slopes
            if fit_intercept:
                coefficients[0, chosen] = (R[0, size:] - R[0, 1:size] @ slopes) / R[0, 0]
            is_singular |= lacks_rank
        return Products.of(self.matrix).judge(coefficients, alphas, fit_intercept, is_singular)


def _solve_triangle(R: Matrix, B: Matrix) -> tuple[Matrix, bool]:
    """The rank is judged on columns of unit length, so that a column's unit cannot make it vanish."""
    lengths = column_norms(R)
    unit, negligible = ratio(R, lengths), 8 * EPSILON * max(len(R), 16)
    if lapack.dtrcon(unit)[0] <= negligible:
        left, values, right = linalg.svd(unit, check_finite=False)
        rank = int((values > negligible * values[0]).sum())
        if rank == 0:
            return np.zeros_like(B), True
        if rank < len(R):
            basis, triangle = np.linalg.qr((right[:rank] * lengths).T)
            wanted = left[:, :rank].T @ B / values[:rank, None]
            return basis @ linalg.solve_triangular(triangle, wanted, trans="T"), True
    return linalg.solve_triangular(R, B, check_finite=False), False


def _penalties(size: int, alpha: float, fit_intercept: bool) -> Vector:
    penalties = np.full(size, float(alpha))
    penalties[: int(fit_intercept)] = 0
    return penalties
