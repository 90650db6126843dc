"""Cross-validation with K in memory: one eigendecomposition of a fold serves every penalty and every target."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, dense
from bigkrr.routes.on_tiles import DirectRoute
from bigkrr.rows.views import column_batches
from bigkrr.solvers.direct import EIGEN_ALPHAS, EVEN, system_matrix
from bigkrr.solvers.nogil_lapack import eigh_in_place
from bigkrr.tuning.dual_folds import DualValidation
from bigkrr.tuning.validation import Scores
from bigkrr.tuning.witnesses import among

KEPT_SHARE = 0.15  # Of the memory, for the folds' decompositions between tries.


@dataclass(frozen=True)
class _Spectrum:
    """A held-out prediction is mean(y) + outward · (inward · (y − mean(y))) / (values + alpha)."""

    train: Indices
    shares: Vector  # Of each training row in the mean; zeros without an intercept.
    values: Vector
    inward: Matrix
    outward: Matrix


@dataclass
class DirectValidation(DualValidation):
    route: DirectRoute
    _kept: dict[int, _Spectrum] = field(default_factory=dict)

    def scores_of_all(self, alphas: Vector, bar: float | None) -> Scores:
        is_clear = self._are_clear(alphas) & self._pays(len(alphas))
        values = np.empty(self._shape(alphas))
        if is_clear.any():
            with self.route.blas_for_many_solves(self.Y.shape[1]):
                for fold in range(len(self.folds)):
                    values[is_clear, fold] = self._score(fold, alphas[is_clear])
        if not is_clear.all():
            values[~is_clear] = super().scores_of_all(alphas[~is_clear], None).values
        return Scores(values, np.zeros(len(alphas), bool))

    def _pays(self, n_alphas: int) -> bool:
        n, n_targets = self.Y.shape
        return bool(self._kept) or n_alphas * (n + 20 * n_targets) > EIGEN_ALPHAS * n

    def _are_clear(self, alphas: Vector) -> Vector:
        """Whether rounding in the eigenvalues leaves a residual within `tol`. The others get verified solves."""
        route, weights = self.route, self.route.data.weights
        squares = route.operator.sizes**2 * (1 if weights is None else weights)
        most = max(int(fold.train.max()) for fold in self.folds)
        is_even = squares.max() * most + alphas <= EVEN**2 * (
            squares[squares > 0].min(initial=np.inf) + alphas
        )
        is_resolved = 8 * EPSILON * most * squares.sum() < route.tol * alphas
        return is_even & is_resolved & route.kernel.positive_definite

    def _score(self, fold: int, alphas: Vector) -> Matrix:
        spectrum, rows, weights = self._spectrum(fold), self.folds[fold].held_out, self.route.data.weights
        outward = (spectrum.outward[:, None] / (spectrum.values + alphas[:, None])).reshape(
            -1, len(spectrum.values)
        )
        parts = []
        for _, targets in column_batches(self.Y, self._targets_at_once):
            self.route.progress.pulse()
            Y = np.asarray(dense(targets.read()), np.float64)
            training = Y[spectrum.train]
            origin = training[0] * spectrum.shares.any()  # A constant has exactly no spread.
            training -= origin
            training -= (mean := spectrum.shares @ training)
            predictions = (outward @ (spectrum.inward @ training)).reshape(len(rows), len(alphas), -1)
            predictions += origin + mean
            self._testify(fold, alphas, partial(among, rows, predictions))
            parts.append(self.scoring(Y[rows], predictions, None if weights is None else weights[rows]))
        return self._joined(parts)

    def _spectrum(self, fold: int) -> _Spectrum:
        if fold in self._kept:
            return self._kept[fold]
        route, K, rows = self.route, self.route.operator.values, self.folds[fold].held_out
        weights = self.folds[fold].train * (1.0 if route.data.weights is None else route.data.weights)
        train = np.flatnonzero(weights)
        roots, shares = np.sqrt(weights[train]), weights[train] / weights.sum() * route.data.fit_intercept
        A = system_matrix(K, train, roots, np.zeros(len(train)), route.data.fit_intercept)[0]
        values, vectors = route.progress.wait("finding the eigenvalues", partial(eigh_in_place, A))
        vectors *= roots[:, None]
        vectors -= np.outer(shares, vectors.sum(axis=0))
        across = K[np.ix_(rows, train)] - (np.bincount(train, shares, len(K)) @ K)[train]
        spectrum = _Spectrum(train, shares, values, vectors.T, across @ vectors)
        if len(self.folds) * K.nbytes < KEPT_SHARE * route.runtime.resources().driver_memory:
            self._kept[fold] = spectrum
        return spectrum
