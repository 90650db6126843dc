"""Squared errors, and the scores that follow from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms

SQUARED_SCORES = ("r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


@dataclass(frozen=True)
class Squares:
    """The roots of weighted sums over some rows: squares could leave float64's range. They can be added."""

    errors: Matrix  # (n_alphas, n_targets)
    spread: Vector  # Of each target about its mean.
    weight: float
    mean: Any = 0.0

    @classmethod
    def of(cls, Y: Matrix, predictions: Matrix, weights: Vector | None = None) -> "Squares":
        """`predictions` is (rows, n_alphas, n_targets), and some row has weight."""
        weights = np.ones(len(Y)) if weights is None else weights
        roots, origin = np.sqrt(weights)[:, None], Y[weights.argmax()]  # A constant has exactly no spread.
        mean = origin + weights @ (Y - origin) / weights.sum()
        errors = column_norms(roots * (predictions - Y[:, None]).reshape(len(Y), -1))
        return cls(
            errors.reshape(-1, Y.shape[1]), column_norms(roots * (Y - mean)), float(weights.sum()), mean
        )

    def __add__(self, other: "Squares") -> "Squares":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        spread = np.hypot(
            np.hypot(self.spread, other.spread), gap * np.sqrt(self.weight / weight * other.weight)
        )
        return Squares(
            np.hypot(self.errors, other.errors), spread, weight, self.mean + gap * (other.weight / weight)
        )

    def scores(self, name: str, slack: Any = 0.0) -> Matrix:
        """One of `SQUARED_SCORES`, if the root mean squared error were larger by `slack`.

        R² is scikit-learn's, with its answers for a constant target.
        """
        roots = np.maximum(self.errors / np.sqrt(self.weight) + slack, 0)
        if name == "r2":
            deviation = self.spread / np.sqrt(self.weight)
            return 1 - np.divide(roots, deviation, out=np.sign(roots), where=deviation > 0) ** 2
        return -roots if name == "neg_root_mean_squared_error" else -(roots**2)
