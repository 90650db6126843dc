"""A fitted function, and what it remembers of its fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.kernels.engine import finite
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import Basis, RowBasis
from bigkrr.model.report import Report
from bigkrr.rows.guarding import Runs, TrainingData
from bigkrr.rows.sources import MemoryRows, Rows


@dataclass(frozen=True)
class Function:
    """A weighted sum of basis functions, plus an intercept. Each array has a column, or a value, for each target."""

    basis: Basis
    coefficients: Matrix
    intercept: Vector

    def predict(self, Z: Block) -> Matrix:
        self.require_features(Z.shape[1])
        return self.from_sums(self.basis.evaluate(Z, self.coefficients))

    def gradient(self, Z: Matrix) -> Matrix:
        """The gradient in the features, as (targets, rows, columns)."""
        return finite(self.basis.gradient(Z, self.coefficients))

    def from_sums(self, sums: Matrix) -> Matrix:
        return finite(sums) + self.intercept

    def require_features(self, n_columns: int | None) -> None:
        if n_columns != (wanted := self.basis.n_features):
            found = "one dimension" if n_columns is None else f"{n_columns} features"
            raise InputError(f"X has {found}, but the model is expecting {wanted} features as input.")


@dataclass(frozen=True)
class Record:
    """What a fit remembers besides its function. Only its route knows what `arrays` mean; they are saved by name."""

    dual_coef: Matrix | None  # On the primal route it takes a pass, so it may wait to be asked for.
    kept_rows: Rows | None = None  # Those of `dual_coef`. A saved fit has them only if its basis needs them.
    arrays: Mapping[str, Matrix] = field(default_factory=dict)
    runs: Runs = ()  # Checksums of the training data that `arrays` summarise, for a warm start.
    training: TrainingData | None = None  # The caller's own data. No saved or pickled fit has it.

    @property
    def rows(self) -> Rows | None:
        """The training rows or centres. The caller's large ones take a pass, which shows that they are unchanged."""
        return self.kept_rows if self.training is None else self.training.members[0]


@dataclass(frozen=True)
class Fit(Function):
    """A fitted function, with what its route reported and what it remembers of the training data."""

    kernel: Kernel
    rkhs_norm: Vector
    alphas: Vector
    report: Report
    history: list[tuple[int, float]]  # (iteration, residual)
    record: Record

    def __getstate__(self) -> dict[str, Any]:
        """A pickle stands alone: it names no scratch directory or store, and holds no rows that it has no use for."""
        basis, record = self.basis.standalone(), replace(self.record, training=None)
        rows, has_deviations = record.kept_rows, self.report.solver != "newton"
        if rows is None or (isinstance(rows, MemoryRows) and (has_deviations or isinstance(basis, RowBasis))):
            return self.__dict__ | {"basis": basis, "record": record}
        if not (isinstance(basis, RowBasis) and basis.rows is rows):
            return self.__dict__ | {"record": replace(record, kept_rows=None)}
        rows = rows.load()
        return self.__dict__ | {"basis": replace(basis, rows=rows), "record": replace(record, kept_rows=rows)}
