"""Cross-validation on the primal route: one pass serves every penalty, every fold and the refit.

Rows that all the folds treat alike form a part, and each part has a summary. A fold's training rows and its
held-out rows are sums of parts, so nothing is ever subtracted.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_norms, dense
from bigkrr.kernels.engine import finite
from bigkrr.model.function import Fit
from bigkrr.routes.folds import Fold, Squares
from bigkrr.routes.primal.fit import Design, PrimalRoute, PrimalSystem
from bigkrr.routes.validation import Scores, Validation
from bigkrr.rows.conversion import as_rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.solvers.least_squares import NormalEquations, RFactor
from bigkrr.solvers.solution import require_convergence

MOST_PARTS = 256
CANCELLATION = 1e-8  # A sum of squares below this share of its terms has lost half its digits.


class _LostDigits(Exception):
    """The normal equations are not accurate enough here."""


class PrimalValidation(Validation):
    """Scores folds from sums of the parts' summaries."""

    route: PrimalRoute
    has_free_alphas = True
    _total: NormalEquations | RFactor | None = None

    @cached_property
    def _system(self) -> PrimalSystem:
        return self.route.system(self.Y, np.zeros(0))

    @property
    def _side(self) -> int:
        return self._size + self.Y.shape[1]

    @property
    def _size(self) -> int:
        return 1 + self._system.design.features.width

    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        try:
            values = list(self._each_fold(self.folds, alphas, NormalEquations))
        except _LostDigits:
            values = list(self._each_fold(self.folds, alphas, RFactor))
        return Scores.unpruned(np.stack(values, axis=1))

    def refit(self, alphas: Vector) -> Fit:
        if self._total is None:
            return super().refit(alphas)
        return self.route.fit(replace(self._system, alphas=alphas, summary=self._total), self.Y.is_vector)

    def _each_fold(
        self, folds: Sequence[Fold], alphas: Vector, kind: Any, first: int = 0
    ) -> Iterator[Matrix]:
        """Yield each fold's scores. Folds that overlap in many ways, as repeated shuffles do, take several passes."""
        resources = self.route.runtime.resources()
        memory = min(resources.memory, resources.driver_memory)
        room = min(memory // (32 * (resources.threads_per_worker + 1) * self._side * self._size), MOST_PARTS)
        found = _parts(folds, room if len(folds) > 1 else None)
        if found is None:
            yield from self._each_fold(folds[: len(folds) // 2], alphas, kind, first)
            yield from self._each_fold(folds[len(folds) // 2 :], alphas, kind, first + len(folds) // 2)
            return
        labels, members = found
        summaries = self._summarise(labels, kind)
        self._total = self._unknowns(reduce(operator.add, summaries.values()))

        def summary_of(counts: Vector) -> Any:
            return reduce(
                operator.add, (one for part, one in summaries.items() for _ in range(counts[members[part]]))
            )

        for index, fold in enumerate(folds, first):
            self.route.progress.pulse()
            coefficients = self._solve(self._unknowns(summary_of(fold.train)), alphas)
            self._keep_predictions(
                index, alphas, partial(self._predict_calibration_rows, index, coefficients)
            )
            if isinstance(self.scoring.metric, str):
                yield self.scoring.of_squares(_squares(summary_of(fold.test), coefficients))
            else:
                yield self._score_by_predicting(fold, coefficients)

    def _summarise(self, labels: Vector, kind: Any) -> dict[int, Any]:
        """Each part's summary, always with the column of ones, from which a fold's mean follows."""
        design = self._system.design
        design = design if self.route.data.fit_intercept else replace(design, shift=np.zeros(self._side - 1))
        columns = self.Y, as_rows(labels)
        summaries = self.route.sum_over_rows("summing the folds", columns, _summarise, design, kind, _merged)
        for summary in summaries.values():
            finite(summary.matrix)
            finite(summary.rest)
        return summaries

    def _unknowns(self, summary: Any) -> Any:
        """The summary without its column of ones, unless that is the intercept's."""
        return summary if self.route.data.fit_intercept else summary.without_first()

    def _solve(self, summary: Any, alphas: Vector) -> Matrix:
        """The coefficients, as (1 + width, n_alphas, n_targets), beginning with the intercept."""
        n_targets = self.Y.shape[1]
        coefficients = np.zeros((self._side - n_targets, len(alphas), n_targets))
        with single_threaded_blas():
            for index, alpha in enumerate(alphas):
                solution = summary.solve(np.full(n_targets, alpha), self.route.data.fit_intercept)
                if solution is None:
                    raise _LostDigits
                require_convergence(solution, self.route.tol, "A fold's residual", system="A fold's system")
                coefficients[0, index], coefficients[1:, index] = solution.intercept, solution.coefficients
        return coefficients

    def _score_by_predicting(self, fold: Fold, coefficients: Matrix) -> Matrix:
        X, weights, rows = self.route.data.X, self.route.data.weights, fold.held_out
        predictions = np.empty((len(rows), *coefficients.shape[1:]))
        for span in X.spans(self._system.design.features.rows_at_once * X.row_bytes):
            first, last = np.searchsorted(rows, [span.start, span.stop])
            if last > first:
                predictions[first:last] = self._predict(
                    X.read(span)[rows[first:last] - span.start], coefficients
                )
        Y = dense(self.Y.read())[rows].astype(np.float64)
        return self.scoring(Y, predictions, None if weights is None else weights[rows])

    def _predict_calibration_rows(self, fold: int, coefficients: Matrix, rows: Indices) -> Matrix:
        return self._predict(self.calibration_set.features(fold), coefficients)

    def _predict(self, X: Block, coefficients: Matrix) -> Matrix:
        design, flat = self._system.design, coefficients.reshape(len(coefficients), -1)
        shift = np.zeros(self._side - 1) if design.shift is None else design.shift
        width = design.features.width
        values = design.features(X) @ flat[1:] + flat[0] - shift[:width] @ flat[1:]
        return values.reshape(-1, *coefficients.shape[1:]) + shift[width:]


def _parts(folds: Sequence[Fold], most: int | None) -> tuple[Vector, Indices] | None:
    """Each row's part, and one row of each part; `None` if there would be more than `most`."""
    n_rows = len(folds[0].train)
    is_first = np.zeros(n_rows, bool)
    is_first[0] = True
    everything = [counts for fold in folds for counts in (fold.train, fold.test)]
    for counts in everything:
        is_first[1:] |= counts[1:] != counts[:-1]
    starts = np.flatnonzero(is_first)  # Of runs of like rows: unshuffled folds have only a few.
    labels, n_parts = np.zeros(len(starts), np.int32), 1
    for counts in everything:
        base = int(counts.max()) + 1
        labels *= base
        labels += counts[starts]
        n_parts *= base
        if n_parts > 1 << 16 or counts is everything[-1]:
            numbers = np.cumsum(np.bincount(labels) > 0, dtype=np.int32)
            labels, n_parts = numbers[labels] - 1, int(numbers[-1])
            if most is not None and n_parts > most:
                return None
    members = np.empty(n_parts, np.intp)
    members[labels] = starts
    return np.repeat(labels.astype(np.float32), np.diff(starts, append=n_rows)), members


def _summarise(cache: WorkerCache, blocks: Iterator[list[Any]], design: Design, kind: Any) -> dict[int, Any]:
    summaries: dict[int, Any] = {}
    for X, weights, Y, labels in blocks:
        parts = np.unique(labels).astype(int).tolist()
        for part in parts:
            rows = slice(None) if len(parts) == 1 else np.flatnonzero(labels == part)
            own = X[rows], Y[rows], None if weights is None else weights[rows]
            for A in design.matrices(*own, kind):
                summaries[part] = (
                    summaries[part].including(A) if part in summaries else kind.of(A, design.size)
                )
    return summaries


def _merged(one: dict[int, Any], other: dict[int, Any]) -> dict[int, Any]:
    return one | other | {part: one[part] + other[part] for part in one.keys() & other.keys()}


def _squares(summary: NormalEquations | RFactor, coefficients: Matrix) -> Squares:
    """The held-out sums of squares. An error is A v, where v has the coefficients, and −1 for the target."""
    (size, n_alphas, n_targets), rest = coefficients.shape, summary.rest
    M, B = summary.matrix[:, :size], summary.matrix[:, None, size:]
    sums = summary.matrix[0] if isinstance(summary, NormalEquations) else M[:, 0] @ summary.matrix
    V = np.zeros((size, n_alphas + 1, n_targets))
    V[:, :-1], V[0, -1] = coefficients, sums[size:] / sums[0]
    products = np.tensordot(M, V, 1)
    if isinstance(summary, NormalEquations):
        squares = (V * (products - 2 * B)).sum(axis=0) + rest
        if (
            squares <= CANCELLATION * (np.tensordot(np.sqrt(M.diagonal()), np.abs(V), 1) + np.sqrt(rest)) ** 2
        ).any():
            raise _LostDigits
        table = np.sqrt(squares)
    else:
        table = np.hypot(column_norms((products - B).reshape(size, -1)).reshape(-1, n_targets), rest)
        terms = np.tensordot(column_norms(M), np.abs(V), 1) + np.hypot(column_norms(B[:, 0]), rest)
        table[table < CANCELLATION**1.75 * terms] = 0  # Only rounding.
    return Squares(table[:-1], table[-1], float(sums[0]))
