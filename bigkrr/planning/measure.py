"""Measure, on a worker and a sample of the rows, what the planner needs to know. It takes tens of milliseconds."""

import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.kernels.builtin import Laplacian
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.kernel import Kernel, within
from bigkrr.kernels.registry import is_builtin
from bigkrr.planning.problem import Rates, Spectrum
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.rounds import CLUSTER_ROUND_SECONDS, Call, Runtime, Slot
from bigkrr.runtime.scratch import scratch_parent
from bigkrr.runtime.worker_cache import WorkerCache

SAMPLE_ROWS = 1024
SAMPLE_BYTES = 16_000_000
TRIAL_ROWS = 32
NEIGHBOURS = 64
SAMPLE_SECONDS = 0.2  # A kernel written in Python gets a smaller sample.
TAIL_POWER = 0.6  # Of the mean over rows; it matched the true traces best on several real tables.
USUAL_REACH = 100.0  # The `Engine.reach` at which float32 products are timed.

_machine_rates: Rates | None = None


def sample_of(rows: Rows, seed: int) -> Block:
    """The random rows on which rates and the spectrum are measured."""
    size = min(len(rows), SAMPLE_ROWS, max(SAMPLE_BYTES // rows.row_bytes, TRIAL_ROWS))
    return rows.take(np.random.default_rng(seed).choice(len(rows), size, replace=False))


def measure(runtime: Runtime, engine: Engine, sample: Block) -> tuple[Rates, Spectrum]:
    """The kernel's rates and spectrum, as one worker finds them on this sample."""

    def make_calls(slots: list[Slot]) -> list[Call]:
        """One answer is enough, but the others load the compiled loops in the same time."""
        return [Call(slot, _measure, (engine, sample)) for slot in slots if slot.thread == 0]

    return runtime.run("measure", make_calls, _first)


def _first(one: Any, other: Any) -> Any:
    return one


def _measure(cache: WorkerCache, engine: Engine, sample: Block) -> tuple[Rates, Spectrum]:
    with single_threaded_blas():
        if not is_builtin(engine.kernel):
            trial = sample[:TRIAL_ROWS]
            seconds = _least_seconds(lambda: engine.tile(trial, trial))
            sample = sample[: max(int(TRIAL_ROWS * (SAMPLE_SECONDS / seconds) ** 0.5), TRIAL_ROWS)]
        size = sample.shape[0]
        ones = np.ones((size, 1))
        operands, twin = Operands(ones, ones.copy(), ones, ones.copy()), sample.copy()
        entry_seconds = {
            dtype: _least_seconds(
                partial(replace(engine, dtype=dtype, reach=reach).multiply, sample, twin, operands)
            )
            / size**2
            for dtype, reach in [("float64", 0.0), *[("float32", USUAL_REACH)] * is_builtin(engine.kernel)]
        }
        entry_seconds.setdefault("float32", entry_seconds["float64"])
        began = time.perf_counter()
        K = engine.tile(sample, twin)
        fill_seconds = (time.perf_counter() - began) / size**2
        # So slow a first tile may have been spent on compiling.
        if fill_seconds > 4 * entry_seconds["float64"] and size**2 * fill_seconds > 0.02:
            fill_seconds = _least_seconds(lambda: engine.tile(sample, twin)) / size**2
        rates = replace(_machine(cache), entry_seconds=entry_seconds, fill_seconds=fill_seconds)
        has_l1 = sample.shape[1] > 1 and any(isinstance(part, Laplacian) for part in within(engine.kernel))
        # For a plain Laplacian with one gamma, the planner's count of iterations holds as it is.
        has_l1 &= type(engine.kernel) is not Laplacian or np.ndim(engine.kernel.gamma) > 0
        screening = _screening(engine.kernel, sample, K) if has_l1 and is_builtin(engine.kernel) else None
        return rates, replace(_spectrum(K), screening=screening)


def _screening(kernel: Kernel, sample: Block, K: Matrix) -> tuple[Vector, Vector] | None:
    """The last rows' variances given their nearest among the others, and given all of those."""
    if not (count := min(NEIGHBOURS, len(K) // 8)):
        return None
    K, points = finite(K) + np.diag(1e-9 * np.diagonal(K)), Geometry.of(kernel, sample).place(sample)
    distances = np.square(points[:-count]).sum(axis=1) - 2 * points[-count:] @ points[:-count].T
    rows = np.column_stack([np.argsort(distances)[:, :count], np.arange(len(K) - count, len(K))])
    try:
        near = np.linalg.cholesky(K[rows[:, :, None], rows[:, None, :]])[:, -1, -1] ** 2
        return near, np.square(np.linalg.cholesky(K)[-count:, -count:]).sum(axis=1)
    except np.linalg.LinAlgError:  # Another part of the kernel is indefinite.
        return None


def _spectrum(K: Matrix) -> Spectrum:
    """The rows are in random order, so each Cholesky pivot is one row's variance given the rows before it."""
    size, diagonal = len(K), np.abs(np.diagonal(finite(K)))
    off_diagonal = float(np.sqrt(max(np.vdot(K, K) - diagonal @ diagonal, 0) / max(size * (size - 1), 1)))
    K.flat[:: size + 1] += 1e-12 * diagonal + 1e-300
    factor, failed = lapack.dpotrf(K.T, lower=True, overwrite_a=True)
    ranks, variances = [0], [float(diagonal.mean())]
    for rank in () if failed else (rank for rank in (size // 64, size // 16, size // 4, size // 2) if rank):
        # Random pivots seek out the worst rows, so these count for less than in a plain mean.
        remaining = np.square(factor[rank:, rank:]).sum(axis=1)
        variances.append(float(np.mean(remaining**TAIL_POWER) ** (1 / TAIL_POWER)))
        ranks.append(rank)
    return Spectrum(tuple(ranks), tuple(variances), off_diagonal)


def _machine(cache: WorkerCache) -> Rates:
    global _machine_rates
    if _machine_rates is None:
        flops = {}
        with single_threaded_blas():
            for dtype in ("float64", "float32"):
                A = np.ones((320, 320), dtype)
                flops[dtype] = 2 * len(A) ** 3 / _least_seconds(partial(np.matmul, A, A))
        _machine_rates = Rates(flops=flops)
        with suppress(OSError):
            _machine_rates = replace(_machine_rates, write_bytes=_write_rate(cache.home))
    return (
        _machine_rates if cache.home is None else replace(_machine_rates, round_seconds=CLUSTER_ROUND_SECONDS)
    )


def _write_rate(directory: str | None, size: int = 4_000_000) -> float:
    content = bytes(size)

    def write() -> None:
        with tempfile.TemporaryFile(dir=directory or scratch_parent()) as file:
            file.write(content)

    return size / _least_seconds(write) / 2  # A long run of writes has no recently used pages to reuse.


def _least_seconds(work: Callable[[], object]) -> float:
    """The first run may load or compile code, and another process may disturb any."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 4 and times[-1] < 0.01):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return max(min(times), 1e-9)
