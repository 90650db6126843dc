"""Cross-validation on the dual route: penalties and folds are columns that share each sweep and one factor."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms, dense, spans
from bigkrr.preconditioners import woodbury
from bigkrr.routes.dual import DualRoute
from bigkrr.solvers.solution import DualSolution, verdict
from bigkrr.solvers.system import RidgeSystem
from bigkrr.tuning.squares import Squares
from bigkrr.tuning.validation import Scores, Validation
from bigkrr.tuning.witnesses import among

LOOSE_TOL = 1e-3  # One float32 leg.
LEAST_DIRECT_ALPHA = 3e-15  # Of the trace of K. Below it, the system is singular in float64.
LOOSE_SLACK = 2.0  # Held-out predictions are taken to be off by at most so many times the residual.


class DualValidation(Validation):
    route: DualRoute

    @property
    def least_alpha(self) -> float:
        route, weights = self.route, self.route.data.weights
        trace = np.sum(route.operator.sizes**2 * (1 if weights is None else weights))
        return float(trace) * (woodbury.LEAST_ALPHA if route.is_iterative else LEAST_DIRECT_ALPHA)

    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        route = self.route
        self._Y, self._weights = np.asarray(dense(self.Y.read()), np.float64), route.data.weights
        # For all the rows, so that the factor serves the refit too.
        route.expect(np.ones(len(self._Y)) if self._weights is None else self._weights, alphas.min())
        may_prune = route.is_iterative and route.tol < LOOSE_TOL and route.kernel.positive_definite
        with route.blas_for_many_solves():
            if bar is not None and may_prune and isinstance(self.scoring.metric, str):
                return self._pruned(alphas, bar)
            return Scores(self._finished(alphas, None), np.zeros(len(alphas), bool))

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

    def _shape(self, alphas: Vector) -> tuple[int, int, int]:
        return len(alphas), len(self.folds), self.Y.shape[1] if self.scoring.per_target else 1

    def _solutions(
        self, alphas: Vector, tol: float, start: Matrix | None
    ) -> Iterator[tuple[slice, range, RidgeSystem, DualSolution]]:
        """Columns run over folds, then penalties, then targets."""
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
                verdict(solution, tol, quantity, remedy, system="A fold's system")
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
            self._testify(
                fold, solution.alphas[columns][:: self._Y.shape[1]], partial(among, rows, predictions)
            )
            yield self._Y[rows], predictions, weights
