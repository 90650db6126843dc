"""Predictions as a Dask array, for rows that are one. Import it late: it loads `dask.array` and zarr."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np

from bigkrr.arrays import Block, Matrix
from bigkrr.data.dask_input import as_numbers, whole_rows, zarr_as_dask
from bigkrr.model.bases import RowBasis
from bigkrr.model.function import Function
from bigkrr.routes.prediction import predict_here
from bigkrr.rows.conversion import as_rows, is_zarr
from bigkrr.rows.sources import Rows
from bigkrr.rows.zarr_rows import StampedRows


@dataclass(frozen=True)
class _Opaque:
    """A function in a wrapper, since Dask would take a bare one for a task."""

    function: Callable[[Rows], Matrix]


def predict_lazily(function: Function, Z: Any) -> Any:
    """The predictions as a Dask array of (n_rows, n_targets), in the blocks of Z."""
    basis = function.basis
    if isinstance(basis, RowBasis) and not (rows := basis.rows).in_memory:
        # Rows in lasting storage travel by name.
        is_stored = not rows.staged_bytes and rows.stamp() is not None
        rows = StampedRows(rows, "The store of the model's training rows") if is_stored else rows.load()
        basis = replace(basis, rows=rows)
    portable = Function(basis, function.coefficients, function.intercept)
    return map_rows(partial(predict_here, portable), function, Z, (len(function.intercept),))


def map_rows(of_block: Callable[[Rows], Matrix], function: Function, Z: Any, shape: tuple[int, ...]) -> Any:
    """Apply `of_block` to each block of the function's input Z, lazily. It gives `shape` for each row."""
    Z = whole_rows(zarr_as_dask(Z) if is_zarr(Z) else Z)
    if Z.ndim == 1 or not np.isnan(Z.shape[1]):
        function.require_features(Z.shape[1] if Z.ndim == 2 else None)
    return Z.map_blocks(
        _on_block,
        dask.delayed(_Opaque(of_block), pure=False, traverse=False),
        shape,
        chunks=(Z.chunks[0], *((size,) for size in shape)),
        new_axis=list(range(2, 1 + len(shape))) or None,
        meta=np.empty((0, *shape)),
        token="bigkrr-predict",
    )


def _on_block(Z: Block, opaque: _Opaque, shape: tuple[int, ...]) -> Matrix:
    return opaque.function(as_rows(as_numbers("X", Z))) if Z.shape[0] else np.empty((0, *shape))
