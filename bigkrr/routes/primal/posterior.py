"""The Gaussian process of a primal fit, from its summary of the rows."""

import numpy as np
from scipy import linalg

from bigkrr.arrays import Block, Matrix, Vector, column_norms, dense, spans
from bigkrr.errors import InputError
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.function import Fit
from bigkrr.model.model import Observations
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.primal.fit import SUMMARY_SIDE, Summary
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.least_squares import root_of


class PrimalPosterior(Posterior):
    """The exact posterior of Bayesian linear regression on the features."""

    def __init__(self, fit: Fit, observations: Observations) -> None:
        super().__init__(fit, observations)
        assert isinstance(fit.basis, FeatureBasis)
        if (summary := Summary.of(fit)) is None:
            raise InputError(
                f"On the primal route a standard deviation is kept for up to {SUMMARY_SIDE:,} features and "
                'targets, and this model has more. Fit it with route="dual".'
            )
        self._summary, self._features = summary, fit.basis.features
        self._size = self._summary.matrix.shape[1] - len(fit.alphas)  # The unknowns.

    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        """α φᵀ(AᵀA + αI)⁻¹φ"""
        variances = np.empty((len(Z), len(self._alphas)))
        for index, alpha in enumerate(self._alphas):
            R = self._root(alpha, np.arange(self._size))
            for span in spans(len(Z), self._features.rows_at_once):
                variances[span, index] = alpha * column_norms(self._whitened(R, Z.read(span))) ** 2
        return variances

    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix:
        V = self._whitened(self._root(alpha, np.arange(self._size)), Z)
        return alpha * (V.T @ V)

    def _log_determinant(self, session: Session, alpha: float) -> tuple[float, float]:
        return self._from_root(self._root(alpha, np.arange(self._size)).diagonal(), alpha)

    def _whitened(self, R: Matrix, Z: Block) -> Matrix:
        A, shift = dense(self._features(Z)), self._summary.shift
        if shift is not None:
            A = np.column_stack([np.ones(len(A)), A - shift[: A.shape[1]]])
        return linalg.solve_triangular(R, A.T, trans="T")

    def _misfits(self) -> Vector:
        size, alphas = self._size, self._fit.alphas
        roots = (self._root(alpha, np.r_[:size, size + target]) for target, alpha in enumerate(alphas))
        return np.concatenate([column_norms(R[size:, size:]) for R in roots]) / np.sqrt(alphas)

    def _root(self, alpha: float, columns: Vector) -> Matrix:
        """R with RᵀR = AᵀA + αI on these columns; neither the intercept nor a target is penalised."""
        summary, size = self._summary.matrix, self._size
        penalties = np.diag(alpha * ((self._fit_intercept <= columns) & (columns < size)))
        if self._summary.is_triangle:
            return root_of(np.vstack([summary[:, columns], np.sqrt(penalties)]))
        A = summary[np.ix_(columns, columns)] + penalties
        R = np.zeros(A.shape)
        R[:size, :size] = linalg.cholesky(A[:size, :size])
        if len(columns) > size:  # A target that is fitted exactly would break the factorisation.
            explained = linalg.solve_triangular(R[:size, :size], A[:size, size], trans="T")
            R[:, size] = [*explained, np.sqrt(max(A[size, size] - explained @ explained, 0))]
        return R
