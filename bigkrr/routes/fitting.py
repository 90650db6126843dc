"""What the layers above ask of any route: a ridge fit, a fit of another loss, and cross-validation."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Fit
from bigkrr.planning.problem import Request
from bigkrr.routes import LOSS_ROUTE, route_named
from bigkrr.routes.folds import Fold, Scoring
from bigkrr.routes.planner import open_route, targets_at_once
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route
from bigkrr.routes.session import Session
from bigkrr.routes.validation import Batches, CalibrationSet, FoldPredictions, Validation
from bigkrr.rows.sources import Rows
from bigkrr.solvers.losses import Loss

NO_MINIMUM = (
    "The kernel is not positive definite, so with this loss the objective has no minimum. "
    "Choose another kernel, or the squared loss."
)


def fit_ridge(
    session: Session,
    dataset: Dataset,
    kernel: Kernel,
    alphas: Vector,
    fit_intercept: bool,
    start: Fit | None = None,
) -> Fit:
    """Fit the squared loss. An earlier fit to `start` from changes the time, and not the answer."""
    data = Prepared.of(session, dataset, fit_intercept)
    return fit_prepared(session, data, kernel, dataset.Y, alphas, start)


def fit_prepared(
    session: Session, data: Prepared, kernel: Kernel, Y: Rows, alphas: Vector, start: Fit | None = None
) -> Fit:
    """`fit_ridge`, on rows that are prepared already."""
    width = targets_at_once(session, data, kernel, len(alphas))
    n_batches = len(alphas) / width
    with open_route(session, data, kernel, Request(alphas).at_once(width)) as route, ExitStack() as stack:
        if route.has_timed_plan:
            phase = "solving" if n_batches == 1 else None
            stack.enter_context(session.progress.expecting(route.plan.seconds * n_batches, phase))
        return route.fit_targets(Y, alphas, width, start)


def fit_newton(
    session: Session, dataset: Dataset, kernel: Kernel, loss: Loss, alpha: float, fit_intercept: bool
) -> Fit:
    """Fit any convex loss. Raises or warns if the gradient's relative norm misses `tol`; `max_iter` counts steps."""
    request = newton_request(session, dataset, kernel, alpha)
    definition = route_named(_loss_route(session.settings.route))
    fit, objective = definition.fit_loss(session, dataset, kernel, loss, request, fit_intercept)
    report = replace(fit.report, solver="newton", gradient_norm=fit.report.residual, objective=objective)
    return replace(fit, report=report)


def fit_streamed_loss(
    session: Session, dataset: Dataset, kernel: Kernel, loss: Loss, request: Request, fit_intercept: bool
) -> tuple[Fit, float]:
    """`RouteDefinition.fit_loss`, for a definition that opens a `StreamingRoute` on this request."""
    with open_route(session, Prepared.of(session, dataset, fit_intercept), kernel, request) as route:
        return route.fit_loss(dataset.Y, request.alphas, loss)


def newton_request(session: Session, dataset: Dataset, kernel: Kernel, alpha: float) -> Request:
    """What `fit_newton` will ask the planner for."""
    if not kernel.positive_definite:
        raise InputError(NO_MINIMUM)
    name = _loss_route(session.settings.route)
    return route_named(name).loss_request(session, dataset.Y.shape, alpha)._replace(route=name)


def streams_losses(route: str) -> bool:
    """Whether `fit_newton`, with this setting of `route`, runs in passes and keeps no vector for each row."""
    return route_named(_loss_route(route)).streams_losses


def validation_of(
    route: Route,
    Y: Rows,
    folds: Sequence[Fold],
    scoring: Scoring,
    batches: Batches,
    calibration_set: CalibrationSet,
    fold_predictions: FoldPredictions,
) -> Validation:
    """Cross-validation on an open route. It adds its predictions of the calibration set to `fold_predictions`."""
    validation = route_named(route.plan.route).validation
    return validation(route, Y, folds, scoring, batches, calibration_set, fold_predictions)


def _loss_route(route: str) -> str:
    return LOSS_ROUTE if route == "auto" else route
