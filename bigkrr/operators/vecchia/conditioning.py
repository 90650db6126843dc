"""The Vecchia preconditioner in one to three columns."""

from collections.abc import Sequence

from bigkrr.arrays import Indices, Matrix
from bigkrr.kernels.geometry import Term
from bigkrr.operators.vecchia.factors import Factors
from bigkrr.operators.vecchia.sizing import (
    apply_seconds,
    build_seconds,
    driver_bytes,
    expected_iterations,
    kept_bytes,
    task_bytes,
)
from bigkrr.preconditioners.vecchia import from_inverses
from bigkrr.runtime.calls import Runtime
from bigkrr.solvers.interfaces import Preconditioner
from bigkrr.solvers.system import System

__all__ = [
    "Vecchia",
    "apply_seconds",
    "build_seconds",
    "driver_bytes",
    "expected_iterations",
    "kept_bytes",
    "task_bytes",
]


class Vecchia:
    """`order` lists the rows along a space-filling curve. Nothing is random, so `seed` changes nothing."""

    def __init__(
        self, runtime: Runtime, points: Matrix, terms: Sequence[Term], order: Indices, seed: int = 0
    ) -> None:
        runtime.progress.report("preconditioning")
        self._factors = Factors(runtime, points, terms, order)

    def for_system(self, system: System) -> Preconditioner:
        return from_inverses(self._factors, system)

    def close(self) -> None:
        self._factors.close()
