"""Keep BLAS to one thread while tasks use the cores."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (Loads SciPy's own BLAS, so that the controller finds it.)
from threadpoolctl import ThreadpoolController

SMALL_SIDE = 1200

_lock = threading.Lock()
_users = 0
_limiter: Any = None


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The setting belongs to the whole process, so the last user to leave restores it."""
    global _users, _limiter
    with _lock:
        if _users == 0:
            _limiter = _controller().limit(limits=1, user_api="blas")
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limiter.restore_original_limits()


def blas_for(side: int) -> AbstractContextManager[None]:
    """For factorising a matrix of this side.

    NumPy and SciPy each bring a BLAS whose idle threads spin. A small factorisation on SciPy's threads, just after
    a product on NumPy's, spends far longer waiting for a core than computing.
    """
    return single_threaded_blas() if side <= SMALL_SIDE else nullcontext()


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()
