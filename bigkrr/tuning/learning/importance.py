"""What each column means to a learnt kernel, and to a model's predictions."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_norms, dense, is_sparse, ratio
from bigkrr.kernels.geometry import coordinates
from bigkrr.kernels.kernel import Kernel
from bigkrr.tuning.learning.forms import OWN_COLUMNS

MOST_COLUMNS = 200  # Of more, only the likeliest are tried.
ROWS = 40, 1000
PREDICTED_ROWS = 30_000  # For all the columns together.


def scales_of(kernel: Kernel, X: Block, columns: Sequence[Sequence[int]]) -> Vector:
    """One standard deviation of each column, in the kernel's lengths. `columns` holds each one's features."""
    X = X[: ROWS[1] // 4]
    if is_sparse(X) or X.shape[1] > OWN_COLUMNS:  # They share one scale.
        own = _deviations(X)
        common = ratio(*(np.hypot.reduce(part) for part in (_deviations(coordinates(kernel, X)), own)))
        return common * np.array([np.hypot.reduce(own[features]) for features in columns])
    scales = np.zeros(len(columns))
    for index, features in enumerate(columns):
        alone = np.tile(X[0], (len(X), 1))
        alone[:, features] = X[:, features]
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
    X = X[: int(np.clip(PREDICTED_ROWS // min(len(columns), MOST_COLUMNS), *ROWS))]
    began, base = time.monotonic(), predict(X)
    affordable = (deadline - began) / (time.monotonic() - began + 1e-9) / min(len(columns), MOST_COLUMNS)
    rows = slice(max(int(min(affordable, 1) * len(base)), ROWS[0]))
    X, base = X[rows], base[rows]
    others = np.roll(np.arange(len(base)), 1)
    spread, tried = column_norms(base - base.mean(axis=0)), np.arange(len(columns))
    if len(columns) > MOST_COLUMNS:
        slopes = column_norms(dense(X.T @ ratio(base - base.mean(axis=0), spread)).T)
        likeness = ratio(slopes, _deviations(X))
        tried = np.argsort([-likeness[own].max() * scale for own, scale in zip(columns, scales, strict=True)])
    changes = np.zeros(len(columns))
    for index in tried[:MOST_COLUMNS]:
        is_own = np.isin(np.arange(X.shape[1]), columns[index])
        mixed = (
            (X.multiply(~is_own) + X[others].multiply(is_own)).tocsr()
            if is_sparse(X)
            else np.where(is_own, X[others], X)
        )
        changes[index] = np.square(ratio(column_norms(predict(mixed) - base), spread)).mean()
    return changes / (changes.sum() or 1)


def _deviations(X: Block) -> Vector:
    if not is_sparse(X):
        X = X - X[0]  # A constant has exactly none.
        return column_norms(X - X.mean(axis=0)) / np.sqrt(len(X))
    squares, means = (np.asarray(part.mean(axis=0)).ravel() for part in (X.multiply(X), X))
    return np.sqrt(np.maximum(squares - means**2, 0))
