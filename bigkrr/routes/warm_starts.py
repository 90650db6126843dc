"""What an earlier model tells of a fit on rows that are mostly the same."""

from contextlib import suppress

import numpy as np

from bigkrr.arrays import Indices, Matrix, is_sparse
from bigkrr.errors import InputError
from bigkrr.model.function import DualRecord, Model
from bigkrr.rows.sources import Rows


def starting_coefficients(start: Model | None, X: Rows, n_targets: int) -> Matrix | None:
    """Each row gets that of its twin among the earlier rows, or else of an unmatched row in its place."""
    if start is None or not isinstance(start.record, DualRecord) or len(start.alphas) != n_targets:
        return None
    earlier, rows = start.record.dual_coef, start.record.rows
    coefficients, n_both = np.zeros((len(X), n_targets)), min(len(X), len(earlier))
    ours = theirs = np.zeros(0, np.intp)
    if rows is not None and rows.shape[1] == X.shape[1]:
        with suppress(InputError):  # The earlier rows have been overwritten.
            _, ours, theirs = np.intersect1d(_keys(X), _keys(rows), return_indices=True)
    is_free = np.ones(n_both, bool)
    is_free[ours[ours < n_both]] = is_free[theirs[theirs < n_both]] = False
    coefficients[:n_both][is_free], coefficients[ours] = earlier[:n_both][is_free], earlier[theirs]
    return coefficients


def _keys(X: Rows) -> Indices:
    """Equal for equal rows, and then told apart by their order. A false match only costs iterations."""
    direction = np.random.default_rng(0).standard_normal(X.shape[1])
    blocks = map(X.read, X.spans())
    # BLAS would round a row by its place in the block.
    keys = np.concatenate(
        [b @ direction if is_sparse(b) else np.einsum("ij,j->i", b, direction) for b in blocks]
    )
    order = np.argsort(keys, kind="stable")
    ranked = keys[order]
    repeats = np.empty(len(keys), np.int64)
    repeats[order] = np.arange(len(keys)) - np.searchsorted(ranked, ranked)
    return keys.view(np.int64) + repeats
