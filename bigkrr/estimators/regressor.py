"""What the regressors share."""

from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from bigkrr.arrays import Matrix
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.model.function import CentresRecord, DualRecord, Model, PrimalRecord
from bigkrr.progress import Progress
from bigkrr.routes.centres_posterior import CentresPosterior
from bigkrr.routes.dual_posterior import DualPosterior
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.prediction import predict, predict_in_parts
from bigkrr.routes.primal_posterior import PrimalPosterior
from bigkrr.rows.conversion import is_dask
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.threads import Threads
from bigkrr.tuning.squares import Squares

EAGER_BYTES = 4_000_000
POSTERIORS: dict[type, type[Posterior]] = {
    DualRecord: DualPosterior,
    PrimalRecord: PrimalPosterior,
    CentresRecord: CentresPosterior,
}


class Regressor(RegressorMixin, KernelEstimator):
    def predict(self, X: Any) -> Any:
        """A NumPy array for data in memory, and a lazy Dask array for Dask or zarr."""
        return self._evaluate(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the targets, and streamed. A constant target scores as in scikit-learn."""
        with self._opened(self._numeric(X), y, sample_weight) as (session, dataset):
            if (given := dataset.Y.shape[1]) != (fitted := len(self.model_.intercept)):
                raise InputError(f"y has {given} targets, but the model predicts {fitted}.")
            total = None
            for span, predictions in predict_in_parts(self.model_, dataset.X, session.runtime):
                if (weights := dataset.read_weights(span)) is None or weights.any():
                    squares = Squares.of(dataset.read_targets(span), predictions[:, None], weights)
                    total = squares if total is None else total + squares
        return float("nan") if total is None or len(dataset.X) < 2 else float(total.scores("r2").mean())


class RidgeRegressor(MultiOutputMixin, Regressor):
    """A regressor of the squared loss, which is the mean of a Gaussian process."""

    _training: Dataset | None = None  # On the primal route, for `dual_coef_`.
    _kept_posterior: Posterior | None = None
    _has_intercept: bool  # As `fit_intercept` was at the fit.
    _n_weighted: int  # Training rows with any weight.

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """A NumPy array for data in memory, and a lazy Dask array for Dask or zarr.

        With `return_std`, two NumPy arrays: the predictions, and to 0.1% the standard deviations that
        `GaussianProcessRegressor` gives for this kernel and alpha. Each row costs one column of a solve.
        """
        return self.predict_with_std_encoded(self._numeric(X)) if return_std else self._evaluate(X)

    def predict_with_std_encoded(self, X: Any) -> tuple[Matrix, Matrix]:
        """On numeric rows, with no table encoding applied."""
        # Taken while in use, so that no other thread shares it, and no failure leaves it half done.
        posterior = self.__dict__.pop("_kept_posterior", None) or self._posterior()
        if not is_dask(X) and np.shape(X)[:1] == (0,):
            return self.predict_encoded(X), self.predict_encoded(X)
        with self._opened(X, None, None, needs_target=False) as (session, dataset):
            std = posterior.std(session, dataset.X)
            mean = predict(replace(self.model_, link=None), dataset.X, session.runtime)
        if link := self.model_.link:
            mean, std = link.to_target(mean), std * link.slope(mean)
        self._kept_posterior = posterior
        return self._shaped(mean), self._shaped(std)

    @property
    def std_scale_(self) -> Any:
        """The factor that puts standard deviations in the target's units: the prior's likeliest amplitude."""
        try:
            return self._shaped(self._posterior().amplitudes(self._n_weighted)[None])[0]
        except InputError:
            raise AttributeError("This model has no standard deviation, and so no std_scale_.") from None

    def _posterior(self) -> Posterior:
        return POSTERIORS[type(self._fitted.record)](self.model_, self._has_intercept)

    def _adopt_ridge(self, model: Model, X: Any, dataset: Dataset) -> Self:
        self._training, self._kept_posterior = dataset if model.record.dual_coef is None else None, None
        self._has_intercept = bool(self.fit_intercept)
        self._n_weighted = len(dataset.X)
        if (weights := dataset.weights) is not None:
            self._n_weighted = sum(int(np.count_nonzero(weights.read(span))) for span in weights.spans())
        self._adopt(model, X, dataset.Y.is_vector)
        is_small = dataset.X.nbytes + dataset.Y.nbytes <= EAGER_BYTES
        if is_small and self._training is not None and model.alphas.all():
            self._primal_dual_coef()  # Now, before the caller can change their arrays.
        return self

    def _saved_state(self) -> dict[str, Any]:
        return {"has_intercept": self._has_intercept, "n_weighted": self._n_weighted}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        self._has_intercept, self._n_weighted = saved["has_intercept"], saved["n_weighted"]

    def _primal_dual_coef(self) -> Matrix:
        """W (y − f(X)) / alpha. It takes a pass over the rows, so with many it waits to be asked for."""
        dataset, model = self._training, self.model_
        if dataset is None:
            raise AttributeError(
                'dual_coef_ needs the training rows, which a large primal model does not save. Use route="dual".'
            )
        if not model.alphas.all():
            raise AttributeError('With alpha = 0 the primal route has no dual_coef_. Use route="dual".')
        with closing(Threads(Budget(), Progress())) as runtime:
            errors = dataset.read_targets() - predict(replace(model, link=None), dataset.X, runtime)
        weights = dataset.read_weights()
        coefficients = (errors if weights is None else weights[:, None] * errors) / model.alphas
        self._training = None
        self.model_ = replace(model, record=replace(model.record, dual_coef=coefficients))
        return coefficients

    def __getstate__(self) -> dict[str, Any]:
        state, dataset = super().__getstate__() | {"_kept_posterior": None}, self._training
        if dataset is not None and not all(
            rows is None or rows.in_memory for rows in (dataset.X, dataset.Y, dataset.weights)
        ):
            state["_training"] = None
        return state
