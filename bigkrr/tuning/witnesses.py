"""Some held-out rows of a search, whose predictions are kept to calibrate the winner's intervals."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense
from bigkrr.data.dataset import Dataset
from bigkrr.model.calibration import MOST_ROWS, MOST_TARGETS, HeldOut
from bigkrr.tuning.folds import Fold

LEAST_FOLDS = 5
MOST_BUNCHES = 10
MOST_BYTES = 32_000_000

Testimony = dict[tuple[int, float], Matrix]  # By fold and alpha: (rows, targets).


class Witnesses:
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

    def held_out(self, testimony: Testimony, alphas: Vector) -> list[HeldOut]:
        """For one penalty for each target. Many folds go in bunches, each as if all its rows were left out at once."""
        if not self.rows:
            return []
        dataset, rows, parts = self._dataset, np.concatenate(list(self.rows.values())), []
        by_target = [
            np.concatenate([testimony[fold, alpha][:, target] for fold in self.rows])
            for target, alpha in enumerate(alphas)
        ]
        errors = dense(dataset.Y.take(rows)) - np.column_stack(by_target)
        is_used = (
            np.ones(len(rows), bool) if dataset.weights is None else dataset.weights.take(rows)[:, 0] > 0
        )
        for bunch in np.array_split(list(self.rows), min(len(self.rows), MOST_BUNCHES)):
            own = np.arange(self._spans[bunch[0]].start, self._spans[bunch[-1]].stop)
            if len(own := own[is_used[own]]):
                parts.append(
                    HeldOut(
                        self._X[own], errors[own], np.minimum.reduce([self._folds[i].train for i in bunch])
                    )
                )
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
