"""Predictions as a Dask array, for rows that are one."""

from dataclasses import replace
from typing import Any

import dask
import numpy as np

from bigkrr.arrays import Block, Matrix
from bigkrr.data.collections import as_numbers, whole_rows
from bigkrr.data.lazy_zarr import zarr_as_dask
from bigkrr.model.function import Model
from bigkrr.progress import Progress
from bigkrr.routes.prediction import predict, require_features
from bigkrr.rows.anchoring import WitnessedRows
from bigkrr.rows.conversion import as_rows, is_zarr
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.threads import Threads


def predict_lazily(model: Model, Z: Any) -> Any:
    """(n_rows, n_targets), in the blocks of Z."""
    Z = whole_rows(zarr_as_dask(Z) if is_zarr(Z) else Z)
    if Z.ndim == 1 or not np.isnan(Z.shape[1]):
        require_features(model, Z.shape[1] if Z.ndim == 2 else None)
    n_targets = len(model.intercept)
    # Rows in lasting storage travel by name. A pickled model would bring them all along.
    rows = model.rows if model.coef is None else None
    is_stored = rows is not None and not rows.staged_bytes and rows.stamp() is not None
    stored = WitnessedRows(rows, "The store of the model's training rows") if rows and is_stored else None
    travelling = replace(model, rows=None if is_stored else rows)
    node = dask.delayed((travelling, stored), pure=False, traverse=False)
    return Z.map_blocks(
        _predict_block,
        node,
        chunks=(Z.chunks[0], (n_targets,)),
        meta=np.empty((0, n_targets)),
        token="bigkrr-predict",
    )


def _predict_block(Z: Block, parts: tuple[Model, Rows | None]) -> Matrix:
    model = parts[0] if parts[1] is None else replace(parts[0], rows=parts[1])
    if Z.shape[0] == 0:
        return np.empty((0, len(model.intercept)))
    with single_threaded_blas():
        return predict(model, as_rows(as_numbers("X", Z)), Threads(Budget(), Progress(), count=1))
