"""Standard deviations on the dual route: one column of a solve for each new row and alpha."""

from dataclasses import replace

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_dots, column_norms, ratio, spans
from bigkrr.errors import InputError, PrecisionWarning, warn_caller
from bigkrr.kernels.foreign import Precomputed
from bigkrr.model.function import DualRecord, Model
from bigkrr.planning.problem import Demand
from bigkrr.routes.choice import open_dual_route
from bigkrr.routes.dual import DualRoute
from bigkrr.routes.posterior import NOT_DEFINITE, Posterior
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import Rows
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.solution import verdict
from bigkrr.solvers.system import RidgeSystem

ACCURACY = 2e-3  # Of the variance, and so 0.1% of the standard deviation.
RESOLUTION = 1e-12  # Of the prior variance: about what its subtraction leaves in float64.
FIRST_TOL = 1e-3
MOST_COLUMNS = 2048
OUTGROWN = 16  # A route that was planned for so many times fewer columns is planned again.
IMPRECISE = "float64 cannot give every standard deviation to 0.1% here. A larger alpha avoids this."


class DualPosterior(Posterior):
    """It keeps its route, and so the factor, from one call to the next."""

    def __init__(self, model: Model, fit_intercept: bool) -> None:
        super().__init__(model, fit_intercept)
        assert isinstance(model.record, DualRecord)
        self._record = record = model.record
        self._weights = np.ones(len(record.dual_coef)) if record.weights is None else record.weights
        self._kept: tuple[Session, DualRoute, int, Matrix] | None = None

    def _misfits(self) -> Vector:
        errors = column_norms(ratio(self._record.dual_coef, np.sqrt(self._weights)[:, None]))
        return np.hypot(np.sqrt(self._model.alphas) * errors, self._model.rkhs_norm)

    def _variances(self, session: Session, Z: Rows, alphas: Vector) -> Matrix:
        weights, has_intercept = self._weights, self._fit_intercept
        variances = np.empty((len(Z), len(alphas)))
        room = session.resources().driver_memory // (400 * len(weights))
        width = int(np.clip(min(room, Z.block_rows(), len(Z)), 1, MOST_COLUMNS))
        # With an intercept, the weights of a prediction sum to one: start from the weighted mean.
        shares = weights / weights.sum() * has_intercept
        route, means = self._route(session, np.full(width, alphas[0]), shares)
        for span in spans(len(Z), width):
            with route.progress.within("standard deviations", span.start / len(Z)):
                block = Z.read(span)
                cross, own = route.operator.columns(block), route.kernel.diagonal(block.astype(np.float64))
                prior = own - 2 * shares @ cross + shares @ means[:, 0]
                cross -= means
                for index, alpha in enumerate(alphas):
                    system = RidgeSystem.of(cross, np.full(len(own), alpha), weights, has_intercept)
                    noise = has_intercept * alpha / weights.sum()
                    variances[span, index] = _remaining(route, system, prior + noise, np.abs(own))
        return variances

    def _route(self, session: Session, alphas: Vector, shares: Vector) -> tuple[DualRoute, Matrix]:
        """With K @ shares."""
        if isinstance(self._model.kernel, Precomputed):
            raise InputError("A standard deviation needs k(z, z), which a precomputed kernel does not give.")
        if self._record.rows is None:
            raise InputError(
                "A standard deviation needs the training rows, which a saved linear model does not keep. "
                'Ask for it before saving, or fit with route="primal".'
            )
        if self._kept and self._kept[0].take_over(session) and len(alphas) <= OUTGROWN * self._kept[2]:
            return self._kept[1], self._kept[3]
        self._kept, own = None, session.lasting()
        data = Prepared(own, self._record.rows, as_rows(self._weights, "sample_weight"), False)
        route = open_dual_route(
            own, data, self._model.kernel, Demand(alphas, is_dual=True, tol=FIRST_TOL / 10)
        )
        means = route.operator.matmul(shares[:, None]) if self._fit_intercept else np.zeros((len(shares), 1))
        self._kept = own, route, len(alphas), means
        return route, means


def _remaining(route: DualRoute, whole: RidgeSystem, prior: Vector, scale: Vector) -> Vector:
    """prior − bᵀA⁻¹b. An iterate u with residual r overstates it by rᵀA⁻¹r, which is at most ‖r‖² / α."""
    variances, columns = np.empty(len(prior)), np.arange(len(prior))
    start, tol = None, FIRST_TOL
    while True:
        system = whole.select(columns)
        try:
            solution = route.solve(
                system, start, replace(route.goal, tol=tol, is_definite=True), is_kept=False
            )
        except NegativeCurvature:
            raise InputError(NOT_DEFINITE) from None
        B, U = system.right_side, system.unknowns(solution.coefficients)
        R = B - system.lower(solution.products) - system.alphas * U
        variances[columns] = upper = prior[columns] - column_dots(U, B + R)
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
        verdict(solution, tol, "For the standard deviations, the residual", "Raise rank or alpha")
        wanted = solution.residual * np.sqrt(ratio(ACCURACY * np.maximum(upper, allowed), 4 * gap))
        tol = float(np.clip(wanted[is_open].min(), tol / 1000, tol / 3))
        columns, start = columns[is_open], solution.coefficients[:, is_open]
