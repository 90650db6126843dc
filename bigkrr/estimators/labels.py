"""Class labels as the numbers that a classifier is fitted on."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import type_of_target

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, ratio
from bigkrr.errors import InputError
from bigkrr.rows.sources import Rows

MAX_CLASSES = 1000
LEAST_CLASS_WEIGHT = 1e-9  # Of the mean. A target must still show its class.


class LabelRows(Rows):
    """What each row's class stands for, looked up as the labels are read. `values` are those of the classes."""

    def __init__(
        self, labels: Rows, values: Vector, table: Matrix, name: str, factors: Rows | None = None
    ) -> None:
        super().__init__((len(labels), *table.shape[1:]), np.float64, name)
        self._labels, self._values, self._factors = labels, values, factors
        self._table = table.reshape(len(values), -1)

    def _read(self, rows: slice, columns: slice) -> Block:
        block = self._table[np.searchsorted(self._values, dense(self._labels.read(rows))[:, 0]), columns]
        return block if self._factors is None else block * self._factors.read(rows)

    def stamp(self) -> Hashable | None:
        stamps = tuple(rows.stamp() for rows in (self._labels, self._factors) if rows is not None)
        return None if None in stamps else stamps


def signs_of(labels: Rows, values: Vector) -> Rows:
    """+1 in the column of each row's class, and −1 elsewhere. Two classes need only the second's column."""
    signs = 2 * np.eye(len(values)) - 1
    return LabelRows(labels, values, signs[:, 1] if len(values) == 2 else signs, "y")


def distinct_values(labels: Rows) -> Vector:
    """The sorted distinct labels. Reading stops once there are too many to be classes."""
    values = np.zeros(0, labels.dtype)
    for span in labels.spans():
        if len(values := np.union1d(values, dense(labels.read(span)))) > MAX_CLASSES:
            break
    return values


def encode_labels(labels: Vector) -> tuple[Vector, Indices]:
    """The sorted classes, and each row's place among them."""
    if (is_missing := pd.isna(labels)).any():
        raise InputError(f"y contains NaN or no label at row {is_missing.argmax()}. Remove such rows.")
    try:
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError("Unknown label type: y mixes kinds of labels, such as text and numbers.") from None
    if classes.dtype.kind == "f" and not np.isfinite(classes).all():
        raise InputError("y contains infinity. Remove such rows.")
    with warnings.catch_warnings(action="ignore"):  # About there being many classes for so few values.
        kind = "binary" if classes.dtype.kind == "S" else type_of_target(classes)
    if kind not in ("binary", "multiclass"):
        raise InputError(
            f"Unknown label type: {kind}. A classifier takes text or whole numbers; use a regressor for others."
        )
    if len(classes) < 2:
        raise InputError("y has only one class, so there is nothing to learn.")
    if len(classes) > MAX_CLASSES:
        raise InputError(f"y has {len(classes):,} classes or more, and the limit is {MAX_CLASSES:,}.")
    return classes, codes


def weigh_classes(
    class_weight: Any, classes: Vector, labels: Rows, values: Vector, weights: Rows | None
) -> Rows | None:
    """Each row's weight, times that of its class."""
    factors = _class_factors(class_weight, classes, _totals(labels, values, weights))
    return weights if class_weight is None else LabelRows(labels, values, factors, "sample_weight", weights)


def weighted_signs(
    class_weight: Any, classes: Vector, labels: Rows, values: Vector, weights: Rows | None
) -> tuple[Rows, Rows | None, Vector]:
    """Targets that carry each class's mean weight w, what that leaves of the rows' weights, and w.

    A fit that nearly interpolates ignores the rows' weights. These targets have the largest mean for the class
    with the largest w · probability, however they are fitted.
    """
    totals = _totals(labels, values, weights)
    counts = _totals(labels, values, None)
    means = np.where(totals > 0, ratio(totals, counts), 1)
    own = _class_factors(class_weight, classes, totals) * means
    own = np.maximum(own * counts.sum() / (own @ counts), LEAST_CLASS_WEIGHT)
    table = own * [-1, 1] if len(values) == 2 else 2 * np.diag(own) - 1
    left = weights and LabelRows(labels, values, 1 / means, "sample_weight", weights)
    return LabelRows(labels, values, table, "y"), left, own


def _totals(labels: Rows, values: Vector, weights: Rows | None) -> Vector:
    totals = np.zeros(len(values))
    for span in labels.spans():
        codes = np.searchsorted(values, dense(labels.read(span))[:, 0])
        totals += np.bincount(codes, weights and weights.read(span)[:, 0], len(values))
    return totals


def _class_factors(class_weight: Any, classes: Vector, totals: Vector) -> Vector:
    if class_weight is None:
        factors = np.ones(len(classes))
    elif isinstance(class_weight, Mapping):
        known = classes.tolist()
        unknown = [label for label in class_weight if label not in known]
        # A fold of a search may lack a class, but then the dictionary names all the others.
        if unknown and any(label not in class_weight for label in known):
            raise InputError(f"class_weight names {unknown}, but the classes are {known[:30]}.")
        factors = np.array([class_weight.get(label, 1) for label in known], float)
    else:
        factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
    if np.count_nonzero(totals * factors) < 2:
        raise InputError("Only one class has any weight, so there is nothing to learn.")
    return factors


def accuracy_name(class_weight: Any) -> str:
    """What the accuracy is called when rows count by these weights of their classes."""
    if class_weight is None:
        return "accuracy"
    return "balanced_accuracy" if class_weight == "balanced" else "weighted_accuracy"
