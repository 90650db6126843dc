"""LAPACK's dsyevd, in place and without the interpreter's lock.

SciPy's wrapper holds the lock for minutes, so that nothing can report progress or stop it. NumPy's takes two more
copies of the matrix.
"""

import ctypes

import numpy as np
from scipy.linalg import LinAlgError, cython_lapack

from bigkrr.arrays import Matrix, Vector


def eigh_in_place(A: Matrix) -> tuple[Vector, Matrix]:
    """A is symmetric and column-ordered, and becomes the eigenvectors."""
    n, capsule, api = len(A), cython_lapack.__pyx_capi__["dsyevd"], ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    values, work, integers = np.empty(n), np.empty(1 + 6 * n + 2 * n**2), np.empty(3 + 5 * n, np.intc)
    side, n_work, n_integers, failed = (
        np.array([size], np.intc) for size in (n, len(work), len(integers), 0)
    )
    arrays = side, A, side, values, work, n_work, integers, n_integers, failed
    dsyevd = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 11)(unwrap(capsule, name))
    dsyevd(b"V", b"L", *(array.ctypes.data for array in arrays))
    if failed[0]:
        raise LinAlgError("The eigenvalues did not converge.")
    return values, A
