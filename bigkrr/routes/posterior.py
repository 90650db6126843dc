"""The Gaussian process behind a ridge fit, as every route offers it.

Its prior is the kernel, its noise has variance alpha / weight, and an intercept has a flat prior.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, spans
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.kernels.engine import finite
from bigkrr.kernels.kernel import Precomputed
from bigkrr.model.function import Fit
from bigkrr.routes.session import Session
from bigkrr.rows.copies import row_hashes
from bigkrr.rows.sources import Rows
from bigkrr.rows.views import Submatrix

NOT_DEFINITE = "A standard deviation needs a positive definite kernel, and this one is not."
ACCURACY = 2e-3  # Of the variance, and so 0.1% of the standard deviation.
RESOLUTION = 1e-12  # Of the prior variance: about what its subtraction leaves in float64.
IMPRECISE = "float64 cannot give every standard deviation to 0.1% here. A larger alpha avoids this."
MOST_JOINT_ROWS = 5000
DISTINCT_PER_COEFFICIENT = 20


class WeightSummary(NamedTuple):
    """The count, mean and sum of logarithms of the positive weights. A model of 0.1.0 knows only the count."""

    n_rows: int
    mean: float | None = None
    log_sum: float | None = None

    @classmethod
    def of(cls, n_rows: int, weights: Rows | None) -> "WeightSummary":
        if weights is None:
            return cls(n_rows, 1.0, 0.0)
        count, total, log_sum = 0, 0.0, 0.0
        for block in map(weights.read, weights.spans()):
            used = block[block > 0].astype(np.float64)
            count, total, log_sum = count + len(used), total + used.sum(), log_sum + np.log(used).sum()
        return cls(count, float(total / count), float(log_sum))


def multiplicity_of(dataset: Dataset, n_coefficients: int) -> float:
    """The number of weighted rows for each distinct one. Copies are one observation with their summed weight.

    Among far more distinct rows than coefficients they hardly change an interval, so the count stops there.
    """
    enough = DISTINCT_PER_COEFFICIENT * n_coefficients

    def among(*members: Rows) -> float:
        count, distinct = 0, np.zeros(0, np.uint64)
        for span in spans(len(dataset.X), max(2 * enough, 10_000)):
            hashes, weights = (
                row_hashes(*(Submatrix(rows, span) for rows in members)),
                dataset.read_weights(span),
            )
            hashes = hashes if weights is None else hashes[weights > 0]
            count, distinct = count + len(hashes), np.sort(np.append(distinct, hashes))
            distinct = np.delete(
                distinct, np.flatnonzero(distinct[1:] == distinct[:-1])
            )  # Quicker than `unique`.
            if len(distinct) > enough:
                return 1.0
        return count / len(distinct)

    # The targets alone mostly show that there are no copies.
    return 1.0 if among(dataset.Y) == 1 else among(dataset.X, dataset.Y)


class Posterior(ABC):
    """The Gaussian process of a ridge fit. Making one raises if the fit has none."""

    caveat = ""  # For the user.
    multiplicity = 1.0  # Training rows for each distinct one.

    def __init__(self, model: Fit, fit_intercept: bool) -> None:
        if not model.kernel.positive_definite:
            raise InputError(NOT_DEFINITE)
        if not model.alphas.all():
            raise InputError(
                "A standard deviation needs a positive alpha, which is the variance of the noise."
            )
        if isinstance(model.kernel, Precomputed):
            raise InputError("A standard deviation needs k(z, z), which a precomputed kernel does not give.")
        self._model, self._fit_intercept = model, fit_intercept
        self._alphas, self._kinds = np.unique(model.alphas, return_inverse=True)

    def variances(self, session: Session, Z: Rows, method: str, counts: Vector | None = None) -> Matrix:
        """The variances of the function's values, without the noise, as (len(Z), n_targets).

        `method` is "exact" or "nearest"; "quick" for whichever of those is; or "auto", which takes the nearest rows
        only where they leave an interval near the exact one. `counts` multiply the training weights, as in a fold.
        Both matter only on the dual route.
        """
        self._model.require_features(Z.shape[1])
        return np.maximum(finite(self._variances(session, Z, method, counts)), 0)[:, self._kinds]

    def needs_solves(self, session: Session) -> bool:
        """Whether the method "auto" takes a solve for each new row."""
        return False

    def variances_at_hand(self, Z: Block) -> Matrix | None:
        """The exact variances of a few rows, if what is kept gives them without a session; else `None`."""
        return None

    def covariances(self, session: Session, Z: Rows) -> Matrix:
        """The covariances of the function's values, as (len(Z), len(Z), n_targets)."""
        self._model.require_features(Z.shape[1])
        if len(Z) > MOST_JOINT_ROWS or len(Z) ** 2 * len(self._kinds) > 4 * MOST_JOINT_ROWS**2:
            raise InputError(
                f"A covariance is given for at most {MOST_JOINT_ROWS:,} rows and 100 million entries, and X has "
                f"{len(Z):,} rows. return_std has no limit."
            )
        block = Z.read().astype(np.float64)
        parts = [finite(self._covariance(session, block, alpha)) for alpha in self._alphas]
        return np.stack([(part + part.T) / 2 for part in parts], axis=2)[:, :, self._kinds]

    def amplitudes(self, count: int) -> Vector:
        """The likeliest σ for each target, if prior and noise are both multiplied by σ². The mean does not change."""
        return self._misfits() / np.sqrt(max(count / self.multiplicity - self._fit_intercept, 1))

    def log_likelihood(
        self, session: Session, weights: WeightSummary, amplitudes: Vector
    ) -> tuple[float, float]:
        """The log marginal likelihood, summed over the targets, and its standard error."""
        found = np.array([self._log_determinant(session, alpha, weights) for alpha in self._alphas])
        determinants, errors = found[self._kinds].T
        free = weights.n_rows - self._fit_intercept
        terms = (
            (self._misfits() / amplitudes) ** 2 + determinants + free * np.log(2 * math.pi * amplitudes**2)
        )
        return -float(terms.sum()) / 2, float(errors.sum()) / 2

    def _from_root(self, diagonal: Vector, alpha: float, weights: WeightSummary) -> tuple[float, float]:
        """`_log_determinant` from R with RᵀR = ΦᵀWΦ + the penalty."""
        if weights.log_sum is None:
            raise InputError(
                "A model of release 0.1.0 does not record its weights. Fit it again for a likelihood."
            )
        own = 2 * np.log(np.abs(diagonal)).sum() + (weights.n_rows - len(diagonal)) * math.log(alpha)
        return float(own) - weights.log_sum, 0.0

    @abstractmethod
    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        """The variances, with a column for each distinct alpha."""

    @abstractmethod
    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix: ...

    @abstractmethod
    def _log_determinant(self, session: Session, alpha: float, weights: WeightSummary) -> tuple[float, float]:
        """log |Σ| for Σ = K + α/W, with an intercept plus log 1ᵀΣ⁻¹1; and its standard error."""

    @abstractmethod
    def _misfits(self) -> Vector:
        """√(yᵀΣ⁻¹y) for each target."""
