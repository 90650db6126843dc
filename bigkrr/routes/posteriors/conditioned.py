"""The process given some rows, by one Cholesky factor."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dtrsv

from bigkrr.arrays import Block, Matrix, Vector, column_dots, spans
from bigkrr.kernels.engine import Engine, finite
from bigkrr.routes.posteriors.posterior import ACCURACY, RESOLUTION
from bigkrr.solvers.nogil_lapack import cholesky_in_place, solve_lower_in_place

BLOCK_ROWS = 1024


@dataclass(frozen=True)
class Conditioned:
    engine: Engine
    X: Block
    factor: Matrix  # L with L Lᵀ = Σ = K + α/W
    constant: Vector | None  # L⁻¹1, if there is an intercept.
    rounding: Vector  # About how far the factor is from Σ, on each row.
    is_robust: bool  # The noise so dwarfs that rounding that every variance is precise.

    @classmethod
    def of(cls, engine: Engine, X: Block, noise: Vector, fit_intercept: bool) -> "Conditioned | None":
        """`None` if rounding leaves Σ without a factor."""
        L = np.empty((len(noise),) * 2).T
        for span in spans(len(noise), BLOCK_ROWS):
            L[span.start :, span] = finite(engine.tile(X[span], X[span.start :])).T
        L[np.diag_indices(len(L))] += noise
        rounding = np.finfo(np.float64).eps * np.sqrt(len(L)) * L.diagonal()
        if not cholesky_in_place(L):
            return None
        constant = solve_lower_in_place(L, np.ones((len(L), 1)))[:, 0] if fit_intercept else None
        return cls(engine, X, L, constant, rounding, bool((rounding < ACCURACY * noise).all()))

    def variances(self, Z: Block) -> Vector:
        V, drift = self._whitened(Z)
        return self.engine.kernel.diagonal(Z) - column_dots(V, V) + drift**2

    def is_precise(self, Z: Block, variances: Vector) -> bool:
        """An error E in Σ moves a variance by cᵀEc, for the row's coefficients c."""
        if self.is_robust:
            return True
        allowed = np.maximum(ACCURACY * variances, RESOLUTION * self.engine.kernel.diagonal(Z))
        return bool((self.rounding @ self.coefficients(Z) ** 2 <= allowed).all())

    def covariance(self, Z: Block) -> Matrix:
        V, drift = self._whitened(Z)
        return self.engine.tile(Z, Z) - V.T @ V + np.outer(drift, drift)

    def coefficients(self, Z: Block) -> Matrix:
        """Each column weighs the targets into one new row's prediction."""
        V, drift = self._whitened(Z)
        if self.constant is not None:
            V += np.outer(self.constant / np.linalg.norm(self.constant), drift)
        return solve_lower_in_place(self.factor, V, transposed=True)

    @property
    def log_determinant(self) -> float:
        of_intercept = 0 if self.constant is None else np.log(self.constant @ self.constant)
        return float(2 * np.log(self.factor.diagonal()).sum() + of_intercept)

    def _whitened(self, Z: Block) -> tuple[Matrix, Vector]:
        """L⁻¹k(X, Z), and each row's share of the intercept's deviation."""
        cross = self.engine.tile(Z, self.X).T
        if cross.shape[1] == 1:  # The matrix routine would first repack the triangle.
            V = dtrsv(self.factor, cross[:, 0], lower=1)[:, None]
        else:
            V = solve_lower_in_place(self.factor, cross)
        if self.constant is None:
            return V, np.zeros(V.shape[1])
        return V, (1 - self.constant @ V) / np.linalg.norm(self.constant)
