"""The error of an inexact product K @ C, from rows that are computed exactly."""

from collections.abc import Callable

import numpy as np

from bigkrr.arrays import Indices, Matrix, spans

SAMPLED_ROWS = 1000
EXTREMES = 4  # At each end of each column.


def estimated_errors(
    C: Matrix, products: Matrix, sampled: Indices, extremes: Indices, exactly: Callable[[Indices], Matrix]
) -> Matrix:
    """From random rows, which stand for all, and from extreme ones, which stand for themselves."""
    sizes = (np.abs(values).sum(axis=1, keepdims=True) for values in (C, products))
    rows = np.union1d(sampled, np.concatenate([extremes, *map(extreme_rows, sizes)]))
    errors = np.zeros(products.shape)
    errors[rows] = products[rows] - exactly(rows)
    errors[sampled] *= np.sqrt(len(errors) / len(sampled))
    return errors


def extreme_rows(values: Matrix) -> Indices:
    """Those with the least and the greatest values, in each of a few stretches of the rows."""
    parts = spans(len(values), -(-len(values) // EXTREMES))
    return np.concatenate(
        [part.start + find(values[part], axis=0) for part in parts for find in (np.argmin, np.argmax)]
    )
