"""LAPACK and BLAS calls that work in place and release the GIL. They read the lower half, in column order.

SciPy's wrappers hold the lock, so that threads take turns, and nothing can report progress or stop a long call.
NumPy's take more copies and have no single precision, and its QR holds the lock too, up to 500 columns.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, cython_blas, cython_lapack

from bigkrr.arrays import Matrix, Vector

REFLECTIONS_AT_ONCE = 32
FEW_COLUMNS = 3


def eigh_in_place(A: Matrix) -> tuple[Vector, Matrix]:
    """The eigenvalues and eigenvectors of A, which is overwritten by the vectors."""
    n, failed = len(A), np.zeros(1, np.intc)
    values, work, integers = np.empty(n), np.empty(1 + 6 * n + 2 * n**2), np.empty(3 + 5 * n, np.intc)
    _call("syevd", A.dtype, b"V", b"L", n, A, n, values, work, len(work), integers, len(integers), failed)
    if failed[0]:
        raise LinAlgError("The eigenvalues did not converge.")
    return values, A


def cholesky_in_place(A: Matrix) -> bool:
    """Overwrite A with its Cholesky factor, and say whether it was positive definite."""
    failed = np.zeros(1, np.intc)
    _call("potrf", A.dtype, b"L", len(A), A, len(A), failed)
    return not failed[0]


def reflect_in_place(A: Matrix, B: Matrix | None = None) -> Matrix:
    """R of A = QR. A is spoilt, and B becomes QᵀB."""
    (m, n), count, failed = A.shape, min(A.shape), np.zeros(1, np.intc)
    step, widest = min(REFLECTIONS_AT_ONCE, count), max(n, 0 if B is None else B.shape[1])
    factors, work = np.empty(step * count), np.empty(step * widest)
    _call("geqrt", A.dtype, m, n, step, A, m, factors, step, work, failed)
    if B is not None:
        _call("gemqrt", A.dtype, b"L", b"T", *B.shape, count, step, A, m, factors, step, B, m, work, failed)
    return np.triu(A[:count])


def solve_lower_in_place(L: Matrix, B: Matrix, transposed: bool = False) -> Matrix:
    """B becomes L⁻¹B, or L⁻ᵀB."""
    n = len(L)
    _call("trsm", L.dtype, b"L", b"L", b"T" if transposed else b"N", b"N", n, B.shape[1], 1.0, L, n, B, n)
    return B


def solve_factored_in_place(L: Matrix, B: Matrix) -> Matrix:
    """B becomes (L Lᵀ)⁻¹B. A few columns go one by one, since the matrix routine first repacks the triangle."""
    if B.shape[1] > FEW_COLUMNS:
        return solve_lower_in_place(L, solve_lower_in_place(L, B), transposed=True)
    for column in B.T:
        for transposed in (b"N", b"T"):
            _call("trsv", L.dtype, b"L", transposed, b"N", len(L), L, len(L), column, 1)
    return B


def symmetric_product(A: Matrix, B: Matrix) -> Matrix:
    """A B, for a symmetric A."""
    n, C = len(A), np.empty_like(B)
    if B.shape[1] > FEW_COLUMNS:
        _call("symm", A.dtype, b"L", b"L", *B.shape, 1.0, A, n, B, n, 0.0, C, n)
        return C
    for column, product in zip(B.T, C.T, strict=True):
        _call("symv", A.dtype, b"L", n, 1.0, A, n, column, 1, 0.0, product, 1)
    return C


def multiply_lower_in_place(L: Matrix, B: Matrix) -> Matrix:
    """B becomes L B. With an inverse for L, it is three times as fast as solving."""
    _call("trmm", L.dtype, b"L", b"L", b"N", b"N", len(L), B.shape[1], 1.0, L, len(L), B, len(L))
    return B


def invert_in_place(L: Matrix) -> None:
    """The lower half of L becomes that of (L Lᵀ)⁻¹."""
    _call("potri", L.dtype, b"L", len(L), L, len(L), np.zeros(1, np.intc))


def subtract_products(A: Matrix, G: Matrix) -> None:
    """A −= GᵀG"""
    _call("syrk", A.dtype, b"L", b"T", len(A), len(G), -1.0, G, max(len(G), 1), 1.0, A, len(A))


def subtract_product(C: Matrix, A: Matrix, B: Matrix) -> None:
    """C −= A B, for whole matrices."""
    _call("gemm", C.dtype, b"N", b"N", *C.shape, len(B), -1.0, A, len(A), B, len(B), 1.0, C, len(C))


def _call(name: str, dtype: Any, *arguments: Any) -> None:
    """Call a LAPACK or BLAS routine, which takes every argument by its address."""
    kinds = {int: np.intc, float: dtype}
    held = [np.array([one], kinds[type(one)]) if type(one) in kinds else one for one in arguments]
    for array in (one for one in held if isinstance(one, np.ndarray)):
        assert array.flags.f_contiguous and array.dtype in (dtype, np.intc)  # noqa: PT018
    routine = _routine({"float32": "s", "float64": "d"}[dtype.name] + name, len(held))
    routine(*(one if isinstance(one, bytes) else one.ctypes.data for one in held))


@cache
def _routine(name: str, n_arguments: int) -> Callable[..., None]:
    capsule, api = (cython_lapack.__pyx_capi__ | cython_blas.__pyx_capi__)[name], ctypes.pythonapi
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(unwrap(capsule, signature))
