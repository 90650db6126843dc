"""Cross-validation on the dual route: penalties and folds are columns that share each sweep and one factor."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms, spans
from bigkrr.errors import ConvergenceError, PrecisionWarning
from bigkrr.routes.dual import DualSolver
from bigkrr.routes.iterative import IterativeSolver
from bigkrr.solvers.system import DualSolution, RidgeSystem
from bigkrr.tuning.folds import Fold, Scoring, Squares

LOOSE_TOL = 1e-3  # One float32 leg.
LOOSE_SLACK = 2.0  # Held-out predictions are taken to be off by at most so many times the residual.
FOLDS_AT_ONCE = 10
COLUMN_BYTES = 400  # For each row: several times what a column takes, which leaves room for the factor.


@dataclass(frozen=True)
class Scores:
    """How some penalties fared with one kernel."""

    values: Matrix  # (n_alphas, n_folds, n_targets or 1)
    is_pruned: Vector  # For each alpha: whether it lost so clearly that its solves were left at `LOOSE_TOL`.


@dataclass(frozen=True)
class Batches:
    """How many folds and penalties are solved together."""

    folds: int
    alphas: int

    @classmethod
    def within(cls, memory: int, shape: tuple[int, int], n_folds: int, n_alphas: int) -> "Batches":
        """`shape` is that of the targets."""
        room = max(memory // (COLUMN_BYTES * shape[0] * shape[1]), 1)
        alphas = min(n_alphas, room)
        return cls(min(n_folds, FOLDS_AT_ONCE, room // alphas), alphas)


class DualValidation:
    def __init__(
        self,
        solver: DualSolver,
        folds: Sequence[Fold],
        scoring: Scoring,
        fit_intercept: bool,
        batches: Batches,
    ) -> None:
        self._solver, self._folds, self._scoring = solver, folds, scoring
        self._fit_intercept, self._batches = fit_intercept, batches
        self._Y, self._weights = solver.task.dataset.read_targets(), solver.task.dataset.read_weights()

    def scores(self, alphas: Vector, prune: bool, bar: float) -> Scores:
        """`bar` is the best score of any other kernel so far."""
        solver, tol = self._solver, self._solver.task.session.settings.tol
        is_iterative = isinstance(solver, IterativeSolver)
        if isinstance(solver, IterativeSolver) and solver.task.kernel.positive_definite:
            # For all the rows, so that it serves the refit too.
            solver.factor(np.ones(len(self._Y)) if self._weights is None else self._weights, alphas.min())
        prune = prune and is_iterative and tol < LOOSE_TOL and isinstance(self._scoring.metric, str)
        if not (prune and solver.task.kernel.positive_definite):
            return Scores(self._finished(alphas, None), np.zeros(len(alphas), bool))

        is_one_batch = self._batches.folds >= len(self._folds) and self._batches.alphas >= len(alphas)
        bounds = np.empty((3, *self._shape(alphas)))
        start: Matrix | None = None
        for chosen, folds, system, solution in self._solutions(alphas, LOOSE_TOL, None):
            sizes = np.sqrt(system.weights.sum(axis=0))[system.groups]
            slack = LOOSE_SLACK * np.maximum(solution.residual, LOOSE_TOL) * column_norms(system.right_side)
            slack = (slack / sizes).reshape(len(folds), -1, self._Y.shape[1])
            for place, (Y, predictions, weights) in enumerate(self._held_out(folds, solution)):
                squares = Squares.of(Y, predictions, np.ones(len(Y)) if weights is None else weights)
                for side, bound in zip((1, 0, -1), bounds, strict=True):
                    bound[chosen, folds[place]] = self._scoring.of_squares(squares, side * slack[place])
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
        for chosen, folds, _, solution in self._solutions(alphas, None, start):
            for fold, held_out in zip(folds, self._held_out(folds, solution), strict=True):
                values[chosen, fold] = self._scoring(*held_out)
        return values

    def _shape(self, alphas: Vector) -> tuple[int, int, int]:
        return len(alphas), len(self._folds), self._Y.shape[1] if self._scoring.per_target else 1

    def _solutions(
        self, alphas: Vector, tol: float | None, start: Matrix | None
    ) -> Iterator[tuple[slice, range, RidgeSystem, DualSolution]]:
        """Columns run over folds, then penalties, then targets."""
        n_targets = self._Y.shape[1]
        for span in spans(len(self._folds), self._batches.folds):
            folds = range(span.start, span.stop)
            weights = np.column_stack([self._folds[fold].train for fold in folds]).astype(np.float64)
            if self._weights is not None:
                weights *= self._weights[:, None]
            for chosen in spans(len(alphas), self._batches.alphas):
                penalties = np.repeat(alphas[chosen], n_targets)
                system = RidgeSystem(
                    np.tile(self._Y, len(folds) * len(alphas[chosen])),
                    np.tile(penalties, len(folds)),
                    weights,
                    np.repeat(np.arange(len(folds)), len(penalties)),
                    self._fit_intercept,
                )
                solution = self._solver.solve(system, start, tol)
                _judge(system, solution)
                yield chosen, folds, system, solution

    def _held_out(
        self, folds: range, solution: DualSolution
    ) -> Iterator[tuple[Matrix, Matrix, Vector | None]]:
        width = len(solution.intercept) // len(folds)
        for fold, columns in zip(folds, spans(len(solution.intercept), width), strict=True):
            rows = self._folds[fold].held_out
            predictions = solution.products[rows, columns] + solution.intercept[columns]
            weights = None if self._weights is None else self._weights[rows]
            yield self._Y[rows], predictions.reshape(len(rows), -1, self._Y.shape[1]), weights


def _judge(system: RidgeSystem, solution: DualSolution) -> None:
    if solution.stop == "tolerance":
        return
    worst = int(solution.residual.argmax())
    reached = f"With alpha = {system.alphas[worst]:g}, a fold's residual is {solution.residual[worst]:.1e}"
    if solution.stop == "singular":
        warnings.warn(
            "A fold's system is singular, so its solution of least norm is scored.", PrecisionWarning, 2
        )
    elif solution.stop == "precision":
        warnings.warn(
            f"{reached}: float64 cannot do better, and its score is uncertain.", PrecisionWarning, 2
        )
    else:
        raise ConvergenceError(
            f"{reached} after {solution.n_iter} iterations, which misses tol. "
            "Leave the least alphas out, or raise max_iter, rank or tol.",
            solution.coefficients,
            float(solution.residual[worst]),
        )
