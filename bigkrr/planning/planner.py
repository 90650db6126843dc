"""The choice between the routes and solvers."""

from dataclasses import replace
from typing import Any

from bigkrr.errors import BudgetError
from bigkrr.planning.centres_plan import offer_centres, plan_centres
from bigkrr.planning.direct_plan import may_be_direct, plan_direct, plan_if_direct
from bigkrr.planning.families_plan import require_room_for_families, with_families
from bigkrr.planning.primal_plan import plan_primal
from bigkrr.planning.problem import Plan, Problem, Rates, Spectrum
from bigkrr.planning.settings import Settings
from bigkrr.planning.tiled_plan import plan_iterative
from bigkrr.preconditioners import woodbury
from bigkrr.progress import format_seconds
from bigkrr.runtime.calls import Resources

TREE_SECONDS = 1.0  # What a tree has to save: its loops take that long to load.
LONG_SECONDS = 3600
MANY_ROWS = 1_000_000


def plan_measured(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    """The quickest plan that fits."""
    arguments = problem, resources, settings, rates, spectrum
    return plan_in_passes(*arguments) or plan_dual(*arguments)


def plan_in_passes(
    problem: Problem,
    resources: Resources,
    settings: Settings,
    rates: Rates | None = None,
    spectrum: Spectrum | None = None,
) -> Plan | None:
    """On centres or features; `None` if the dual route is to be taken."""
    if settings.route == "centres":
        return plan_centres(problem, resources, settings, rates, spectrum)
    return plan_primal(problem, resources, settings, rates)


def plan_dual(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    """One that is long, or has too many rows to fit, says what centres would cost."""
    arguments = problem, resources, settings, rates, spectrum
    try:
        plan = _plan_dual(*arguments)
    except BudgetError as error:
        if problem.n_samples > MANY_ROWS and (offer := offer_centres(*arguments)):
            raise BudgetError(f"{error} {offer}") from None
        raise
    if plan.seconds <= LONG_SECONDS:
        return plan
    return replace(plan, alternative=f"{plan.alternative} {offer_centres(*arguments)}".strip())


def _plan_dual(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    if plan := plan_if_direct(problem, resources, settings, rates):
        return plan
    if settings.gram == "tree":
        return _plan_tree(problem, resources, settings, rates, spectrum)
    may_be_tree = problem.radial is not None and settings.gram == "auto"
    try:
        require_room_for_families(problem, resources, settings)
        plan = plan_iterative(problem, resources, settings, rates, spectrum)
        plan = with_families(plan, problem, resources, settings, rates, spectrum)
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


def _is_direct_anyway(problem: Problem, iterative: Plan, spectrum: Spectrum) -> bool:
    """Where the times mislead. A factor of about full rank is a slower factorisation, and one decomposition serves
    many right sides for less than the two sweeps that each would need at the least. And with a tiny alpha, a
    low-rank factor's inverse is too inexact to converge.
    """
    rank = iterative.rank if iterative.preconditioner == "low_rank" else 0
    trace = problem.n_samples * problem.mean_weight * spectrum.variances[0]
    is_too_stiff = rank > 0 and problem.alpha < woodbury.LEAST_ALPHA * trace
    return is_too_stiff or 2 * max(rank, problem.n_columns) > problem.n_samples


def _plan_tree(problem: Problem, *arguments: Any) -> Plan:
    from bigkrr.planning.tree_plan import plan_tree  # It loads the compiler, which small fits never do.

    return plan_tree(problem, *arguments)
