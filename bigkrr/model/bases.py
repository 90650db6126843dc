"""The functions that a model's coefficients weigh: explicit features, or the kernel at the training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, dense, is_sparse, spans
from bigkrr.kernels.engine import Engine, engine_for
from bigkrr.kernels.features import FeatureMap
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.gradients import gradient
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.metrics import FEW_ROWS
from bigkrr.model.report import Report
from bigkrr.rows.blocks import Partition
from bigkrr.rows.sources import MemoryRows, Rows

BLOCK_BYTES = 16_000_000
TILE_ROWS = 2048
TREE_ROWS, TREE_ENTRIES = 1000, 1e9  # With fewer, direct sums end before a tree would stand.
LOOSEST_TREE = 5e-7
SPARSE_PARTS = ("data", "indices", "indptr")


class Basis(ABC):
    """The functions that a fit's coefficients weigh."""

    n_features: int

    @abstractmethod
    def evaluate(self, Z: Block, coefficients: Matrix) -> Matrix: ...

    @abstractmethod
    def gradient(self, Z: Matrix, coefficients: Matrix) -> Matrix:
        """The gradient of the weighted sum at each row of Z, as (targets, rows, columns)."""

    def standalone(self) -> "Basis":
        """The basis for a fit's pickle, which must name no scratch directory or store."""
        return self

    def to_arrays(self) -> dict[str, Any]:
        """What a saved model needs of the basis, besides the kernel: arrays or `Rows`, by name."""
        return {}


@dataclass(frozen=True)
class FeatureBasis(Basis):
    """Explicit features: the columns themselves, or their monomials."""

    features: FeatureMap

    @property
    def n_features(self) -> int:  # type: ignore[override]
        return self.features.n_columns

    def evaluate(self, Z: Block, coefficients: Matrix) -> Matrix:
        features = self.features
        if type(features) is FeatureMap:
            return Z @ coefficients
        height = min(features.rows_at_once, max(BLOCK_BYTES // (8 * features.width), 1))
        return np.concatenate([features(Z[span]) @ coefficients for span in spans(Z.shape[0], height)])

    def gradient(self, Z: Matrix, coefficients: Matrix) -> Matrix:
        return self.features.gradient(Z, coefficients)


@dataclass(frozen=True)
class RowBasis(Basis):
    """The kernel's functions at the training rows, or at the centres."""

    kernel: Kernel
    rows: Rows
    n_features: int

    @classmethod
    def of(cls, kernel: Kernel, X: Any, n_features: int, report: Report) -> "RowBasis":
        """The basis of a fit with this report. X is `None` for all the rows of a precomputed kernel."""
        if report.gram == "tree":
            return TreeBasis(kernel, X, n_features, min(2 * report.residual, LOOSEST_TREE))
        if X is None:
            X = MemoryRows(np.arange(n_features)[:, None])
        return cls(kernel, X, n_features)

    @cached_property
    def partition(self) -> Partition:
        return Partition.even(len(self.rows), min(TILE_ROWS, max(BLOCK_BYTES // self.rows.row_bytes, 1)))

    def evaluate(self, Z: Block, coefficients: Matrix) -> Matrix:
        if Z.shape[0] <= FEW_ROWS and not is_sparse(Z) and self._prepared is not None:
            return self._prepared(Z) @ coefficients
        engine = engine_for(self.kernel, Z.shape[0] * len(self.rows))
        parts = (Z[span] for span in spans(Z.shape[0], TILE_ROWS // 2))
        read, partition = self.rows.read, self.partition
        return np.concatenate(
            [
                expand(engine, part, lambda i: read(partition.span(i)), partition, coefficients)
                for part in parts
            ]
        )

    def gradient(self, Z: Matrix, coefficients: Matrix) -> Matrix:
        height = max(BLOCK_BYTES // (8 * max(len(Z) * coefficients.shape[1], self.n_features)), 1)
        blocks = ((dense(self.rows.read(span)), coefficients[span]) for span in spans(len(self.rows), height))
        return sum(
            (gradient(self.kernel, Z, X.astype(np.float64), C.T[:, None]) for X, C in blocks), np.zeros(1)
        )

    def to_arrays(self) -> dict[str, Any]:
        if not self.rows.is_sparse:
            return {"rows": self.rows}
        matrix = self.rows.read()
        return {f"rows-{part}": getattr(matrix, part) for part in SPARSE_PARTS}

    @staticmethod
    def take_rows(arrays: dict[str, Any], n_features: int) -> Rows | None:
        """The rows that `to_arrays` gave, if any. Their arrays are removed."""
        if "rows-data" not in arrays:
            return arrays.pop("rows", None)
        from scipy.sparse import csr_array

        parts = tuple(arrays.pop(f"rows-{part}") for part in SPARSE_PARTS)
        return MemoryRows(csr_array(parts, shape=(len(parts[-1]) - 1, n_features)))

    @cached_property
    def _prepared(self) -> Callable[[Matrix], Matrix] | None:
        rows = self.rows
        is_small = rows.nbytes <= 2 * BLOCK_BYTES and not rows.is_sparse
        return engine_for(self.kernel).prepare(rows.read()) if is_small else None

    def __reduce__(self) -> Any:
        """The fields, without what the cached properties have prepared."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True)
class TreeBasis(RowBasis):
    """The basis of a fit through a tree. Many new rows at once go through a tree too, as accurately as the fit did."""

    tolerance: float  # Of the fitted values' spread.

    def pays_for(self, n_rows: int) -> bool:
        return n_rows >= TREE_ROWS and n_rows * len(self.rows) >= TREE_ENTRIES

    @cached_property
    def kept(self) -> dict[Any, Any]:
        """A cache for the tree, which `routes.prediction` builds."""
        return {}


def expand(
    engine: Engine, Z: Block, fetch: Callable[[int], Block], partition: Partition, coefficients: Matrix
) -> Matrix:
    """k(Z, X) @ coefficients, with X a block at a time."""
    sums = np.zeros((Z.shape[0], coefficients.shape[1]))
    for index, span in enumerate(partition):
        engine.multiply(Z, fetch(index), Operands(coefficients[span], sums))
    return sums
