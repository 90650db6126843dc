"""The model of one region: an exact solve for what a trend on a few centres leaves of its targets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from bigkrr.arrays import EPSILON, Matrix, Vector, column_dots, column_norms, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.kernel import without_maps
from bigkrr.model.regions import Members
from bigkrr.operators.centres import Centres
from bigkrr.operators.streamed import sampling as streamed
from bigkrr.operators.streamed.passes import RowBatch
from bigkrr.progress import Progress
from bigkrr.routes.regions.plan import NOT_DEFINITE, TREND_CENTRES, TREND_ROWS
from bigkrr.routes.regions.sampling import Sample
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.solvers.nogil_lapack import cholesky_in_place, solve_factored_in_place, symmetric_product
from bigkrr.solvers.solution import FLOOR_FACTOR

POOL_ROWS = 2048  # The centres are chosen among so many.
LEAST_TREND_PENALTY = 1e-12  # Of the trace of its normal equations.
PANEL_ROWS = 200  # So many rows of a sum's terms stay in the cache.
JITTERS = 0, 2 * EPSILON, 1000 * EPSILON  # Of the trace.
MOST_NOISE = 1e200  # For a row of next to no weight.


@dataclass(frozen=True)
class Trend:
    """A ridge fit of a sample on a few centres. It need not be optimal, since the regions fit what it leaves."""

    centres: Matrix
    coefficients: Matrix
    intercept: Vector
    norms: Vector  # In the kernel's space, and in the targets' deviations.

    @classmethod
    def zero(cls, sample: Sample, n_columns: int) -> "Trend":
        return cls(sample.members.X[:1].copy(), np.zeros((1, n_columns)), *np.zeros((2, n_columns)))

    @classmethod
    def of(cls, engine: Engine, sample: Sample, alphas: Vector, fit_intercept: bool) -> "Trend":
        X, weights, Y = Members.of(sample.table[:TREND_ROWS], sample.merger.n_features)
        rows = RowBatch(np.arange(len(X)), np.ascontiguousarray(X), Y, weights[:, None])
        pool = streamed.Sample(rows[:POOL_ROWS], np.ones(min(len(X), POOL_ROWS)))
        mean, count = sample.targets.mean * fit_intercept, min(TREND_CENTRES, len(X) // 4)
        with single_threaded_blas():  # So that any machine chooses the same.
            centres = Centres.of(engine, rows.indices[:0], rows.X[:0])
            centres = centres.extended(pool, count, [sample.merger.seed, 13], Progress(is_logged=False))
            if not len(centres):
                return cls.zero(sample, len(alphas))
            gram, moments = 0, 0
            for batch in (rows[span] for span in spans(len(rows), POOL_ROWS)):
                design = centres.space.design(batch.X) * (roots := np.sqrt(batch.weights))
                design[:, 0] *= fit_intercept
                gram, moments = gram + design.T @ design, moments + design.T @ (roots * (batch.Y - mean))
            point = np.tile(moments, len(alphas) // Y.shape[1])
            for alpha in np.unique(alphas):
                penalties = np.full(len(point), max(alpha, LEAST_TREND_PENALTY * np.trace(gram)))
                penalties[0] = not fit_intercept
                factor = linalg.cho_factor(gram + np.diag(penalties))
                point[:, alphas == alpha] = linalg.cho_solve(factor, point[:, alphas == alpha])
        intercept = np.resize(mean, len(alphas)) + point[0]
        norms = column_norms(point[1:]) / np.resize(sample.deviations, len(alphas))
        return cls(centres.functions.centres, centres.space.on_functions(point), intercept, norms)


class Solved(NamedTuple):
    """A region's solution. Both matrices have a column for each target."""

    values: Matrix  # The rows' coefficients, and then the intercept.
    squares: Matrix  # Squared norms, in units of the targets' deviations.


# The rows of `squares`. The misfit is rᵀΣ⁻¹r for one degree of freedom.
RESIDUAL, FLOOR, RIGHT_SIDE, MISFIT = range(4)


@dataclass(frozen=True)
class LocalSolver:
    """Solves regions. If there are more penalties than targets, the columns run over the targets for each."""

    engine: Engine
    trend: Trend
    alphas: Vector
    units: Vector
    fit_intercept: bool

    @classmethod
    def of(
        cls, engine: Engine, sample: Sample, alphas: Vector, fit_intercept: bool, size: int
    ) -> "LocalSolver":
        """A solver for regions of this size. If one holds all the rows, there is no trend, and the fit is exact."""
        is_whole = sample.n_distinct <= size
        trend = (
            Trend.zero(sample, len(alphas)) if is_whole else Trend.of(engine, sample, alphas, fit_intercept)
        )
        return cls(engine, trend, alphas, np.resize(sample.deviations, len(alphas)), fit_intercept)

    @property
    def n_features(self) -> int:
        return self.trend.centres.shape[1]

    def solve(self, table: Matrix, room: Vector | None = None) -> Solved:
        """Fit the rows of a table. `room` has space for two of their kernel matrices, and spares allocating them."""
        (X, weights, Y), n = Members.of(table, self.n_features), len(table)
        X, room = np.ascontiguousarray(X), np.empty(2 * n * n) if room is None else room
        K, factor = (room[start : start + n * n].reshape(n, n).T for start in (0, n * n))
        self._fill(X, K)
        R = np.tile(Y, len(self.alphas) // Y.shape[1]) - self.trend.intercept
        self.engine.multiply(X, self.trend.centres, Operands(-self.trend.coefficients, R))
        R, roots = finite(R) / self.units, np.sqrt(weights)[:, None]
        values, squares = np.empty((n + 1, len(self.alphas))), np.empty((4, len(self.alphas)))
        for alpha in np.unique(self.alphas):
            own, noise = self.alphas == alpha, noise_of(alpha, weights)
            rounding = _factorise(K, noise, factor) + FLOOR_FACTOR * np.trace(K)
            C, intercept = self._coefficients(factor, R[:, own])
            residual = R[:, own] - intercept - symmetric_product(K, C) - noise[:, None] * C
            norms = (column_dots(V, V) for V in (roots * residual, roots * rounding * C, roots * R[:, own]))
            squares[:, own] = *norms, column_dots(C, R[:, own]) / max(n - self.fit_intercept, 1)
            values[:, own] = np.vstack([C, intercept]) * self.units[own]
        return Solved(finite(values), squares)

    def solved_table(self, table: Matrix, values: Matrix) -> Matrix:
        """A region as a model holds it: these coefficients in place of its targets, and a line for the intercepts."""
        solved = np.zeros((len(values), self.n_features + 1 + values.shape[1]))
        solved[:-1, : self.n_features + 1] = table[:, : self.n_features + 1]
        Members.of(solved, self.n_features).values[:] = values
        return solved

    def predict(self, table: Matrix, Z: Matrix) -> Matrix:
        """The predictions of the trend and a region with these rows, in the targets' deviations."""
        X, C = table[:, : self.n_features], self.solve(table).values
        of_trend = self.engine.tile(Z, self.trend.centres) @ self.trend.coefficients
        return (of_trend + self.engine.tile(Z, X) @ C[:-1] + C[-1] + self.trend.intercept) / self.units

    def with_half_trend(self) -> "LocalSolver":
        return replace(self, trend=replace(self.trend, coefficients=self.trend.coefficients / 2))

    def _fill(self, X: Matrix, K: Matrix) -> None:
        """The lower half of the kernel matrix, in column order."""
        kernel, X = without_maps(self.engine.kernel, X)
        engine = replace(self.engine, kernel=kernel)
        for span in spans(len(X), PANEL_ROWS):
            K.T[span, span.start :] = engine.tile(X[span], X[span.start :])

    def _coefficients(self, factor: Matrix, R: Matrix) -> tuple[Matrix, Vector]:
        """The solution, with the generalised least-squares mean for its intercept."""
        start = R.mean(axis=0) * self.fit_intercept  # An offset would cost digits.
        solved = solve_factored_in_place(
            factor, np.asfortranarray(np.column_stack([np.ones(len(R)), R - start]))
        )
        shift = solved[:, 1:].sum(axis=0) / solved[:, 0].sum() * self.fit_intercept
        return np.asfortranarray(solved[:, 1:] - solved[:, :1] * shift), start + shift


def noise_of(alpha: float, weights: Vector) -> Vector:
    """What a region's system adds to the diagonal of its kernel matrix."""
    return alpha / np.maximum(weights, alpha / MOST_NOISE)


def _factorise(K: Matrix, noise: Vector, factor: Matrix) -> float:
    """Write the Cholesky factor of K + diag(noise). Returns what rounding made it add to the diagonal."""
    for jitter in np.multiply(JITTERS, finite(np.trace(K))):
        for span in spans(len(K), PANEL_ROWS):
            factor[span.start :, span] = K[span.start :, span]
        factor[np.diag_indices(len(K))] += noise + jitter
        if cholesky_in_place(factor):
            return float(jitter)
    raise InputError(NOT_DEFINITE)
