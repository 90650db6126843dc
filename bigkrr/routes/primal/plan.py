"""Whether the primal route applies and pays, and what it takes."""

import math
from dataclasses import replace

from bigkrr.errors import InputError
from bigkrr.planning.plan import BLAS_EFFICIENCY, DISK_BYTES, FIXED_SECONDS, USABLE, Plan, largest, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.routes.settings import Settings
from bigkrr.rows.sources import BLOCK_BYTES
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers.descent import count_grams
from bigkrr.solvers.least_squares import QR_ROWS, working_bytes

MAX_WIDTH = 20_000  # Features.
SERIAL_SHARE = 0.06  # Of all the processor time on a cluster, as the suite `hosts` measures it.
QR_EFFICIENCY = 0.55
QR_COLUMNS = 200  # Its slow panels cost as much as so many more operations for each entry.


def plan_primal(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum | None
) -> Plan:
    """The plan of a fit on explicit features. Rates affect only the expected time."""
    if settings.route == "primal":
        _require_primal(problem, settings)
        return _plan(problem, resources, rates, "The primal route was asked for.")
    reason = f"{problem.width:,} features give the same model as {problem.n_samples:,} dual coefficients, in one pass."
    return _plan(problem, resources, rates, reason)


def primal_pays(problem: Problem, resources: Resources, settings: Settings) -> bool:
    """Whether the kernel has few enough features for the primal route to be quicker than the dual, and to fit."""
    n, width = problem.n_samples, problem.width
    if _asks_for_dual(settings) or width is None or width > MAX_WIDTH:
        return False
    if _primal_memory(problem, 1) > USABLE * min(resources.memory, resources.driver_memory):
        return False
    # The dual route would use the threads that the memory leaves idle here. Without a penalty it needs far more.
    slowdown = resources.threads_per_worker / _busy_threads(problem, resources) if problem.alpha else 1
    if problem.is_linear:
        return slowdown * width < n
    # Polynomial features cost their square for each row, and a few dozen sweeps cost about 500 n for each.
    return 2 * slowdown * width < n and (slowdown * width**2 < 500 * n or problem.alpha == 0)


def _asks_for_dual(settings: Settings) -> bool:
    return settings.solver in ("cg", "minres") or settings.gram == "zarr"


def _require_primal(problem: Problem, settings: Settings) -> None:
    if problem.width is None:
        raise InputError(
            'route="primal" needs the linear kernel, or a polynomial of whole degree with coef0 ≥ 0: '
            'no other has a finite set of features. Use route="dual".'
        )
    if problem.width > MAX_WIDTH:
        raise InputError(
            f"The primal route would have {problem.width:,} features; the limit is {MAX_WIDTH:,}. "
            'Use route="dual".'
        )
    if _asks_for_dual(settings):
        raise InputError(
            'route="primal" has no Gram matrix and no iteration. Leave solver and gram at "auto".'
        )


def _busy_threads(problem: Problem, resources: Resources) -> int:
    """How many of a worker's threads its memory has room for; at least one."""
    room = USABLE * resources.memory
    return largest(1, resources.threads_per_worker, lambda count: _primal_memory(problem, count) <= room)


def _primal_memory(problem: Problem, threads: int) -> int:
    """The bytes in a worker. Each thread has a block, its features and a summary, or several for a softmax."""
    size = (problem.width or 0) + 1
    side, rows = size + problem.n_columns, min(problem.n_samples, max(size, QR_ROWS))
    copies = 5 if problem.further_vectors else 3  # Newton's method also has the weighted features.
    blocks = copies * min(problem.n_samples * problem.row_bytes, BLOCK_BYTES)
    further = 8 * size * side * (count_grams(problem.n_classes, problem.width or 0) - 1)
    return (
        threads * (working_bytes(size, problem.n_columns, rows) + blocks + further)
        + 8 * size * side
        + 2 * further
    )


def _plan(problem: Problem, resources: Resources, rates: Rates, reason: str) -> Plan:
    busy = _busy_threads(problem, resources)
    memory = _primal_memory(problem, busy)
    if memory > USABLE * resources.memory:
        raise refusal(
            f"The primal route with {problem.width:,} features",
            memory,
            resources.memory,
            ', or use route="dual"',
            resources.is_cluster,
        )
    if is_limited := busy < resources.threads_per_worker:
        reason += f" The memory has room for {busy} of a process's {resources.threads_per_worker} threads."
        resources = replace(resources, threads=busy * resources.workers)
    n, size = problem.n_samples, problem.width or 0
    side = size + 2 * problem.n_columns
    flops = BLAS_EFFICIENCY * rates.flops["float64"]
    moved = 24 if problem.is_linear else 72  # Bytes for each entry. A monomial is made a factor at a time.
    arithmetic = (
        n * side * (size / flops + moved / rates.read_bytes) + size**2 * side / 3 / flops
    ) / resources.threads
    speed = (
        resources.bandwidth
        if resources.is_cluster and problem.rows_in_memory
        else DISK_BYTES * resources.workers
    )
    reading = n * problem.row_bytes / speed * (resources.is_cluster or not problem.rows_in_memory)
    if problem.needs_qr:  # A second pass.
        reflecting = n * side * (2 * size + QR_COLUMNS) / (QR_EFFICIENCY * rates.flops["float64"])
        arithmetic, reading = 2 * arithmetic + reflecting / resources.threads, 2 * reading
        reason += " They are nearly dependent, so a second pass will keep their digits."
    seconds = FIXED_SECONDS + 4 * rates.round_seconds + arithmetic + reading
    plan = Plan(
        **problem.sizes_on(resources),
        route="primal",
        solver="cholesky",
        reason=reason,
        seconds=seconds,
        memory=memory,
        limited_by="reading the rows" if reading > arithmetic else "arithmetic",
        busy_threads=busy if is_limited else math.inf,
    )
    work = arithmetic * resources.threads + n * problem.row_bytes / DISK_BYTES
    return plan.with_serial(SERIAL_SHARE * work * resources.is_cluster)
