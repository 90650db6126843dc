"""Sizes, resources and rates in; a `Plan` out. Nothing here touches data or runs a task."""

from dataclasses import replace

from bigkrr.errors import InputError
from bigkrr.fitting.costs import BLAS_EFFICIENCY, DISK_BYTES
from bigkrr.fitting.plan import Plan, Problem, Rates, Spectrum
from bigkrr.fitting.planner_iterative import USABLE, plan_iterative, refusal, stored_tiles_of
from bigkrr.fitting.settings import Settings
from bigkrr.gram.tiling import Tiling
from bigkrr.runtime.base import Resources

MAX_WIDTH = 20_000  # Features on the primal route.
SMALL_ROWS = 2_000  # Up to here a direct solve ends before the compiled loops would have loaded.
DIRECT_ROWS = 12_000  # The most for which one is chosen unasked.
FIXED_SECONDS = 0.002


def plan_unmeasured(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates | None = None
) -> Plan | None:
    """The plan, if sizes alone settle it."""
    rates = rates or Rates(dict.fromkeys(("float64", "float32"), 5e-9 + problem.row_bytes / 2e11))
    if reason := _why_primal(problem, resources, settings):
        return _plan_primal(problem, resources, rates, reason)
    if problem.alpha == 0 and settings.solver in ("cg", "minres"):
        raise InputError(
            f'solver="{settings.solver}" needs a positive alpha: without one the system may be singular. '
            'Raise alpha, or use solver="direct".'
        )
    if settings.solver == "direct":
        return _plan_direct(problem, resources, rates, settings, "A direct solve was asked for.")
    if problem.alpha == 0:
        return _plan_direct(
            problem, resources, rates, settings, "With alpha = 0 only a direct solve is safe."
        )
    if _may_be_direct(problem, resources, settings) and problem.n_samples <= SMALL_ROWS:
        return _plan_direct(
            problem, resources, rates, settings, "So few rows are quickest to solve directly."
        )
    return None


def plan_measured(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    """The quickest plan that fits."""
    if plan := plan_unmeasured(problem, resources, settings, rates):
        return plan
    plan = plan_iterative(problem, resources, settings, rates, spectrum)
    if _may_be_direct(problem, resources, settings):
        reason = f"A direct solve fits in memory, and is quicker than about {plan.iterations} sweeps."
        direct = _plan_direct(problem, resources, rates, settings, reason)
        return direct if direct.seconds < plan.seconds else plan
    return plan


def _why_primal(problem: Problem, resources: Resources, settings: Settings) -> str | None:
    n, width = problem.n_samples, problem.width
    if settings.route == "primal":
        if width is None:
            raise InputError(
                'route="primal" needs the linear kernel, or a polynomial of whole degree with coef0 ≥ 0: '
                'no other has a finite set of features. Use route="dual".'
            )
        if width > MAX_WIDTH:
            raise InputError(
                f'The primal route would have {width:,} features; the limit is {MAX_WIDTH:,}. Use route="dual".'
            )
        if settings.solver in ("cg", "minres") or settings.gram == "zarr":
            raise InputError(
                'route="primal" has no Gram matrix and no iteration. Leave solver and gram at "auto".'
            )
        return "The primal route was asked for."
    wants_dual = settings.route == "dual" or settings.solver in ("cg", "minres") or settings.gram == "zarr"
    if wants_dual or width is None or width > MAX_WIDTH:
        return None
    # Polynomial features cost their square for each row, and a few dozen sweeps cost about 500 n for each.
    is_fewer = (
        width < n if problem.is_linear else 2 * width < n and (width**2 < 500 * n or problem.alpha == 0)
    )
    if is_fewer and _primal_memory(problem, resources) <= USABLE * min(
        resources.memory, resources.driver_memory
    ):
        return f"{width:,} features give the same model as {n:,} dual coefficients, in one pass."
    return None


def _primal_memory(problem: Problem, resources: Resources) -> int:
    """Each thread has a block, its features and three square matrices; QR needs the most."""
    side = (problem.width or 0) + problem.n_columns + 1
    rows = min(problem.n_samples, max(side, 1024))
    block = min(problem.n_samples * problem.row_bytes, 8_000_000)
    return resources.threads_per_worker * (8 * side * (3 * side + 2 * rows) + 3 * block) + 8 * side**2


def _plan_primal(problem: Problem, resources: Resources, rates: Rates, reason: str) -> Plan:
    memory = _primal_memory(problem, resources)
    if memory > USABLE * resources.memory:
        raise refusal(
            f"The primal route with {problem.width:,} features",
            memory,
            resources.memory,
            ', or use route="dual"',
        )
    n, side = problem.n_samples, (problem.width or 0) + problem.n_columns
    flops = BLAS_EFFICIENCY * rates.flops["float64"]
    arithmetic = (n * side * (side / flops + 24 / rates.read_bytes) + side**3 / 3 / flops) / resources.threads
    speed = (
        resources.bandwidth
        if resources.is_cluster and problem.rows_in_memory
        else DISK_BYTES * resources.workers
    )
    reading = n * problem.row_bytes / speed * (resources.is_cluster or not problem.rows_in_memory)
    seconds = FIXED_SECONDS + 4 * rates.round_seconds + arithmetic + reading
    plan = Plan(
        "primal",
        "cholesky",
        reason,
        n,
        problem.n_features,
        resources.workers,
        resources.threads,
        seconds,
        memory,
    )
    return replace(plan, limited_by="reading the rows" if reading > arithmetic else "arithmetic")


def _may_be_direct(problem: Problem, resources: Resources, settings: Settings) -> bool:
    fits = _direct_memory(problem, resources, settings) <= USABLE * resources.driver_memory
    is_iterative = settings.solver != "auto" or settings.rank is not None or settings.precision == "mixed"
    # Whoever asks for stored tiles expects the solver that uses them, unless the problem is tiny.
    most = SMALL_ROWS if settings.gram == "zarr" or problem.is_kept else DIRECT_ROWS
    return fits and not is_iterative and problem.n_samples <= most


def _direct_tiling(problem: Problem, resources: Resources, settings: Settings) -> Tiling:
    n = problem.n_samples
    size = settings.tile_size or (problem.kept_layout or (None,))[0]
    if size is None:
        size = n if n <= 1024 else -(-n // -(-n // 512))
        if not problem.may_read_by_columns:
            size = min(
                size, max(resources.memory // (24 * resources.threads_per_worker * problem.row_bytes), 1)
            )
    return Tiling(n, min(size, n))


def _direct_memory(problem: Problem, resources: Resources, settings: Settings) -> int:
    n, size = problem.n_samples, _direct_tiling(problem, resources, settings).size
    matrices = 4 if problem.alpha == 0 or problem.n_systems > 1 else 2
    rows = size * (min(problem.row_bytes, 16_384) if problem.may_read_by_columns else problem.row_bytes)
    return 8 * n * (matrices * n + 8 * problem.n_columns) + resources.threads_per_worker * (
        24 * size**2 + 4 * rows
    )


def _plan_direct(
    problem: Problem, resources: Resources, rates: Rates, settings: Settings, reason: str
) -> Plan:
    n, memory = problem.n_samples, _direct_memory(problem, resources, settings)
    if memory > USABLE * resources.driver_memory:
        advice = ', or use solver="cg" with a positive alpha'
        raise refusal(f"A direct solve of {n:,} rows", memory, resources.driver_memory, advice)
    tiling = _direct_tiling(problem, resources, settings)
    disk = max(resources.disk - problem.disk_taken, 0)
    stored = stored_tiles_of(tiling, 8, disk * resources.workers, settings) if settings.gram == "zarr" else 0
    flops = BLAS_EFFICIENCY * rates.flops["float64"] * min(resources.threads_per_worker, 1 + n / 2000)
    factorising = (
        min(problem.n_systems, 4 + problem.n_systems / 3) * n**3 / 3 * (1 if problem.positive_definite else 2)
    )
    copying = 8 * n**2 * (10 / rates.read_bytes + resources.is_cluster / resources.bandwidth)
    entries = (
        n**2
        / 2
        * (1 + 1 / tiling.n_blocks)
        * rates.entry_seconds["float64"]
        / min(resources.threads, tiling.n_tiles)
    )
    seconds = FIXED_SECONDS + entries + copying + (factorising + 6 * n**2 * problem.n_columns) / flops
    return Plan(
        "dual",
        "direct",
        reason,
        n,
        problem.n_features,
        resources.workers,
        resources.threads,
        seconds + 4 * rates.round_seconds,
        memory,
        disk=8 * stored * tiling.size**2,
        gram="zarr" if stored else "recompute",
        tile_size=tiling.size,
        tiles=tiling.n_tiles,
        stored_tiles=stored,
        compiled=n > 2 * SMALL_ROWS,
        by_columns=problem.may_read_by_columns,
        columns_at_once=problem.n_columns,
        memory_allowance=resources.memory // 4,
        disk_allowance=disk,
    )
