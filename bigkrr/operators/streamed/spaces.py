"""The few functions of a row that a streamed model combines: explicit features, or the kernel at centres."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense, is_sparse, spans
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.features import FeatureMap
from bigkrr.kernels.formula import Operands
from bigkrr.rows.sources import MemoryRows

TILE_ENTRIES = 1 << 19
LEAST_TILE_ROWS, WIDE_TILE_ROWS = 128, 1024
PANEL = 256  # Columns of a triangle that are multiplied together.


class Functions(ABC):
    """A few functions of a row."""

    width: int
    entry_flops: float  # What one value costs, in operations of a large matrix product.

    @abstractmethod
    def tile(self, X: Block) -> Block:
        """The functions' values, one row for each of X."""

    def tiles(self, X: Block) -> Iterator[tuple[slice, Block]]:
        # Wide centres are packed for each tile, which takes many rows to repay.
        height = max(TILE_ENTRIES // max(self.width, 1), LEAST_TILE_ROWS, min(X.shape[1], WIDE_TILE_ROWS))
        return ((span, self.tile(X[span])) for span in spans(X.shape[0], height))

    def times(self, X: Block, B: Matrix) -> Matrix:
        return np.concatenate([tile @ B for _, tile in self.tiles(X)])

    def through(self, X: Block, B: Matrix, turn: Callable[[slice, Matrix], Matrix]) -> tuple[Matrix, Matrix]:
        """V = T B and Tᵀ turn(V), for the tile T of X."""
        values, sums = np.empty((X.shape[0], B.shape[1])), np.zeros(B.shape)
        for span, tile in self.tiles(X):
            values[span] = tile @ B
            sums += (turn(span, values[span]).T @ tile).T
        return values, sums

    def there_and_back(self, X: Block, B: Matrix, offset: Matrix, scale: Matrix) -> tuple[Matrix, Matrix]:
        return self.through(X, B, lambda span, values: offset[span] + scale[span] * values)


@dataclass(frozen=True)
class FeatureFunctions(Functions):
    """A kernel's explicit features, less a shift."""

    features: FeatureMap
    shift: Vector  # Zero for sparse rows.
    entry_flops = 20.0

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.features.width

    def tile(self, X: Block) -> Block:
        with np.errstate(over="ignore", invalid="ignore"):  # The sums are checked.
            values = self.features(X)
        return values.astype(np.float64, copy=False) if is_sparse(values) else values - self.shift


@dataclass(frozen=True)
class KernelFunctions(Functions):
    """The kernel's functions k(·, centre)."""

    engine: Engine
    centres: Block
    entry_flops: float

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.centres.shape[0]

    def tile(self, X: Block) -> Matrix:
        return self.engine.tile(X, self.centres) if self.width else np.zeros((X.shape[0], 0))

    def times(self, X: Block, B: Matrix) -> Matrix:
        if not (self.width and self.engine.is_fused(self.centres, B.shape[1] // 2)):
            return super().times(X, B)
        values = np.zeros((X.shape[0], B.shape[1]))
        self.engine.multiply(X, self.centres, Operands(np.ascontiguousarray(B), values))
        return values

    def there_and_back(self, X: Block, B: Matrix, offset: Matrix, scale: Matrix) -> tuple[Matrix, Matrix]:
        if self.width and self.engine.is_fused(self.centres, B.shape[1]):
            return self.engine.there_and_back(X, self.centres, B, offset, scale)
        return super().there_and_back(X, B, offset, scale)

    def __sizeof__(self) -> int:
        """The centres' bytes, by which large centres leave the driver only once a round."""
        return MemoryRows(self.centres).nbytes


@dataclass(frozen=True)
class Space:
    """Features φ = functions · whitener, whose coefficients have the function's norm for their length.

    A point in it has the intercept in its first row, and those coefficients below.
    """

    functions: Functions
    whitener: Matrix | None = None  # Upper triangular; `None` is the identity.

    def on_functions(self, point: Matrix) -> Matrix:
        return point[1:] if self.whitener is None else self.whitener @ point[1:]

    def on_features(self, sums: Matrix) -> Matrix:
        """Sums over rows of the functions' values, as those of the features'."""
        return sums if self.whitener is None else self.whitener.T @ sums

    def design(self, X: Block) -> Matrix:
        """[1, φ(X)]"""
        width = self.functions.width
        design = np.empty((X.shape[0], 1 + width))
        design[:, 0], values = 1, design[:, 1:]
        for span, tile in self.functions.tiles(X):
            values[span] = dense(tile)
        if self.whitener is not None:
            for panel in reversed(list(spans(width, PANEL))):
                values[:, panel] = values[:, : panel.stop] @ self.whitener[: panel.stop, panel]
        return design
