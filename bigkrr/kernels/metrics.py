"""The metrics in NumPy and SciPy, for blocks that are small, sparse or very wide."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from bigkrr.arrays import Block, Matrix, Vector, spans
from bigkrr.errors import InputError
from bigkrr.kernels.formula import Formula, Metric

COLUMNS_AT_ONCE = 2048
DIFFERENCE_COLUMNS = 12  # Up to here, plain differences are as fast as a matrix product.
CLOSE = 1e-3  # A squared distance below this share of the squared lengths has lost three digits.
REPAIR_ENTRIES = 500_000


def measure(formula: Formula, X: Block, Z: Block, dtype: Any = np.float64) -> Matrix:
    """The metric between each row of X and each row of Z, as a new array."""
    pairs = (
        ((part, part) for part in column_parts(formula, X, dtype))
        if Z is X
        else zip(column_parts(formula, X, dtype), column_parts(formula, Z, dtype), strict=True)
    )
    parts = (_MEASURES[formula.metric](A, B) for A, B in pairs)
    total = next(parts)
    for part in parts:
        total += part
    if formula.unit_rows:
        total /= lengths(formula, X)[:, None]
        total /= lengths(formula, Z)
    return total.astype(dtype, copy=False)


def squared_lengths(formula: Formula, X: Block) -> Vector:
    return np.sum([_row_squares(part) for part in column_parts(formula, X, np.float64)], axis=0)


def lengths(formula: Formula, X: Block) -> Vector:
    """Row lengths to divide by: a zero row stays zero."""
    squares = squared_lengths(formula, X)
    return np.sqrt(np.where(squares == 0, 1, squares))


def column_parts(formula: Formula, X: Block, dtype: Any) -> Iterator[Block]:
    """X with its columns scaled, a few thousand columns at a time unless it is sparse."""
    scale = formula.column_scale
    require_columns(formula, X.shape[1])
    if sparse.issparse(X):
        X = sparse.csr_array(X, dtype=dtype)
        yield X if scale is None else sparse.csr_array(X.multiply(scale))
        return
    for span in spans(X.shape[1], COLUMNS_AT_ONCE):
        part = np.asarray(X[:, span], dtype)
        yield part if scale is None else part * scale[span].astype(dtype)


def require_columns(formula: Formula, n_columns: int) -> None:
    if formula.column_scale is not None and len(formula.column_scale) != n_columns:
        raise InputError(f"gamma has {len(formula.column_scale)} values, but X has {n_columns} columns.")


def require_non_negative(X: Matrix) -> None:
    if X.min() < 0:
        raise InputError("The chi2 kernels need non-negative values, but X contains negative ones.")


def dense(X: Block) -> Matrix:
    return X.toarray() if sparse.issparse(X) else X


def _row_squares(A: Block) -> Vector:
    return A.multiply(A).sum(axis=1) if sparse.issparse(A) else np.einsum("ij,ij->i", A, A)


def _dot(A: Block, B: Block) -> Matrix:
    return np.ascontiguousarray(dense(A @ B.T))


def _squared(A: Block, B: Block) -> Matrix:
    if sparse.issparse(A) or sparse.issparse(B):
        A, B = sparse.csr_array(A), sparse.csr_array(B)
        near_A, near_B = A, B
    elif A.shape[1] <= DIFFERENCE_COLUMNS:
        return cdist(A, B, "sqeuclidean")
    else:
        centre = B.mean(axis=0)
        is_near = 2 * centre @ centre <= _row_squares(B[::8]).mean()  # Then a copy would gain no digit.
        near_B = B if is_near else B - centre
        near_A = near_B if A is B else A if is_near else A - centre
    squares_A, squares_B = _row_squares(near_A), _row_squares(near_B)
    distances = _dot(near_A, near_B)
    distances *= -2
    distances += squares_A[:, None]
    distances += squares_B
    # Close rows have nearly equal lengths, so one side's length is enough to find where digits cancelled.
    close = np.flatnonzero(distances < 2 * CLOSE * squares_A[:, None])
    row_entries = 1 + A.nnz // A.shape[0] if sparse.issparse(A) else A.shape[1]
    for span in spans(len(close), max(REPAIR_ENTRIES // row_entries, 1)):
        rows, columns = np.divmod(close[span], B.shape[0])
        distances[rows, columns] = _row_squares(A[rows] - B[columns])
    return distances


def _absolute(A: Block, B: Block) -> Matrix:
    if sparse.issparse(A) or sparse.issparse(B):
        from sklearn.metrics.pairwise import manhattan_distances

        return manhattan_distances(_narrow_indices(A), _narrow_indices(B))
    return cdist(A, B, "cityblock")


def _narrow_indices(A: Block) -> Block:
    A = sparse.csr_array(A, copy=True)
    A.indices, A.indptr = sparse.safely_cast_index_arrays(A, np.int32)
    return A


def _chi2(A: Block, B: Block) -> Matrix:
    from sklearn.metrics.pairwise import additive_chi2_kernel

    if sparse.issparse(A) or sparse.issparse(B):
        A, B = sparse.csr_array(A), sparse.csr_array(B)
        used = np.union1d(np.union1d(A.indices, B.indices), [0]).astype(np.intp)
        parts = (used[span] for span in spans(len(used), COLUMNS_AT_ONCE))
        return np.asarray(sum(_chi2(dense(A[:, part]), dense(B[:, part])) for part in parts))
    require_non_negative(A)
    require_non_negative(B)
    return -additive_chi2_kernel(A, B)


_MEASURES = {Metric.DOT: _dot, Metric.SQUARED: _squared, Metric.ABSOLUTE: _absolute, Metric.CHI2: _chi2}
