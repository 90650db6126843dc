"""The one loop of a likelihood's gradient that no matrix product can do."""

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled


@compiled(fastmath=True)
def weighted_distances(columns: Matrix, H: Matrix) -> Vector:
    """Σᵢₖ Hᵢₖ |uᵢ − uₖ| for each row u of `columns`. H is symmetric."""
    sums = np.zeros(len(columns))
    for i in range(len(H)):
        weights = H[i]
        for index in range(len(columns)):
            values, total = columns[index], 0.0
            own = values[i]
            for k in range(i):
                total += weights[k] * abs(own - values[k])
            sums[index] += 2 * total
    return sums
