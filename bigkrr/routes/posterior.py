"""The Gaussian process whose mean is a ridge model: its standard deviation at new rows.

Its prior is the kernel, its noise has variance alpha / weight, and an intercept has a flat prior.
"""

from abc import ABC, abstractmethod

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.kernels.engine import finite
from bigkrr.model.function import Model
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows

NOT_DEFINITE = "A standard deviation needs a positive definite kernel, and this one is not."


class Posterior(ABC):
    """Making one refuses a model that is no Gaussian process."""

    def __init__(self, model: Model, fit_intercept: bool) -> None:
        if not model.kernel.positive_definite:
            raise InputError(NOT_DEFINITE)
        if not model.alphas.all():
            raise InputError(
                "A standard deviation needs a positive alpha, which is the variance of the noise."
            )
        self._model, self._fit_intercept = model, fit_intercept

    def std(self, session: Session, Z: Rows) -> Matrix:
        """(len(Z), n_targets). It is that of the function, without the noise."""
        self._model.require_features(Z.shape[1])
        alphas, targets = np.unique(self._model.alphas, return_inverse=True)
        return np.sqrt(np.maximum(finite(self._variances(session, Z, alphas)), 0))[:, targets]

    def amplitudes(self, n_weighted: int) -> Vector:
        """The likeliest σ for each target, if prior and noise are both multiplied by σ². The mean does not change."""
        return self._misfits() / np.sqrt(max(n_weighted - self._fit_intercept, 1))

    @abstractmethod
    def _variances(self, session: Session, Z: Rows, alphas: Vector) -> Matrix: ...

    @abstractmethod
    def _misfits(self) -> Vector:
        """√(yᵀ(K + α/W)⁻¹y) for each target."""
