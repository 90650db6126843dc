"""What cross-validation offers on any route, and the out-of-fold predictions that it keeps for calibration."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.data.dataset import Dataset
from bigkrr.model.calibration import MOST_ROWS, MOST_TARGETS, HeldOut
from bigkrr.model.function import Fit
from bigkrr.routes.folds import Fold, Scoring
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import column_batches

FOLDS_AT_ONCE = 10
COLUMN_BYTES = 400  # For each row: several times what a column takes, which leaves room for the factor.
LEAST_FOLDS = 5
MOST_GROUPS = 10
MOST_BYTES = 32_000_000

FoldPredictions = dict[tuple[int, float], Matrix]  # By fold and alpha: (rows, targets).


class CalibrationSet:
    """Some held-out rows of each fold, whose predictions are kept to calibrate the winner's intervals."""

    def __init__(self, dataset: Dataset, folds: Sequence[Fold], seed: int) -> None:
        self._dataset, self._folds, random = dataset, folds, np.random.default_rng([seed, 11])
        wanted = min(MOST_ROWS // 2, len(dataset.X), MOST_BYTES // dataset.X.row_bytes + 1)
        totals = np.cumsum([np.count_nonzero(fold.test) for fold in folds])
        count = min(max(LEAST_FOLDS, int(np.searchsorted(totals, wanted)) + 1), len(folds))
        self.rows: dict[int, Indices] = {}  # Rising, by fold.
        for index in range(count * (dataset.Y.shape[1] <= MOST_TARGETS)):
            held = np.flatnonzero(folds[index].test)
            self.rows[index] = np.sort(
                random.choice(held, min(len(held), -(-wanted // count)), replace=False)
            )

    def features(self, fold: int) -> Block:
        return self._X[self._spans[fold]]

    def held_out(self, fold_predictions: FoldPredictions, alphas: Vector) -> list[HeldOut]:
        """The errors under one penalty for each target. Many folds go in groups, each as if left out at once."""
        if not self.rows:
            return []
        dataset, rows, parts = self._dataset, np.concatenate(list(self.rows.values())), []
        by_target = [
            np.concatenate([fold_predictions[fold, alpha][:, target] for fold in self.rows])
            for target, alpha in enumerate(alphas)
        ]
        values = np.column_stack(by_target)
        errors = dense(dataset.Y.take(rows)) - values
        is_used = (
            np.ones(len(rows), bool) if dataset.weights is None else dataset.weights.take(rows)[:, 0] > 0
        )
        for group in np.array_split(list(self.rows), min(len(self.rows), MOST_GROUPS)):
            own = np.arange(self._spans[group[0]].start, self._spans[group[-1]].stop)
            if len(own := own[is_used[own]]):
                counts = np.minimum.reduce([self._folds[i].train for i in group])
                parts.append(HeldOut(self._X[own], values[own], errors[own], counts))
        return parts

    @cached_property
    def _X(self) -> Block:
        return self._dataset.X.take(np.concatenate(list(self.rows.values())))

    @cached_property
    def _spans(self) -> list[slice]:
        ends = np.cumsum([len(rows) for rows in self.rows.values()])
        return [slice(end - len(rows), end) for end, rows in zip(ends, self.rows.values(), strict=True)]


def among(rows: Indices, predictions: Matrix, wanted: Indices) -> Matrix:
    """The predictions for some of these rising rows."""
    return predictions[np.searchsorted(rows, wanted)]


@dataclass(frozen=True)
class Scores:
    """How some penalties fared with one kernel."""

    values: Matrix  # (n_alphas, n_folds, n_targets or 1)
    is_pruned: Vector  # For each alpha: whether it lost so clearly that its solves were left unfinished.

    @classmethod
    def unpruned(cls, values: Matrix) -> "Scores":
        return cls(values, np.zeros(len(values), bool))


@dataclass(frozen=True)
class Batches:
    """How many folds, penalties and targets are solved together."""

    folds: int
    alphas: int
    targets: int

    @classmethod
    def within(cls, memory: int, shape: tuple[int, int], n_folds: int, n_alphas: int) -> "Batches":
        """The largest batches that fit in `memory`. `shape` is that of a batch of the targets."""
        room = max(memory // (COLUMN_BYTES * shape[0] * shape[1]), 1)
        alphas = min(n_alphas, room)
        return cls(min(n_folds, FOLDS_AT_ONCE, room // alphas), alphas, shape[1])


@dataclass
class Validation(ABC):
    """Cross-validation of one kernel, whose open route serves every penalty and the refit."""

    route: Any
    Y: Rows
    folds: Sequence[Fold]
    scoring: Scoring
    batches: Batches
    calibration_set: CalibrationSet
    fold_predictions: FoldPredictions

    has_free_alphas = False  # Whether further penalties cost next to nothing.

    @property
    def least_alpha(self) -> float:
        """The penalty below which float64 is known not to solve these folds."""
        return 0.0

    @abstractmethod
    def scores(self, alphas: Vector, bar: float | None) -> Scores:
        """Score these penalties. With a `bar`, the best score of any other kernel, clear losers may be pruned."""

    def scores_of_all(self, alphas: Vector, bar: float | None) -> Scores:
        """Score these penalties for all the targets, a batch of them at a time."""
        if (width := self._targets_at_once) >= self.Y.shape[1]:
            return self.scores(alphas, bar)
        parts = [replace(self, Y=own).scores(alphas, None).values for _, own in column_batches(self.Y, width)]
        return Scores.unpruned(self._joined(parts))

    def refit(self, alphas: Vector) -> Fit:
        """Fit on all the rows, with one penalty for each target."""
        return self.route.fit_targets(self.Y, alphas, self.batches.targets)

    def _shape(self, alphas: Vector) -> tuple[int, int, int]:
        """The shape of these penalties' `Scores.values`."""
        return len(alphas), len(self.folds), self.Y.shape[1] if self.scoring.per_target else 1

    def _weighted(self, counts: Vector) -> Rows:
        """The weights of the rows, if each counts so many times."""
        weights = self.route.data.weights
        return MemoryRows(counts if weights is None else counts * weights, "sample_weight")

    def _keep_predictions(self, fold: int, alphas: Vector, predict: Callable[[Indices], Matrix]) -> None:
        """Keep the fold's predictions of its calibration rows. `predict` gives (rows, alphas, targets)."""
        if fold in self.calibration_set.rows:
            predictions = predict(self.calibration_set.rows[fold])
            self.fold_predictions.update(
                {(fold, alpha): predictions[:, index] for index, alpha in enumerate(alphas.tolist())}
            )

    @property
    def _targets_at_once(self) -> int:
        return self.batches.targets if self.scoring.is_mean_of_targets else self.Y.shape[1]

    def _joined(self, parts: list[Matrix]) -> Matrix:
        if self.scoring.per_target or len(parts) == 1:
            return np.concatenate(parts, axis=-1)
        widths = [span.stop - span.start for span in spans(self.Y.shape[1], self._targets_at_once)]
        return np.average(parts, axis=0, weights=widths)
