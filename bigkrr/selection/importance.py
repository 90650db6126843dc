"""What each column means to a learnt kernel, and to a model's predictions."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix, Vector, column_norms, dense, is_sparse, ratio, spans
from bigkrr.kernels.geometry import coordinates
from bigkrr.kernels.kernel import Kernel
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows
from bigkrr.selection.candidates import MOST_COLUMN_SCALES

MOST_COLUMNS = 200  # Of more, only the likeliest are tried.
ROWS = 40, 1000
PREDICTED_ROWS = 30_000  # For all the columns together.
PREDICTED_CELLS = 15_000_000  # Of those rows.
VARIED_CELLS, LEAST_VARIED = 50_000, 20  # Of the rows that show one column's scale.


def scales_of(kernel: Kernel, X: Block, columns: Sequence[Sequence[int]]) -> Vector:
    """One standard deviation of each column, in the kernel's lengths. `columns` holds each one's features."""
    X = X[: ROWS[1] // 4]
    if is_sparse(X) or X.shape[1] > MOST_COLUMN_SCALES:  # They share one scale.
        own = _deviations(X)
        common = ratio(*(np.hypot.reduce(part) for part in (_deviations(coordinates(kernel, X)), own)))
        return common * np.array([np.hypot.reduce(own[features]) for features in columns])
    scales, count = np.zeros(len(columns)), int(np.clip(VARIED_CELLS // X.shape[1], LEAST_VARIED, len(X)))
    quantiles = (2 * np.arange(count) + 1) * len(X) // (2 * count)
    for index, features in enumerate(columns):
        alone = np.tile(X[0], (count, 1))
        alone[:, features] = X[:, features][np.argsort(X[:, features[0]])[quantiles]]
        scales[index] = np.hypot.reduce(_deviations(coordinates(kernel, alone)))
    return scales


def importances_of(
    predict: Callable[[Block], Matrix],
    X: Block,
    columns: Sequence[Sequence[int]],
    scales: Vector,
    deadline: float,
) -> Vector:
    """How much the predictions change when a column is taken from another row, as shares of the sum."""
    n_rows = min(PREDICTED_ROWS, 8 * PREDICTED_CELLS // MemoryRows(X).row_bytes)
    X = X[: int(np.clip(n_rows // min(len(columns), MOST_COLUMNS), *ROWS))]
    began, base = time.monotonic(), predict(X)
    affordable = (deadline - began) / (time.monotonic() - began + 1e-9) / min(len(columns), MOST_COLUMNS)
    rows = slice(max(int(min(affordable, 1) * len(base)), ROWS[0]))
    X, base = X[rows], base[rows]
    spread, tried = column_norms(base - base.mean(axis=0)), np.arange(len(columns))
    if is_wide := len(columns) > MOST_COLUMNS:
        slopes = column_norms(dense(X.T @ ratio(base - base.mean(axis=0), spread)).T)
        likeness = ratio(slopes, _deviations(X))
        tried = np.argsort([-likeness[own].max() * scale for own, scale in zip(columns, scales, strict=True)])
    changes, tried = (
        np.zeros(len(columns)),
        tried[: int(np.clip(n_rows // len(base), 50, MOST_COLUMNS))] if is_wide else tried,
    )
    for span in spans(len(tried), max(BLOCK_BYTES // MemoryRows(X).nbytes, 1)):
        blocks = [_shuffled(X, columns[index]) for index in tried[span]]
        predictions = predict(sparse.vstack(blocks) if is_sparse(X) else np.vstack(blocks))
        for index, own in zip(tried[span], np.split(predictions, len(blocks)), strict=True):
            changes[index] = np.square(ratio(column_norms(own - base), spread)).mean()
        if is_wide and time.monotonic() > deadline:
            break
    return changes / (changes.sum() or 1)


def _shuffled(X: Block, features: Sequence[int]) -> Block:
    """X with these features taken from the row before."""
    is_own, others = np.isin(np.arange(X.shape[1]), features), X[np.roll(np.arange(X.shape[0]), 1)]
    if is_sparse(X):
        return (X.multiply(~is_own) + others.multiply(is_own)).tocsr()
    return np.where(is_own, others, X)


def _deviations(X: Block) -> Vector:
    if not is_sparse(X):
        X = X - X[0]  # A constant has exactly none.
        return column_norms(X - X.mean(axis=0)) / np.sqrt(len(X))
    squares, means = (np.asarray(part.mean(axis=0)).ravel() for part in (X.multiply(X), X))
    return np.sqrt(np.maximum(squares - means**2, 0))
