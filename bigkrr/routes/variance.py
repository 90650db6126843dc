"""The Gaussian process whose mean is a ridge model: its standard deviation at new rows.

Its prior is the kernel, its noise has variance alpha / weight, and an intercept has a flat prior.
"""

import warnings
from dataclasses import replace

import numpy as np
from scipy import linalg

from bigkrr.arrays import Block, Matrix, Vector, column_dots, column_norms, ratio, spans
from bigkrr.data.dataset import Dataset
from bigkrr.errors import ConvergenceError, InputError, PrecisionWarning
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.metrics import dense
from bigkrr.model.function import SUMMARY_SIDE, Model
from bigkrr.operators.tiles.tiled import NOT_FINITE
from bigkrr.routes.dual import DualSolver
from bigkrr.routes.prediction import require_features
from bigkrr.routes.route import open_solver
from bigkrr.routes.session import Session
from bigkrr.routes.task import plan_task
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import Rows
from bigkrr.solvers.least_squares import Triangle
from bigkrr.solvers.system import RidgeSystem

ACCURACY = 2e-3  # Of the variance, and so 0.1% of the standard deviation.
RESOLUTION = 1e-12  # Of the prior variance: about what its subtraction leaves in float64.
FIRST_TOL = 1e-3
MOST_COLUMNS = 2048
TILE_ROWS = 2048
NOT_DEFINITE = "A standard deviation needs a positive definite kernel, and this one is not."


def require_variance(model: Model) -> None:
    """Refuse a model that is no Gaussian process, or has not kept what its variance takes."""
    if not model.kernel.positive_definite:
        raise InputError(NOT_DEFINITE)
    if isinstance(model.kernel, Precomputed):
        raise InputError("A standard deviation needs k(z, z), which a precomputed kernel does not give.")
    if not model.alphas.all():
        raise InputError("A standard deviation needs a positive alpha, which is the variance of the noise.")
    if model.report.route == "primal" and model.summary is None:
        raise InputError(
            f"On the primal route a standard deviation is kept for up to {SUMMARY_SIDE:,} features and "
            'targets, and this model has more. Fit it with route="dual".'
        )
    if model.report.route == "dual" and model.rows is None:
        raise InputError(
            "A standard deviation needs the training rows, which a saved linear model does not keep. "
            'Ask for it before saving, or fit with route="primal".'
        )


def predict_std(session: Session, model: Model, Z: Rows, fit_intercept: bool) -> Matrix:
    """(len(Z), n_targets). It is that of the function, without the noise."""
    require_variance(model)
    require_features(model, Z.shape[1])
    alphas, targets = np.unique(model.alphas, return_inverse=True)
    if model.summary is not None:
        variances = np.column_stack([_primal_variances(model, Z, alpha) for alpha in alphas])
    else:
        variances = _dual_variances(session, model, Z, alphas, fit_intercept)
    if not np.isfinite(variances).all():
        raise InputError(NOT_FINITE)
    return np.sqrt(np.maximum(variances, 0))[:, targets]


def amplitudes(model: Model, degrees_of_freedom: int) -> Vector:
    """The likeliest σ for each target, if prior and noise are both multiplied by σ². The mean does not change."""
    weights = np.ones(1) if model.weights is None else model.weights
    if model.summary is None:
        assert model.dual_coef is not None
        errors = model.alphas**2 * column_norms(ratio(model.dual_coef, np.sqrt(weights)[:, None])) ** 2
        squares = errors / model.alphas + model.rkhs_norm**2
    else:
        size = model.summary.shape[1] - len(model.alphas)
        squares = np.array(
            [
                np.sum(_root(model, alpha, np.r_[:size, size + target])[size:, size] ** 2) / alpha
                for target, alpha in enumerate(model.alphas)
            ]
        )
    return np.sqrt(squares / max(degrees_of_freedom, 1))


def _primal_variances(model: Model, Z: Rows, alpha: float) -> Vector:
    """α φᵀ(AᵀA + αI)⁻¹φ"""
    features, shift = feature_map(model.kernel, model.n_features), model.shift
    assert features is not None
    R = _root(model, alpha, np.arange(features.width + (shift is not None)))
    variances = np.empty(len(Z))
    for span in spans(len(Z), features.rows_at_once):
        A = dense(features(Z.read(span)))
        if shift is not None:
            A = np.column_stack([np.ones(len(A)), A - shift[: features.width]])
        variances[span] = alpha * column_norms(linalg.solve_triangular(R, A.T, trans="T")) ** 2
    return variances


def _root(model: Model, alpha: float, columns: Vector) -> Matrix:
    """R with RᵀR = AᵀA + αI on these columns of the summary; neither the intercept nor a target is penalised."""
    summary, first = model.summary, int(model.shift is not None)
    assert summary is not None
    size = summary.shape[1] - len(model.alphas)
    penalties = np.diag(alpha * ((first <= columns) & (columns < size)))
    if model.report.solver == "qr":
        return Triangle.of(np.vstack([summary[:, columns], np.sqrt(penalties)])).matrix
    A = summary[np.ix_(columns, columns)] + penalties
    R = np.zeros(A.shape)
    R[:size, :size] = linalg.cholesky(A[:size, :size])
    if len(columns) > size:  # A target that is fitted exactly would break the factorisation.
        explained = linalg.solve_triangular(R[:size, :size], A[:size, size], trans="T")
        R[:, size] = [*explained, np.sqrt(max(A[size, size] - explained @ explained, 0))]
    return R


def _dual_variances(session: Session, model: Model, Z: Rows, alphas: Vector, fit_intercept: bool) -> Matrix:
    """One column of a solve for each new row and alpha."""
    assert model.rows is not None
    n = len(model.rows)
    weights = np.ones(n) if model.weights is None else model.weights
    session = replace(session, settings=replace(session.settings, route="dual", tol=FIRST_TOL / 10))
    room = session.resources().driver_memory // (400 * n)
    width = int(np.clip(min(room, Z.block_rows(), len(Z)), 1, MOST_COLUMNS))
    dataset = Dataset(model.rows, as_rows(np.broadcast_to(0.0, n), "y"), as_rows(weights, "sample_weight"))
    variances = np.empty((len(Z), len(alphas)))
    with open_solver(plan_task(session, dataset, model.kernel, np.full(width, alphas[0]))) as solver:
        # With an intercept, the weights of a prediction sum to one: start from the weighted mean.
        shares = weights / weights.sum() * fit_intercept
        means = solver.multiply(shares[:, None]) if fit_intercept else np.zeros((n, 1))
        for span in spans(len(Z), width):
            session.progress.report("standard deviations", span.start / len(Z))
            cross, own = _covariances(solver, Z.read(span))
            prior = own - 2 * shares @ cross + shares @ means[:, 0]
            cross -= means
            for index, alpha in enumerate(alphas):
                system = RidgeSystem.of(cross, np.full(len(own), alpha), weights, fit_intercept)
                variances[span, index] = _remaining(
                    solver, system, prior + fit_intercept * alpha / weights.sum(), np.abs(own)
                )
    return variances


def _covariances(solver: DualSolver, Z: Block) -> tuple[Matrix, Vector]:
    """k(X, Z) and k(z, z)."""
    X, kernel = solver.task.dataset.X, solver.task.kernel
    engine = Engine(kernel, compiled=solver.task.plan.compiled)
    cross = np.empty((len(X), Z.shape[0]))
    for span in spans(len(X), min(TILE_ROWS, X.block_rows())):
        cross[span] = engine.tile(X.read(span), Z)
    if not np.isfinite(cross).all():
        raise InputError(NOT_FINITE)
    return cross, kernel.diagonal(Z.astype(np.float64, copy=False))


def _remaining(solver: DualSolver, whole: RidgeSystem, prior: Vector, scale: Vector) -> Vector:
    """prior − bᵀA⁻¹b. An iterate u with residual r overstates it by rᵀA⁻¹r, which is at most ‖r‖² / α."""
    variances, columns = np.empty(len(prior)), np.arange(len(prior))
    start, tol = None, FIRST_TOL
    while True:
        system = whole.select(columns)
        solution = solver.solve(system, start, tol, checkpoint=False)
        B, U = system.right_side, system.unknowns(solution.coefficients)
        R = B - system.lower(solution.products) - system.alphas * U
        variances[columns] = upper = prior[columns] - column_dots(U, B + R)
        if solver.name != solver.task.plan.solver or (upper < -1e-6 * scale[columns]).any():
            raise InputError(NOT_DEFINITE)
        gap = column_dots(R, R) / system.alphas
        allowed = np.maximum(ACCURACY * (upper - gap), RESOLUTION * scale[columns])
        is_open = gap > allowed
        if not is_open.any():
            return variances
        if solution.stop in ("precision", "singular"):
            message = "float64 cannot give every standard deviation to 0.1% here. A larger alpha avoids this."
            warnings.warn(message, PrecisionWarning, stacklevel=5)
            return variances
        if solution.stop != "tolerance":
            raise ConvergenceError(
                "The solve for the standard deviations missed its accuracy. Raise max_iter, rank or alpha.",
                residual=float(solution.residual.max()),
            )
        wanted = solution.residual * np.sqrt(ratio(ACCURACY * np.maximum(upper, allowed), 4 * gap))
        tol = float(np.clip(wanted[is_open].min(), tol / 1000, tol / 3))
        columns, start = columns[is_open], solution.coefficients[:, is_open]
