"""Preconditioned conjugate gradient, in its flexible form.

Each direction is made conjugate to the last explicitly, and each step is an exact line search. So the method
tolerates a float32 preconditioner, and a residual that is replaced on the way.
"""

import numpy as np

from bigkrr.arrays import Indices, Matrix, as_view, column_dots, ratio
from bigkrr.solvers.krylov import NegativeCurvature, Operator


class ConjugateGradient:
    VECTORS = 8  # Alive at once for each column, with those of the solve around it.

    def __init__(self, operator: Operator, shape: tuple[int, ...]) -> None:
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
