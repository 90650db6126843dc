"""Training rows as the dual route wants them: checked, and laid out for being read many times."""

import numpy as np

from bigkrr.arrays import Vector, spans
from bigkrr.data.staging import Stage
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.kernels.registry import is_builtin
from bigkrr.routes.session import Session
from bigkrr.rows.blocks import NumberedRows
from bigkrr.rows.sources import BLOCK_BYTES, Rows, ScaledRows
from bigkrr.runtime.calls import Resources

LOADED_SHARE = 0.25  # Of the memory.
RESTAGED_BYTES = 40_000_000  # In one block.
ASYMMETRY = 1e-5


def settle(X: Rows, kernel: Kernel, resources: Resources, session: Session, may_write: bool) -> Rows:
    """Few rows are copied: the model keeps them, and the caller may change theirs.

    Very wide rows are staged again if the disk allows. Their own chunks may span all the columns, and would then
    be read once for each few thousand.
    """
    progress, is_precomputed = session.progress, isinstance(kernel, Precomputed)
    progress.report("checking the rows")
    if X.nbytes <= LOADED_SHARE * resources.driver_memory and not (X.in_memory and is_precomputed):
        X = X.load()
    elif (
        may_write
        and is_wide(X, kernel)
        and not (X.in_memory or X.staged_bytes)
        and 2 * X.nbytes < resources.disk
    ):
        stage = Stage(session.runtime.budget, X.name)
        for order, span in enumerate(spans(len(X), max(RESTAGED_BYTES // X.row_bytes, 1))):
            stage.put(order, X.read(span))
            progress.report("checking the rows", span.stop / len(X))
        X = stage.finish()
    else:
        for span in X.spans():
            X.read(span)
            progress.pulse()
    if is_precomputed:
        _require_symmetric(X)
    return X


def is_wide(X: Rows, kernel: Kernel) -> bool:
    """Whether the kernel should, and can, take these rows a few thousand columns at a time."""
    is_additive = is_builtin(kernel) and not isinstance(kernel, Precomputed)
    return is_additive and not X.is_sparse and X.shape[1] > 2 * COLUMNS_AT_ONCE


def origin_for(X: Rows, kernel: Kernel, fit_intercept: bool) -> Vector | None:
    """With an intercept a linear model is the same about any origin, and one near the rows keeps K's digits."""
    if not fit_intercept or type(kernel) is not Linear or X.is_sparse:
        return None
    return X.read(slice(0, max(BLOCK_BYTES // (8 * X.shape[1]), 1))).mean(axis=0, dtype=np.float64)


def kernel_rows(X: Rows, kernel: Kernel, origin: Vector | None = None) -> Rows:
    if isinstance(kernel, Precomputed):
        return NumberedRows(X)
    return X if origin is None else ScaledRows(X, origin, np.ones(X.shape[1]))


def _require_symmetric(K: Rows) -> None:
    """Only the upper triangle is used, so any other matrix would silently become another one."""
    if K.shape[0] != K.shape[1]:
        raise InputError(f"A precomputed kernel must be a square matrix, but X has shape {K.shape}.")
    probe = np.random.default_rng(0).standard_normal(len(K))
    across, down = np.zeros(len(K)), np.zeros(len(K))
    for span in K.spans():
        block = K.read(span)
        across[span] = block @ probe
        down += block.T @ probe[span]
    if np.linalg.norm(across - down) > ASYMMETRY * np.linalg.norm(across):
        raise InputError("A precomputed kernel must be a symmetric matrix, and X is not.")
