"""What each level of a text column adds to the targets, beside what the other columns explain.

A training row is given the effects of the other folds, so that its own target is not among its features.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, ratio
from bigkrr.data.encoding.derived import places_of
from bigkrr.data.encoding.tails import standardised

FOLDS = 10
MOST_FEATURES = 4  # Of one column. More targets or classes than this are reduced to their leading components.
MOST_BINS = 32
ROWS_A_BIN = 50
MOST_OTHERS = 100
SWEEPS = 4
OUTLYING = 5.0  # Deviations.
EVIDENT = 2.5  # Standard errors by which levels must differ, beyond chance.
LEAST_SCALE = 0.15  # Of the targets' deviation. A weak effect stays a small feature.


@dataclass(frozen=True)
class Categorical:
    """A column as levels. The last of its `size` holds the empty cells."""

    codes: Indices
    size: int

    @classmethod
    def of(cls, values: Vector, n_levels: int) -> "Categorical":
        """Numbers go into bins of equal counts, and finer ones in the tails, where a bin's values differ most."""
        if n_levels:
            return cls(places_of(values) % (n_levels + 1), n_levels + 1)
        is_empty, count = np.isnan(values), int(np.clip(len(values) // ROWS_A_BIN, 2, MOST_BINS))
        shares = (1 - np.cos(np.pi * np.arange(1, count) / count)) / 2
        edges = np.unique(np.quantile(values[~is_empty], shares)) if not is_empty.all() else np.zeros(0)
        return cls(np.where(is_empty, len(edges) + 1, np.searchsorted(edges, values)), len(edges) + 2)

    def sums(self, V: Matrix) -> Matrix:
        return np.column_stack([np.bincount(self.codes, column, self.size) for column in V.T])


def leading_targets(Y: Matrix) -> Matrix:
    Y = standardised(Y)
    if Y.shape[1] > MOST_FEATURES:
        Y = standardised(Y @ np.linalg.svd(Y[:2000], full_matrices=False)[2][:MOST_FEATURES].T)
    return Y


def learn_effects(
    wanted: Sequence[Categorical], others: Sequence[Categorical], Y: Matrix, weights: Vector, folds: Indices
) -> tuple[list[Matrix | None], Matrix]:
    """The effects (FOLDS + 1, levels + 1, features) of each of `wanted`: without each fold, then with all rows.

    `None` for a column whose levels do not differ. Y is standardised. Second comes what `others` leave of Y.
    """
    weights = (weights / weights.mean())[:, None]
    factors = [*others[:MOST_OTHERS], *wanted]
    effects, evidence = _backfit(factors, Y, weights)
    n_others = len(factors) - len(wanted)
    remainder = Y - sum(e[f.codes] for f, e in zip(factors[:n_others], effects, strict=False))
    remainder = np.clip(remainder, *(side * OUTLYING * remainder.std(axis=0) for side in (-1, 1)))
    by_fold = [
        _backfit(wanted, remainder, weights * (folds != fold)[:, None])[0] for fold in range(FOLDS + 1)
    ]
    tables: list[Matrix | None] = []
    for index, factor in enumerate(wanted):
        table = np.array([effects[index] for effects in by_fold])
        table[:, -1] = 0
        scale = np.maximum(table[-1, factor.codes].std(axis=0), LEAST_SCALE)
        tables.append(table / scale if evidence[n_others + index] > EVIDENT else None)
    return tables, remainder


def additive_fit(factors: Sequence[Categorical], Y: Matrix, weights: Vector) -> tuple[list[Matrix], Matrix]:
    """What each factor adds to each row's targets, and the residuals."""
    effects = _backfit(factors, Y, (weights / weights.mean())[:, None])[0]
    parts = [table[factor.codes] for factor, table in zip(factors, effects, strict=True)]
    return parts, Y - sum(parts)


def _backfit(factors: Sequence[Categorical], Y: Matrix, weights: Matrix) -> tuple[list[Matrix], list[float]]:
    """The additive effects of the factors, and how evident it is that each has any."""
    effects = [np.zeros((factor.size, Y.shape[1])) for factor in factors]
    evidence, total = [0.0] * len(factors), max(float(weights.sum()), 1e-300)
    residual = Y - (weights * Y).sum(axis=0) / total
    counts = [factor.sums(np.hstack([weights, weights**2])) for factor in factors]
    for _ in range(SWEEPS if len(factors) > 1 else 1):
        for index, factor in enumerate(factors):
            residual += effects[index][factor.codes]
            effects[index], evidence[index] = _shrunk_means(factor, counts[index], residual, weights)
            residual -= effects[index][factor.codes]
    return effects, evidence


def _shrunk_means(factor: Categorical, counts: Matrix, R: Matrix, weights: Matrix) -> tuple[Matrix, float]:
    """Each level's mean, shrunk as far as it is noise: the variances are those of a one-way analysis."""
    means = ratio(factor.sums(weights * R), counts[:, :1])
    sizes = ratio(counts[:, :1] ** 2, counts[:, 1:])  # Effective rows.
    n_levels, n_rows = np.count_nonzero(sizes), float(sizes.sum())
    if n_levels < 2 or n_rows < n_levels + 2:
        return 0 * means, 0.0
    within = (
        (weights * (R - means[factor.codes]) ** 2).sum(axis=0) / weights.sum() * n_rows / (n_rows - n_levels)
    )
    excess = (sizes * means**2).sum(axis=0) - (n_levels - 1) * within
    between = np.maximum(excess, 0) / (n_rows - float(np.square(sizes).sum()) / n_rows)
    error = np.maximum(within, 1e-12) * np.sqrt(2 * n_levels * (1 + n_levels / (n_rows - n_levels)))
    return means * ratio(sizes * between, sizes * between + within), float((excess / error).max())
