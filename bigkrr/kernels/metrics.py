"""The metrics in NumPy and SciPy, for blocks that are small, sparse or very wide. A few dense rows need no SciPy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense, is_sparse, spans
from bigkrr.errors import InputError
from bigkrr.kernels.formula import Formula, Metric

COLUMNS_AT_ONCE = 2048
DIFFERENCE_COLUMNS = 12  # Up to here, plain differences are as fast as a matrix product.
CLOSE = 1e-3  # A squared distance below this share of the squared lengths has lost three digits.
REPAIR_ENTRIES = 500_000
FEW_ROWS = 16  # For so few, preparing the other rows, or importing SciPy, takes longer than measuring.
FEW_COLUMNS = 4  # With so few, many rows lie close, and repairing their products costs more than differences.
SHARED_ROUNDING = 1e-14  # Of a row's length: what is left when equal sparse rows cancel.


def measure(formula: Formula, X: Block, Z: Block, dtype: Any = np.float64) -> Matrix:
    """The metric between each row of X and each row of Z, as a new array."""
    pairs = (
        ((part, part) for part in column_parts(formula, X, dtype))
        if Z is X
        else zip(column_parts(formula, X, dtype), column_parts(formula, Z, dtype), strict=True)
    )
    is_tanimoto = formula.metric == Metric.TANIMOTO
    parts = ((_dot if is_tanimoto else _MEASURES[formula.metric])(A, B) for A, B in pairs)
    total = next(parts)
    for part in parts:
        total += part
    if is_tanimoto:
        total = _shares(total, squared_lengths(formula, X), squared_lengths(formula, Z))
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
    if formula.period is not None:
        for span in spans(X.shape[1], COLUMNS_AT_ONCE // 2):
            angles = np.asarray(dense(X[:, span]), np.float64) % formula.period * (2 * np.pi / formula.period)
            circles = np.stack([np.sin(angles), np.cos(angles)], axis=2) * (
                1 if scale is None else scale[span, None]
            )
            yield circles.reshape(len(angles), -1).astype(dtype, copy=False)
        return
    if is_sparse(X):
        X = _csr(X, dtype=dtype)
        yield X if scale is None else _csr(X.multiply(scale))
        return
    for span in spans(X.shape[1], COLUMNS_AT_ONCE):
        part = np.asarray(X[:, span], dtype)
        yield part if scale is None else part * scale[span].astype(dtype)


def transformed(formula: Formula, X: Matrix) -> Matrix:
    """Dense rows as the metric takes them."""
    if formula.metric == Metric.CHI2:
        require_non_negative(X)
    if formula.column_scale is not None or formula.period is not None:
        return np.hstack(list(column_parts(formula, X, np.float64)))
    return X / lengths(formula, X)[:, None] if formula.unit_rows else X


def require_columns(formula: Formula, n_columns: int) -> None:
    if formula.column_scale is not None and len(formula.column_scale) != n_columns:
        raise InputError(f"gamma has {len(formula.column_scale)} values, but X has {n_columns} columns.")


def require_non_negative(X: Matrix) -> None:
    if X.min() < 0:
        raise InputError("The chi2 kernels need non-negative values, but X contains negative ones.")


def _row_squares(A: Block) -> Vector:
    return A.multiply(A).sum(axis=1) if is_sparse(A) else np.einsum("ij,ij->i", A, A)


def _dot(A: Block, B: Block) -> Matrix:
    return np.ascontiguousarray(dense(A @ B.T))


def _shares(dots: Matrix, row_squares: Vector, column_squares: Vector) -> Matrix:
    unions = np.add.outer(row_squares.astype(dots.dtype), column_squares.astype(dots.dtype))
    unions -= dots
    is_empty = unions == 0
    dots[is_empty] = unions[is_empty] = 1
    return np.divide(dots, unions, out=dots)


def measuring_against(metric: Metric, B: Matrix) -> Callable[[Matrix], Matrix]:
    if metric == Metric.TANIMOTO:
        squares = _row_squares(B)
        return lambda A: _shares(_dot(A, B), _row_squares(A), squares)
    if metric == Metric.SQUARED and B.shape[1] <= FEW_COLUMNS:
        return partial(_column_by_column, np.ascontiguousarray(B.T))
    if metric == Metric.SQUARED:
        centre, near_B = _centred(B)
        return partial(_through_dots, B, centre, np.asfortranarray(near_B), _row_squares(near_B))
    return partial(_MEASURES[metric], B=np.asfortranarray(B))


def _column_by_column(columns: Matrix, A: Matrix) -> Matrix:
    total = np.square(columns[0] - A[:, :1])
    for index in range(1, len(columns)):
        total += np.square(columns[index] - A[:, index, None])
    return total


def _squared(A: Block, B: Block) -> Matrix:
    if is_sparse(A) or is_sparse(B):
        A, B = _csr(A), _csr(B)
    elif A.shape[1] <= DIFFERENCE_COLUMNS:
        return _cdist(A, B, "sqeuclidean")
    centre, near_B = _centred(B)
    return _through_dots(B, centre, near_B, _row_squares(near_B), A)


def _centred(B: Block) -> tuple[Vector | None, Block]:
    """Unless a copy would gain no digit."""
    if is_sparse(B) or 2 * (centre := B.mean(axis=0)) @ centre <= _row_squares(B[::8]).mean():
        return None, B
    return centre, B - centre


def _through_dots(B: Block, centre: Vector | None, near_B: Block, squares_B: Vector, A: Block) -> Matrix:
    near_A = near_B if A is B else A if centre is None else A - centre
    squares_A = _row_squares(near_A)
    distances = _dot(near_A, near_B)
    distances *= -2
    distances += squares_A[:, None]
    distances += squares_B
    # Close rows have nearly equal lengths, so one side's length is enough to find where digits cancelled.
    close = np.flatnonzero(distances < 2 * CLOSE * squares_A[:, None])
    if is_sparse(B) and B.shape[0] == 1:  # A lone dense row is the centre, and so exact. Checks rely on both.
        close = np.arange(A.shape[0])
    row_entries = 1 + max(C.nnz // C.shape[0] for C in (A, B)) if is_sparse(A) else A.shape[1]
    for span in spans(len(close), max(REPAIR_ENTRIES // row_entries, 1)):
        rows, columns = np.divmod(close[span], B.shape[0])
        distances[rows, columns] = _row_squares(A[rows] - B[columns])
    return distances


def _absolute(A: Block, B: Block) -> Matrix:
    if is_sparse(A) or is_sparse(B) or A.shape[0] <= FEW_ROWS:
        return _summed(lambda x, z: np.abs(x - z), A, B)
    return _cdist(A, B, "cityblock")


def _chi2(A: Block, B: Block) -> Matrix:
    require_non_negative(A)
    require_non_negative(B)
    return _summed(lambda x, z: (x - z) ** 2 / np.maximum(x + z, np.finfo(x.dtype).tiny), A, B)


def _summed(term: Callable[[Matrix, Matrix], Matrix], A: Block, B: Block) -> Matrix:
    """Σ term(x, z) over the columns, for a term that is |x| where z is zero."""
    if not (is_sparse(A) or is_sparse(B)):
        parts = spans(len(A), max(REPAIR_ENTRIES // B.size, 1))
        columns = np.ascontiguousarray(B.T)[:, None]
        return np.concatenate([term(A.T[:, part, None], columns).sum(axis=0) for part in parts])
    left, right = _csr(A, dtype=np.float64).tocoo(), _csr(B, dtype=np.float64).tocoo()
    total = np.add.outer(abs(left).sum(axis=1), abs(right).sum(axis=1))
    # Only the pairs of entries that share a column correct that.
    order = np.argsort(right.col, kind="stable")
    first, last = (np.searchsorted(right.col[order], left.col, side) for side in ("left", "right"))
    for span in spans(left.nnz, max(REPAIR_ENTRIES // int((last - first).max(initial=1)), 1)):
        counts = last[span] - first[span]
        own = np.repeat(np.arange(span.start, span.stop), counts)
        other = order[np.arange(len(own)) + np.repeat(last[span] - counts.cumsum(), counts)]
        x, z = left.data[own], right.data[other]
        places = left.row[own].astype(np.intp) * B.shape[0] + right.row[other]
        np.add.at(total.reshape(-1), places, term(x, z) - np.abs(x) - np.abs(z))
    total[total < SHARED_ROUNDING * abs(left).sum(axis=1)[:, None]] = 0
    return total


def _cdist(A: Matrix, B: Matrix, name: str) -> Matrix:
    from scipy.spatial.distance import cdist

    return cdist(A, B, name)


def _csr(A: Any, dtype: Any = None) -> Block:
    from scipy.sparse import csr_array

    return csr_array(A, dtype=dtype)


_MEASURES = {Metric.DOT: _dot, Metric.SQUARED: _squared, Metric.ABSOLUTE: _absolute, Metric.CHI2: _chi2}
