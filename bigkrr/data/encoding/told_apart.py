"""A test of whether levels differ in some response, within sets of levels that might be one."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc, xlogy

from bigkrr.arrays import Indices, Matrix, Vector, ratio

CHANCE = 1e-3  # That any set of a column is told apart although none differs.
MOST_INTERACTIONS = 20
MOST_COLUMNS, ROWS_A_COLUMN = 100, 5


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
