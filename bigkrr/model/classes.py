"""From a classifier's fitted function to its classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector


def codes_of(scores: Matrix) -> Indices:
    """The class that each row of signs or decision values stands for."""
    if scores.ndim == 1 or scores.shape[1] == 1:
        return (scores.reshape(-1) > 0).astype(np.intp)
    return scores.argmax(axis=1)


def log_probabilities(scores: Matrix) -> Matrix:
    if scores.ndim == 1:
        return -np.logaddexp(0, np.column_stack([scores, -scores]))
    return scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)


def classes_to_json(classes: Vector) -> dict[str, Any]:
    labels = np.char.decode(classes, "latin1") if classes.dtype.kind == "S" else classes
    if classes.dtype.kind in "Mm":
        labels = classes.astype(np.int64)
    return {"classes": labels.tolist(), "class_type": classes.dtype.str}


def classes_from_json(saved: Mapping[str, Any]) -> Vector:
    dtype, labels = np.dtype(saved["class_type"]), saved["classes"]
    return np.char.encode(labels, "latin1") if dtype.kind == "S" else np.array(labels, dtype)
