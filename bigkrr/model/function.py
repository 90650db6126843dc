"""A fitted function, and what it remembers of its fit."""

from dataclasses import dataclass, field, replace
from typing import Any

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.kernels.engine import finite
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import Basis, RowBasis
from bigkrr.model.link import Link
from bigkrr.model.report import Report
from bigkrr.rows.guarding import Runs, TrainingData
from bigkrr.rows.sources import MemoryRows, Rows


@dataclass(frozen=True)
class Function:
    """Every array has one column, or one value, for each target."""

    basis: Basis
    coefficients: Matrix
    intercept: Vector
    link: Link | None = field(default=None, kw_only=True)

    def predict(self, Z: Block) -> Matrix:
        self.require_features(Z.shape[1])
        return self.from_sums(self.basis.evaluate(Z, self.coefficients))

    def gradient(self, Z: Matrix) -> Matrix:
        """(targets, rows, columns). It is zero where a bound holds the prediction."""
        G, link = finite(self.basis.gradient(Z, self.coefficients)), self.link
        if link is None:
            return G
        values = self.basis.evaluate(Z, self.coefficients) + self.intercept
        predictions = link.to_target(values)
        return G * (link.slope(values) * ((link.low < predictions) & (predictions < link.high))).T[..., None]

    def from_sums(self, sums: Matrix) -> Matrix:
        values = finite(sums) + self.intercept
        return values if self.link is None else self.link.to_target(values)

    def require_features(self, n_columns: int | None) -> None:
        if n_columns != (wanted := self.basis.n_features):
            found = "one dimension" if n_columns is None else f"{n_columns} features"
            raise InputError(f"X has {found}, but the model is expecting {wanted} features as input.")


@dataclass(frozen=True)
class DualRecord:
    rows: Rows | None  # A saved model keeps the training rows only if its basis needs them.
    dual_coef: Matrix
    weights: Vector | None


@dataclass(frozen=True)
class Summary:
    """AᵀA, or R of A = QR, for A = √W [1, φ(X) − shift, Y − shift]. Without an intercept: no shift, and no 1.

    What it holds between one target and another has no meaning.
    """

    matrix: Matrix
    is_triangle: bool
    shift: Vector | None
    runs: Runs = ()


@dataclass(frozen=True)
class PrimalRecord:
    training: TrainingData | None  # No saved or pickled model has it.
    dual_coef: Matrix | None  # It takes a pass, so it may wait to be asked for.
    summary: Summary | None  # A large one is not kept.

    @property
    def rows(self) -> Rows | None:
        """Large ones take a pass, which shows that they are still those of the fit."""
        return None if self.training is None else self.training.members[0]


@dataclass(frozen=True)
class CentresRecord:
    rows: Rows
    dual_coef: Matrix
    # For standard deviations: the upper triangle, row by row, of R with RᵀR = [1, φ]ᵀW[1, φ] + the least penalty.
    root: Vector | None
    misfits: Vector  # √(objective / alpha) for each target.


@dataclass(frozen=True)
class Model(Function):
    kernel: Kernel
    rkhs_norm: Vector
    alphas: Vector
    report: Report
    history: list[tuple[int, float]]  # (iteration, residual)
    record: DualRecord | PrimalRecord | CentresRecord

    def __getstate__(self) -> dict[str, Any]:
        """A pickle stands alone: it names no scratch directory or store, and holds no rows that it has no use for."""
        if isinstance(self.record, PrimalRecord):
            return self.__dict__ | {"record": replace(self.record, training=None)}
        basis, rows = self.basis, self.record.rows
        has_deviations = self.report.solver != "newton"
        if rows is None or (isinstance(rows, MemoryRows) and (has_deviations or isinstance(basis, RowBasis))):
            return self.__dict__
        if not (isinstance(basis, RowBasis) and basis.rows is rows):
            return self.__dict__ | {"record": replace(self.record, rows=None)}  # type: ignore[arg-type]
        rows = rows.load()
        return self.__dict__ | {"basis": replace(basis, rows=rows), "record": replace(self.record, rows=rows)}
