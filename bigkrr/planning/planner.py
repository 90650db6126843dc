"""The choice between the routes and solvers."""

from bigkrr.planning.direct_plan import may_be_direct, plan_direct, plan_if_direct
from bigkrr.planning.primal_plan import plan_primal
from bigkrr.planning.problem import Plan, Problem, Rates, Spectrum
from bigkrr.planning.settings import Settings
from bigkrr.planning.tiled_plan import plan_iterative
from bigkrr.runtime.calls import Resources


def plan_measured(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    """The quickest plan that fits."""
    primal = plan_primal(problem, resources, settings, rates)
    return primal or plan_dual(problem, resources, settings, rates, spectrum)


def plan_dual(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> Plan:
    if plan := plan_if_direct(problem, resources, settings, rates):
        return plan
    plan = plan_iterative(problem, resources, settings, rates, spectrum)
    if may_be_direct(problem, resources, settings):
        reason = f"A direct solve fits in memory, and is quicker than about {plan.iterations} sweeps."
        direct = plan_direct(problem, resources, rates, settings, reason)
        return direct if direct.seconds < plan.seconds else plan
    return plan
