"""A preconditioner for rows whose weights dwarf the others'.

The system is S (K + α/W) S. Past some weight, α/W no longer matters, but Woodbury's identity would lose all its
digits to S. So it is made for capped weights, and its rows are scaled back.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, ratio
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.system import RidgeSystem, System

HEAVY = 1e8  # Times the median weight, and times the weight at which the penalty equals the kernel.


def with_capped_weights(
    make: Callable[[System], Preconditioner], system: System, peak: float
) -> Preconditioner:
    """`peak` is the usual k(x, x)."""
    if isinstance(system, RidgeSystem) and system.weights.max() * peak > HEAVY * system.alphas.max():
        cap = HEAVY * max(np.median(system.weights[system.weights > 0]), system.alphas.max() / peak)
        if system.weights.max() > cap:
            capped = replace(system, weights=np.minimum(system.weights, cap))
            return _Rescaled(make(capped), capped, system)
    return make(system)


class _Rescaled:
    def __init__(self, inner: Preconditioner, capped: RidgeSystem, system: RidgeSystem) -> None:
        self._inner, self._capped, self._system = inner, capped, system
        self.rank, self.is_rough = inner.rank, inner.is_rough

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        roots = self._system.roots[:, self._system.groups[columns]]
        Z = self._inner.apply(self._capped.lower(ratio(R, roots), columns), columns)
        return ratio(self._capped.lift(Z, columns), roots)
