"""Ridge regression from a summary of the rows, which blocks can be added to in any order.

Both summaries describe one matrix A = √W [1, X, Y]. The column of ones is there only with an intercept. They
leave out the products of one target with another, so their cost is linear in the targets.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from bigkrr.arrays import (
    EPSILON,
    Block,
    Matrix,
    Vector,
    column_dots,
    column_norms,
    column_peaks,
    dense,
    is_sparse,
    ratio,
)
from bigkrr.solvers.nogil_lapack import reflect_in_place
from bigkrr.solvers.solution import FLOOR_FACTOR, Solution, Stop

# The normal equations lose as many digits as their condition number has. Without a penalty, users expect all.
CONDITION_LIMIT = 1e6
UNPENALISED_CONDITION_LIMIT = 30.0
UNEVEN = 1e4
FEW_TARGETS = 32
QR_ROWS = 1024  # Added at a time, at least, since each step factorises the triangle again.


def working_bytes(size: int, n_targets: int, n_rows: int) -> int:
    """The memory of one thread that adds `n_rows` at a time to a summary of `size` unknowns, by QR."""
    return 8 * (size + n_targets) * (3 * (size + min(n_targets, max(size, FEW_TARGETS))) + 2 * n_rows)


@dataclass(frozen=True)
class NormalEquations:
    """The normal equations AᵀA: fast, but they square the condition number."""

    matrix: Matrix  # A row for each unknown.
    rest: Vector  # The targets' part of the diagonal.
    name = "cholesky"

    @classmethod
    def of(cls, A: Block, size: int) -> "NormalEquations":
        """The normal equations of A, whose first `size` columns are those of the unknowns."""
        if A.shape[1] - size <= max(size, FEW_TARGETS):
            return cls.of_square(dense(A.T @ A), size)
        return cls.of_parts(A[:, :size], A[:, size:])

    @classmethod
    def of_parts(cls, X: Block, Y: Block) -> "NormalEquations":
        rest = Y.multiply(Y).sum(axis=0) if is_sparse(Y) else column_dots(Y, Y)
        return cls(np.hstack([dense(X.T @ X), dense(X.T @ Y)]), rest)

    @classmethod
    def of_square(cls, matrix: Matrix, size: int) -> "NormalEquations":
        return cls(matrix[:size], matrix.diagonal()[size:].copy())

    def __add__(self, other: "NormalEquations") -> "NormalEquations":
        return NormalEquations(self.matrix + other.matrix, self.rest + other.rest)

    def including(self, A: Block) -> "NormalEquations":
        """Add the rows A, in this summary's own memory."""
        other = NormalEquations.of(A, len(self.matrix))
        self.matrix[...] += other.matrix
        self.rest[...] += other.rest
        return self

    def without_first(self) -> "NormalEquations":
        return NormalEquations(self.matrix[1:, 1:], self.rest)

    def solve(self, alphas: Vector, fit_intercept: bool) -> Solution | None:
        """Solve for each target with its own penalty; `None` if digits would be lost."""
        size = len(self.matrix)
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
            floor = np.maximum(floor, FLOOR_FACTOR * np.sqrt(np.trace(A) * self.rest))
        residual = column_norms(B - A @ coefficients - penalty)
        intercept = coefficients[0] if fit_intercept else np.zeros(len(alphas))
        stop: Stop = "singular" if is_singular else "tolerance"
        slopes = coefficients[int(fit_intercept) :]
        return Solution(slopes, intercept, alphas, ratio(residual, scale), ratio(floor, scale), stop)


@dataclass(frozen=True)
class RFactor:
    """R of A = QR: several times slower than the normal equations, but it keeps the digits."""

    matrix: Matrix  # A row for each unknown.
    rest: Vector  # The length of what those rows leave of each target.
    name = "qr"

    @classmethod
    def of(cls, A: Matrix, size: int) -> "RFactor":
        """The R factor of A, whose first `size` columns are those of the unknowns. It may reorder A's rows."""
        if A.shape[1] - size <= max(size, FEW_TARGETS):
            return cls.of_square(root_of(A), size)
        A = _largest_first(A)
        turned = np.array(A[:, size:], order="F")
        R = reflect_in_place(np.array(A[:, :size], order="F"), turned)
        return cls.of_square(np.hstack([np.pad(R, ((0, len(A) - len(R)), (0, 0))), turned]), size)

    @classmethod
    def of_square(cls, R: Matrix, size: int) -> "RFactor":
        R = np.pad(R, ((0, max(size + 1 - len(R), 0)), (0, 0)))
        return cls(R[:size].copy(), column_norms(R[size:, size:]))

    def __add__(self, other: "RFactor") -> "RFactor":
        return replace(self, rest=np.hypot(self.rest, other.rest)).including(other.matrix)

    def including(self, A: Matrix) -> "RFactor":
        return self._after(RFactor.of(np.vstack([self.matrix, A]), len(self.matrix)))

    def without_first(self) -> "RFactor":
        return self._after(RFactor.of(self.matrix[:, 1:].copy(), len(self.matrix) - 1))

    def _after(self, later: "RFactor") -> "RFactor":
        return replace(later, rest=np.hypot(self.rest, later.rest))

    def solve(self, alphas: Vector, fit_intercept: bool) -> Solution:
        """Solve for each target with its own penalty. A singular system gets the least coefficients that fit."""
        size = len(self.matrix)
        coefficients = np.empty((size, len(alphas)))
        is_singular = False
        for alpha in np.unique(alphas):
            chosen = np.flatnonzero(alphas == alpha)
            penalty = np.zeros((size, size + len(chosen)))
            np.fill_diagonal(penalty, np.sqrt(_penalties(size, alpha, fit_intercept)))
            R = RFactor.of(np.vstack([self.matrix[:, np.r_[:size, size + chosen]], penalty]), size).matrix
            first = int(fit_intercept)
            slopes, lacks_rank = _solve_triangle(R[first:size, first:size], R[first:size, size:])
            coefficients[first:, chosen] = slopes
            if fit_intercept:
                coefficients[0, chosen] = (R[0, size:] - R[0, 1:size] @ slopes) / R[0, 0]
            is_singular |= lacks_rank
        products = NormalEquations.of(self.matrix, size)
        return replace(products, rest=products.rest + self.rest**2).judge(
            coefficients, alphas, fit_intercept, is_singular
        )


def as_square(summary: NormalEquations | RFactor) -> Matrix:
    """The summary as a square matrix, with zeros between the targets."""
    size, side = summary.matrix.shape
    square = np.diag(np.append(np.zeros(size), summary.rest))
    square[:size] = summary.matrix
    if isinstance(summary, NormalEquations):
        square[size:side, :size] = summary.matrix[:, size:].T
    return square


def root_of(A: Matrix) -> Matrix:
    """R of A = QR. It may reorder A's rows."""
    return reflect_in_place(np.array(_largest_first(A), np.float64, order="F"))


def _largest_first(A: Matrix) -> Matrix:
    """Sort the rows by size, in place. Householder reflections keep a small row's digits only below the large."""
    sizes = column_peaks(A.T)
    if sizes.max() > UNEVEN * np.median(sizes):
        A[:] = A[np.argsort(-sizes)]
    return A


def _solve_triangle(R: Matrix, B: Matrix) -> tuple[Matrix, bool]:
    """R⁻¹B, and whether R lacks rank. That is judged on columns of unit length, so that units do not matter."""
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
