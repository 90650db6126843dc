"""The units of time in which some targets are stated."""

import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from benchmarks import oracle
from benchmarks.cases import Case, Data
from benchmarks.processes import Record

SWEEP_ROWS = 61_440  # A longer sweep is timed on this many rows, and scaled by n².
SWEEPS = 5
PLAIN_TASKS = 16
FACTORISATIONS = 300


def sweep(case: Case, data: Data, client: Any, most_rows: int = SWEEP_ROWS) -> Record:
    """One float64 product K v by bigkrr: the shortest step of CG with no preconditioner."""
    from bigkrr import FitInterrupted, KernelRidge

    ends: dict[int, float] = {}

    def listen(update: Any) -> None:
        if update.iteration:
            ends.setdefault(update.iteration, time.perf_counter())
        if len(ends) > SWEEPS:
            raise FitInterrupted("Enough sweeps have been timed.")

    plain: dict[str, Any] = {"solver": "cg", "gram": "recompute", "precision": "float64", "rank": 0}
    rows = min(case.n, most_rows * (1 if client is None else 4))  # Or a round's fixed cost would count.
    with suppress(FitInterrupted):
        model = KernelRidge(**case.parameters, **plain, client=client, progress=listen)
        model.fit(data.X[:rows], data.y[:rows])
    scaled = {"why": f"timed on {rows:,} rows, scaled by n²"} if rows < case.n else {}
    return {"seconds": float(np.diff(list(ends.values())).min()) * (case.n / rows) ** 2, **scaled}


def centres_pass(n_centres: int, case: Case, data: Data, client: Any) -> Record:
    """One float64 product k(X, centres) v by bigkrr, on rows in memory, scaled to the case's rows."""
    from bigkrr import KernelRidge

    rows = slice(n_centres)
    model = KernelRidge(**case.parameters, client=client).fit(data.X[rows], data.y[rows])
    times = []
    for _ in range(3):
        start = time.perf_counter()
        model.predict(data.X)
        times.append(time.perf_counter() - start)
    return {
        "seconds": min(times) * case.n / len(data.X),
        "why": f"timed on {len(data.X):,} rows, scaled by n",
    }


def factorisations(count: int, side: int, case: Case, data: Data, client: Any) -> Record:
    """So many float64 Cholesky factorisations by LAPACK, shared among all the cores, and nothing else.

    One thread times a few while the other cores do the same, and their median is scaled.
    """
    from dask.system import CPU_COUNT

    with ProcessPoolExecutor(CPU_COUNT) as pool:
        seconds = np.median(list(pool.map(_factorise, [side] * CPU_COUNT)))
    return {"seconds": float(seconds) * count / CPU_COUNT, "why": f"timed on {FACTORISATIONS} a core, scaled"}


def _factorise(side: int) -> list[float]:
    from scipy.linalg import lapack
    from threadpoolctl import threadpool_limits

    matrix, room, times = np.eye(side, order="F") + 0.5, np.empty((side, side), order="F"), []
    with threadpool_limits(1):
        for _ in range(FACTORISATIONS):
            room[...] = matrix
            start = time.perf_counter()
            lapack.dpotrf(room, lower=True, clean=False, overwrite_a=True)
            times.append(time.perf_counter() - start)
    return times


def numpy_sweep(case: Case, data: Data, client: Any) -> Record:
    """The same product in NumPy: the upper triangle's 2048² tiles, each used twice, on all the cores."""
    from dask.system import CPU_COUNT
    from threadpoolctl import threadpool_limits

    def apply(pair: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
        tile = oracle.kernel(case, data.X[pair[0]], data.X[pair[1]])
        return tile @ data.y[pair[1]], data.y[pair[0]] @ tile

    pairs = list(combinations_with_replacement(oracle.blocks(case.n, 2048), 2))
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(apply, pairs[:CPU_COUNT]))
        start, result = time.perf_counter(), np.zeros(case.n)
        for (rows, columns), (across, down) in zip(pairs, pool.map(apply, pairs), strict=True):
            result[rows] += across
            result[columns] += down * (rows != columns)
        return {"seconds": time.perf_counter() - start}


def plain_tasks(case: Case, data: Data, client: Any) -> Record:
    """Independent matrix products with nothing to send: the most that more workers could gain here."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        client.gather(client.map(_products, [case.n // 100] * PLAIN_TASKS, pure=False))
        times.append(time.perf_counter() - start)
    return {"seconds": min(times)}


def _products(count: int) -> None:
    A, B, out = np.ones((3, 320, 320), np.float32)
    for _ in range(count):
        np.matmul(A, B, out=out)


def upper_product(case: Case, data: Data, client: Any) -> Record:
    """The upper triangle of XXᵀ in float32, in blocks that are thrown away."""
    X = data.X.astype(np.float32, copy=False)
    start = time.perf_counter()
    for rows, columns in combinations_with_replacement(oracle.blocks(case.n, 2048), 2):
        np.matmul(X[rows], X[columns].T)
    return {"seconds": time.perf_counter() - start}
