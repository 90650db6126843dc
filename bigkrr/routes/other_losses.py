"""A fit of any convex loss: Newton's method, on the tiles and the factor of a ridge fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.arrays import EPSILON, Matrix
from bigkrr.data.dataset import Dataset
from bigkrr.errors import ConvergenceError, InputError
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Model
from bigkrr.routes.dual import DirectSolver, DualSolver, blas_for_many_solves
from bigkrr.routes.iterative import IterativeSolver
from bigkrr.routes.route import dual_model, open_solver
from bigkrr.routes.session import Session
from bigkrr.routes.task import Task, plan_task
from bigkrr.solvers.cg import ConjugateGradient
from bigkrr.solvers.hessians import Hessian, SoftmaxHessian
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.losses import Loss, require_consistent
from bigkrr.solvers.newton import Newton, Objective, Point
from bigkrr.solvers.refinement import MAX_ITER, Iterate, refine
from bigkrr.solvers.softmax import DenseFactor, SoftmaxOperator, most_rank
from bigkrr.solvers.system import DualSolution, RidgeSystem
from bigkrr.storage.fingerprints import fingerprint
from bigkrr.storage.lease import lease
from bigkrr.storage.records import read_record, write_record

MAX_STEPS = 300
ROUNDING = 1e-6  # Of K's norm: a precomputed kernel may have been rounded to float32.
CHECKPOINT = "checkpoint"
NOT_DEFINITE = (
    "The kernel is not positive definite, so with this loss the objective has no minimum. "
    "Choose another kernel, or the squared loss."
)


def session_for_steps(session: Session, kernel: Kernel) -> Session:
    """Each step is a solve on the dual route. `max_iter` counts the steps, and so does not limit one."""
    if not kernel.positive_definite:
        raise InputError(NOT_DEFINITE)
    if session.settings.route == "primal":
        raise InputError('Only the squared loss has a primal route. Leave route at "auto".')
    return replace(session, settings=replace(session.settings, route="dual", max_iter=None))


def _plan(session: Session, dataset: Dataset, kernel: Kernel, alpha: float) -> Task:
    n_outputs = dataset.Y.shape[1]
    task = plan_task(session_for_steps(session, kernel), dataset, kernel, np.full(n_outputs, alpha))
    if n_outputs == 1:
        return task
    plan, rank = task.plan, most_rank(len(dataset.X), n_outputs, session.resources().driver_memory)
    return replace(task, plan=replace(plan, rank=min(plan.rank, rank), max_rank=min(plan.max_rank, rank)))


def fit_newton(
    session: Session, dataset: Dataset, kernel: Kernel, loss: Loss, alpha: float, fit_intercept: bool
) -> Model:
    """Raises or warns if the gradient's relative norm misses `tol`."""
    settings, weights = session.settings, dataset.read_weights()
    weights = np.ones(len(dataset.X)) if weights is None else weights
    objective = Objective(loss, dataset.read_targets(), weights[:, None], alpha, fit_intercept)
    task = _plan(session, dataset, kernel, alpha)
    history = []
    # A step that overshoots may overflow the loss; the line search then takes a shorter one.
    with (
        open_solver(task) as solver,
        blas_for_many_solves(task),
        np.errstate(over="ignore", invalid="ignore"),
    ):
        require_consistent(loss, objective.Y, objective.start.values)
        newton = Newton(objective, _Steps(solver, objective))
        with _checkpoints(solver, objective, newton) as save:

            def observe() -> None:
                history.append((newton.n_iter, newton.residual))
                save()
                session.progress.report("Newton's method", None, *history[-1])

            stop = newton.minimise(settings.tol, newton.n_iter + (settings.max_iter or MAX_STEPS), observe)
        point, residual = newton.point, newton.residual
        require_consistent(loss, objective.Y, point.values)
        if stop not in ("tolerance", "precision"):
            advice = (
                "Raise max_iter, alpha or tol; with a workdir, running again goes on from here"
                if stop == "max_iter"
                else "It has stopped falling: raise alpha or tol, and check that the loss is smooth and convex"
            )
            raise ConvergenceError(
                f"The gradient's norm is {residual:.1e} after {newton.n_iter} Newton steps, and tol is "
                f"{settings.tol:g}. {advice}.",
                point.coefficients[:, 0] if dataset.Y.is_vector else point.coefficients,
                residual,
            )
        solution = DualSolution(
            point.coefficients,
            point.intercept,
            point.products,
            np.array([residual]),
            np.array([newton.floor]),
            newton.n_iter,
            stop,
        )
        model = dual_model(solver, solution, np.full(dataset.Y.shape[1], alpha))
    report = replace(model.report, solver="newton", gradient_norm=residual, objective=objective.value(point))
    return replace(model, report=report, history=[*history[:-1], (newton.n_iter, residual)])


class _Steps:
    def __init__(self, solver: DualSolver, objective: Objective) -> None:
        self._solver, self._objective = solver, objective
        self.multiply = solver.multiply

    def solve(self, hessian: Hessian, B: Matrix, accuracy: float) -> tuple[Matrix, Matrix]:
        if isinstance(hessian, SoftmaxHessian):
            return self._solve_coupled(hessian, B, accuracy)
        solver, objective = self._solver, self._objective
        if isinstance(solver, IterativeSolver):
            _ = self._factor
        Y = np.divide(B, hessian.roots, out=np.zeros(B.shape), where=hessian.roots > 0)
        system = RidgeSystem.of(
            Y, np.array([objective.alpha]), hessian.roots[:, 0] ** 2, objective.fit_intercept
        )
        solution = solver.solve(system, tol=_relative(accuracy, system.right_side), checkpoint=False)
        if solver.name != solver.task.plan.solver:  # MINRES had to take over.
            raise InputError(NOT_DEFINITE)
        return self._definite(solution.coefficients, solution.products)

    def _solve_coupled(self, hessian: SoftmaxHessian, B: Matrix, accuracy: float) -> tuple[Matrix, Matrix]:
        solver, objective = self._solver, self._objective

        def multiply(V: Matrix, is_rough: bool) -> Matrix:
            return solver.gram.multiply(V, rough=True) if is_rough else solver.multiply(V)

        def observe(iterate: Iterate) -> None:
            solver.task.session.progress.report("solving", None, iterate.n_iter, iterate.residual)

        is_rough = solver.precision == "mixed"
        operator = SoftmaxOperator(
            multiply, self._factor, hessian, objective.alpha, objective.fit_intercept, is_rough
        )
        B = operator.project(B).reshape(-1, 1)
        iterate, method = Iterate(np.zeros(B.shape)), ConjugateGradient(operator, B.shape)
        try:
            refine(operator, method, B, iterate, _relative(accuracy, B), MAX_ITER, observe)
        except NegativeCurvature:
            raise InputError(NOT_DEFINITE) from None
        solver.precision = "mixed" if operator.is_rough else "float64"
        return self._definite(operator.lift(iterate.X), operator.products)

    def _definite(self, C: Matrix, products: Matrix) -> tuple[Matrix, Matrix]:
        """A user's kernel may not be what it claims. A negative cᵀK c within rounding proves nothing."""
        if (square := np.vdot(C, products)) < 0:
            probe = np.random.default_rng(0).standard_normal((len(C), 1))
            if square < -ROUNDING * np.linalg.norm(self.multiply(probe)) * np.vdot(C, C):  # About ‖K‖ ‖c‖².
                raise InputError(NOT_DEFINITE)
        return C, products

    @cached_property
    def _factor(self) -> Any:
        """Grown for all the rows, since those that the first step finds flat may not stay so."""
        solver, objective = self._solver, self._objective
        if isinstance(solver, DirectSolver):
            return DenseFactor(solver.matrix(), objective.Y.shape[1])
        assert isinstance(solver, IterativeSolver)
        curvature = objective.hessian(objective.start, 0).curvature.max()
        return solver.factor(objective.weights[:, 0] * curvature, objective.alpha)


def _relative(accuracy: float, B: Matrix) -> float:
    return float(np.clip(accuracy / (np.linalg.norm(B) or 1), 100 * EPSILON, 0.5))


@contextmanager
def _checkpoints(solver: DualSolver, objective: Objective, newton: Newton) -> Iterator[Callable[[], None]]:
    """Put `newton` where an earlier run left off, and yield the function that saves it."""
    task, loss = solver.task, objective.loss
    if task.key is None or task.session.workdir is None or loss.key is None:
        yield lambda: None
        return
    key = fingerprint(objective.Y, objective.weights, objective.alpha, objective.fit_intercept, loss.key)
    folder = task.session.workdir / task.key / f"newton-{key}"
    with lease(folder, task.session.progress):
        if record := read_record(folder, CHECKPOINT):
            newton.point = Point(record["C"], solver.multiply(record["C"]), record["intercept"])
            newton.n_iter = solver.resumed_from = int(record["n_iter"])
            newton.damping = float(record["damping"])
        yield lambda: write_record(
            folder,
            CHECKPOINT,
            C=newton.point.coefficients,
            intercept=newton.point.intercept,
            n_iter=newton.n_iter,
            damping=newton.damping,
        )
