"""A preconditioner for indefinite kernels, which have no Cholesky factor.

Two wide sweeps give the leading Ritz pairs (U, θ). U |θ + α|⁻¹ Uᵀ + (I − U Uᵀ) / α is positive definite, as
MINRES needs, and moves those eigenvalues to ±1.
"""

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector
from bigkrr.solvers.system import KernelOperator, System


class Ritz:
    """The `Preconditioner` from Ritz pairs. U is n × rank on the driver, whose memory therefore limits the rank."""

    VECTORS = 6  # For each pair, while they are being found.
    is_low_precision = False

    def __init__(self, operator: KernelOperator, system: System, rank: int, seed: int) -> None:
        self._system, n = system, len(system.right_side)
        self._pairs: list[tuple[Vector, Matrix]] = []
        self.rank = min(rank, n)
        for group in range(system.groups.max() + 1 if self.rank else 0):
            like = np.full(self.rank, np.flatnonzero(system.groups == group)[0])
            basis = np.random.default_rng(seed).standard_normal((n, self.rank))
            basis = np.linalg.qr(system.lower(operator.matmul(system.lift(basis, like), "full"), like))[0]
            values, rotation = np.linalg.eigh(
                basis.T @ system.lower(operator.matmul(system.lift(basis, like), "full"), like)
            )
            self._pairs.append((values, basis @ rotation))

    @classmethod
    def driver_bytes(cls, n_rows: int, rank: int, n_systems: int) -> int:
        return 8 * n_rows * rank * (cls.VECTORS + min(n_systems, 5))

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        Z = R.copy()
        for group, (values, U) in enumerate(self._pairs):
            chosen = self._system.groups[columns] == group
            # What U leaves out is about as large as its least eigenvalue; that is where the rest should lie.
            alphas = self._system.alphas[columns][chosen]
            rest = alphas + np.abs(values).min() + 1e3 * EPSILON * np.abs(values).max()
            sizes = np.maximum(np.abs(values[:, None] + alphas), 1e-3 * rest)
            if rest.all():
                Z[:, chosen] += U @ ((rest / sizes - 1) * (U.T @ R[:, chosen]))
        return Z
