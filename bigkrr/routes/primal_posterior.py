"""Standard deviations from a primal model's summary of its rows."""

import numpy as np
from scipy import linalg

from bigkrr.arrays import Matrix, Vector, column_norms, dense, spans
from bigkrr.errors import InputError
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.function import Model, PrimalRecord
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.primal import SUMMARY_SIDE
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.least_squares import root_of


class PrimalPosterior(Posterior):
    def __init__(self, model: Model, fit_intercept: bool) -> None:
        super().__init__(model, fit_intercept)
        assert isinstance(model.record, PrimalRecord) and isinstance(model.basis, FeatureBasis)  # noqa: PT018
        if model.record.summary is None:
            raise InputError(
                f"On the primal route a standard deviation is kept for up to {SUMMARY_SIDE:,} features and "
                'targets, and this model has more. Fit it with route="dual".'
            )
        self._summary, self._features = model.record.summary, model.basis.features
        self._size = self._summary.matrix.shape[1] - len(model.alphas)  # The unknowns.

    def _variances(self, session: Session, Z: Rows, alphas: Vector) -> Matrix:
        """α φᵀ(AᵀA + αI)⁻¹φ"""
        features, shift, variances = self._features, self._summary.shift, np.empty((len(Z), len(alphas)))
        for index, alpha in enumerate(alphas):
            R = self._root(alpha, np.arange(self._size))
            for span in spans(len(Z), features.rows_at_once):
                A = dense(features(Z.read(span)))
                if shift is not None:
                    A = np.column_stack([np.ones(len(A)), A - shift[: features.width]])
                variances[span, index] = alpha * column_norms(linalg.solve_triangular(R, A.T, trans="T")) ** 2
        return variances

    def _misfits(self) -> Vector:
        size, alphas = self._size, self._model.alphas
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
