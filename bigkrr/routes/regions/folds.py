"""Cross-validation by regions. Each fold is a fit of its own, whose penalties share its regions and their kernel."""

from functools import partial

import numpy as np

from bigkrr.arrays import Matrix, Vector, dense, spans
from bigkrr.model.function import Function
from bigkrr.routes.prediction import predict
from bigkrr.routes.regions.fit import RegionsRoute, RegionsSystem
from bigkrr.routes.validation import Scores, Validation, among
from bigkrr.rows.views import RemainingRows


class RegionsValidation(Validation):
    """Scores each fold by a fit in which its held-out rows have no weight."""

    route: RegionsRoute

    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        route, n_targets, weights = self.route, self.Y.shape[1], self.route.data.weights
        values = np.empty(self._shape(alphas))
        for index, fold in enumerate(self.folds):
            own = self._weighted(fold.train)
            distinct, rows = np.flatnonzero(fold.test), fold.held_out
            Z, Y = RemainingRows(route.data.X, np.flatnonzero(fold.test == 0)), dense(self.Y.take(rows))
            for chosen in spans(len(alphas), self.batches.alphas):
                solution = route.solve(RegionsSystem(self.Y, np.repeat(alphas[chosen], n_targets), own))
                function = Function(solution.basis, solution.coefficients, solution.intercept)
                predictions: Matrix = predict(function, Z, route.runtime).reshape(len(Z), -1, n_targets)
                at = partial(among, distinct, predictions)
                values[chosen, index] = self.scoring(Y, at(rows), None if weights is None else weights[rows])
                self._keep_predictions(index, alphas[chosen], at)
        return Scores.unpruned(values)
