"""Posterior variances from one dense Cholesky factor: exact given some rows, or approximate through landmarks."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.linalg.blas import dtrsv

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_dots, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.routes.posterior import ACCURACY, NOT_DEFINITE, RESOLUTION
from bigkrr.rows.sources import Rows
from bigkrr.solvers.nogil_lapack import cholesky_in_place, solve_lower_in_place

BLOCK_ROWS, PANEL_ROWS = 1024, 256
CANDIDATES, OUTER_CANDIDATES = 2000, 700
MOST_ROWS, OUTER_ROWS = 50_000, 5000  # Leaving out others can only raise a variance.
LEAST_PIVOT = 1e-11  # Of the largest.
UNEXPLAINED = 0.1  # Of the noise, at a typical row.
FITC_BYTES = 4 * 8 * (CANDIDATES + OUTER_CANDIDATES) ** 2


@dataclass(frozen=True)
class DenseProcess:
    """The Gaussian process given the rows X, by one Cholesky factor."""

    engine: Engine
    X: Block
    factor: Matrix  # L with L Lᵀ = Σ = K + α/W
    constant: Vector | None  # L⁻¹1, if there is an intercept.
    rounding: Vector  # About how far the factor is from Σ, on each row.
    is_robust: bool  # The noise so dwarfs that rounding that every variance is precise.

    @classmethod
    def of(cls, engine: Engine, X: Block, noise: Vector, fit_intercept: bool) -> "DenseProcess | None":
        """Factorise Σ. Returns `None` if rounding leaves it without a factor."""
        L = np.empty((len(noise),) * 2).T
        for span in spans(len(noise), min(BLOCK_ROWS, max(len(noise) // 8, PANEL_ROWS))):
            L[span.start :, span] = finite(engine.tile(X[span], X[span.start :])).T
        L[np.diag_indices(len(L))] += noise
        rounding = np.finfo(np.float64).eps * np.sqrt(len(L)) * L.diagonal()
        if not cholesky_in_place(L):
            return None
        constant = solve_lower_in_place(L, np.ones((len(L), 1)))[:, 0] if fit_intercept else None
        return cls(engine, X, L, constant, rounding, bool((rounding < ACCURACY * noise).all()))

    @classmethod
    def with_jitter(cls, engine: Engine, X: Block, noise: Vector, fit_intercept: bool) -> "DenseProcess":
        """Factorise Σ, with more noise if rounding needs it. That keeps a variance an upper bound."""
        for share in (0, 1e-12, 1e-8):
            if process := cls.of(
                engine, X, noise + (share and share * engine.kernel.diagonal(X)), fit_intercept
            ):
                return process
        raise InputError(NOT_DEFINITE)

    def variances(self, Z: Block) -> Vector:
        V, drift = self._whitened(Z)
        return self.engine.kernel.diagonal(Z) - column_dots(V, V) + drift**2

    def is_precise(self, Z: Block, variances: Vector) -> bool:
        """Whether rounding leaves these variances accurate. An error E in Σ moves one by cᵀEc, for coefficients c."""
        if self.is_robust:
            return True
        allowed = np.maximum(ACCURACY * variances, RESOLUTION * self.engine.kernel.diagonal(Z))
        return bool((self.rounding @ self.coefficients(Z) ** 2 <= allowed).all())

    def covariance(self, Z: Block) -> Matrix:
        V, drift = self._whitened(Z)
        return self.engine.tile(Z, Z) - V.T @ V + np.outer(drift, drift)

    def coefficients(self, Z: Block) -> Matrix:
        """The weights of the targets in each new row's prediction, as a column for each row."""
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


@dataclass(frozen=True)
class Fitc:
    """Variances for a kernel so smooth that a few landmarks explain it to well below the noise.

    They are those of the FITC approximation (Snelson and Ghahramani), which counts what is unexplained as more noise.
    """

    engine: Engine
    landmarks: Block
    whitener: Matrix  # The Cholesky factor of the landmarks' Gram matrix.
    fit_intercept: bool
    root: Matrix  # That of the precision of the features' coefficients, the intercept's first.

    @classmethod
    def of(
        cls, engine: Engine, X: Rows, noise: Vector, order: Indices, outer: Indices, fit_intercept: bool
    ) -> "Fitc | None":
        """Choose landmarks and factorise. Returns `None` if the kernel is too rough.

        `order` lists the rows at random, and `outer` from the outside in.
        """
        rows = X.take(np.union1d(order[-CANDIDATES:], outer[:OUTER_CANDIDATES])).astype(np.float64)
        gram = finite(engine.tile(rows, rows))
        used = np.append(order[:MOST_ROWS], np.intersect1d(order[MOST_ROWS:], outer[:OUTER_ROWS]))
        least = max(LEAST_PIVOT * gram.max(), 1 / (1 / noise[used]).sum())
        factor, pivots, rank, _ = lapack.dpstrf(gram.T, tol=least, lower=True, overwrite_a=True)
        if not rank:
            return None
        precision = np.asfortranarray(np.eye(1 + rank))
        precision[0, 0] = not fit_intercept
        made = cls(
            engine,
            rows[pivots[:rank] - 1],
            np.array(factor[:rank, :rank], order="F"),
            fit_intercept,
            precision,
        )
        del gram, factor
        for span in spans(len(used), BLOCK_ROWS):
            features, rest = made._features(X.take(used[span]).astype(np.float64))
            if not span.start and np.median(rest / noise[used[span]]) > UNEXPLAINED:
                return None
            features /= np.sqrt(noise[used[span]] + rest)
            precision += features @ features.T
        return made if cholesky_in_place(precision) else None

    def variances(self, Z: Block) -> Vector:
        variances = np.empty(Z.shape[0])
        for span in spans(len(variances), BLOCK_ROWS):
            features, rest = self._features(Z[span])
            whitened = solve_lower_in_place(self.root, np.asfortranarray(features))
            variances[span] = rest + column_dots(whitened, whitened)
        return variances

    def _features(self, Z: Block) -> tuple[Matrix, Vector]:
        """The features of Z, as a column for each row, and the variance that they leave unexplained."""
        features = solve_lower_in_place(self.whitener, self.engine.tile(Z, self.landmarks).T)
        rest = np.maximum(self.engine.kernel.diagonal(Z) - column_dots(features, features), 0)
        return np.vstack([np.full(len(rest), float(self.fit_intercept)), features]), rest
