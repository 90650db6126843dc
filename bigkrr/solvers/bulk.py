"""How much the ordinary targets vary.

A residual that is small beside ‖y‖ may still be large beside most rows, if an outlier, a heavy weight or an offset
makes up that norm. So a residual is also taken as a change of the targets, and set against their spread.
"""

from typing import NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Matrix, Vector, column_norms

SAMPLE_ROWS = 1001
SLACK = 6.0  # Times the median deviation: ordinary targets, heavy-tailed ones too, are judged by ‖y‖ alone.
APART = 100.0  # A tenth of the targets that lie so much closer than the median says are of another scale.
LEAST_CROWD = 8
REACH = 1e-8  # Of ‖y‖: with the usual tol, about what float64 resolves.
VOUCHED = 1e-5  # A solve that cannot bring the bulk's residual under `tol` may still pass with this.


class Bulk(NamedTuple):
    """Norms for each column; infinite where the targets do not vary."""

    half: Vector  # If every row varied as the median one does, or a tight minority. A solve aims at this.
    most: Vector  # As the row does that a tenth exceed. Missing this calls for a word.

    @classmethod
    def of(cls, Y: Matrix, is_used: Vector) -> "Bulk":
        used = np.flatnonzero(is_used)
        few = used
        if len(used) > SAMPLE_ROWS:
            few = np.random.default_rng(0).choice(used, SAMPLE_ROWS, replace=False)
        sample = np.sort(Y[few], axis=0)
        middle = sample[len(few) // 2]
        deviations = np.sort(np.abs(sample - middle), axis=0)
        # Targets that equal the median say nothing of the scale.
        n_equal = (deviations <= 100 * EPSILON * np.abs(middle)).sum(axis=0)
        n_others, columns = np.maximum(len(few) - n_equal - 1, 0), np.arange(len(middle))
        deviations = np.vstack([deviations, np.full(len(middle), np.inf)]) * (SLACK * np.sqrt(len(used)))
        half, most = (deviations[n_equal + (share * n_others).astype(int), columns] for share in (0.5, 0.9))
        crowd = SLACK * np.sqrt(len(used)) * _tightest(sample)
        half = np.where(APART * crowd < half, crowd, half)
        return cls(np.maximum(half, REACH * column_norms(Y[used])), most)


def _tightest(ordered: Matrix) -> Vector:
    """The least range that holds a tenth of a column's distinct values. The ordinary rows may be the fewer."""
    is_repeat = np.diff(ordered, axis=0, prepend=-np.inf) <= 100 * EPSILON * np.abs(ordered)
    distinct = np.sort(np.where(is_repeat, np.nan, ordered), axis=0)
    ends = np.arange(len(ordered))[:, None] + np.maximum((~is_repeat).sum(axis=0) // 10, LEAST_CROWD)
    ranges = np.take_along_axis(distinct, np.minimum(ends, len(ordered) - 1), axis=0) - distinct
    return np.where((ends < len(ordered)) & (ranges > 0), ranges, np.inf).min(axis=0)
