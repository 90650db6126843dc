"""Cross-validation on the dual route: penalties and folds are columns that share each sweep and one factor."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, column_norms, dense, spans
from bigkrr.preconditioners.low_rank import woodbury
from bigkrr.routes.dual.fit import DualRoute
from bigkrr.routes.dual.operators import DenseOperator
from bigkrr.routes.folds import Squares
from bigkrr.routes.validation import Scores, Validation, among
from bigkrr.rows.views import column_batches
from bigkrr.solvers.direct import EIGEN_ALPHAS, EVEN, system_matrix
from bigkrr.solvers.nogil_lapack import eigh_in_place
from bigkrr.solvers.solution import DualSolution, require_convergence
from bigkrr.solvers.system import RidgeSystem

LOOSE_TOL = 1e-3  # One float32 refinement cycle.
LEAST_DIRECT_ALPHA = 3e-15  # Of the trace of K. Below it, the system is singular in float64.
LOOSE_SLACK = 2.0  # Held-out predictions are taken to be off by at most so many times the residual.
KEPT_SHARE = 0.15  # Of the memory, for the folds' decompositions between tries.


class DualValidation(Validation):
    """Solves folds and penalties as columns of one system. It may prune clear losers after a loose solve."""

    route: DualRoute

    @property
    def least_alpha(self) -> float:
        route, weights = self.route, self.route.data.weights
        trace = np.sum(route.matrix.sizes**2 * (1 if weights is None else weights))
        return float(trace) * (woodbury.LEAST_ALPHA if route.is_iterative else LEAST_DIRECT_ALPHA)

    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        route = self.route
        self._Y, self._weights = np.asarray(dense(self.Y.read()), np.float64), route.data.weights
        # For all the rows, so that the factor serves the refit too.
        route.pivot_by(np.ones(len(self._Y)) if self._weights is None else self._weights)
        may_prune = route.is_iterative and route.tol < LOOSE_TOL and route.kernel.positive_definite
        with route.blas_for_many_solves():
            if bar is not None and may_prune and isinstance(self.scoring.metric, str):
                return self._pruned(alphas, bar)
            return Scores.unpruned(self._finished(alphas, None))

    def _pruned(self, alphas: Vector, bar: float) -> Scores:
        is_one_batch = self.batches.folds >= len(self.folds) and self.batches.alphas >= len(alphas)
        bounds = np.empty((3, *self._shape(alphas)))
        start: Matrix | None = None
        for chosen, folds, system, solution in self._solutions(alphas, LOOSE_TOL, None):
            sizes = np.sqrt(system.weights.sum(axis=0))[system.groups]
            slack = LOOSE_SLACK * np.maximum(solution.residual, LOOSE_TOL) * column_norms(system.right_side)
            slack = (slack / sizes).reshape(len(folds), -1, self._Y.shape[1])
            for place, (Y, predictions, weights) in enumerate(self._held_out(folds, solution)):
                squares = Squares.of(Y, predictions, weights)
                for side, bound in zip((1, 0, -1), bounds, strict=True):
                    bound[chosen, folds[place]] = self.scoring.of_squares(squares, side * slack[place])
            if is_one_batch:
                start = solution.coefficients.reshape(len(self._Y), len(folds), len(alphas), -1)
        worst, best = bounds[0].mean(axis=1), bounds[2].mean(axis=1)
        may_win = (best >= worst.max(axis=0)).any(axis=1) & (best.max(axis=0).mean() >= bar)
        values = bounds[1]
        if may_win.any():
            start = None if start is None else start[:, :, may_win].reshape(len(self._Y), -1)
            values[may_win] = self._finished(alphas[may_win], start)
        return Scores(values, ~may_win)

    def _finished(self, alphas: Vector, start: Matrix | None) -> Matrix:
        values = np.empty(self._shape(alphas))
        for chosen, folds, _, solution in self._solutions(alphas, self.route.tol, start):
            for fold, held_out in zip(folds, self._held_out(folds, solution), strict=True):
                values[chosen, fold] = self.scoring(*held_out)
        return values

    def _solutions(
        self, alphas: Vector, tol: float, start: Matrix | None
    ) -> Iterator[tuple[slice, range, RidgeSystem, DualSolution]]:
        """Solve the folds in batches. The columns run over folds, then penalties, then targets."""
        n_targets = self._Y.shape[1]
        for span in spans(len(self.folds), self.batches.folds):
            folds = range(span.start, span.stop)
            weights = np.column_stack([self.folds[fold].train for fold in folds]).astype(np.float64)
            if self._weights is not None:
                weights *= self._weights[:, None]
            for chosen in spans(len(alphas), self.batches.alphas):
                penalties = np.repeat(alphas[chosen], n_targets)
                system = RidgeSystem(
                    np.tile(self._Y, len(folds) * len(alphas[chosen])),
                    np.tile(penalties, len(folds)),
                    weights,
                    np.repeat(np.arange(len(folds)), len(penalties)),
                    self.route.data.fit_intercept,
                    has_targets=True,
                )
                solution = self.route.solve(system, start, replace(self.route.goal, tol=tol))
                quantity = f"With alpha = {system.alphas[solution.residual.argmax()]:g}, a fold's residual"
                remedy = "Leave the least alphas out, or raise rank or tol"
                require_convergence(solution, tol, quantity, remedy, system="A fold's system")
                yield chosen, folds, system, solution

    def _held_out(
        self, folds: range, solution: DualSolution
    ) -> Iterator[tuple[Matrix, Matrix, Vector | None]]:
        width = len(solution.intercept) // len(folds)
        for fold, columns in zip(folds, spans(len(solution.intercept), width), strict=True):
            rows = self.folds[fold].held_out
            predictions = solution.products[rows, columns] + solution.intercept[columns]
            weights = None if self._weights is None else self._weights[rows]
            predictions = predictions.reshape(len(rows), -1, self._Y.shape[1])
            self._keep_predictions(
                fold, solution.alphas[columns][:: self._Y.shape[1]], partial(among, rows, predictions)
            )
            yield self._Y[rows], predictions, weights


@dataclass(frozen=True)
class _Eigenbasis:
    """One fold's eigendecomposition.

    A held-out prediction is mean(y) + outward · (inward · (y − mean(y))) / (values + alpha).
    """

    train: Indices
    shares: Vector  # Of each training row in the mean; zeros without an intercept.
    values: Vector
    inward: Matrix
    outward: Matrix


@dataclass
class DirectValidation(DualValidation):
    """Cross-validation with K in memory: one eigendecomposition of a fold serves every penalty and target."""

    _kept: dict[int, _Eigenbasis] = field(default_factory=dict)

    def scores_of_all(self, alphas: Vector, bar: float | None) -> Scores:
        is_clear = self._are_clear(alphas) & self._pays(len(alphas))
        values = np.empty(self._shape(alphas))
        if is_clear.any():
            with self.route.blas_for_many_solves(self.Y.shape[1]):
                for fold in range(len(self.folds)):
                    values[is_clear, fold] = self._score(fold, alphas[is_clear])
        if not is_clear.all():
            values[~is_clear] = super().scores_of_all(alphas[~is_clear], None).values
        return Scores.unpruned(values)

    def _pays(self, n_alphas: int) -> bool:
        n, n_targets = self.Y.shape
        return bool(self._kept) or n_alphas * (n + 20 * n_targets) > EIGEN_ALPHAS * n

    def _are_clear(self, alphas: Vector) -> Vector:
        """Whether rounding in the eigenvalues leaves a residual within `tol`. The others get verified solves."""
        route, weights = self.route, self.route.data.weights
        squares = route.matrix.sizes**2 * (1 if weights is None else weights)
        most = max(int(fold.train.max()) for fold in self.folds)
        is_even = squares.max() * most + alphas <= EVEN**2 * (
            squares[squares > 0].min(initial=np.inf) + alphas
        )
        is_resolved = 8 * EPSILON * most * squares.sum() < route.tol * alphas
        return is_even & is_resolved & route.kernel.positive_definite

    def _score(self, fold: int, alphas: Vector) -> Matrix:
        basis, rows, weights = self._eigenbasis(fold), self.folds[fold].held_out, self.route.data.weights
        outward = (basis.outward[:, None] / (basis.values + alphas[:, None])).reshape(-1, len(basis.values))
        parts = []
        for _, targets in column_batches(self.Y, self._targets_at_once):
            self.route.progress.pulse()
            Y = np.asarray(dense(targets.read()), np.float64)
            training = Y[basis.train]
            origin = training[0] * basis.shares.any()  # A constant has exactly no spread.
            training -= origin
            training -= (mean := basis.shares @ training)
            predictions = (outward @ (basis.inward @ training)).reshape(len(rows), len(alphas), -1)
            predictions += origin + mean
            self._keep_predictions(fold, alphas, partial(among, rows, predictions))
            parts.append(self.scoring(Y[rows], predictions, None if weights is None else weights[rows]))
        return self._joined(parts)

    def _eigenbasis(self, fold: int) -> _Eigenbasis:
        if fold in self._kept:
            return self._kept[fold]
        assert isinstance(self.route.operator, DenseOperator)
        route, K, rows = self.route, self.route.operator.matrix.values, self.folds[fold].held_out
        weights = self.folds[fold].train * (1.0 if route.data.weights is None else route.data.weights)
        train = np.flatnonzero(weights)
        roots, shares = np.sqrt(weights[train]), weights[train] / weights.sum() * route.data.fit_intercept
        A = system_matrix(K, train, roots, np.zeros(len(train)), route.data.fit_intercept)[0]
        values, vectors = route.progress.wait("finding the eigenvalues", partial(eigh_in_place, A))
        vectors *= roots[:, None]
        vectors -= np.outer(shares, vectors.sum(axis=0))
        across = K[np.ix_(rows, train)] - (np.bincount(train, shares, len(K)) @ K)[train]
        basis = _Eigenbasis(train, shares, values, vectors.T, across @ vectors)
        if len(self.folds) * K.nbytes < KEPT_SHARE * route.runtime.resources().driver_memory:
            self._kept[fold] = basis
        return basis


def dual_validation(route: DualRoute, *arguments: Any) -> DualValidation:
    """The kind of cross-validation that suits the route's solver."""
    return (DualValidation if route.is_iterative else DirectValidation)(route, *arguments)
