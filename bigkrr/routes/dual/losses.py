"""Any convex loss on the dual route: Newton's method, each of whose steps is a ridge solve."""

import numpy as np

from bigkrr.arrays import EPSILON, Matrix, Vector, column_norms, ratio
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Fit
from bigkrr.planning.problem import ANY_RANK, Request
from bigkrr.routes.dual.fit import DualRoute
from bigkrr.routes.fitting import NO_MINIMUM
from bigkrr.routes.planner import open_route
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import State, checkpoints
from bigkrr.routes.session import Session
from bigkrr.solvers.iterative import Goal, tighten_if_needed
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.losses import Loss, require_consistent, require_in_range
from bigkrr.solvers.newton import Hessian, Newton, Objective, Point, SoftmaxHessian, SoftmaxSystem, most_rank
from bigkrr.solvers.solution import FLOOR_FACTOR, DualSolution, rkhs_norms
from bigkrr.solvers.system import RidgeSystem, System

NEWTON_VECTORS = 12
MAX_STEPS = 300
ROUNDING = 1e-6  # Of K's norm: a precomputed kernel may have been rounded to float32.


def request_of_steps(session: Session, shape: tuple[int, ...], alpha: float) -> Request:
    """What each Newton step will solve, for targets of this shape."""
    n, n_outputs = shape
    rank = ANY_RANK if n_outputs == 1 else most_rank(n, n_outputs, session.resources().driver_memory)
    return Request(np.full(n_outputs, alpha), most_rank=rank, further_vectors=NEWTON_VECTORS)


def fit_dual_loss(
    session: Session, dataset: Dataset, kernel: Kernel, loss: Loss, request: Request, fit_intercept: bool
) -> tuple[Fit, float]:
    """The fit of any convex loss, and the value of its objective."""
    data, alpha = Prepared.of(session, dataset, False), float(request.alphas[0])
    weights = np.ones(len(dataset.X)) if data.weights is None else data.weights
    objective = Objective(loss, dataset.read_targets(), weights[:, None], alpha, fit_intercept)
    require_in_range(objective.Y)
    # A step that overshoots may overflow the loss; the line search then takes a shorter one.
    with (
        open_route(session, data, kernel, request) as route,
        route.blas_for_many_solves(),
        np.errstate(over="ignore", invalid="ignore"),
    ):
        require_consistent(loss, objective.Y, objective.start.values)
        # For all the rows, since those that the first step finds flat may not stay so.
        route.pivot_by(weights * objective.hessian(objective.start, 0).curvature.max())
        point, solution = _minimise(route, objective)
        require_consistent(loss, objective.Y, point.values)
        fit = route.checked_newton_fit(solution, dataset.Y.is_vector)
    return fit, objective.value(point)


def _minimise(route: DualRoute, objective: Objective) -> tuple[Point, DualSolution]:
    newton, history = Newton(objective, _Steps(route, objective)), []

    def state() -> State:
        point = newton.point
        return {
            "C": point.coefficients,
            "intercept": point.intercept,
            "n_iter": newton.n_iter,
            "damping": newton.damping,
        }

    def restore(saved: State) -> None:
        newton.point = Point(saved["C"], route.matrix.matmul(saved["C"]), saved["intercept"])
        newton.n_iter, newton.damping = int(saved["n_iter"]), float(saved["damping"])

    def observe() -> None:
        history.append((newton.n_iter, newton.residual))
        save()
        route.progress.report("Newton's method", None, *history[-1])

    key = objective.loss.key
    content = objective.Y, objective.weights, objective.alpha, objective.fit_intercept, key
    with checkpoints(
        None if key is None else route.folder("newton", *content), route.progress, state, restore
    ) as save:
        first = newton.n_iter
        operator, last, error_estimate = route.matrix, first + (route.goal.max_iter or MAX_STEPS), 0.0
        while True:
            stop = newton.minimise(route.tol * (1 - operator.error_share), last, observe)
            if (
                stop == "max_iter"
                or (errors := operator.error_estimate(newton.point.coefficients, newton.point.products))
                is None
            ):
                break
            error_estimate = newton.effect_of(errors)
            if not tighten_if_needed(
                operator, error_estimate / max(operator.error_share * route.tol, newton.floor)
            ):
                break
    point, alphas = newton.point, np.full(objective.Y.shape[1], objective.alpha)
    outcome = (
        np.array([newton.residual + error_estimate]),
        np.array([newton.floor]),
        stop,
        newton.n_iter,
        tuple(history[:-1]),
        first,
    )
    C, products = point.coefficients, point.products
    solution = DualSolution(
        C, point.intercept, alphas, *outcome, products=products, norms=rkhs_norms(C, products)
    )

    def effect_of(errors: Matrix) -> Vector:
        return np.array([newton.effect_of(errors)])

    sizes = operator.sizes[:, None]
    floor = effect_of(FLOOR_FACTOR * sizes * column_norms(sizes * point.coefficients))
    return point, route.with_rounding_error(solution, floor, effect_of)


class _Steps:
    """Solves Newton's steps on a dual route."""

    def __init__(self, route: DualRoute, objective: Objective) -> None:
        self._route, self._alpha, self._fit_intercept = route, objective.alpha, objective.fit_intercept

    def multiply(self, V: Matrix) -> Matrix:
        return self._route.matrix.matmul(V)

    def solve(self, hessian: Hessian, B: Matrix, accuracy: float) -> tuple[Matrix, Matrix]:
        def goal(system: System) -> Goal:
            relative = accuracy / (column_norms(system.right_side)[0] or 1)
            return Goal(float(np.clip(relative, 100 * EPSILON, 0.5)), is_definite=True)

        try:
            if isinstance(hessian, SoftmaxHessian):
                coupled = SoftmaxSystem(hessian, B, self._alpha, self._fit_intercept)
                solution = self._route.iterate(coupled, goal(coupled), self._alpha)
            else:
                weights, alphas = hessian.roots[:, 0] ** 2, np.array([self._alpha])
                system = RidgeSystem.of(ratio(B, hessian.roots), alphas, weights, self._fit_intercept)
                solution = self._route.solve(system, goal=goal(system), is_kept=False)
        except NegativeCurvature:
            raise InputError(NO_MINIMUM) from None
        # A user's kernel may not be what it claims. A negative cᵀK c within rounding proves nothing.
        C = solution.coefficients
        if (square := np.vdot(C, solution.products)) < 0:
            probe = np.random.default_rng(0).standard_normal((len(C), 1))
            if square < -ROUNDING * np.linalg.norm(self.multiply(probe)) * np.vdot(C, C):  # About ‖K‖ ‖c‖².
                raise InputError(NO_MINIMUM)
        return C, solution.products
