"""The Gaussian process behind a ridge fit, as every route offers it, and its plainest form: one dense factor.

Its prior is the kernel, its noise has variance alpha / weight, and an intercept has a flat prior.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import dtrsv

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_dots, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.kernel import Precomputed
from bigkrr.model.function import Fit
from bigkrr.model.model import Observations
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.nogil_lapack import cholesky_in_place, solve_lower_in_place

NOT_DEFINITE = "A standard deviation needs a positive definite kernel, and this one is not."
ACCURACY = 2e-3  # Of the variance, and so 0.1% of the standard deviation.
RESOLUTION = 1e-12  # Of the prior variance: about what its subtraction leaves in float64.
IMPRECISE = "float64 cannot give every standard deviation to 0.1% here. A larger alpha avoids this."
MOST_JOINT_ROWS = 5000
BLOCK_ROWS = 1024  # New rows at once.
PANEL_ROWS = 256


class Posterior(ABC):
    """The Gaussian process of a ridge fit. Making one raises if the fit has none."""

    caveat = ""  # For the user.

    def __init__(self, fit: Fit, observations: Observations) -> None:
        if not fit.kernel.positive_definite:
            raise InputError(NOT_DEFINITE)
        if not fit.alphas.all():
            raise InputError(
                "A standard deviation needs a positive alpha, which is the variance of the noise."
            )
        if isinstance(fit.kernel, Precomputed):
            raise InputError("A standard deviation needs k(z, z), which a precomputed kernel does not give.")
        self._fit, self._observations, self._fit_intercept = fit, observations, observations.has_intercept
        # Targets with the same alpha have the same variances.
        self._alphas, self._alpha_of_target = np.unique(fit.alphas, return_inverse=True)

    @staticmethod
    def is_quick(fit: Fit) -> bool:
        """Whether the method "quick" serves this fit, in no longer than the fit took or so."""
        return True

    @staticmethod
    def rows_of_fold(counts: Vector) -> Indices | None:
        """The basis's rows that a fold with these `counts` trains on; `None` if all folds share the whole basis."""
        return None

    def variances(self, session: Session, Z: Rows, method: str, counts: Vector | None = None) -> Matrix:
        """The variances of the function's values, without the noise, as (len(Z), n_targets).

        `method` is "exact" or "nearest"; "quick" for whichever of those is; or "auto", which takes the nearest rows
        only where they leave an interval near the exact one. `counts` multiply the training weights, as in a fold.
        Both matter only on the dual route.
        """
        self._fit.require_features(Z.shape[1])
        return np.maximum(finite(self._variances(session, Z, method, counts)), 0)[:, self._alpha_of_target]

    def needs_solves(self, session: Session) -> bool:
        """Whether the method "auto" takes a solve for each new row."""
        return False

    def variances_at_hand(self, Z: Block) -> Matrix | None:
        """The exact variances of a few rows, if what is kept gives them without a session; else `None`."""
        return None

    def covariances(self, session: Session, Z: Rows) -> Matrix:
        """The covariances of the function's values, as (len(Z), len(Z), n_targets)."""
        self._fit.require_features(Z.shape[1])
        if len(Z) > MOST_JOINT_ROWS or len(Z) ** 2 * len(self._alpha_of_target) > 4 * MOST_JOINT_ROWS**2:
            raise InputError(
                f"A covariance is given for at most {MOST_JOINT_ROWS:,} rows and 100 million entries, and X has "
                f"{len(Z):,} rows. return_std has no limit."
            )
        block = Z.read().astype(np.float64)
        parts = [finite(self._covariance(session, block, alpha)) for alpha in self._alphas]
        return np.stack([(part + part.T) / 2 for part in parts], axis=2)[:, :, self._alpha_of_target]

    def amplitudes(self) -> Vector:
        """The likeliest σ for each target, if prior and noise are both multiplied by σ². The mean does not change."""
        return self._misfits() / np.sqrt(self._observations.degrees_of_freedom)

    def log_likelihood(self, session: Session, amplitudes: Vector) -> tuple[float, float]:
        """The log marginal likelihood, summed over the targets, and its standard error."""
        found = np.array([self._log_determinant(session, alpha) for alpha in self._alphas])
        determinants, errors = found[self._alpha_of_target].T
        free = self._observations.n_rows - self._fit_intercept
        terms = (
            (self._misfits() / amplitudes) ** 2 + determinants + free * np.log(2 * math.pi * amplitudes**2)
        )
        return -float(terms.sum()) / 2, float(errors.sum()) / 2

    def _from_root(self, diagonal: Vector, alpha: float) -> tuple[float, float]:
        """`_log_determinant` from R with RᵀR = ΦᵀWΦ + the penalty."""
        seen = self._observations
        if seen.log_weight_sum is None:
            raise InputError(
                "A model of release 0.1.0 does not record its weights. Fit it again for a likelihood."
            )
        own = 2 * np.log(np.abs(diagonal)).sum() + (seen.n_rows - len(diagonal)) * math.log(alpha)
        return float(own) - seen.log_weight_sum, 0.0

    @abstractmethod
    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        """The variances, with a column for each distinct alpha."""

    @abstractmethod
    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix: ...

    @abstractmethod
    def _log_determinant(self, session: Session, alpha: float) -> tuple[float, float]:
        """log |Σ| for Σ = K + α/W, with an intercept plus log 1ᵀΣ⁻¹1; and its standard error."""

    @abstractmethod
    def _misfits(self) -> Vector:
        """√(yᵀΣ⁻¹y) for each target."""


@dataclass(frozen=True)
class DenseProcess:
    """The Gaussian process given the rows X, by one Cholesky factor: for a small dual fit, a cell or a region."""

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
