"""From prepared rows and a kernel to a plan, measuring if it matters, and from a plan to its route."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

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
from bigkrr.planning.target_batches import FEW_TARGETS, PRIMAL_TARGETS, batch_width
from bigkrr.progress import format_seconds, logger
from bigkrr.routes.conditioning import may_need_qr
from bigkrr.routes.dual import DualRoute
from bigkrr.routes.on_centres import CentresRoute
from bigkrr.routes.on_families import FamiliesRoute
from bigkrr.routes.on_tiles import DirectRoute, TiledRoute
from bigkrr.routes.on_tree import TreeRoute, VecchiaRoute
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.primal import PrimalRoute
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.runtime.calls import Resources

# By the plan's operator.
DUAL_ROUTES: dict[str, type[DualRoute]] = {
    "dense": DirectRoute,
    "tiles": TiledRoute,
    "families": FamiliesRoute,
    "tree": TreeRoute,
    "vecchia": VecchiaRoute,
}


def fit_ridge(
    session: Session,
    dataset: Dataset,
    kernel: Kernel,
    alphas: Vector,
    fit_intercept: bool,
    start: Model | None = None,
) -> Model:
    """An earlier model to `start` from changes the time, and not the answer."""
    data = Prepared.of(session, dataset, fit_intercept)
    return fit_prepared(session, data, kernel, dataset.Y, alphas, start)


def fit_prepared(
    session: Session, data: Prepared, kernel: Kernel, Y: Rows, alphas: Vector, start: Model | None = None
) -> Model:
    width = targets_at_once(session, data, kernel, len(alphas))
    with (
        open_route(session, data, kernel, Demand(alphas).at_once(width)) as route,
        _expecting(session, route.plan, len(alphas) / width),
    ):
        return route.fit_targets(Y, alphas, width, start)


def _expecting(session: Session, plan: Plan, n_batches: float) -> AbstractContextManager[None]:
    """Only the plan of an iterative dual solve rests on measurements."""
    if plan.route != "dual" or plan.solver == "direct":
        return nullcontext()
    return session.progress.expecting(plan.seconds * n_batches, "solving" if n_batches == 1 else None)


def targets_at_once(session: Session, data: Prepared, kernel: Kernel, n_targets: int) -> int:
    """Centres are chosen for all the targets together."""
    if n_targets <= FEW_TARGETS or session.settings.route == "centres":
        return n_targets
    resources = session.resources()
    problem = data.problem(kernel, Demand(np.ones(min(n_targets, PRIMAL_TARGETS))))
    is_primal = plan_primal(problem, resources, session.settings) is not None
    return batch_width(problem, n_targets, is_primal, resources.driver_memory)


def open_route(session: Session, data: Prepared, kernel: Kernel, demand: Demand) -> Route:
    if session.settings.route == "centres":
        return CentresRoute(session, data, kernel, demand)
    resources = session.resources()
    if plan := plan_primal(data.problem(kernel, demand), resources, session.settings):
        return PrimalRoute(session, data, kernel, plan)
    route = open_dual_route(session, data, kernel, demand, resources)
    mention_centres(route.plan)
    return route


def mention_centres(plan: Plan) -> None:
    if plan.alternative:
        warn_caller(f"This exact fit will take about {format_seconds(plan.seconds)}. {plan.alternative}")


def open_dual_route(
    session: Session, data: Prepared, kernel: Kernel, demand: Demand, resources: Resources | None = None
) -> DualRoute:
    resources = resources or session.resources()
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
    session: Session,
    dataset: Dataset,
    kernel: Kernel,
    demand: Demand,
    projection: Projection | None,
    fit_intercept: bool = False,
) -> Plan:
    """The plan alone. Its time rests on measured rates even where a fit would not stop to measure them."""
    settings, resources, data = session.settings, session.resources(), Prepared.of(session, dataset, False)
    count = len(demand.alphas)
    if not demand.further_vectors:
        demand = demand.at_once(targets_at_once(session, data, kernel, count))
    problem = data.problem(kernel, demand)
    if projection is not None:
        problem, resources = projection.problem(problem), projection.resources(resources, settings.budget)
    elif plan_in_passes(problem, resources, settings) is None:
        data.settle(kernel, resources, may_write=False)
        problem = data.stored_problem(kernel, demand)
    obvious = plan_in_passes(problem, resources, settings) or plan_if_direct(problem, resources, settings)
    rates, spectrum = data.measure(kernel, obvious.compiled if obvious else problem.is_worth_compiling)
    if obvious and obvious.route == "primal" and not demand.further_vectors:
        problem = replace(problem, needs_qr=may_need_qr(problem, kernel, spectrum.sample, fit_intercept))
    if projection is None:
        plan = plan_measured(problem, session.resources(), settings, rates, spectrum)
    else:
        plan = plan_measured(problem, resources, settings, projection.rates(rates, resources), spectrum)
    seconds = plan.seconds * count / len(demand.alphas)
    memory = plan.memory + 8 * (count - len(demand.alphas)) * (
        problem.width or 0 if plan.route == "primal" else problem.n_samples
    )
    return replace(plan, seconds=seconds, memory=memory, is_projection=projection is not None)
