"""One ridge fit, from a planned task to a model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_dots, column_norms
from bigkrr.errors import ConvergenceError, PrecisionWarning
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.features import feature_map
from bigkrr.model.function import SUMMARY_SIDE, Model
from bigkrr.model.report import Report
from bigkrr.routes.dual import DirectSolver, DualSolver, open_tiles
from bigkrr.routes.iterative import IterativeSolver
from bigkrr.routes.primal import Design, solve_primal
from bigkrr.routes.task import Task
from bigkrr.rows.sources import Rows
from bigkrr.solvers.least_squares import PrimalSolution
from bigkrr.solvers.system import DualSolution, RidgeSystem


def fit_ridge(task: Task, alphas: Vector, fit_intercept: bool) -> Model:
    dataset = task.dataset
    if task.plan.route == "primal":
        features = feature_map(task.kernel, dataset.X.shape[1])
        assert features is not None
        design = Design.of(dataset, features, fit_intercept)
        return primal_model(
            task, design, *solve_primal(task.session.runtime, dataset, design, alphas), alphas
        )
    system = RidgeSystem.of(dataset.read_targets(), alphas, dataset.read_weights(), fit_intercept)
    with open_solver(task) as solver:
        return dual_model(solver, solver.solve(system), alphas)


@contextmanager
def open_solver(task: Task) -> Iterator[DualSolver]:
    with open_tiles(task) as tiles:
        solver = (DirectSolver if task.plan.solver == "direct" else IterativeSolver)(task, tiles)
        try:
            yield solver
        finally:
            solver.close()


def dual_model(solver: DualSolver, solution: DualSolution, alphas: Vector) -> Model:
    """Raises or warns if the solution misses `tol`."""
    task, C = solver.task, solution.coefficients
    report = _report(
        task,
        solver.name,
        solution.residual,
        solution.floor,
        solution.stop,
        n_iter=max(solution.n_iter, 1),
        rank=solver.rank,
        tiles_computed=solver.gram.tiles_computed,
        tiles_reused=solver.gram.tiles_reused,
        resumed_from=solver.resumed_from,
        precision=solver.precision,
    )
    judge(report, task.session.settings.tol, C[:, 0] if task.dataset.Y.is_vector else C)
    squares = column_dots(C, solution.products)
    norms = np.sqrt(np.where(squares >= 0, squares, 0 if task.kernel.positive_definite else np.nan))
    X = task.dataset.X
    coef = _linear_coefficients(task.kernel_rows, C) if type(task.kernel) is Linear else None
    intercept = solution.intercept - (0 if coef is None or task.origin is None else task.origin @ coef)
    weights = task.dataset.read_weights()
    return Model(
        task.kernel,
        X.shape[1],
        intercept,
        norms,
        alphas,
        report,
        coef,
        C,
        X,
        None if weights is None else weights.copy(),
        solver.history,
    )


def primal_model(task: Task, design: Design, solution: PrimalSolution, solver: str, alphas: Vector) -> Model:
    """Raises or warns if the solution misses `tol`."""
    tol, X = task.session.settings.tol, task.dataset.X
    stop = "singular" if solution.is_singular else "tolerance"
    if stop == "tolerance" and (solution.residual > tol).any():
        stop = "precision" if (solution.residual <= np.maximum(solution.floor, tol)).all() else "stagnation"
    coef, intercept = design.split(solution)
    report = _report(task, solver, solution.residual, solution.floor, stop, n_iter=1)
    judge(report, tol, coef)
    history = [(1, report.residual)]
    model = Model(
        task.kernel, X.shape[1], intercept, column_norms(coef), alphas, report, coef, rows=X, history=history
    )
    is_small = len(coef) + len(alphas) <= SUMMARY_SIDE
    return replace(model, summary=solution.summary, shift=design.shift) if is_small else model


def judge(report: Report, tol: float, iterate: Matrix) -> None:
    """Only float64's own limits excuse a missed `tol`, and then with a warning."""
    reached = f"The residual is {report.residual:.1e}, and tol is {tol:g}"
    if report.stop == "singular":
        message = (
            "The system is singular, so the solution of least norm is returned. A larger alpha avoids this."
        )
        warnings.warn(message, PrecisionWarning, stacklevel=5)
    elif report.stop == "precision":
        message = (
            f"{reached}, but float64 cannot vouch for less than {report.residual_floor:.1e} here. "
            "Raise alpha or tol, or standardise the columns."
        )
        warnings.warn(message, PrecisionWarning, stacklevel=5)
    elif report.stop == "max_iter":
        advice = "Raise max_iter, rank, alpha or tol; with a workdir, running again goes on from here"
        raise ConvergenceError(
            f"{reached}, after {report.n_iter} iterations. {advice}.", iterate, report.residual
        )
    elif report.stop != "tolerance":
        advice = 'Raise rank, alpha or tol, check that the kernel is symmetric, or use solver="direct"'
        raise ConvergenceError(f"{reached}, and it has stopped falling. {advice}.", iterate, report.residual)


def _report(task: Task, solver: str, residual: Vector, floor: Vector, stop: str, **details: Any) -> Report:
    plan, worst = task.plan, float(residual.max())
    return Report(
        route=plan.route,
        solver=solver,
        gram=plan.gram,
        n_samples=plan.n_samples,
        n_features=plan.n_features,
        residual=worst,
        residual_floor=float(floor.max()),
        converged=bool(worst <= task.session.settings.tol) and stop != "precision",
        stop=stop,
        seconds=task.session.seconds,
        **details,
    )


def _linear_coefficients(X: Rows, C: Matrix) -> Matrix:
    """β = Xᵀc"""
    coef = np.zeros((X.shape[1], C.shape[1]))
    for span in X.spans():
        coef += X.read(span).T @ C[span]
    return coef
