"""The array types used throughout, and small helpers for them."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Matrix: TypeAlias = NDArray[Any]
Vector: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.intp]
Block: TypeAlias = Any  # Rows of X: a float array, a CSR matrix, or a view that is read by columns.

EPSILON = float(np.finfo(np.float64).eps)
LINE_BYTES = 64


def spans(length: int, size: int) -> Iterator[slice]:
    """Cut range(length) into slices of `size`; the last may be shorter."""
    for start in range(0, length, size):
        yield slice(start, min(start + size, length))


def as_view(columns: Indices, n_columns: int) -> Indices | slice:
    """Rising columns as an index that copies nothing if they are all."""
    return slice(None) if len(columns) == n_columns else columns


def is_sparse(block: Any) -> bool:
    """Whether a block is a SciPy sparse matrix. It does not import SciPy, which is slower than loading a model."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(block)


def dense(X: Block) -> Matrix:
    return X.toarray() if is_sparse(X) else X


def compact(A: Matrix) -> Matrix:
    """One row of an array that only repeats it by broadcasting; any other array as it is."""
    return A if A.strides[0] else A[:1]


def read_only_view(A: Block) -> Block:
    """An array that cannot be changed through this name. A sparse one is copied."""
    if is_sparse(A):
        return A.copy()
    view = A.view()
    view.flags.writeable = False
    return view


def aligned(shape: tuple[int, ...], dtype: Any, make: Callable[..., Vector] = np.zeros) -> Matrix:
    """A new array on a cache line's edge: a vector that straddles two lines loads at half the speed."""
    memory = make(math.prod(shape) * np.dtype(dtype).itemsize + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % LINE_BYTES)


def column_dots(A: Matrix, B: Matrix) -> Vector:
    return np.einsum("ij,ij->j", A, B)


def column_norms(A: Matrix) -> Vector:
    """The Euclidean norm of each column, even where the squares would leave float64's range."""
    norms = np.sqrt(column_dots(A, A))
    if (is_extreme := ~((norms > 1e-140) & (norms < 1e140))).any() and len(A):
        scale = np.abs(A[:, is_extreme]).max(axis=0)
        with np.errstate(invalid="ignore"):
            norms[is_extreme] = scale * np.linalg.norm(ratio(A[:, is_extreme], scale), axis=0)
    return norms


def column_peaks(A: Matrix) -> Vector:
    """The largest absolute value in each column, without a copy."""
    return np.maximum(A.max(axis=0), -A.min(axis=0))


def ratio(numerator: Vector, denominator: Vector) -> Vector:
    """The quotient, and zero where the denominator is zero."""
    return np.divide(
        numerator,
        denominator,
        out=np.zeros(np.broadcast(numerator, denominator).shape),
        where=denominator != 0,
    )


def are_binary(X: Matrix) -> Vector:
    """Whether each column has at most two values."""
    return ((X.min(axis=0) == X) | (X.max(axis=0) == X)).all(axis=0)


def places_of(groups: Indices, ends: Indices) -> Indices:
    """The places of these groups, one after another. Group g has those from `ends[g]` to `ends[g + 1]`."""
    sizes = ends[groups + 1] - ends[groups]
    places = np.repeat(ends[groups + 1] - sizes.cumsum(), sizes)
    places += np.arange(len(places))
    return places


def release_freed_memory() -> None:
    """Give freed memory back to the system. glibc keeps it for reuse, and it counts as resident."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)


def share_one_heap() -> None:
    """Have new threads allocate from the heaps that there are. glibc cannot trim the top of a thread's own heap."""
    if configure := getattr(ctypes.pythonapi, "mallopt", None):
        configure(-8, 1)  # M_ARENA_MAX
