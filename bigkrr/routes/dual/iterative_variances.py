"""Posterior variances given all the rows, by an iterative solve with one column for each new row."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_dots, ratio, spans
from bigkrr.errors import InputError, PrecisionWarning, warn_caller
from bigkrr.kernels.engine import engine_for, finite
from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.plan import refusal
from bigkrr.planning.problem import Request
from bigkrr.routes.dual.fit import DualRoute
from bigkrr.routes.dual.preconditioners import LowRankSource
from bigkrr.routes.planner import open_route
from bigkrr.routes.posterior import ACCURACY, IMPRECISE, NOT_DEFINITE, RESOLUTION
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.solvers import lanczos
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.solution import DualSolution, require_convergence
from bigkrr.solvers.system import RidgeSystem

FIRST_TOL = 1e-3
LOOSEST_TOL = 1e-6  # A tree's accuracy follows it, and a variance is a small difference of its products.
MOST_COLUMNS = 2048
TILE_ROWS = 2048
OUTGROWN = 16  # A route that was planned for so many times fewer columns is planned again.


class IterativeProcess:
    """The Gaussian process given all the rows. It keeps its route, and so the preconditioner, between calls."""

    def __init__(self, kernel: Kernel, X: Rows, weights: Vector, fit_intercept: bool) -> None:
        self._kernel, self._X, self._weights, self._fit_intercept = kernel, X, weights, fit_intercept
        # With an intercept, the weights of a prediction sum to one: start from the weighted mean.
        self._shares = weights / weights.sum() * fit_intercept
        self._kept: tuple[Session, DualRoute, int] | None = None
        self._means: Matrix | None = None

    def variances(self, session: Session, Z: Rows, alphas: Vector) -> Matrix:
        variances, width = np.empty((len(Z), len(alphas))), min(self._width(session, len(Z)), Z.block_rows())
        route = self._route(session, np.full(width, alphas[0]))
        for span in spans(len(Z), width):
            with route.progress.within("standard deviations", span.start / len(Z)):
                block = Z.read(span)
                cross, offsets = self._centred(route, block)
                own = self._kernel.diagonal(block.astype(np.float64))
                for index, alpha in enumerate(alphas):
                    prior = own - 2 * offsets + self._of_mean(alpha)
                    variances[span, index] = _remaining(route, self._system(cross, alpha), prior, np.abs(own))
        return variances

    def covariance(self, session: Session, Z: Block, alpha: float) -> Matrix:
        """The covariance of Z. BᵀU + UᵀR stands for BᵀA⁻¹B, to the square of the residuals R."""
        n, m = len(self._X), Z.shape[0]
        if 32 * n * m > (memory := session.resources().driver_memory):
            raise refusal(f"The covariance of {m:,} rows", 32 * n * m, memory, ", or ask for fewer rows")
        route = self._route(session, np.full(width := self._width(session, m), alpha))
        (cross, offsets), U, R = self._centred(route, Z), np.empty((n, m)), np.empty((n, m))
        for span in spans(m, width):
            with route.progress.within("covariances", span.start / m):
                system = self._system(cross[:, span], alpha)
                solution, U[:, span], R[:, span] = _solved(route, system, route.tol)
                require_convergence(
                    solution, route.tol, "For the covariances, the residual", "Raise rank or alpha"
                )
                cross[:, span] = system.right_side
        prior = engine_for(self._kernel).tile(Z, Z) - np.add.outer(offsets, offsets) + self._of_mean(alpha)
        return prior - cross.T @ U - U.T @ R

    def log_determinant(self, session: Session, alpha: float) -> tuple[float, float]:
        changes: dict[str, Any] = {"solver": "cg", "preconditioner": "low_rank", "precision": "float64"}
        session = replace(session, settings=replace(session.settings, **changes))
        system, used = self._system(np.zeros((len(self._X), 1)), alpha), self._weights[self._weights > 0]
        with (
            self._opened(session, np.full(lanczos.PROBES, alpha), lanczos.SQUARED_TOL**0.5) as route,
            _definite(),
        ):
            assert isinstance(route.preconditioners, LowRankSource)
            observe = partial(session.progress.report, "estimating the determinant")
            factor = route.preconditioners.low_rank.factor(self._weights, alpha, is_precise=True)
            with single_threaded_blas():
                value, error = lanczos.log_determinant(system, route.matrix, factor, session.seed, observe)
        # A row without weight, and the intercept's direction, each have the eigenvalue α.
        value -= (len(self._X) - len(used) + self._fit_intercept) * math.log(alpha) + np.log(used).sum()
        return value + self._fit_intercept * math.log(used.sum()), error

    def _width(self, session: Session, count: int) -> int:
        return int(
            np.clip(min(session.resources().driver_memory // (400 * len(self._X)), count), 1, MOST_COLUMNS)
        )

    def _system(self, Y: Matrix, alpha: float) -> RidgeSystem:
        return RidgeSystem.of(Y, np.full(Y.shape[1], alpha), self._weights, self._fit_intercept)

    def _centred(self, route: DualRoute, Z: Block) -> tuple[Matrix, Vector]:
        """The covariances of the training rows with each new row less their mean; and the mean's with each new row."""
        if self._means is None:
            shares = self._shares[:, None]
            self._means = route.matrix.matmul(shares) if self._fit_intercept else np.zeros(shares.shape)
        X, engine = route.data.X, route.plan.engine(self._kernel)
        cross = np.empty((len(X), Z.shape[0]))
        for span in spans(len(X), min(TILE_ROWS, X.block_rows())):
            cross[span] = engine.tile(X.read(span), Z)
        offsets = self._shares @ finite(cross)
        cross -= self._means
        return cross, offsets

    def _of_mean(self, alpha: float) -> float:
        """The variance of the targets' weighted mean."""
        assert self._means is not None
        return float(self._shares @ self._means[:, 0] + self._fit_intercept * alpha / self._weights.sum())

    def _route(self, session: Session, alphas: Vector) -> DualRoute:
        session = replace(
            session, settings=replace(session.settings, tol=min(session.settings.tol, LOOSEST_TOL))
        )
        if not (self._kept and self._kept[0].take_over(session) and len(alphas) <= OUTGROWN * self._kept[2]):
            self._kept, own = None, session.lasting()
            self._kept = own, self._opened(own, alphas, FIRST_TOL / 10), len(alphas)
        return self._kept[1]

    def _opened(self, session: Session, alphas: Vector, tol: float) -> DualRoute:
        data = Prepared(session, self._X, as_rows(self._weights, "sample_weight"), False)
        return open_route(session, data, self._kernel, Request(alphas, route="dual", tol=tol), is_quiet=True)


@contextmanager
def _definite() -> Iterator[None]:
    try:
        yield
    except NegativeCurvature:
        raise InputError(NOT_DEFINITE) from None


def _solved(
    route: DualRoute, system: RidgeSystem, tol: float, start: Matrix | None = None
) -> tuple[DualSolution, Matrix, Matrix]:
    """Solve a system, and return the solution with its unknowns and their residuals."""
    with _definite():
        solution = route.solve(system, start, replace(route.goal, tol=tol, is_definite=True), is_kept=False)
    U = system.unknowns(solution.coefficients)
    return solution, U, system.right_side - system.lower(solution.products) - system.alphas * U


def _remaining(route: DualRoute, whole: RidgeSystem, prior: Vector, scale: Vector) -> Vector:
    """The variances prior − bᵀA⁻¹b. An iterate with residual r overstates one by rᵀA⁻¹r, at most ‖r‖² / α."""
    variances, columns = np.empty(len(prior)), np.arange(len(prior))
    start, tol = None, FIRST_TOL
    while True:
        system = whole.select(columns)
        solution, U, R = _solved(route, system, tol, start)
        variances[columns] = upper = prior[columns] - column_dots(U, system.right_side + R)
        if (upper < -1e-6 * scale[columns]).any():
            raise InputError(NOT_DEFINITE)
        gap = column_dots(R, R) / system.alphas
        allowed = np.maximum(ACCURACY * (upper - gap), RESOLUTION * scale[columns])
        is_open = gap > allowed
        if not is_open.any():
            return variances
        if solution.stop in ("precision", "singular"):
            warn_caller(IMPRECISE, PrecisionWarning)
            return variances
        require_convergence(solution, tol, "For the standard deviations, the residual", "Raise rank or alpha")
        wanted = solution.residual * np.sqrt(ratio(ACCURACY * np.maximum(upper, allowed), 4 * gap))
        tol = float(np.clip(wanted[is_open].min(), tol / 1000, tol / 3))
        columns, start = columns[is_open], solution.coefficients[:, is_open]
