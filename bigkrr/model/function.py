"""A fitted function."""

from dataclasses import dataclass, field
from typing import Any

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.report import Report
from bigkrr.rows.sources import Rows

SUMMARY_SIDE = 1024  # A larger summary of the rows would dwarf the rest of a primal model.


@dataclass(frozen=True)
class Model:
    """f(z) = φ(z) @ coef + intercept where there is a `coef`, and k(z, rows) @ dual_coef + intercept otherwise.

    Every array has one column, or one value, for each target.
    """

    kernel: Kernel
    n_features: int
    intercept: Vector
    rkhs_norm: Vector
    alphas: Vector
    report: Report
    coef: Matrix | None = None
    dual_coef: Matrix | None = None
    rows: Rows | None = None  # The training rows.
    weights: Vector | None = None  # The training weights, on the dual route.
    history: list[tuple[int, float]] = field(default_factory=list)  # (iteration, residual)
    # For the primal route's standard deviations: AᵀA, or R of A = QR if the solver is "qr", where
    # A = √W [1, φ(X) − shift, Y − shift]. Without an intercept there is no shift and no 1.
    summary: Matrix | None = None
    shift: Vector | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle stands alone: it names no scratch directory, and holds no store's credentials."""
        if self.rows is None or self.rows.in_memory:
            return self.__dict__
        return {**self.__dict__, "rows": self.rows.load() if self.coef is None else None}
