"""Preconditioned MINRES (Paige and Saunders), for symmetric matrices with negative eigenvalues.

It minimises the residual in the preconditioner's norm. The promise is about the plain norm, so the residual
itself is updated too.
"""

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_dots, ratio
from bigkrr.solvers.krylov import Operator


class Minres:
    VECTORS = 34

    def __init__(self, operator: Operator, shape: tuple[int, ...]) -> None:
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
