"""Predictions as a Dask array, for rows that are one."""

from typing import Any

import dask
import dask.array as da
import numpy as np

from bigkrr.data.collections import as_numbers, whole_rows
from bigkrr.data.dataset import as_rows, is_zarr
from bigkrr.linalg.arrays import Block, Matrix
from bigkrr.model.function import Model
from bigkrr.model.predict import predict, require_features
from bigkrr.progress import Progress
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.threads import Threads


def predict_lazily(model: Model, Z: Any) -> Any:
    """(n_rows, n_targets), in the blocks of Z."""
    if is_zarr(Z):
        Z = da.from_zarr(Z, chunks=(as_rows(Z).block_rows(), -1)[: Z.ndim])
    Z = whole_rows(Z)
    if Z.ndim == 1 or not np.isnan(Z.shape[1]):
        require_features(model, Z.shape[1] if Z.ndim == 2 else None)
    n_targets = len(model.intercept)
    # One node holds the model for all the blocks; naming it spares Dask from hashing it.
    node = dask.delayed(model, pure=False, traverse=False)
    return Z.map_blocks(
        _predict_block,
        node,
        chunks=(Z.chunks[0], (n_targets,)),
        meta=np.empty((0, n_targets)),
        token="bigkrr-predict",
    )


def _predict_block(Z: Block, model: Model) -> Matrix:
    if Z.shape[0] == 0:
        return np.empty((0, len(model.intercept)))
    with single_threaded_blas():
        return predict(model, as_rows(as_numbers("X", Z)), Threads(Budget(), Progress(), count=1))
