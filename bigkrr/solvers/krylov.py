"""Conjugate gradient and MINRES. Columns are independent systems that advance together, one product with K a step."""

from typing import Protocol

import numpy as np

from bigkrr.arrays import Indices, Vector, as_view, ratio
from bigkrr.solvers.vectors import Vectors, dots, rowwise, zeros_like


class SystemOperator(Protocol):
    """A symmetric matrix for each column. `columns` says which systems the vectors belong to."""

    is_low_precision: bool  # Whether `apply` works in float32. It may be switched off.

    def apply(self, V: Vectors, columns: Indices) -> Vectors: ...

    def apply_exactly(self, V: Vectors, columns: Indices) -> Vectors:
        """Multiply in float64, whatever the precision of `apply`."""

    def precondition(self, R: Vectors, columns: Indices) -> Vectors:
        """A positive definite approximation of the inverse."""


class KrylovMethod(Protocol):
    """The recurrence of a Krylov method, which `refine` restarts from true residuals."""

    def restart(self, R: Vectors, columns: Indices, keep_directions: bool) -> None:
        """Go on from these true residuals."""

    def step(self, columns: Indices) -> tuple[Vectors, Vectors]:
        """Take a step. Returns the change of these columns of X, and their residuals by the recurrence."""


class NegativeCurvature(Exception):
    """Conjugate gradient met a direction along which the matrix is not positive."""


class ConjugateGradient:
    """Preconditioned conjugate gradient, in its flexible form.

    Each direction is made conjugate to the last explicitly, and each step is an exact line search. So the method
    tolerates a float32 preconditioner, and a residual that is replaced on the way.
    """

    VECTORS = 8  # Alive at once for each column, with those of the solve around it.

    def __init__(self, operator: SystemOperator, like: Vectors) -> None:
        self._operator, self._has_directions = operator, False
        self._R, self._P, self._AP = (zeros_like(like) for _ in range(3))

    def restart(self, R: Vectors, columns: Indices, keep_directions: bool) -> None:
        self._R[:, columns] = R
        if not keep_directions and self._has_directions:  # Untouched zeros take no memory.
            self._P[:, columns] = self._AP[:, columns] = 0

    def step(self, columns: Indices) -> tuple[Vectors, Vectors]:
        chosen = as_view(columns, self._R.shape[1])
        R, P, AP = self._R[:, chosen], self._P[:, chosen], self._AP[:, chosen]
        Z = self._operator.precondition(R, columns)
        self._has_directions = True
        P *= -ratio(*dots((Z, AP), (P, AP)))
        P += Z
        del Z, AP
        self._AP[:, chosen] = AP = self._operator.apply(P, columns)
        curvature, slope = dots((P, AP), (P, R))
        if (curvature < 0).any():
            raise NegativeCurvature
        step = ratio(slope, curvature)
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

    def __init__(self, operator: SystemOperator, like: Vectors) -> None:
        self._operator = operator
        # The residual; the last two Lanczos vectors, and the newer one preconditioned; the last two directions.
        self._vectors = [zeros_like(like) for _ in range(6)]
        # The Lanczos coupling, the rotated right side, and the last two Givens rotations.
        self._scalars = np.zeros((6, like.shape[1]))

    def restart(self, R: Vectors, columns: Indices, keep_directions: bool) -> None:
        Q, Z, beta = self._normalised(R, columns)
        zero, one = np.zeros_like(beta), np.ones_like(beta)
        self._store(columns, R, 0, Q, Z, 0, 0)
        self._scalars[:, columns] = zero, beta, one, zero, one, zero

    def step(self, columns: Indices) -> tuple[Vectors, Vectors]:
        R, Q_old, Q, Z, W_old, W = (V[:, columns] for V in self._vectors)
        beta, phi, cos_old, sin_old, cos, sin = self._scalars[:, columns]
        AZ = self._operator.apply(Z, columns) - beta * Q_old
        (diagonal,) = dots((Z, AZ))
        Q_new, Z_new, beta_new = self._normalised(AZ - diagonal * Q, columns)

        above = cos * cos_old * beta + sin * diagonal
        pivot = cos * diagonal - sin * cos_old * beta
        length = np.hypot(pivot, beta_new)
        cos_new, sin_new = ratio(pivot, length), ratio(beta_new, length)

        W_new = rowwise(ratio, Z - above * W - sin_old * beta * W_old, length)
        change = cos_new * phi * W_new
        phi = -sin_new * phi
        R = sin_new**2 * R + phi * cos_new * Q_new
        self._store(columns, R, Q, Q_new, Z_new, W, W_new)
        self._scalars[:, columns] = beta_new, phi, cos, sin, cos_new, sin_new
        return change, R

    def _store(self, columns: Indices, *values: Vectors) -> None:
        for V, value in zip(self._vectors, values, strict=True):
            V[:, columns] = value

    def _normalised(self, Q: Vectors, columns: Indices) -> tuple[Vectors, Vectors, Vector]:
        Z = self._operator.precondition(Q, columns)
        norm = np.sqrt(np.maximum(next(dots((Q, Z))), 0))
        return rowwise(ratio, Q, norm), rowwise(ratio, Z, norm), norm
