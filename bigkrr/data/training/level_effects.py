"""What each level of a text column adds to the targets beside the other columns, and a test of whether levels differ.

A training row is given the effects of the other folds, so that its own target is not among its features.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc, xlogy

from bigkrr.arrays import Indices, Matrix, Vector, ratio
from bigkrr.data.encoding.encoding import places_of
from bigkrr.data.training.tails import standardised

FOLDS = 10
MOST_FEATURES = 4  # Of one column. More targets or classes than this are reduced to their leading components.
MOST_BINS = 32
ROWS_A_BIN = 50
MOST_OTHERS = 100
SWEEPS = 4
OUTLYING = 5.0  # Deviations.
EVIDENT = 2.5  # Standard errors by which levels must differ, beyond chance.
LEAST_SCALE = 0.15  # Of the targets' deviation. A weak effect stays a small feature.

CHANCE = 1e-3  # That any set of a column is told apart although none differs.
MOST_INTERACTIONS = 20
MOST_COLUMNS, ROWS_A_COLUMN = 100, 5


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


def told_apart(codes: Vector, sets: Indices, responses: Matrix) -> Vector:
    """Whether each set's levels differ. `sets` has the set of each level, and `codes` the level of each row.

    Each response is cut into ranked bins within a set, so that no outlier decides. Sets that are too small to
    show a difference alone are tested together.
    """
    has_several = np.bincount(sets) > 1
    is_used = codes >= 0
    is_used[is_used] = has_several[sets[codes[is_used].astype(np.intp)]]
    codes = codes[is_used].astype(np.intp)
    by_set = pd.DataFrame(responses[is_used]).groupby(sets[codes])
    shares = (by_set.rank().to_numpy().T - 0.5) / np.bincount(sets[codes], minlength=1)[sets[codes]]
    tests = [
        _independence(codes, sets, (share * bins).astype(np.intp), bins)
        for share in shares
        for bins in (2, 5)
    ]
    statistics, freedoms = np.array(tests).transpose(1, 0, 2)
    chance = CHANCE / len(tests) / 2
    differs = (chdtrc(np.maximum(freedoms, 1), statistics) < chance / max(has_several.sum(), 1)).any(axis=0)
    together = chdtrc(np.maximum(freedoms[:, ~differs].sum(axis=1), 1), statistics[:, ~differs].sum(axis=1))
    return has_several if (together < chance).any() else differs


def linear_residuals(values: Matrix, Y: Matrix) -> Matrix:
    """What a least-squares fit on these columns leaves of Y. They may hold NaN."""
    frame = pd.DataFrame(values[:, : min(len(Y) // ROWS_A_COLUMN, MOST_COLUMNS)], dtype=np.float64)
    X, Y = ((frame - frame.mean()) / frame.std()).fillna(0).to_numpy(), Y - Y.mean(axis=0)
    return Y - X @ np.linalg.lstsq(X, Y, rcond=1e-8)[0]


def with_interactions(residuals: Matrix, others: Matrix) -> Matrix:
    """The residuals, and the first of them with its sign turned in the lower half of each other column."""
    ranks = pd.DataFrame(others[:, :MOST_INTERACTIONS]).rank(pct=True)
    signs = np.where(ranks > ranks.mean(), 1, -1)
    return np.column_stack([residuals, residuals[:, :1] * signs])


def _independence(codes: Indices, sets: Indices, bins: Indices, n_bins: int) -> tuple[Vector, Vector]:
    """Each set's χ² and degrees of freedom. Pearson's is too large for rare cells, and G for small tables."""
    observed = np.bincount(codes * n_bins + bins, minlength=len(sets) * n_bins).reshape(-1, n_bins)
    by_bin = np.column_stack([np.bincount(sets, column) for column in observed.T])
    sizes, n_rows = observed.sum(axis=1), by_bin.sum(axis=1)
    expected = sizes[:, None] * ratio(by_bin, n_rows[:, None])[sets]
    pearson = np.bincount(sets, ratio((observed - expected) ** 2, expected).sum(axis=1)) * ratio(
        n_rows - 1, n_rows
    )
    g = np.bincount(sets, 2 * xlogy(observed, ratio(1.0 * observed, expected)).sum(axis=1))
    n_levels, n_filled = np.bincount(sets, sizes > 0), np.count_nonzero(by_bin, axis=1)
    return np.maximum(np.minimum(pearson, g), 0), np.maximum(n_levels - 1, 0) * np.maximum(n_filled - 1, 0)
