"""The loops that apply a batch's rows of the factor. They are stored in float32, and summed in float64."""

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled


@compiled(fastmath=True)
def whiten(
    members: Matrix, starts: Vector, U: Matrix, H: Matrix, R: Matrix, C: Matrix, out: Matrix, is_final: bool
) -> None:
    """With w = U r for each row r of R: out += Hᵀw, or, if it `is_final`, out += Uᵀ(w − H c)."""
    values, sums = np.empty(members.shape[1]), np.empty(members.shape[1])
    for supernode in range(len(members)):
        places = members[supernode]
        for column in range(len(R)):
            for k in range(len(places)):
                values[k], sums[k] = R[column, places[k]], 0.0
            c, target = C[column], out[column]
            for row in range(starts[supernode], starts[supernode + 1]):
                u, h, w = U[row], H[row], 0.0
                for k in range(len(u)):
                    w += u[k] * values[k]
                if is_final:
                    for k in range(len(c)):
                        w -= h[k] * c[k]
                    for k in range(len(u)):
                        sums[k] += w * u[k]
                else:
                    for k in range(len(c)):
                        target[k] += w * h[k]
            if is_final:
                for k in range(len(places)):
                    target[places[k]] += sums[k]
