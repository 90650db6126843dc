"""Cross-validation on the primal route: one pass serves every penalty, every fold and the refit.

Rows that all the folds treat alike form a part, and each part has a summary. A fold's training rows and its
held-out rows are sums of parts, so nothing is ever subtracted.
"""

import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_dots
from bigkrr.errors import InputError, PrecisionWarning
from bigkrr.kernels.features import feature_map
from bigkrr.model.function import Model
from bigkrr.operators.tiles.tiled import NOT_FINITE
from bigkrr.routes.primal import Design, solve_primal
from bigkrr.routes.route import primal_model
from bigkrr.routes.task import Task
from bigkrr.rows.conversion import as_rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.passes import stream
from bigkrr.runtime.site import Site
from bigkrr.solvers.least_squares import Products, Triangle
from bigkrr.tuning.dual_folds import Scores
from bigkrr.tuning.folds import Fold, Scoring, Squares

MOST_PARTS = 256
CANCELLATION = 1e-8  # A sum of squares below this share of its terms has lost half its digits.


class _LostDigits(Exception):
    """The normal equations are not accurate enough here."""


class PrimalValidation:
    def __init__(self, task: Task, folds: Sequence[Fold], scoring: Scoring, fit_intercept: bool) -> None:
        self._task, self._folds, self._scoring, self._fit_intercept = task, folds, scoring, fit_intercept
        features = feature_map(task.kernel, task.dataset.X.shape[1])
        assert features is not None
        self._design = Design.of(task.dataset, features, fit_intercept)
        self._side = 1 + features.width + task.dataset.Y.shape[1]
        self._total: Products | Triangle | None = None

    def scores(self, alphas: Vector) -> Scores:
        try:
            values = list(self._each_fold(self._folds, alphas, Products))
        except _LostDigits:
            values = list(self._each_fold(self._folds, alphas, Triangle))
        return Scores(np.stack(values, axis=1), np.zeros(len(alphas), bool))

    def refit(self, alphas: Vector) -> Model:
        """On all the rows, with one penalty for each target."""
        task, total = self._task, self._total
        assert total is not None
        solution, name = (
            total.solve(alphas, self._fit_intercept),
            "qr" if isinstance(total, Triangle) else "cholesky",
        )
        if solution is None:
            solution, name = solve_primal(task.session.runtime, task.dataset, self._design, alphas)
        return primal_model(task, self._design, solution, name, alphas)

    def _each_fold(self, folds: Sequence[Fold], alphas: Vector, kind: Any) -> Iterator[Matrix]:
        """Folds that overlap in many ways, as repeated shuffles do, take several passes."""
        resources = self._task.session.resources()
        memory = min(resources.memory, resources.driver_memory)
        room = min(memory // (32 * (resources.threads_per_worker + 1) * self._side**2), MOST_PARTS)
        found = _parts(folds, room if len(folds) > 1 else None)
        if found is None:
            yield from self._each_fold(folds[: len(folds) // 2], alphas, kind)
            yield from self._each_fold(folds[len(folds) // 2 :], alphas, kind)
            return
        labels, members = found
        summaries = self._summarise(labels, kind)
        self._total = self._unknowns(reduce(operator.add, summaries.values()))

        def summary_of(counts: Vector) -> Any:
            return reduce(
                operator.add, (one for part, one in summaries.items() for _ in range(counts[members[part]]))
            )

        for fold in folds:
            self._task.session.progress.pulse()
            coefficients = self._solve(self._unknowns(summary_of(fold.train)), alphas)
            if isinstance(self._scoring.metric, str):
                yield self._scoring.of_squares(_squares(summary_of(fold.test), coefficients))
            else:
                yield self._score_by_predicting(fold, coefficients)

    def _summarise(self, labels: Vector, kind: Any) -> dict[int, Any]:
        """Always with the column of ones, from which a fold's mean follows."""
        dataset, design = self._task.dataset, self._design
        design = design if self._fit_intercept else replace(design, shift=np.zeros(self._side - 1))
        block_rows = min(dataset.X.block_rows(), max(4_000_000 // dataset.Y.row_bytes, 1))
        sources = dataset.X, dataset.Y, dataset.weights, as_rows(labels)
        waves = stream(
            self._task.session.runtime,
            "summing the folds",
            sources,
            block_rows,
            _summarise,
            (design, kind),
            _merged,
        )
        summaries = reduce(_merged, waves)
        if not all(np.isfinite(summary.matrix).all() for summary in summaries.values()):
            raise InputError(NOT_FINITE)
        return summaries

    def _unknowns(self, summary: Any) -> Any:
        """Without the column of ones, unless it is the intercept's."""
        if self._fit_intercept:
            return summary
        if isinstance(summary, Products):
            return Products(summary.matrix[1:, 1:])
        return Triangle.of(summary.matrix[:, 1:])

    def _solve(self, summary: Any, alphas: Vector) -> Matrix:
        """(1 + width, n_alphas, n_targets), beginning with the intercept."""
        n_targets = self._task.dataset.Y.shape[1]
        coefficients = np.zeros((self._side - n_targets, len(alphas), n_targets))
        with single_threaded_blas():
            for index, alpha in enumerate(alphas):
                if (solution := summary.solve(np.full(n_targets, alpha), self._fit_intercept)) is None:
                    raise _LostDigits
                if solution.is_singular:
                    message = "A fold's system is singular, so its solution of least norm is scored."
                    warnings.warn(message, PrecisionWarning, stacklevel=2)
                coefficients[1 - self._fit_intercept :, index] = solution.coefficients
        return coefficients

    def _score_by_predicting(self, fold: Fold, coefficients: Matrix) -> Matrix:
        dataset, design, rows = self._task.dataset, self._design, fold.held_out
        features, flat = design.features, coefficients.reshape(len(coefficients), -1)
        shift = np.zeros(self._side - 1) if design.shift is None else design.shift
        predictions = np.empty((len(rows), flat.shape[1]))
        for span in dataset.X.spans(features.rows_at_once * dataset.X.row_bytes):
            first, last = np.searchsorted(rows, [span.start, span.stop])
            if last > first:
                predictions[first:last] = (
                    features(dataset.X.read(span)[rows[first:last] - span.start]) @ flat[1:]
                )
        predictions += flat[0] - shift[: features.width] @ flat[1:]
        predictions = predictions.reshape(len(rows), *coefficients.shape[1:]) + shift[features.width :]
        weights = dataset.read_weights()
        return self._scoring(
            dataset.read_targets()[rows], predictions, None if weights is None else weights[rows]
        )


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


def _summarise(site: Site, blocks: Iterator[list[Any]], design: Design, kind: Any) -> dict[int, Any]:
    summaries: dict[int, Any] = {}
    for X, Y, weights, labels in blocks:
        parts = np.unique(labels).astype(int).tolist()
        for part in parts:
            rows = slice(None) if len(parts) == 1 else np.flatnonzero(labels == part)
            own = X[rows], Y[rows], None if weights is None else weights[rows]
            for A in design.matrices(*own, kind is Products, least_rows=design.features.width):
                summaries[part] = summaries[part].including(A) if part in summaries else kind.of(A)
    return summaries


def _merged(one: dict[int, Any], other: dict[int, Any]) -> dict[int, Any]:
    return one | other | {part: one[part] + other[part] for part in one.keys() & other.keys()}


def _squares(summary: Products | Triangle, coefficients: Matrix) -> Squares:
    """A held-out error is A v, where v has the coefficients above −1 for the target. So is a deviation."""
    M, (size, n_alphas, n_targets) = summary.matrix, coefficients.shape
    sums = M[0] if isinstance(summary, Products) else M[:, 0] @ M
    V = np.zeros((size + n_targets, n_alphas + 1, n_targets))
    V[:size, :-1], V[0, -1], V[size:] = coefficients, sums[size:] / sums[0], -np.eye(n_targets)[:, None]
    V = V.reshape(len(V), -1)
    if isinstance(summary, Products):
        squares = column_dots(V, M @ V)
        if (squares < CANCELLATION * (np.sqrt(M.diagonal()) @ np.abs(V)) ** 2).any():
            raise _LostDigits
    else:
        squares = np.sum((M @ V) ** 2, axis=0)
        squares[squares < (CANCELLATION**1.75 * np.linalg.norm(M, axis=0) @ np.abs(V)) ** 2] = (
            0  # Only rounding.
        )
    table = squares.reshape(n_alphas + 1, n_targets)
    return Squares(table[:-1], table[-1], float(sums[0]))
