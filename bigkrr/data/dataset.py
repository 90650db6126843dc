"""X, y and weights from any source, aligned and checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, dense
from bigkrr.errors import InputError
from bigkrr.kernels.columns import Names
from bigkrr.progress import Progress
from bigkrr.rows.conversion import as_array, as_rows, is_dask, is_lazy
from bigkrr.rows.sources import EVERYTHING, Rows
from bigkrr.rows.zarr_rows import require_one_row_dimension
from bigkrr.runtime.budget import Budget

MAX_TARGETS = 1_000_000
NAMES = ("X", "y", "sample_weight")


@dataclass(frozen=True)
class Dataset:
    X: Rows
    Y: Rows
    weights: Rows | None = None
    given_names: Names | None = None

    def __post_init__(self) -> None:
        if self.X.is_vector:
            raise InputError("X must have two dimensions. Reshape a single column with X.reshape(-1, 1).")
        if 0 in self.X.shape or 0 in self.Y.shape:
            raise InputError(f"The data is empty: X has shape {self.X.shape}, and y {self.Y.shape}.")
        require_aligned(self.X, self.Y, self.weights)
        if self.weights is not None and not self.weights.is_vector:
            raise InputError(f"sample_weight must have one dimension, but its shape is {self.weights.shape}.")
        if self.Y.shape[1] > MAX_TARGETS:
            raise InputError(
                f"y has {self.Y.shape[1]:,} targets, and the limit is {MAX_TARGETS:,}. Targets are independent, "
                f"so fit them in batches, such as y[:, :{MAX_TARGETS}]; with a workdir the batches share stored tiles."
            )
        if self.weights is not None:
            _require_usable(self.weights)

    @property
    def names(self) -> Names:
        return self.given_names or self.X.names or Names.numbered(self.X.shape[1])

    def read_targets(self, span: slice = EVERYTHING) -> Matrix:
        """(rows, n_targets), in float64."""
        return np.asarray(dense(self.Y.read(span)), np.float64)

    def read_weights(self, span: slice = EVERYTHING) -> Vector | None:
        return None if self.weights is None else np.asarray(self.weights.read(span)[:, 0], np.float64)


def make_dataset(X: Any, y: Any, weights: Any, budget: Budget, client: Any, progress: Progress) -> Dataset:
    """Dask collections among the three are computed together, and once. Without y, the targets are zeros."""
    sources = stage_sources(dict(zip(NAMES, (X, y, weights), strict=True)), budget, client, progress)
    rows, weights = as_rows(sources["X"]), sources["sample_weight"]
    targets = as_rows(np.broadcast_to(0.0, len(rows)) if y is None else sources["y"], "y")
    if weights is not None and not isinstance(weights, Rows) and not is_lazy(weights):
        weights = as_array(weights, NAMES[2])
        weights = np.full(len(rows), weights) if weights.ndim == 0 else weights
    return Dataset(rows, targets, None if weights is None else as_rows(weights, NAMES[2]))


def stage_sources(sources: dict[str, Any], budget: Budget, client: Any, progress: Progress) -> dict[str, Any]:
    """The same sources, with `Rows` in place of each Dask collection."""
    collections = {name: source for name, source in sources.items() if is_dask(source)}
    if not collections:
        return sources
    from bigkrr.data.dask_input import stage_collections

    return {**sources, **stage_collections(collections, budget, client, progress)}


def require_aligned(X: Rows, *others: Rows | None) -> None:
    for other in others:
        require_one_row_dimension(X, other)
        if other is not None and len(other) != len(X):
            raise InputError(f"{X.name} has {len(X):,} rows, but {other.name} has {len(other):,}.")


def _require_usable(weights: Rows) -> None:
    largest = 0.0
    for span in weights.spans():
        block = weights.read(span)[:, 0]
        if block.min() < 0:
            row = block.argmin()
            raise InputError(
                f"sample_weight must not be negative, but is {block[row]:g} at row {span.start + row}."
            )
        largest = max(largest, block.max())
    if largest == 0:
        raise InputError(
            "Sample weights must contain at least one non-zero number, but every weight is zero."
        )
