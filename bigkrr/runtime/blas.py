"""Keep BLAS to one thread while tasks use the cores, and keep tasks to what the caller allows BLAS."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import scipy.linalg  # noqa: F401  (Loads SciPy's own BLAS, so that the controller finds it.)
from threadpoolctl import ThreadpoolController

from bigkrr.runtime.machine import cpu_count

SMALL_SIDE = 1200
MOST_BLAS_THREADS = 64  # NumPy's OpenBLAS stops here, on however many cores.

_lock = threading.Lock()
_limits: list[int] = []  # Ours that are in force.
_callers: list[int] = []  # Each library's threads before the first of them.


@contextmanager
def limited_blas(threads: int) -> Iterator[None]:
    """Limit BLAS's threads. That affects the whole process, so the lowest limit holds until its owner leaves."""
    with _lock:
        _callers[:] = _callers_threads()
        _limits.append(threads)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _limits.remove(threads)
            _apply()


def single_threaded_blas() -> AbstractContextManager[None]:
    return limited_blas(1)


def blas_for(side: int) -> AbstractContextManager[None]:
    """The limit on BLAS's threads that suits factorising a matrix of this side.

    NumPy and SciPy each bring a BLAS whose idle threads spin. A small factorisation on SciPy's threads, just after
    a product on NumPy's, spends far longer waiting for a core than computing.
    """
    return single_threaded_blas() if side <= SMALL_SIDE else nullcontext()


def blas_within_quota() -> AbstractContextManager[None]:
    """Limit BLAS to the cgroup's share of the cores. By itself it counts all that it sees."""
    cores = cpu_count()
    with _lock:
        return limited_blas(cores) if max(_callers_threads(), default=0) > cores else nullcontext()


def allowed_threads() -> int:
    """The number of cores, or fewer if `threadpool_limits` or the environment holds BLAS to fewer."""
    with _lock:
        return min([cpu_count(), *(count for count in _callers_threads() if count < MOST_BLAS_THREADS)])


def _callers_threads() -> list[int]:
    return list(_callers) if _limits else [library.num_threads for library in _blas().lib_controllers]


def _apply() -> None:
    for library, threads in zip(_blas().lib_controllers, _callers, strict=True):
        library.set_num_threads(min([threads, *_limits]))


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
