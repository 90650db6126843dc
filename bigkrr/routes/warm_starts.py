"""What an earlier model tells of a fit on rows that are mostly the same."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import google_crc32c
import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, is_sparse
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
        _, ours, theirs = np.intersect1d(_keys(X), _keys(rows), return_indices=True)
    is_free = np.ones(n_both, bool)
    is_free[ours[ours < n_both]] = is_free[theirs[theirs < n_both]] = False
    coefficients[:n_both][is_free], coefficients[ours] = earlier[:n_both][is_free], earlier[theirs]
    return coefficients


def checksum(blocks: Iterable[Block | None]) -> int:
    """Of one block of each source. A CRC of it all would hold the GIL, and so the other threads.

    The sum of all the bits shows the least change of a value, and each column's randomly weighted sum any move.
    Another machine may round those differently, which only costs the pass that they would have saved.
    """
    parts = []
    for block in (block for block in blocks if block is not None):
        if is_sparse(block):
            parts += [block.data, block.indices, block.indptr]
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                weighted = np.dot(_shares(len(block), block.dtype), block)
            parts += [block.view(f"u{block.itemsize}").sum(dtype=f"u{block.itemsize}"), weighted]
    return int(google_crc32c.value(b"".join(part.tobytes() for part in parts)))


@lru_cache(maxsize=4)
def _shares(count: int, dtype: Any) -> Vector:
    return np.random.default_rng(0).uniform(-1, 1, count).astype(dtype)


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
