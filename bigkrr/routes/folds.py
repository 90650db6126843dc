"""Folds for cross-validation, and the scores of their held-out rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_norms, ratio
from bigkrr.errors import InputError

MAX_FOLDS = 2000
SQUARED_SCORES = ("r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


@dataclass(frozen=True)
class Squares:
    """Roots of weighted sums of squares over some rows. They can be added. The squares could leave float64's range."""

    errors: Matrix  # (n_alphas, n_targets)
    spread: Vector  # Of each target about its mean.
    weight: float
    mean: Any = 0.0

    @classmethod
    def of(cls, Y: Matrix, predictions: Matrix, weights: Vector | None = None) -> "Squares":
        """The sums for predictions of shape (rows, n_alphas, n_targets). Some row must have weight."""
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


@dataclass(frozen=True)
class Fold:
    """How often each row occurs among the training rows, and among the held-out ones."""

    train: Vector
    test: Vector

    @property
    def held_out(self) -> Indices:
        rows = np.flatnonzero(self.test)
        return np.repeat(rows, self.test[rows])


def make_folds(splits: Iterable[tuple[Any, Any]], n_rows: int) -> list[Fold]:
    """Folds from pairs of row numbers or masks, as a scikit-learn splitter yields them."""
    folds: list[Fold] = []
    for train, test in splits:
        if len(folds) == MAX_FOLDS:
            raise InputError(f"cv gives more than {MAX_FOLDS:,} folds, which is the limit. Use 5 or 10.")
        folds.append(Fold(_counts(train, n_rows, len(folds)), _counts(test, n_rows, len(folds))))
    if not folds:
        raise InputError("cv gives no folds. A generator serves one fit only; make a list of it.")
    return folds


def runs_of_rows(n_folds: int, n_rows: int) -> list[Fold]:
    """The folds of an unshuffled `KFold`, without its arrays of row numbers."""
    if n_folds > min(n_rows, MAX_FOLDS):
        raise InputError(
            f"Cannot make {n_folds:,} folds with n_samples={n_rows}: the limit is one a row, or {MAX_FOLDS:,}."
        )
    size, larger = divmod(n_rows, n_folds)
    folds = []
    for index in range(n_folds):
        test, start = np.zeros(n_rows, np.uint8), index * size + min(index, larger)
        test[start : start + size + (index < larger)] = 1
        folds.append(Fold(1 - test, test))
    return folds


def require_weight(folds: Sequence[Fold], weights: Vector | None) -> None:
    """Raise if a fold's training rows or its held-out rows all have zero weight."""
    for index, fold in enumerate(folds):
        for name, counts in (("training", fold.train), ("held-out", fold.test)):
            if not (counts if weights is None else counts[weights > 0]).any():
                raise InputError(f"Fold {index} has no {name} rows with any weight. Choose another cv.")


def _counts(rows: Any, n_rows: int, fold: int) -> Vector:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return rows.astype(np.uint8)
    is_valid = rows.ndim == 1 and rows.dtype.kind in "iu" and ((rows >= 0) & (rows < n_rows)).all()
    if rows.size and not is_valid:
        raise InputError(f"Fold {fold} of cv must hold row numbers from 0 to {n_rows - 1:,}.")
    counts = np.bincount(rows.astype(np.intp, copy=False), minlength=n_rows)
    return counts.astype(np.min_scalar_type(counts.max()))


def correlations(Y: Matrix, predictions: Matrix, weights: Vector | None) -> Matrix:
    """Pearson's correlation for each penalty and target; 0 where either side is constant."""
    weights = np.ones(len(Y)) if weights is None else weights

    def directions(V: Matrix) -> Matrix:
        V = V - V[weights.argmax()]
        V -= weights @ V / weights.sum()
        V *= np.sqrt(weights)[:, None]
        return ratio(V, column_norms(V))

    return np.einsum(
        "it,iat->at", directions(Y), directions(predictions.reshape(len(Y), -1)).reshape(predictions.shape)
    )


@dataclass(frozen=True)
class Scoring:
    """One of `SQUARED_SCORES` by name, or a function of the targets, predictions and weights. Higher is better."""

    metric: str | Callable[[Matrix, Matrix, Vector | None], Any]
    per_target: bool = False

    @property
    def is_mean_of_targets(self) -> bool:
        return self.per_target or isinstance(self.metric, str) or self.metric is correlations

    def __call__(self, Y: Matrix, predictions: Matrix, weights: Vector | None) -> Matrix:
        """The scores: (n_alphas, n_targets) if each target is judged alone, and otherwise (n_alphas, 1)."""
        if isinstance(self.metric, str):
            return self.of_squares(Squares.of(Y, predictions, weights))
        if self.metric is correlations:
            scores = correlations(Y, predictions, weights)
            return scores if self.per_target else scores.mean(axis=1, keepdims=True)
        groups = [slice(t, t + 1) for t in range(Y.shape[1])] if self.per_target else [slice(None)]
        return np.array(
            [
                [self.metric(Y[:, group], predictions[:, index, group], weights) for group in groups]
                for index in range(predictions.shape[1])
            ]
        )

    def of_squares(self, squares: Squares, slack: Any = 0.0) -> Matrix:
        assert isinstance(self.metric, str)
        scores = squares.scores(self.metric, slack)
        return scores if self.per_target else scores.mean(axis=1, keepdims=True)
