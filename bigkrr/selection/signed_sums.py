"""The one loop of a Laplacian kernel's gradient that no matrix product can do."""

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.kernels.compiled.compiling import compiled


@compiled(fastmath=True)
def signed_sums(columns: Matrix, H: Matrix) -> Matrix:
    """Σₖ Hᵢₖ sign(uᵢ − uₖ) for each i, and each row u of `columns`. H is symmetric."""
    sums = np.zeros(columns.shape)
    for i in range(len(H)):
        weights = H[i]
        for index in range(len(columns)):
            values, others, total = columns[index], sums[index], 0.0
            own = values[i]
            for k in range(i):
                term = (weights[k] if own > values[k] else 0.0) - (weights[k] if own < values[k] else 0.0)
                total += term
                others[k] -= term
            others[i] += total
    return sums
