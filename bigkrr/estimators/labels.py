"""Class labels as the numbers that a classifier is fitted on."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import type_of_target

from bigkrr.arrays import Block, Indices, Vector
from bigkrr.errors import InputError
from bigkrr.rows.sources import Rows

MAX_CLASSES = 1000


class SignRows(Rows):
    """+1 in the column of each row's class, and −1 elsewhere. Two classes need only the second's column."""

    def __init__(self, codes: Indices, n_classes: int) -> None:
        super().__init__((len(codes),) if n_classes == 2 else (len(codes), n_classes), np.float64, "y")
        self._codes, self._classes = codes, np.arange(n_classes)[int(n_classes == 2) :]

    def _read(self, rows: slice, columns: slice) -> Block:
        return np.where(self._codes[rows, None] == self._classes[columns], 1.0, -1.0)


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
        raise InputError(f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
    return classes, codes


def weigh_classes(
    class_weight: Any, classes: Vector, codes: Indices, weights: Vector | None
) -> Vector | None:
    """Each row's weight, times that of its class."""
    totals = np.bincount(codes, weights, len(classes))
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
    return weights if class_weight is None else factors[codes] * (1 if weights is None else weights)
