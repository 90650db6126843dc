"""Conjugate gradient and MINRES. Columns are independent systems that advance together, one product with K a step."""

from typing import Protocol

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, as_view, column_dots, ratio


class SystemOperator(Protocol):
    """A symmetric matrix for each column. `columns` says which systems the vectors belong to."""

    is_low_precision: bool  # Whether `apply` works in float32. It may be switched off.

    def apply(self, V: Matrix, columns: Indices) -> Matrix: ...

    def apply_exactly(self, V: Matrix, columns: Indices) -> Matrix:
        """Multiply in float64, whatever the precision of `apply`."""

    def precondition(self, R: Matrix, columns: Indices) -> Matrix:
        """A positive definite approximation of the inverse."""


class KrylovMethod(Protocol):
    """The recurrence of a Krylov method, which `refine` restarts from true residuals."""

    def restart(self, R: Matrix, columns: Indices, keep_directions: bool) -> None:
        """Go on from these true residuals."""

    def step(self, columns: Indices) -> tuple[Matrix, Matrix]:
        """Take a step. Returns the change of these columns of X, and their residuals by the recurrence."""


class NegativeCurvature(Exception):
    """Conjugate gradient met a direction along which the matrix is not positive."""


class ConjugateGradient:
    """Preconditioned conjugate gradient, in its flexible form.

    Each direction is made conjugate to the last explicitly, and each step is an exact line search. So the method
    tolerates a float32 preconditioner, and a residual that is replaced on the way.
    """

    VECTORS = 8  # Alive at once for each column, with those of the solve around it.

    def __init__(self, operator: SystemOperator, shape: tuple[int, ...]) -> None:
        self._operator = operator
        self._R, self._P, self._AP = (np.zeros(shape) for _ in range(3))

    def restart(self, R: Matrix, columns: Indices, keep_directions: bool) -> None:
        self._R[:, columns] = R
        if not keep_directions and self._P.any():  # Untouched zeros take no memory.
            self._P[:, columns] = self._AP[:, columns] = 0

    def step(self, columns: Indices) -> tuple[Matrix, Matrix]:
        chosen = as_view(columns, self._R.shape[1])
        R, P, AP = self._R[:, chosen], self._P[:, chosen], self._AP[:, chosen]
        Z = self._operator.precondition(R, columns)
        P *= -ratio(column_dots(Z, AP), column_dots(P, AP))
        P += Z
        del Z, AP
        self._AP[:, chosen] = AP = self._operator.apply(P, columns)
        curvature = column_dots(P, AP)
        if (curvature < 0).any():
            raise NegativeCurvature
        step = ratio(column_dots(P, R), curvature)
        AP *= step
        R -= AP
        self._R[:, chosen], self._P[:, chosen] = R, P
        return np.multiply(P, step, out=AP), R


class Minres:
    """Preconditioned MINRES (Paige and Saunders), for symmetric matrices with negative eigenvalues.

    It minimises the residual in the preconditioner's norm. `tol` is about the plain norm, so the residual itself is
    updated too.
    """

    VECTORS = 34

    def __init__(self, operator: SystemOperator, shape: tuple[int, ...]) -> None:
        self._operator = operator
        # The residual; the last two Lanczos vectors, and the newer one preconditioned; the last two directions.
        self._vectors = np.zeros((6, *shape))
        # The Lanczos coupling, the rotated right side, and the last two Givens rotations.
        self._scalars = np.zeros((6, shape[1]))

    def restart(self, R: Matrix, columns: Indices, keep_directions: bool) -> None:
        Q, Z, beta = self._normalised(R, columns)
        zero, one = np.zeros_like(beta), np.ones_like(beta)
        nothing = np.zeros_like(R)
        self._vectors[:, :, columns] = R, nothing, Q, Z, nothing, nothing
        self._scalars[:, columns] = zero, beta, one, zero, one, zero

    def step(self, columns: Indices) -> tuple[Matrix, Matrix]:
        R, Q_old, Q, Z, W_old, W = self._vectors[:, :, columns]
        beta, phi, cos_old, sin_old, cos, sin = self._scalars[:, columns]
        AZ = self._operator.apply(Z, columns) - beta * Q_old
        diagonal = column_dots(Z, AZ)
        Q_new, Z_new, beta_new = self._normalised(AZ - diagonal * Q, columns)

        above = cos * cos_old * beta + sin * diagonal
        pivot = cos * diagonal - sin * cos_old * beta
        length = np.hypot(pivot, beta_new)
        cos_new, sin_new = ratio(pivot, length), ratio(beta_new, length)

        W_new = ratio(Z - above * W - sin_old * beta * W_old, length)
        change = cos_new * phi * W_new
        phi = -sin_new * phi
        R = sin_new**2 * R + phi * cos_new * Q_new
        self._vectors[:, :, columns] = R, Q, Q_new, Z_new, W, W_new
        self._scalars[:, columns] = beta_new, phi, cos, sin, cos_new, sin_new
        return change, R

    def _normalised(self, Q: Matrix, columns: Indices) -> tuple[Matrix, Matrix, Vector]:
        Z = self._operator.precondition(Q, columns)
        norm = np.sqrt(np.maximum(column_dots(Q, Z), 0))
        return ratio(Q, norm), ratio(Z, norm), norm
