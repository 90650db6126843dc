"""One tile of a kernel, or its product with vectors, by the fastest way that suits the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, dense, is_sparse
from bigkrr.errors import InputError
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Builtin, linear_weights
from bigkrr.kernels.formula import Formula, Metric, Operands
from bigkrr.kernels.kernel import Combination, Kernel, Mapped, Scaled, Sum
from bigkrr.kernels.registry import is_builtin

COMPILED_COLUMNS = 1024  # Past this, BLAS is faster and the profile's cost is lost in the product's.
DENSIFIED_COLUMNS = 256
CACHED_NUMBERS = 100_000  # So many stay in the L2 cache.
FUSED_TARGETS = 6
WORTH_COMPILING = 2e7  # Entries. Fewer take NumPy less time than loading the compiler does.
WIDEST_FLOAT32 = 1e4  # In the kernel's lengths. Over more, float32 cannot tell neighbours apart.
NOT_FINITE = (
    "The kernel gave NaN or infinity. Scale the columns down or lower gamma; "
    "a fractional degree needs gamma·x·z + coef0 to be non-negative."
)


def finite(values: Matrix) -> Matrix:
    if not np.isfinite(values).all():
        raise InputError(NOT_FINITE)
    return values


@dataclass(frozen=True)
class Engine:
    """A kernel, the precision of its entries, and whether the job is large enough for compiled loops."""

    kernel: Kernel
    dtype: Any = np.float64
    compiled: bool = False
    # Up to this γ‖x − centre‖², `multiply` takes a row's distances from dot products. They are quicker, and round an
    # entry by up to a quarter of so many ε.
    reach: float = 0.0

    @staticmethod
    def tile_bytes(size: int) -> int:
        """The working memory of one tile. It is counted even for fused loops, since not every kernel has them."""
        return 20 * size**2

    @staticmethod
    def block_bytes(size: int, row_bytes: int | None) -> int:
        """The memory of two row blocks and their packed copies. Rows read in column ranges have no `row_bytes`."""
        return 6 * size * (8 * metrics.COLUMNS_AT_ONCE if row_bytes is None else row_bytes)

    def tile(self, X: Block, Z: Block) -> Matrix:
        """k(X, Z), as a new C-ordered array."""
        kernel = self.kernel
        if isinstance(kernel, Combination):
            return kernel.combine(lambda part: replace(self, kernel=part).tile(X, Z))
        if isinstance(kernel, Mapped):
            return replace(self, kernel=kernel.kernel).tile(*_mapped(kernel, X, Z))
        if prepared := self._for_loops(X, Z):
            from bigkrr.kernels.compiled import loops

            is_lost = (
                np.dtype(self.dtype) == np.float32
                and metrics.spread(prepared[0], prepared[2]) > WIDEST_FLOAT32
            )
            return loops.tile(*prepared, np.float64 if is_lost else self.dtype).astype(self.dtype, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):  # Callers refuse values that are not finite.
            if isinstance(kernel, Builtin) and is_builtin(kernel):
                return kernel.formula.apply_profile(metrics.measure(kernel.formula, X, Z, self.dtype))
            values = kernel(X.astype(np.float64, copy=False), Z.astype(np.float64, copy=False))
        if np.shape(values) != (X.shape[0], Z.shape[0]):
            raise InputError(
                f"The kernel returned shape {np.shape(values)} for blocks of {X.shape[0]} and {Z.shape[0]} rows. "
                "It must return one value for each pair."
            )
        return np.array(dense(values), self.dtype, order="C")

    def prepare(self, X: Matrix) -> Callable[[Matrix], Matrix]:
        """Z ↦ k(Z, X) in float64, for many small dense Z: whatever depends on X alone is done now."""
        kernel = self.kernel
        if isinstance(kernel, Combination):
            parts = {id(part): engine_for(part).prepare(X) for part in kernel.parts}
            return lambda Z: kernel.combine(lambda part: parts[id(part)](Z))
        if isinstance(kernel, Mapped):
            near = kernel.about(X)
            inner = engine_for(kernel.kernel).prepare(near.map(X))
            return lambda Z: inner(near.map(Z))
        if not (isinstance(kernel, Builtin) and is_builtin(kernel)):
            return lambda Z: self.tile(Z, X)
        formula = kernel.formula
        measure = metrics.measuring_against(formula, metrics.transformed(formula, X.astype(np.float64)))

        def tile(Z: Matrix) -> Matrix:
            with np.errstate(over="ignore", invalid="ignore"):
                return formula.apply_profile(
                    measure(metrics.transformed(formula, Z.astype(np.float64, copy=False)))
                )

        return tile

    def multiply(self, X: Block, Z: Block, operands: Operands) -> None:
        """Apply k(X, Z) to the operands, without holding the tile where that can be avoided."""
        kernel = self.kernel
        is_whole = all(isinstance(B, np.ndarray) or is_sparse(B) for B in (X, Z))
        if is_whole and (weights := linear_weights(kernel)) is not None:
            operands.row_sums[...] += X @ (weights * (Z.T @ operands.right))
            if operands.left is not None and operands.column_sums is not None:
                operands.column_sums[...] += Z @ (weights * (X.T @ operands.left))
        elif isinstance(kernel, Mapped):
            replace(self, kernel=kernel.kernel).multiply(*_mapped(kernel, X, Z), operands)
        elif type(kernel) is Sum:
            for part in kernel.parts:
                replace(self, kernel=part).multiply(X, Z, operands)
        elif type(kernel) is Scaled:
            replace(self, kernel=kernel.kernel).multiply(X, Z, operands.scaled(kernel.factor))
        elif prepared := self._for_loops(X, Z):
            from bigkrr.kernels.compiled import loops

            loops.multiply(
                *prepared, self.dtype, self.reach, operands, symmetric=X is Z and operands.left is None
            )
        else:
            operands.apply(self.tile(X, Z))

    def is_fused(self, Z: Block, n_targets: int) -> bool:
        """Whether products with k(X, Z), for a long X, are faster in the fused loops than through tiles."""
        is_small = Z.shape[0] * Z.shape[1] <= CACHED_NUMBERS and n_targets <= FUSED_TARGETS
        return is_small and self._for_loops(Z[:1], Z[:1]) is not None

    def there_and_back(
        self, X: Block, Z: Block, right: Matrix, offset: Matrix, scale: Matrix
    ) -> tuple[Matrix, Matrix]:
        """V = k(X, Z) right and k(Z, X) (offset + scale V), with no tile. Only where it `is_fused`."""
        from bigkrr.kernels.compiled import loops

        prepared = self._for_loops(X, Z)
        assert prepared is not None
        return loops.there_and_back(*prepared, right, offset, np.broadcast_to(scale, offset.shape))

    def multiply_stored(self, tile: Matrix, operands: Operands) -> None:
        """Apply a tile that is padded with zeros to a square, reading it once."""
        if self.compiled:
            from bigkrr.kernels.compiled import loops, packing

            if len(tile) % packing.GRAIN == 0:
                loops.multiply_stored(tile, operands)
                return
        operands.apply(tile[: len(operands.row_sums), : len(operands.right)])

    def _for_loops(self, X: Block, Z: Block) -> tuple[Formula, Matrix, Matrix] | None:
        """The formula and rows that the compiled loops take, or `None` if they do not apply."""
        if not (self.compiled and isinstance(self.kernel, Builtin) and is_builtin(self.kernel)):
            return None
        formula, width = self.kernel.formula, X.shape[1]
        if width <= DENSIFIED_COLUMNS:
            X, Z = dense(X), dense(Z)
        if not (isinstance(X, np.ndarray) and isinstance(Z, np.ndarray)) or formula.degree % 1:
            return None
        if width > COMPILED_COLUMNS and formula.metric in (Metric.DOT, Metric.SQUARED, Metric.TANIMOTO):
            return None
        return metrics.scaled_if_near(
            formula, metrics.transformed(formula, X), metrics.transformed(formula, Z)
        )


def engine_for(kernel: Kernel, n_entries: float = 0) -> Engine:
    """The float64 engine for computing about so many entries: compiled loops if they repay loading, else NumPy."""
    return Engine(kernel, compiled=n_entries > WORTH_COMPILING)


def _mapped(kernel: Mapped, X: Block, Z: Block) -> tuple[Block, Block]:
    """Map both blocks. One block on both sides stays one object, so that its tile is known to be symmetric."""
    kernel = kernel.about(Z)
    rows = kernel.map(X)
    return rows, rows if Z is X else kernel.map(Z)
