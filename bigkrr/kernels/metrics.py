"""The metrics in NumPy and SciPy, for blocks that are small, sparse or very wide. A few dense rows need no SciPy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, is_sparse, spans
from bigkrr.errors import InputError
from bigkrr.kernels.formula import Formula, Metric

COLUMNS_AT_ONCE = 2048
DIFFERENCE_COLUMNS = 12  # Up to here, plain differences are as fast as a matrix product.
CLOSE = 1e-3  # A squared distance below this share of the squared lengths has lost three digits.
REPAIR_ENTRIES = 500_000
FEW_ROWS = 16  # For so few, preparing the other rows, or importing SciPy, takes longer than measuring.
FEW_COLUMNS = 4  # With so few, many rows lie close, and repairing their products costs more than differences.
NEAR = 64  # In the kernel's lengths. Rows so near their origin keep enough digits if they are scaled first.


def measure(formula: Formula, X: Block, Z: Block, dtype: Any = np.float64) -> Matrix:
    """The metric between each row of X and each row of Z, as a new array."""
    if is_sparse(X) != is_sparse(Z) and X.shape[1] > COLUMNS_AT_ONCE:  # Both must be cut alike.
        X, Z = (B if is_sparse(B) else _csr(B[:, :]) for B in (X, Z))
    pairs = (
        ((part, part) for part in column_parts(formula, X, dtype))
        if Z is X
        else zip(column_parts(formula, X, dtype), column_parts(formula, Z, dtype), strict=True)
    )

    def of_part(first: int, A: Block, B: Block) -> Matrix:
        scale = formula.difference_scale
        scale = None if scale is None else scale[first : first + A.shape[1]]
        if formula.metric == Metric.SQUARED:
            return _squared(A, B, scale, dtype)
        return _summed(formula.metric, B, scale, A) if formula.has_differences else _dot(A, B)

    is_tanimoto = formula.metric == Metric.TANIMOTO
    parts = (of_part(index * COLUMNS_AT_ONCE, *pair) for index, pair in enumerate(pairs))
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
    """X as the metric takes it, a few thousand columns at a time unless it is sparse."""
    scale = None if formula.has_differences else formula.column_scale
    require_columns(formula, X.shape[1])
    if formula.period is not None:
        for span in spans(X.shape[1], COLUMNS_AT_ONCE // 2):
            angles = np.asarray(dense(X[:, span]), np.float64) % formula.period * (2 * np.pi / formula.period)
            circles = np.stack([np.sin(angles), np.cos(angles)], axis=2) * (
                1 if scale is None else scale[span, None]
            )
            yield circles.reshape(len(angles), -1).astype(dtype, copy=False)
        return
    if formula.has_differences and getattr(X, "dtype", None) != np.float32:
        dtype = np.float64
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
    require_columns(formula, X.shape[1])
    if formula.has_differences:
        return X
    if formula.column_scale is not None or formula.period is not None:
        return np.hstack(list(column_parts(formula, X, np.float64)))
    return X / lengths(formula, X)[:, None] if formula.unit_rows else X


def spread(formula: Formula, X: Matrix) -> float:
    """How far dense rows lie from the first along any column, in the kernel's lengths; 0 without distances."""
    if not formula.has_differences or formula.metric == Metric.CHI2:
        return 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        offsets = _scaled(X - X[0], formula.difference_scale)
    slope = (formula.scale * formula.exponent) ** (0.5 if formula.metric == Metric.SQUARED else 1)
    return float(max(offsets.max(), -offsets.min())) * slope


def scaled_if_near(formula: Formula, X: Matrix, Z: Matrix) -> tuple[Formula, Matrix, Matrix]:
    """Dense rows with their `difference_scale` applied, which is quicker, unless that would cost digits."""
    if (scale := formula.difference_scale) is None:
        return formula, X, Z
    origin = 0 if formula.metric == Metric.CHI2 else Z[len(Z) // 2]
    scaled = []
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in (Z,) if X is Z else (Z, X):
            scaled.append(U := np.subtract(rows, origin, dtype=np.float64))
            U *= scale
            if not max(U.max(), -U.min()) <= NEAR:
                return formula, X, Z
    return replace(formula, column_scale=None), scaled[-1], scaled[0]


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


def measuring_against(formula: Formula, B: Matrix) -> Callable[[Matrix], Matrix]:
    """A ↦ the metric between A and B, both `transformed`."""
    metric, scale = formula.metric, formula.difference_scale
    if metric == Metric.TANIMOTO:
        squares = _row_squares(B)
        return lambda A: _shares(_dot(A, B), _row_squares(A), squares)
    if metric == Metric.SQUARED and B.shape[1] <= FEW_COLUMNS:
        return partial(_column_by_column, np.ascontiguousarray(B.T), scale)
    if metric == Metric.SQUARED:
        near_B = np.asfortranarray(_near(B, centre := _centre(B, scale), scale, np.float64))
        return partial(_through_dots, B, centre, scale, near_B, _row_squares(near_B))
    B = np.asfortranarray(B)
    return partial(_dot, B=B) if metric == Metric.DOT else partial(_summed, metric, B, scale)


def _column_by_column(columns: Matrix, scale: Vector | None, A: Matrix) -> Matrix:
    def squares(index: int) -> Matrix:
        differences = columns[index] - A[:, index, None]
        return np.square(differences if scale is None else differences * scale[index])

    total = squares(0)
    for index in range(1, len(columns)):
        total += squares(index)
    return total


def _squared(A: Block, B: Block, scale: Vector | None, dtype: Any) -> Matrix:
    if is_sparse(A) or is_sparse(B):
        A, B = _csr(A), _csr(B)
    elif A.shape[1] <= DIFFERENCE_COLUMNS:
        return _cdist(A, B, "sqeuclidean", None if scale is None else scale**2)
    near_B = _near(B, centre := _centre(B, scale), scale, dtype)
    return _through_dots(B, centre, scale, near_B, _row_squares(near_B), A)


def _centre(B: Block, scale: Vector | None) -> Vector | None:
    """The point to subtract before taking dot products; `None` if subtracting would gain no digit."""
    if is_sparse(B):
        return None
    centre = B.mean(axis=0)
    return None if scale is None and 2 * centre @ centre <= _row_squares(B[::8]).mean() else centre


def _near(A: Block, centre: Vector | None, scale: Vector | None, dtype: Any) -> Block:
    """(A − centre) · scale, rounded last."""
    A = A if centre is None else A - centre
    return _scaled(A, scale).astype(dtype, copy=False)


def _scaled(A: Block, scale: Vector | None) -> Block:
    return A if scale is None else _csr(A.multiply(scale)) if is_sparse(A) else A * scale


def _through_dots(
    B: Block, centre: Vector | None, scale: Vector | None, near_B: Block, squares_B: Vector, A: Block
) -> Matrix:
    near_A = near_B if A is B else _near(A, centre, scale, near_B.dtype)
    squares_A = _row_squares(near_A)
    distances = _dot(near_A, near_B)
    distances *= -2
    distances += squares_A[:, None]
    distances += squares_B
    # Close rows have nearly equal lengths, so one side's length is enough to find where digits cancelled.
    close = np.flatnonzero(distances < 2 * CLOSE * squares_A[:, None])
    if is_sparse(B) and B.shape[0] == 1:  # A lone dense row is the centre, and so exact. Checks rely on both.
        close = np.arange(A.shape[0])
    return _repaired(distances, close, A, B, lambda x, z: _row_squares(_scaled(x - z, scale)))


def _repaired(
    values: Matrix, close: Indices, A: Block, B: Block, of_pairs: Callable[[Block, Block], Vector]
) -> Matrix:
    """The values, with those at the flat places `close` computed again from their own two rows."""
    row_entries = 1 + max(C.nnz // C.shape[0] for C in (A, B)) if is_sparse(A) else A.shape[1]
    for span in spans(len(close), max(REPAIR_ENTRIES // row_entries, 1)):
        rows, columns = np.divmod(close[span], B.shape[0])
        values[rows, columns] = of_pairs(A[rows], B[columns])
    return values


def _summed(metric: Metric, B: Block, scale: Vector | None, A: Block) -> Matrix:
    """The absolute or the χ² metric."""
    is_chi2 = metric == Metric.CHI2
    for rows in (A, B) if is_chi2 else ():
        require_non_negative(rows)
    if is_sparse(A) or is_sparse(B):
        A, B = _csr(A, dtype=np.float64), _csr(B, dtype=np.float64)
        return _summed_sparsely(is_chi2, A, B, np.ones(A.shape[1]) if scale is None else scale)
    if not is_chi2 and len(A) > FEW_ROWS:
        return _cdist(A, B, "cityblock", scale)
    parts = spans(len(A), max(REPAIR_ENTRIES // B.size, 1))
    columns = np.ascontiguousarray(B.T)[:, None]
    terms = (_term(is_chi2, A.T[:, part, None], columns) for part in parts)
    return np.concatenate(
        [one.sum(axis=0) if scale is None else np.tensordot(scale, one, 1) for one in terms]
    )


def _term(is_chi2: bool, x: Matrix, z: Matrix) -> Matrix:
    return (x - z) ** 2 / np.maximum(x + z, np.finfo(x.dtype).tiny) if is_chi2 else np.abs(x - z)


def _summed_sparsely(is_chi2: bool, A: Block, B: Block, scale: Vector) -> Matrix:
    """Either term is |x| where z is zero, so only the pairs of entries that share a column correct the lengths."""
    left, right, lengths_A = A.tocoo(), B.tocoo(), abs(A) @ scale
    total = np.add.outer(lengths_A, abs(B) @ scale)
    order = np.argsort(right.col, kind="stable")
    first, last = (np.searchsorted(right.col[order], left.col, side) for side in ("left", "right"))
    for span in spans(left.nnz, max(REPAIR_ENTRIES // int((last - first).max(initial=1)), 1)):
        counts = last[span] - first[span]
        own = np.repeat(np.arange(span.start, span.stop), counts)
        other = order[np.arange(len(own)) + np.repeat(last[span] - counts.cumsum(), counts)]
        x, z = left.data[own], right.data[other]
        places = left.row[own].astype(np.intp) * B.shape[0] + right.row[other]
        np.add.at(
            total.reshape(-1), places, (_term(is_chi2, x, z) - np.abs(x) - np.abs(z)) * scale[left.col[own]]
        )

    def of_pairs(x: Block, z: Block) -> Vector:
        if not is_chi2:
            return abs(x - z) @ scale
        inverses = x + z
        inverses.data = 1 / np.maximum(inverses.data, np.finfo(float).tiny)
        return (x - z).power(2).multiply(inverses) @ scale

    return _repaired(total, np.flatnonzero(total < CLOSE * lengths_A[:, None]), A, B, of_pairs)


def _cdist(A: Matrix, B: Matrix, name: str, weights: Vector | None) -> Matrix:
    from scipy.spatial.distance import cdist

    return cdist(A, B, name, w=weights)


def _csr(A: Any, dtype: Any = None) -> Block:
    from scipy.sparse import csr_array

    return csr_array(A, dtype=dtype)
