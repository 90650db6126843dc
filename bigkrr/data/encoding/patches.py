"""Blocks of a map: compact patches of rows, which are held out whole."""

import numpy as np

from bigkrr.arrays import Indices, Matrix, dense, spans
from bigkrr.errors import InputError
from bigkrr.rows.sources import Rows

PATCHES = 100
LEAST_ROWS = 10  # In a patch, on average.
SAMPLE_ROWS = 2000
MOST_COLUMNS = 1000


def patches_of(X: Rows, seed: int, empty: float = np.nan) -> Indices:
    """Each row's nearest among a few random ones, in standardised columns. `empty` marks a missing cell."""
    if X.shape[1] > MOST_COLUMNS:
        raise InputError(f"Blocks are cut in at most {MOST_COLUMNS:,} columns. Give groups instead.")
    chosen = np.random.default_rng([seed, 4]).choice(len(X), min(len(X), SAMPLE_ROWS), replace=False)
    sample = np.ma.masked_equal(dense(X.take(chosen)).astype(np.float64), empty)
    mean, deviation = sample.mean(axis=0).filled(0), sample.std(axis=0).filled(0)

    def placed(values: Matrix) -> Matrix:
        return np.where(values == empty, 0, values - mean) / np.where(deviation > 0, deviation, 1)

    centres = placed(sample.data[: int(np.clip(len(X) // LEAST_ROWS, 2, PATCHES))])
    squares = np.square(centres).sum(axis=1) / 2
    blocks = (dense(X.read(span)) for span in spans(len(X), min(X.block_rows(), 20_000)))
    return np.concatenate([(placed(block) @ centres.T - squares).argmax(axis=1) for block in blocks])
