"""A preconditioner for indefinite kernels, which have no Cholesky factor.

Two wide sweeps give the leading Ritz pairs (U, θ). U |θ + α|⁻¹ Uᵀ + (I − U Uᵀ) / α is positive definite, as
MINRES needs, and moves those eigenvalues to ±1.
"""

from collections.abc import Callable

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector
from bigkrr.solvers.system import RidgeSystem


class Ritz:
    """U is n × rank on the driver, so the planner keeps the rank within the driver's memory."""

    def __init__(
        self, multiply: Callable[[Matrix], Matrix], system: RidgeSystem, rank: int, seed: int
    ) -> None:
        self._system = system
        self._pairs: list[tuple[Vector, Matrix]] = []
        self.rank = min(rank, len(system.Y))
        for group in range(system.weights.shape[1] if self.rank else 0):
            like = np.full(self.rank, np.flatnonzero(system.groups == group)[0])
            basis = np.random.default_rng(seed).standard_normal((len(system.Y), self.rank))
            basis = np.linalg.qr(system.lower(multiply(system.lift(basis, like)), like))[0]
            values, rotation = np.linalg.eigh(
                basis.T @ system.lower(multiply(system.lift(basis, like)), like)
            )
            self._pairs.append((values, basis @ rotation))

    def __call__(self, R: Matrix, columns: Indices) -> Matrix:
        Z = R.copy()
        for group, (values, U) in enumerate(self._pairs):
            chosen = self._system.groups[columns] == group
            # What U leaves out is about as large as its least eigenvalue; that is where the rest should lie.
            rest = (
                self._system.alphas[columns][chosen]
                + np.abs(values).min()
                + 1e3 * EPSILON * np.abs(values).max()
            )
            sizes = np.maximum(np.abs(values[:, None] + self._system.alphas[columns][chosen]), 1e-3 * rest)
            if rest.all():
                Z[:, chosen] += U @ ((rest / sizes - 1) * (U.T @ R[:, chosen]))
        return Z
