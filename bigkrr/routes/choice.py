"""From prepared rows and a kernel to a plan, measuring if it matters, and from a plan to its route."""

from dataclasses import replace

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import warn_caller
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Model
from bigkrr.planning.direct_plan import plan_if_direct
from bigkrr.planning.planner import plan_dual, plan_in_passes, plan_measured
from bigkrr.planning.primal_plan import plan_primal
from bigkrr.planning.problem import Demand, Plan
from bigkrr.planning.projection import Projection
from bigkrr.progress import format_seconds, logger
from bigkrr.routes.dual import DualRoute
from bigkrr.routes.on_centres import CentresRoute
from bigkrr.routes.on_families import FamiliesRoute
from bigkrr.routes.on_tiles import DirectRoute, TiledRoute
from bigkrr.routes.on_tree import TreeRoute, VecchiaRoute
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.primal import PrimalRoute
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session

# By the plan's operator.
DUAL_ROUTES: dict[str, type[DualRoute]] = {
    "dense": DirectRoute,
    "tiles": TiledRoute,
    "families": FamiliesRoute,
    "tree": TreeRoute,
    "vecchia": VecchiaRoute,
}


def fit_ridge(
    session: Session, dataset: Dataset, kernel: Kernel, alphas: Vector, fit_intercept: bool
) -> Model:
    data = Prepared.of(session, dataset, fit_intercept)
    with open_route(session, data, kernel, Demand(alphas)) as route:
        return route.fit(route.system(dataset.Y, alphas), dataset.Y.is_vector)


def open_route(session: Session, data: Prepared, kernel: Kernel, demand: Demand) -> Route:
    if session.settings.route == "centres":
        return CentresRoute(session, data, kernel, demand)
    if plan := plan_primal(data.problem(kernel, demand), session.resources(), session.settings):
        return PrimalRoute(session, data, kernel, plan)
    route = open_dual_route(session, data, kernel, demand)
    mention_centres(route.plan)
    return route


def mention_centres(plan: Plan) -> None:
    if plan.alternative:
        warn_caller(f"This exact fit will take about {format_seconds(plan.seconds)}. {plan.alternative}")


def open_dual_route(session: Session, data: Prepared, kernel: Kernel, demand: Demand) -> DualRoute:
    resources = session.resources()
    data.settle(kernel, resources, may_write=True)
    problem = data.stored_problem(kernel, demand)
    if (plan := plan_if_direct(problem, resources, session.settings)) is None:
        rates, spectrum = data.measure(kernel, problem.is_worth_compiling)
        # Asked again, now that the rows and the compiler are in memory.
        plan = plan_dual(problem, session.resources(), session.settings, rates, spectrum)
        logger.info("plan:\n%s", plan.describe())
    if (other := demand.beside) is not None:  # What it keeps counts against the same allowance.
        memory, disk = plan.memory_allowance + other.memory, plan.disk_allowance + other.disk // other.workers
        plan = replace(plan, memory_allowance=memory, disk_allowance=disk)
    return DUAL_ROUTES[plan.operator](session, data, kernel, plan)


def foresee(
    session: Session, dataset: Dataset, kernel: Kernel, demand: Demand, projection: Projection | None
) -> Plan:
    """The plan alone. Its time rests on measured rates even where a fit would not stop to measure them."""
    settings, resources, data = session.settings, session.resources(), Prepared.of(session, dataset, False)
    problem = data.problem(kernel, demand)
    if projection is not None:
        problem, resources = projection.problem(problem), projection.resources(resources, settings.budget)
    elif plan_in_passes(problem, resources, settings) is None:
        data.settle(kernel, resources, may_write=False)
        problem = data.stored_problem(kernel, demand)
    obvious = plan_in_passes(problem, resources, settings) or plan_if_direct(problem, resources, settings)
    rates, spectrum = data.measure(kernel, obvious.compiled if obvious else problem.is_worth_compiling)
    if projection is None:
        return plan_measured(problem, session.resources(), settings, rates, spectrum)
    plan = plan_measured(problem, resources, settings, projection.rates(rates, resources), spectrum)
    return replace(plan, is_projection=True)
