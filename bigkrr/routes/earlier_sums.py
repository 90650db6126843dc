"""An earlier primal fit's summary of its rows: from its model, or from this process if it was too large for that."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Model, PrimalRecord
from bigkrr.routes.bequests import left_by
from bigkrr.runtime.shelf import Parts
from bigkrr.solvers.least_squares import Products, Triangle


@dataclass(frozen=True)
class Sums:
    """They serve any rows that match the checksums of `runs`. See `Summary`."""

    kernel: Kernel
    coefficients: Matrix
    summary: Products | Triangle
    shift: Vector | None
    runs: tuple[tuple[int, int, int], ...]

    @classmethod
    def of(cls, model: Model) -> "Sums | None":
        if not isinstance(model.record, PrimalRecord):
            return None
        if (kept := model.record.summary) is None:
            return left_by(model)
        kind = Triangle if kept.is_triangle else Products
        summary = kind.of_square(kept.matrix, len(kept.matrix) - len(model.alphas))
        return cls(model.kernel, model.coefficients, summary, kept.shift, kept.runs)

    @property
    def parts(self) -> Parts:
        matrix = self.summary.matrix
        whole = matrix if matrix.base is None else matrix.base
        return {id(whole): whole.nbytes}

    def lighter(self) -> "Sums":
        return self

    def is_from(self, model: Model) -> bool:
        """Or from a copy of it."""
        return (
            isinstance(model.record, PrimalRecord)
            and np.array_equal(self.coefficients, model.coefficients)
            and self.kernel == model.kernel
        )
