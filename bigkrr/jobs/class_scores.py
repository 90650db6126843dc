"""A classifier's scores, summed a block at a time in bounded memory."""

from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.data.tables.spelling import UNSEEN
from bigkrr.errors import warn_caller
from bigkrr.estimators.inputs import Encoded
from bigkrr.model.model import codes_of
from bigkrr.rows.sources import Rows

MOST_VALUES = 1_000_000  # That are ranked exactly, in all the classes together.
LEAST_VALUES = 2000  # For each class, however many there are.
LEAST_PROBABILITY = np.finfo(np.float64).eps  # As in scikit-learn's `log_loss`.


def class_values(estimator: Any, Z: Block | Rows) -> Matrix:
    """A classifier's log-probabilities for encoded rows, or its decision values if it has no probabilities."""
    has_probabilities = hasattr(estimator, "predict_proba")
    return (estimator.predict_log_proba if has_probabilities else estimator.decision_function)(Encoded(Z))


class RankSketch:
    """Distinct values, largest first, with their counts. It is exact for up to `size` of them.

    Past that, neighbours whose ranks are within a constant factor merge. So the top ranks, on which precision
    depends, stay the finest. A random one of them takes their count, so that the errors of many merges cancel.
    """

    def __init__(self, size: int) -> None:
        self._size, self._random = size, np.random.default_rng(0)
        self._values: Vector = np.empty(0)
        self._counts: Vector = np.empty(0)
        self._waiting: list[Vector] = []
        self._n_waiting = 0

    def add(self, values: Vector) -> None:
        self._waiting.append(values)
        self._n_waiting += len(values)
        if self._n_waiting > self._size and len(self.counted()[0]) > self._size:
            self._merge()

    def counted(self) -> tuple[Vector, Vector]:
        """The values so far, and their counts."""
        negated, places = np.unique(-np.concatenate([self._values, *self._waiting]), return_inverse=True)
        self._counts = np.bincount(places, np.concatenate([self._counts, np.ones(self._n_waiting)]))
        self._values, self._waiting, self._n_waiting = -negated, [], 0
        return self._values, self._counts

    def _merge(self) -> None:
        ranks = np.concatenate([[0], self._counts.cumsum()])
        steps = (np.log1p(ranks) * (self._size // 2 / np.log1p(ranks[-1]))).astype(np.intp)
        # A value that spans a whole step stays alone, and so keeps its ties.
        starts = np.flatnonzero((np.diff(steps[:-1], prepend=-1) > 0) | (np.diff(steps) > 1))
        self._counts = np.add.reduceat(self._counts, starts)
        drawn = ranks[starts] + self._random.integers(self._counts.astype(np.int64))
        self._values = self._values[np.searchsorted(ranks, drawn, "right") - 1]


def curve_areas(positives: RankSketch, negatives: RankSketch) -> tuple[float, float]:
    """The area under the ROC curve, and the average precision, of one class against the rest."""
    (values, counts), (others, other_counts) = positives.counted(), negatives.counted()
    running = np.concatenate([[0], other_counts.cumsum()])
    above = running[np.searchsorted(-others, -values, "left")]
    false_positives = running[np.searchsorted(-others, -values, "right")]
    true_positives = counts.cumsum()
    return (
        1 - np.average(above + false_positives, weights=counts) / (2 * running[-1]),  # A tie counts half.
        np.average(true_positives / (true_positives + false_positives), weights=counts),
    )


class ClassScorer:
    """Accuracy, balanced accuracy, log-loss, ROC AUC and average precision, from `class_values`.

    Every row counts the same. Labels that the model does not know are one further class, which it never predicts.
    """

    def __init__(self, n_classes: int, has_probabilities: bool) -> None:
        self.n_samples = 0
        self._has_probabilities, self._loss = has_probabilities, 0.0
        self._counts, self._right = np.zeros((2, n_classes + 1))  # The last entry is for unseen labels.
        ranked = range(n_classes) if n_classes > 2 else [1]
        size = max(MOST_VALUES // len(ranked), LEAST_VALUES)
        self._sketches = {code: (RankSketch(size), RankSketch(size)) for code in ranked}

    def add(self, actual: Matrix, values: Matrix) -> None:
        """Count a block: a column of label codes, and the rows' `class_values`."""
        codes, values = actual[:, 0].astype(np.intp), values.reshape(len(values), -1)
        is_known, size = codes != UNSEEN, len(self._counts)
        self.n_samples += len(codes)
        self._counts += np.bincount(np.where(is_known, codes, size - 1), minlength=size)
        self._right += np.bincount(codes[codes_of(values) == codes], minlength=size)
        if self._has_probabilities:
            own = np.where(is_known, values[np.arange(len(codes)), codes], -np.inf)
            self._loss -= np.maximum(own, np.log(LEAST_PROBABILITY)).sum()
        columns = values.T[-len(self._sketches) :]
        for (code, (positives, negatives)), column in zip(self._sketches.items(), columns, strict=True):
            positives.add(column[codes == code])
            negatives.add(column[codes != code])

    def scores(self) -> dict[str, Any]:
        if n_unseen := int(self._counts[-1]):
            each = f", and each has a log-loss of {-np.log(LEAST_PROBABILITY):.0f}" * self._has_probabilities
            warn_caller(
                f"{n_unseen:,} of the {self.n_samples:,} scored rows have a label that no training row had. "
                f"They count as errors{each}."
            )
        areas = [curve_areas(*self._sketches[code]) for code in self._ranked_classes()]
        return {**self._summary(self._right, self._loss, areas), "n_unseen_labels": n_unseen}

    def baseline(self, training_counts: Vector) -> dict[str, Any]:
        """The scores of predicting, for every row, the classes' frequencies among the training rows."""
        shares = np.append(training_counts / training_counts.sum(), 0)
        right = self._counts * (np.arange(len(shares)) == shares.argmax())
        loss = -self._counts @ np.log(np.maximum(shares, LEAST_PROBABILITY))
        areas = [(0.5, self._counts[code] / self.n_samples) for code in self._ranked_classes()]
        return self._summary(right, loss, areas)

    def _ranked_classes(self) -> list[int]:
        """The classes that have curves: some of the rows are in them, but not all."""
        return [code for code in self._sketches if 0 < self._counts[code] < self.n_samples]

    def _summary(self, right: Vector, loss: float, areas: list[tuple[float, float]]) -> dict[str, Any]:
        roc_auc, average_precision = np.mean(areas, axis=0).tolist() if areas else (None, None)
        is_present = self._counts > 0
        return {
            "n_samples": self.n_samples,
            "accuracy": float(right.sum() / self.n_samples),
            "balanced_accuracy": float(np.mean(right[is_present] / self._counts[is_present])),
            **({"log_loss": float(loss / self.n_samples)} if self._has_probabilities else {}),
            "roc_auc": roc_auc,
            "average_precision": average_precision,
        }
