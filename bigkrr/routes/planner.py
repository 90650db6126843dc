"""Choosing a route, planning it and opening it. It measures only where that can change the plan."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.errors import BudgetError, InputError, warn_caller
from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.plan import BATCH_TARGETS, FEW_TARGETS, Plan
from bigkrr.planning.problem import Problem, Rates, Request, Spectrum
from bigkrr.progress import format_seconds, logger
from bigkrr.routes import ROUTES, route_named
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import RouteDefinition
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Projection, Settings
from bigkrr.runtime.rounds import Resources

LONG_SECONDS = 3600  # A longer exact fit says what an approximation would take.
FIT_ROUNDS = 25  # In a small fit on a cluster.


def choose_route(
    problem: Problem, resources: Resources, settings: Settings, name: str | None = None
) -> RouteDefinition:
    """The route of this name, or else the settings', or else the first that suits the problem."""
    if (name := name or settings.route) != "auto":
        return route_named(name)
    return next(one for one in map(route_named, ROUTES) if one.suits(problem, resources, settings))


def _session_for(session: Session, problem: Problem, request: Request) -> Session:
    """The session; or one on the driver's threads, if it has the rows and would finish before they were sent."""
    if not (problem.rows_in_memory and problem.is_builtin):
        return session
    flops, n = problem.dual_flops, problem.n_samples
    if problem.width and request.route is None and session.settings.route in ("auto", "primal"):
        flops = min(flops, 2 * n * problem.width * (problem.width + problem.n_columns))
    runtime = session.runtime.for_work(flops, n * problem.row_bytes, FIT_ROUNDS)
    return session if runtime is session.runtime else replace(session, runtime=runtime)


def open_route(
    session: Session, data: Prepared, kernel: Kernel, request: Request, is_quiet: bool = False
) -> Any:
    """Plan a `Route` and open it. Unless it `is_quiet`, it warns if a fit could be made much quicker."""
    problem = data.problem(kernel, request)
    session = _session_for(session, problem, request)
    settings, resources = session.settings, session.resources()
    definition = choose_route(problem, resources, settings, request.route)
    problem = definition.prepare_problem(session, data, kernel, request, may_write=True)
    if (plan := definition.plan_unmeasured(problem, resources, settings)) is None:
        rates, spectrum = data.measure(session.runtime, kernel, problem.is_worth_compiling)
        # The resources are asked for again, now that the rows and the compiler are in memory.
        plan = plan_measured(problem, session.resources(), settings, rates, spectrum, definition)
        logger.info("plan:\n%s", plan.describe())
    if plan.alternative and not is_quiet:
        warn_caller(f"This exact fit will take about {format_seconds(plan.seconds)}. {plan.alternative}")
    return definition.open(session, data, kernel, request, plan)


def plan_fit(
    session: Session,
    dataset: Dataset,
    kernel: Kernel,
    request: Request,
    projection: Projection | None,
    fit_intercept: bool = False,
) -> Plan:
    """The plan of a fit, without the fit. Its time rests on measured rates even where a fit would not measure."""
    data, n_targets = Prepared.of(session, dataset, False), len(request.alphas)
    if projection is None:
        session = _session_for(session, data.problem(kernel, request), request)
    settings, resources = session.settings, session.resources()
    if not request.further_vectors:
        request = request.at_once(targets_at_once(session, data, kernel, n_targets))
    problem = data.problem(kernel, request)
    if projection is not None:
        problem, resources = projection.problem(problem), projection.resources(resources, settings.budget)
    definition = choose_route(problem, resources, settings, request.route)
    if projection is None:
        problem = definition.prepare_problem(session, data, kernel, request, may_write=False)
    unmeasured = definition.plan_unmeasured(problem, resources, settings)
    rates, spectrum = data.measure(
        session.runtime, kernel, unmeasured.compiled if unmeasured else problem.is_worth_compiling
    )
    problem = definition.refine_problem(problem, kernel, spectrum.sample, fit_intercept)
    if projection is None:
        resources = session.resources()
    else:
        rates = projection.rates(rates, resources)
    plan = plan_measured(problem, resources, settings, rates, spectrum, definition)
    seconds = plan.seconds * n_targets / len(request.alphas)
    memory = plan.memory + 8 * (n_targets - len(request.alphas)) * definition.n_coefficients(problem)
    return replace(plan, seconds=seconds, memory=memory, is_projection=projection is not None)


def plan_measured(
    problem: Problem,
    resources: Resources,
    settings: Settings,
    rates: Rates,
    spectrum: Spectrum,
    definition: RouteDefinition | None = None,
) -> Plan:
    """The quickest plan that fits. If it is measured to be long, or none fits, other routes make offers."""
    definition = definition or choose_route(problem, resources, settings)
    arguments = problem, resources, settings, rates, spectrum
    if not definition.takes_offers:
        return definition.plan(*arguments)
    try:
        plan = definition.plan(*arguments)
    except BudgetError as error:
        if found := offers(*arguments):
            raise BudgetError(" ".join([str(error), *found])) from None
        raise
    if plan.seconds <= LONG_SECONDS:
        return plan
    return replace(plan, alternative=" ".join([plan.alternative, *offers(*arguments)]).strip())


def offers(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> list[str]:
    """A sentence from each approximate route that could serve the problem, except the one that was asked for."""
    sentences = []
    for name in (name for name in ROUTES if name != settings.route):
        with suppress(InputError):
            sentences.append(route_named(name).offer(problem, resources, settings, rates, spectrum))
    return list(filter(None, sentences))


def targets_at_once(session: Session, data: Prepared, kernel: Kernel, n_targets: int) -> int:
    """How many of the targets are solved together."""
    if n_targets <= FEW_TARGETS:
        return n_targets
    resources = session.resources()
    problem = data.problem(kernel, Request(np.ones(min(n_targets, BATCH_TARGETS))))
    definition = choose_route(problem, resources, session.settings)
    return definition.targets_at_once(problem, n_targets, resources.driver_memory)
