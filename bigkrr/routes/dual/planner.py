"""The dual route's choice among a direct solve, tiles and a tree; and the plan of a direct solve."""

from dataclasses import replace
from typing import Any

from bigkrr.errors import BudgetError, InputError
from bigkrr.kernels.engine import Engine
from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.planning.plan import BLAS_EFFICIENCY, FIXED_SECONDS, MANY_ROWS, USABLE, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.preconditioners.low_rank import woodbury
from bigkrr.progress import format_seconds
from bigkrr.routes.dual.plan import DualPlan, plan_iterative, tiles_that_fit
from bigkrr.routes.dual.vecchia_plan import require_room_for_vecchia, with_block_vecchia
from bigkrr.routes.settings import Settings
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers import direct

TREE_SECONDS = 1.0  # What a tree has to save: its loops take that long to load.
SMALL_ROWS = 2_000  # Up to here a direct solve ends before the compiled loops would have loaded.
DIRECT_ROWS = 12_000  # The most rows for which a direct solve is chosen unasked.


def plan_dual(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> DualPlan:
    """The quickest plan that fits: a direct solve, tiles with either preconditioner, or a tree."""
    if plan := plan_if_direct(problem, resources, settings, rates):
        return plan
    if settings.gram == "tree":
        return _plan_tree(problem, resources, settings, rates, spectrum)
    may_be_tree = problem.radial is not None and settings.gram == "auto"
    try:
        require_room_for_vecchia(problem, resources, settings)
        plan = plan_iterative(problem, resources, settings, rates, spectrum)
        plan = with_block_vecchia(plan, problem, resources, settings, rates, spectrum)
    except BudgetError:
        if may_be_tree and problem.n_samples > MANY_ROWS:  # The limit worth naming is the tree's.
            return _plan_tree(problem, resources, settings, rates, spectrum)
        raise
    if may_be_tree and plan.seconds > TREE_SECONDS:
        try:
            tree = _plan_tree(problem, resources, settings, rates, spectrum)
            if tree.seconds + TREE_SECONDS < plan.seconds:
                return replace(tree, reason=f"{tree.reason} Tiles would take {format_seconds(plan.seconds)}.")
        except BudgetError as error:
            plan = replace(plan, alternative=f"A tree would take near-linear time, but does not fit. {error}")
    if may_be_direct(problem, resources, settings):
        reason = f"A direct solve fits in memory, and is quicker than about {plan.iterations} sweeps."
        direct = plan_direct(problem, resources, rates, settings, reason)
        return direct if direct.seconds < plan.seconds or _is_direct_anyway(problem, plan, spectrum) else plan
    return plan


def _is_direct_anyway(problem: Problem, iterative: DualPlan, spectrum: Spectrum) -> bool:
    """Whether to solve directly even if an iterative solve seems quicker.

    A factor of about full rank is a slower factorisation. One decomposition serves many right sides for less than the
    two sweeps that each would need. And with a tiny alpha, a low-rank factor's inverse is too inexact to converge.
    """
    rank = iterative.rank if iterative.preconditioner == "low_rank" else 0
    trace = problem.n_samples * problem.mean_weight * spectrum.variances[0]
    is_too_stiff = rank > 0 and problem.alpha < woodbury.LEAST_ALPHA * trace
    return is_too_stiff or 2 * max(rank, problem.n_columns) > problem.n_samples


def _plan_tree(problem: Problem, *arguments: Any) -> DualPlan:
    from bigkrr.routes.dual.tree_plan import plan_tree

    return plan_tree(problem, *arguments)


def plan_if_direct(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates
) -> DualPlan | None:
    """The plan, if sizes and settings alone call for a direct solve. Rates affect only the expected time."""
    if problem.alpha == 0 and settings.solver in ("cg", "minres"):
        raise InputError(
            f'solver="{settings.solver}" needs a positive alpha: without one the system may be singular. '
            'Raise alpha, or use solver="direct".'
        )
    if settings.gram == "tree":
        if settings.solver == "direct" or problem.alpha == 0:
            raise InputError(
                'gram="tree" needs an iterative solver and a positive alpha. Leave gram at "auto".'
            )
        return None
    if settings.solver == "direct":
        return plan_direct(problem, resources, rates, settings, "A direct solve was asked for.")
    if problem.alpha == 0:
        return plan_direct(problem, resources, rates, settings, "With alpha = 0 only a direct solve is safe.")
    if may_be_direct(problem, resources, settings) and problem.n_samples <= SMALL_ROWS:
        return plan_direct(problem, resources, rates, settings, "So few rows are quickest to solve directly.")
    return None


def may_be_direct(problem: Problem, resources: Resources, settings: Settings) -> bool:
    """Whether a direct solve fits in memory and the settings allow one."""
    fits = _direct_memory(problem, resources, settings) <= USABLE * resources.driver_memory
    is_iterative = settings.solver != "auto" or settings.rank is not None or settings.precision == "mixed"
    is_iterative |= settings.preconditioner != "auto"
    # Whoever asks for stored tiles expects the solver that uses them, unless the problem is tiny.
    most = SMALL_ROWS if settings.gram == "zarr" or problem.is_kept else DIRECT_ROWS
    return fits and not is_iterative and problem.n_samples <= most


def _tile_size(problem: Problem, resources: Resources, settings: Settings) -> int:
    n = problem.n_samples
    size = settings.tile_size or (problem.kept_layout or (None,))[0]
    if size is None:
        size = n if n <= 1024 else -(-n // -(-n // 512))
        if not problem.may_read_by_columns:
            size = min(
                size, max(resources.memory // (24 * resources.threads_per_worker * problem.row_bytes), 1)
            )
    return min(size, n)


def _direct_memory(problem: Problem, resources: Resources, settings: Settings) -> int:
    n, size = problem.n_samples, _tile_size(problem, resources, settings)
    row_bytes = None if problem.may_read_by_columns else problem.row_bytes
    solving = direct.working_bytes(n, problem.n_columns, problem.alpha == 0 or problem.n_systems > 1)
    return solving + resources.threads_per_worker * (
        Engine.tile_bytes(size) + Engine.block_bytes(size, row_bytes)
    )


def plan_direct(
    problem: Problem, resources: Resources, rates: Rates, settings: Settings, reason: str
) -> DualPlan:
    """The plan of a direct solve. Raises if K does not fit in memory."""
    n, memory = problem.n_samples, _direct_memory(problem, resources, settings)
    if memory > USABLE * resources.driver_memory:
        advice = ', or use solver="cg" with a positive alpha'
        raise refusal(f"A direct solve of {n:,} rows", memory, resources.driver_memory, advice)
    tiling = Tiling.even(n, _tile_size(problem, resources, settings))
    disk = max(resources.disk - problem.disk_taken, 0)
    stored = tiles_that_fit(tiling, 8, disk * resources.workers, settings) if settings.gram == "zarr" else 0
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
    return DualPlan(
        **problem.sizes_on(resources),
        route="dual",
        solver="direct",
        reason=reason,
        seconds=seconds + 4 * rates.round_seconds,
        memory=memory,
        disk=8 * stored * tiling.partition.size**2,
        gram="zarr" if stored else "recompute",
        tile_size=tiling.partition.size,
        tiles=tiling.n_tiles,
        stored_tiles=stored,
        compiled=n > 2 * SMALL_ROWS,
        by_columns=problem.may_read_by_columns,
        right_sides_at_once=problem.n_columns,
        memory_allowance=resources.memory // 4,
        disk_allowance=disk,
        operator="dense",
        preconditioner_source="dense",
    )
