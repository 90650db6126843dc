"""How much the ordinary targets vary.

A residual that is small beside ‖y‖ may still be large beside most rows, if an outlier, a heavy weight or an offset
makes up that norm. So a residual is also taken as a change of the targets, and set against their spread.
"""

from typing import NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Matrix, Vector, column_norms

SAMPLE_ROWS = 1001
SLACK = 6.0  # Times the median deviation: ordinary targets, heavy-tailed ones too, are judged by ‖y‖ alone.
REACH = 1e-8  # Of ‖y‖: with the usual tol, about what float64 resolves.
VOUCHED = 1e-5  # A solve that cannot bring the bulk's residual under `tol` may still pass with this.


class Bulk(NamedTuple):
    """Norms for each column; infinite where the targets do not vary."""

    half: Vector  # If every row varied as the median one does. A solve aims at this.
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
        return cls(np.maximum(half, REACH * column_norms(Y[used])), most)
