"""Score a model on a file or on a job's held-out rows, a block at a time."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, spans
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.tables.column_reader import ColumnReader
from bigkrr.data.tables.spelling import Levels, codes_in, emptied
from bigkrr.data.tables.table import Table
from bigkrr.data.training.levels import label_codes
from bigkrr.data.training.missing_codes import CodeFinder
from bigkrr.data.training.moments import Moments
from bigkrr.data.training.training_set import Examples, TrainingSet
from bigkrr.errors import InputError, warn_caller
from bigkrr.jobs.applied_model import AppliedModel, open_model, row_positions
from bigkrr.jobs.class_scores import ClassScorer, class_values
from bigkrr.jobs.options import JobSettings
from bigkrr.jobs.plots import Comparison
from bigkrr.model.model import codes_of
from bigkrr.routes.folds import Squares
from bigkrr.rows.sources import BLOCK_BYTES, Rows
from bigkrr.rows.views import Submatrix
from bigkrr.storage.folder import Location

USUAL_LEVEL = 0.95
Scores = dict[str, Any]
FIRST_SCORED_ROWS = 2000  # Of a hold-out, however little time is left.


class Scorer:
    """RMSE, MAE and R² of numbers. Every row counts the same."""

    def __init__(self, target: Target) -> None:
        self.n_samples = 0
        self._target = target
        self._squares: Squares | None = None
        self._absolutes = np.zeros(len(target.names))

    def add(self, actual: Matrix, predicted: Matrix) -> None:
        actual = np.asarray(actual, np.float64)
        predicted = np.asarray(predicted).reshape(len(predicted), -1)
        if actual.shape[1] != predicted.shape[1]:
            raise InputError(
                f"The model predicts {predicted.shape[1]} target(s), but y has {actual.shape[1]}."
            )
        errors = actual - predicted
        self.n_samples += len(actual)
        squares = Squares.of(actual, predicted[:, None])
        self._squares = squares if self._squares is None else self._squares + squares
        self._absolutes += np.abs(errors).sum(axis=0)

    def scores(self) -> Scores:
        """The scores over all targets, and under "targets" for each if there are several."""
        names = self._target.names
        scores = {"n_samples": self.n_samples, **self._of(range(len(names)))}
        if len(names) > 1:
            scores["targets"] = {name: self._of([index]) for index, name in enumerate(names)}
        return scores

    def _of(self, targets: Sequence[int]) -> Scores:
        assert self._squares is not None
        errors, r2 = self._squares.errors[0, targets], self._squares.scores("r2")[0, targets]
        return {
            "rmse": float(np.hypot.reduce(errors) / np.sqrt(len(errors) * self.n_samples)),
            "mae": float(self._absolutes[targets].mean() / self.n_samples),
            "r2": float(r2.mean()) if self._squares.spread[targets].all() else None,  # None for a constant.
        }


class Coverage:
    """The share of the targets inside their intervals, and those intervals' mean width."""

    def __init__(self, level: float) -> None:
        self._level, self._count, self._inside, self._width = level, 0, 0, 0.0

    def add(self, actual: Matrix, ends: Matrix) -> None:
        """Count a block. `ends` has each target's low and high end side by side."""
        low, high = ends[:, ::2], ends[:, 1::2]
        if actual.shape == low.shape:  # The scorer refuses any other.
            self._count += actual.size
            self._inside += int(np.count_nonzero((low <= actual) & (actual <= high)))
            self._width += float((high - low).sum())

    def scores(self) -> Scores:
        if not self._count:
            return {}
        return {
            "level": self._level,
            "coverage": self._inside / self._count,
            "width": self._width / self._count,
        }


def _scorer_of(
    estimator: Any, target: Target
) -> tuple[Scorer | ClassScorer, Callable[[Block | Rows], Matrix]]:
    """The scorer that suits the target, and the function of encoded rows whose values it takes."""
    if target.labels is None:
        return Scorer(target), estimator.predict_encoded
    scorer = ClassScorer(len(target.labels), hasattr(estimator, "predict_proba"))
    return scorer, partial(class_values, estimator)


def score_holdout(estimator: Any, data: TrainingSet, seconds: float) -> Scores:
    """The scores on held-out rows, and under "baseline" those of the training mean or class frequencies.

    If all the rows would take more than these seconds, a random sample is scored.
    """
    assert data.test is not None
    target = data.encoding.target
    scorer, predict = _scorer_of(estimator, target)
    if isinstance(scorer, ClassScorer):
        counts = np.array(estimator.model_.class_counts)
        for block, actual in _held_out_blocks(data.test, len(counts), seconds):
            scorer.add(actual, predict(block))
        return {**scorer.scores(), "baseline": scorer.baseline(counts)}
    baseline, mean = Scorer(target), _training_mean(data)
    for block, actual in _held_out_blocks(data.test, 1, seconds):
        scorer.add(actual, predict(block))
        baseline.add(actual, np.broadcast_to(mean, actual.shape))
    return {**scorer.scores(), "baseline": baseline.scores()}


def _held_out_blocks(test: Examples, width: int, seconds: float) -> Iterator[tuple[Block | Rows, Matrix]]:
    """Blocks of rows beside their targets, for as long as the time allows. A target has `width` predicted values."""
    X, y, end = test.X, test.y, time.monotonic() + seconds
    most_rows = y.block_rows(BLOCK_BYTES // width)
    if math.isinf(seconds):
        # The rows go unread, so that the workers read those that they can.
        yield from ((Submatrix(X, span), y.read(span)) for span in spans(len(y), most_rows))
        return
    order, size, n_done = np.random.default_rng(0).permutation(len(X)), FIRST_SCORED_ROWS, 0
    while size > 0 and len(rows := np.sort(order[n_done : n_done + size])):
        began = time.monotonic()
        yield X.take(rows), y.take(rows)
        now, n_done = time.monotonic(), n_done + len(rows)
        size = min(int(len(rows) * min((end - now) / (now - began + 1e-9), 4)), 4 * X.block_rows(), most_rows)
    if n_done < len(X):
        warn_caller(f"The time allowed scoring only {n_done:,} of {len(X):,} held-out rows, at random.")


def _training_mean(data: TrainingSet) -> Vector:
    moments = Moments(data.train.y.shape[1])
    for of_block in data.mapper(data.train.y, Moments.of):
        moments.merge(of_block)
    return moments.mean


def score_model(
    model: Location,
    data: Any,
    settings: JobSettings,
    plot: str | None = None,
    level: float | None = None,
    has_intervals: bool = True,
) -> Scores:
    """The model's scores on those rows of `data` that have a target."""
    with open_model(model, settings) as applied:
        scorer, applied.evaluate = _scorer_of(applied.estimator, applied.target)
        if level is not None or (has_intervals and applied.has_intervals(USUAL_LEVEL)):
            applied.add_intervals(level or USUAL_LEVEL)
        wanted = settings["target"] or applied.target.names
        source = applied.open(data, wanted)
        if isinstance(source, Table) and settings["y"] is None:
            pairs = _pairs_in_table(applied, source, source.columns.find_all(wanted))
        else:
            pairs = _pairs_with_array(applied, source)
        comparison = Comparison(applied.target) if plot else None
        coverage = Coverage(level or USUAL_LEVEL)
        finder = CodeFinder(len(applied.target.names), applied.options.real_values)
        for actual, predicted in pairs:
            actual = actual if applied.target.labels else emptied(actual, codes_in(applied.options.na_values))
            if (has_target := ~np.isnan(actual).any(axis=1)).any():
                if applied.extra_names:
                    predicted, ends = np.split(predicted, [len(applied.target.names)], axis=1)
                    coverage.add(actual[has_target], ends[has_target])
                scorer.add(actual[has_target], predicted[has_target])
                finder.add(actual[has_target])
                if comparison:
                    shown = codes_of(predicted) if applied.target.labels else predicted
                    comparison.add(actual[has_target], shown[has_target])
        if not scorer.n_samples:
            raise InputError(f"{source.name}: no row has a value for the target.")
        if not applied.target.labels and (code := finder.found()):
            raise code.error(f'{source.name}: the target "{applied.target.names[code.column]}"')
        if comparison and plot:
            comparison.plot(plot)
        scores, counts = scorer.scores(), applied.estimator.model_.class_counts
        if counts and isinstance(scorer, ClassScorer):
            scores["baseline"] = scorer.baseline(np.array(counts))
        return {
            **scores,
            **coverage.scores(),
            "n_without_target": applied.n_rows - scorer.n_samples,
            **applied.drift.counts(),
        }


def _pairs_in_table(applied: AppliedModel, table: Table, names: list[str]) -> Iterator[tuple[Matrix, Matrix]]:
    """Blocks of actual values, with NaN where there is none, each beside its predictions."""
    target = applied.target
    spellings, levels = (
        dict(enumerate(target.spellings)),
        Levels(target.labels or (), applied.options.na_values),
    )
    readers = [
        ColumnReader(table, name, "text" if target.labels else "number", levels, spellings.get(i))
        for i, name in enumerate(names)
    ]
    for predicted, batch in applied.predict(table, names):
        assert batch is not None
        yield np.column_stack([reader.read(batch) for reader in readers]), predicted


def _pairs_with_array(applied: AppliedModel, source: Table | ArraySource) -> Iterator[tuple[Matrix, Matrix]]:
    y = applied.inputs.targets_beside(
        source if isinstance(source, ArraySource) else ArraySource(source.name, {})
    )
    if y is None:
        raise InputError(f"{source.name} holds no y. Give a file of targets with --y.")
    labels = applied.target.labels
    levels = Levels(labels or (), applied.options.na_values)
    for predicted, batch in applied.predict(source):
        if applied.n_rows > len(y):
            raise InputError(f"{source.name} has more rows than the {len(y):,} of {y.name}.")
        places = row_positions(batch, len(predicted))
        actual = y.read(slice(applied.n_rows - places[-1] - 1, applied.n_rows))[places]
        yield actual if labels is None else label_codes(actual[:, 0], levels)[:, None], predicted
    if applied.n_rows < len(y):
        raise InputError(f"{source.name} has {applied.n_rows:,} rows, but {y.name} has {len(y):,}.")
