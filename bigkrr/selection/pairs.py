"""Pairs of columns that act together: screened on a model's residuals, and given kernel terms of their own.

One kernel of all the columns needs very many rows to learn a sum of rough terms in two columns each.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, are_binary
from bigkrr.kernels.geometry import widest_direction

Features = tuple[int, ...]
Pair = tuple[Features, Features]

MOST_BINS, CELL_ROWS = 16, 12
MOST_VARIABLES = 128
MOST_PAIRS, SHORTLIST = 6, 60
LEAST_SHARE = 0.02  # Of the residuals' variance, that a pair must explain,
LEAST_DEVIATIONS = 5.0  # and in standard deviations of what chance would.


def screen(X: Matrix, residuals: Matrix, columns: Sequence[Sequence[int]]) -> dict[Pair, float]:
    """The pairs whose cell means explain the residuals, each with the share of their variance that it does.

    `columns` holds each column's features. The best pair's means are subtracted before the next is looked for.
    """
    n_bins = min(int((len(X) / CELL_ROWS) ** 0.5), MOST_BINS)
    is_binary = are_binary(X)
    variables = [variable for own in columns for variable in _variables(own, is_binary)]
    if n_bins < 3 or not 2 < len(variables) <= MOST_VARIABLES:
        return {}
    bins = {variable: _binned(X[:, variable], n_bins) for variable in variables}
    left = residuals - residuals.mean(axis=0)
    left = left @ widest_direction(left)
    left /= left.std() or 1

    def cells(pair: Pair) -> Indices:
        return bins[pair[0]] * n_bins + bins[pair[1]]

    found: dict[Pair, float] = {}
    candidates = list(combinations(variables, 2))
    while len(found) < MOST_PAIRS:
        shares = {pair: share for pair in candidates if (share := _explained(cells(pair), left))}
        if not shares:
            break
        best, *candidates = sorted(shares, key=shares.__getitem__, reverse=True)[:SHORTLIST]
        found[best], own = shares[best], cells(best)
        left = left - (np.bincount(own, left) / np.maximum(np.bincount(own), 1))[own]
    return found


def _variables(features: Sequence[int], is_binary: Vector) -> list[Features]:
    """A column's indicators are one variable. Each of its other features is one of its own."""
    indicators = tuple(feature for feature in features if is_binary[feature])
    return [(feature,) for feature in features if not is_binary[feature]] + [indicators] * bool(indicators)


def _binned(features: Matrix, n_bins: int) -> Indices:
    """Each row's quantile bin. Few values, such as levels, have a bin each."""
    values = features @ np.sqrt(1 + np.arange(features.shape[1]))
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) <= n_bins:
        return codes
    return np.searchsorted(np.quantile(values, np.arange(1, n_bins) / n_bins), values)


def _explained(cells: Indices, residuals: Vector) -> float:
    """The variance that the cells' means explain, or 0 if it is little or may be chance.

    Only products of different rows count, so uneven noise explains nothing.
    """
    squares = residuals**2
    counts, sums, second, fourth = (np.bincount(cells, own) for own in (None, residuals, squares, squares**2))
    others = np.maximum(counts - 1, 1)
    explained, chance = ((sums**2 - second) / others).sum(), 2 * ((second**2 - fourth) / others**2).sum()
    is_evident = explained > max(LEAST_SHARE * len(cells), LEAST_DEVIATIONS * max(chance, 0) ** 0.5)
    return float(explained / len(cells)) if is_evident else 0.0
