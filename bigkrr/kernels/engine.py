"""One tile of a kernel, or its product with vectors, by the fastest way that suits the rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix
from bigkrr.errors import InputError
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Builtin, Linear
from bigkrr.kernels.formula import Formula, Metric
from bigkrr.kernels.kernel import Combination, Kernel
from bigkrr.kernels.operands import Operands
from bigkrr.kernels.registry import is_builtin

COMPILED_COLUMNS = 1024  # Past this, BLAS is faster and the profile's cost is lost in the product's.
DENSIFIED_COLUMNS = 256
WORTH_COMPILING = 2e7  # Entries. Fewer take NumPy less time than loading the compiler does.


@dataclass(frozen=True)
class Engine:
    """A kernel, the precision of its entries, and whether the job is large enough for compiled loops."""

    kernel: Kernel
    dtype: Any = np.float64
    compiled: bool = False

    def tile(self, X: Block, Z: Block) -> Matrix:
        """k(X, Z), as a new C-ordered array."""
        kernel = self.kernel
        if isinstance(kernel, Combination):
            return kernel.combine(lambda part: replace(self, kernel=part).tile(X, Z))
        if prepared := self._for_loops(X, Z):
            from bigkrr.kernels.compiled import loops

            return loops.tile(*prepared, self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # Callers refuse values that are not finite.
            if isinstance(kernel, Builtin) and is_builtin(kernel):
                return kernel.formula.apply_profile(metrics.measure(kernel.formula, X, Z, self.dtype))
            values = kernel(X.astype(np.float64, copy=False), Z.astype(np.float64, copy=False))
        if np.shape(values) != (X.shape[0], Z.shape[0]):
            raise InputError(
                f"The kernel returned shape {np.shape(values)} for blocks of {X.shape[0]} and {Z.shape[0]} rows. "
                "It must return one value for each pair."
            )
        return np.array(metrics.dense(values), self.dtype, order="C")

    def multiply(self, X: Block, Z: Block, operands: Operands) -> None:
        """Apply k(X, Z) to the operands, without holding the tile where that can be avoided."""
        if type(self.kernel) is Linear and all(
            isinstance(B, np.ndarray) or sparse.issparse(B) for B in (X, Z)
        ):
            operands.row_sums[...] += X @ (Z.T @ operands.right)
            if operands.left is not None and operands.column_sums is not None:
                operands.column_sums[...] += Z @ (X.T @ operands.left)
        elif prepared := self._for_loops(X, Z):
            from bigkrr.kernels.compiled import loops

            loops.multiply(*prepared, self.dtype, operands, symmetric=X is Z and operands.left is None)
        else:
            operands.apply(self.tile(X, Z))

    def multiply_stored(self, tile: Matrix, operands: Operands) -> None:
        """Apply a tile that is padded with zeros to a square, reading it once."""
        if self.compiled:
            from bigkrr.kernels.compiled import loops

            if len(tile) % loops.GRAIN == 0:
                loops.multiply_stored(tile, operands)
                return
        operands.apply(tile[: len(operands.row_sums), : len(operands.right)])

    def _for_loops(self, X: Block, Z: Block) -> tuple[Formula, Matrix, Matrix] | None:
        """The formula and rows that the compiled loops take, or `None` if they do not apply."""
        if not (self.compiled and isinstance(self.kernel, Builtin) and is_builtin(self.kernel)):
            return None
        formula, width = self.kernel.formula, X.shape[1]
        if width <= DENSIFIED_COLUMNS:
            X, Z = metrics.dense(X), metrics.dense(Z)
        if not (isinstance(X, np.ndarray) and isinstance(Z, np.ndarray)) or formula.degree % 1:
            return None
        if width > COMPILED_COLUMNS and formula.metric in (Metric.DOT, Metric.SQUARED):
            return None
        return formula, _transformed(formula, X), _transformed(formula, Z)


def _transformed(formula: Formula, X: Matrix) -> Matrix:
    if formula.metric == Metric.CHI2:
        metrics.require_non_negative(X)
    if formula.column_scale is not None:
        return np.hstack(list(metrics.column_parts(formula, X, np.float64)))
    return X / metrics.lengths(formula, X)[:, None] if formula.unit_rows else X
