"""Coordinates in which rows are near each other about where a kernel finds them alike."""

import math
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, dense, is_sparse
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.formula import Metric
from bigkrr.kernels.kernel import Combination, Kernel, Scaled
from bigkrr.kernels.mapped import Mapped
from bigkrr.kernels.metrics import transformed

MOST_AXES = 48
FARTHEST = 1e14  # In typical distances from the centre.
WIDEST = 2048  # Wider rows are first summed into so many columns, with random signs.


class Geometry:
    """It learns its few axes from a sample of the rows."""

    def __init__(self, kernel: Kernel, sample: Block) -> None:
        self._kernel, points = kernel, coordinates(kernel, sample)
        self._centre = np.median(
            points, axis=0
        )  # An outlier would drag the mean, and the others' digits with it.
        sizes = np.abs(points - self._centre).max(axis=1)
        self._unit = np.median(sizes) or sizes.max() or 1.0  # Keeps squared distances inside float32's range.
        self._axes = None
        if points.shape[1] > MOST_AXES:  # One round of subspace iteration finds them well enough.
            points = self._in_units(points)
            points -= points.mean(axis=0)
            start = points.T @ np.random.default_rng(0).standard_normal((len(points), MOST_AXES))
            self._axes = np.linalg.qr(points.T @ (points @ np.linalg.qr(start)[0]))[0]

    def place(self, X: Block, dtype: Any = np.float32) -> Matrix:
        points = self._in_units(coordinates(self._kernel, X))
        return np.ascontiguousarray(points if self._axes is None else points @ self._axes, dtype)

    def _in_units(self, points: Matrix) -> Matrix:
        with np.errstate(over="ignore"):
            return np.clip((points - self._centre) / self._unit, -FARTHEST, FARTHEST)


def coordinates(kernel: Kernel, X: Block) -> Matrix:
    """In the kernel's lengths. Those of a combination's parts stand side by side."""
    if isinstance(kernel, Mapped):
        return coordinates(kernel.kernel, kernel.map(X))
    if isinstance(kernel, Scaled):
        return math.sqrt(abs(kernel.factor)) * coordinates(kernel.kernel, X)
    if isinstance(kernel, Combination):
        return np.hstack([coordinates(part, X) for part in kernel.parts])
    scales = np.ones(X.shape[1])
    if isinstance(kernel, Builtin):
        formula = kernel.formula
        if formula.period is not None:
            return np.sqrt(formula.scale) * transformed(formula, dense(X))
        scales *= formula.exponent**0.5
        scales *= abs(formula.scale) ** (0.5 if formula.metric in (Metric.SQUARED, Metric.DOT) else 1)
        scales *= 1 if formula.column_scale is None else formula.column_scale
    if X.shape[1] <= WIDEST and not is_sparse(X):
        return X * scales
    from scipy.sparse import csr_array

    columns, signs = np.arange(X.shape[1]), np.random.default_rng(0).choice([-1, 1], X.shape[1])
    return dense(X @ csr_array((signs * scales, (columns, columns % WIDEST))))
