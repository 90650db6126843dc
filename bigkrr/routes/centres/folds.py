"""Cross-validation on centres. All the folds share those that the least penalty needs on all the rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.errors import warn_caller
from bigkrr.operators.streamed.passes import RowBatch, total_of
from bigkrr.operators.streamed.spaces import Functions
from bigkrr.routes.centres.fit import CentresRoute
from bigkrr.routes.folds import Fold, Squares
from bigkrr.routes.validation import Scores, Validation
from bigkrr.rows.sources import MemoryRows
from bigkrr.solvers.solution import Solution, require_convergence


class CentresValidation(Validation):
    """Scores each fold by a weighted solve on the shared centres."""

    route: CentresRoute
    _least_alpha = np.inf  # That the centres have been chosen for.

    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        route = self.route
        if alphas.min() < self._least_alpha:
            self._least_alpha = alphas.min()
            if shortfall := route.prepare(self.Y, alphas.min()):
                warn_caller(f"{route.kernel} with alpha = {alphas.min():g} is scored roughly. {shortfall}")
                self._least_alpha = 0  # A smaller one would fall shorter still.
        values = np.empty(self._shape(alphas))
        for index, fold in enumerate(self.folds):
            weights = self._weighted(fold.train)
            for chosen in spans(len(alphas), self.batches.alphas):
                solution = route.solve_weighted(self.Y, weights, alphas[chosen])
                remedy = "Leave the least alphas out, or raise tol"
                require_convergence(
                    solution, route.tol, "A fold's residual", remedy, system="A fold's system"
                )
                values[chosen, index] = self._score(fold, solution)
                self._keep_predictions(
                    index, alphas[chosen], partial(self._predict_calibration_rows, index, solution)
                )
        return Scores.unpruned(values)

    def _predict_calibration_rows(self, fold: int, solution: Solution, rows: Indices) -> Matrix:
        X = self.calibration_set.features(fold)
        values = (
            self.route.search.current.centres.functions.times(X, solution.coefficients) + solution.intercept
        )
        return values.reshape(len(rows), -1, self.Y.shape[1])

    def _score(self, fold: Fold, solution: Solution) -> Matrix:
        passes, functions = self.route.passes, self.route.search.current.centres.functions
        arguments = functions, solution.coefficients, solution.intercept
        flops = functions.width * functions.entry_flops
        if isinstance(self.scoring.metric, str):
            passes.use(self.Y, self._weighted(fold.test))
            return self.scoring.of_squares(passes.sum("scoring", flops, _squares, *arguments))
        passes.use(self.Y, MemoryRows(fold.test, "sample_weight"))
        indices, Y, predictions = map(
            np.concatenate, zip(*passes.sum("scoring", flops, _gather, *arguments), strict=True)
        )
        rows, weights, order = fold.held_out, self.route.data.weights, np.argsort(indices)
        places = order[np.searchsorted(indices[order], rows)]
        return self.scoring(Y[places], predictions[places], None if weights is None else weights[rows])


def _predictions(batch: RowBatch, functions: Functions, B: Matrix, intercept: Vector) -> Matrix:
    return (functions.times(batch.X, B) + intercept).reshape(len(batch), -1, batch.Y.shape[1])


def _squares(batches: Iterator[RowBatch], *model: Any) -> Squares | None:
    return total_of(
        Squares.of(batch.Y, _predictions(batch, *model), batch.weights[:, 0]) for batch in batches
    )


def _gather(batches: Iterator[RowBatch], *model: Any) -> list[tuple[Matrix, ...]]:
    return [(batch.indices, batch.Y, _predictions(batch, *model)) for batch in batches]
