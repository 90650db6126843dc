"""Predictions as a Dask array, for rows that are one."""

from dataclasses import replace
from typing import Any

import dask
import numpy as np

from bigkrr.arrays import Block, Matrix
from bigkrr.data.collections import as_numbers, whole_rows
from bigkrr.data.lazy_zarr import zarr_as_dask
from bigkrr.model.bases import RowBasis
from bigkrr.model.function import Function
from bigkrr.routes.prediction import predict_here
from bigkrr.rows.anchoring import WitnessedRows
from bigkrr.rows.conversion import as_rows, is_zarr


def predict_lazily(model: Function, Z: Any) -> Any:
    """(n_rows, n_targets), in the blocks of Z."""
    Z = whole_rows(zarr_as_dask(Z) if is_zarr(Z) else Z)
    if Z.ndim == 1 or not np.isnan(Z.shape[1]):
        model.require_features(Z.shape[1] if Z.ndim == 2 else None)
    n_targets, basis = len(model.intercept), model.basis
    if isinstance(basis, RowBasis) and not (rows := basis.rows).in_memory:
        # Rows in lasting storage travel by name.
        is_stored = not rows.staged_bytes and rows.stamp() is not None
        rows = WitnessedRows(rows, "The store of the model's training rows") if is_stored else rows.load()
        basis = replace(basis, rows=rows)
    node = dask.delayed(
        Function(basis, model.coefficients, model.intercept, link=model.link), pure=False, traverse=False
    )
    return Z.map_blocks(
        _predict_block,
        node,
        chunks=(Z.chunks[0], (n_targets,)),
        meta=np.empty((0, n_targets)),
        token="bigkrr-predict",
    )


def _predict_block(Z: Block, function: Function) -> Matrix:
    if Z.shape[0] == 0:
        return np.empty((0, len(function.intercept)))
    return predict_here(function, as_rows(as_numbers("X", Z)))
