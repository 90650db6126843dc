"""What the regressors share: scores, intervals and gradients, and with the squared loss, standard deviations."""

import warnings
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from dask.utils import SerializableLock
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state

from bigkrr.arrays import Matrix, dense, spans
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.kernels.metrics import FEW_ROWS
from bigkrr.model.calibration import MOST_ROWS
from bigkrr.model.model import Model
from bigkrr.progress import Progress
from bigkrr.routes.folds import Squares
from bigkrr.routes.prediction import predict, predict_in_parts
from bigkrr.routes.session import open_session
from bigkrr.routes.settings import require_count
from bigkrr.routes.uncertainty import Uncertainty, checked_method
from bigkrr.rows.conversion import as_rows, is_dask, is_zarr
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.rounds import Threads

CALIBRATION_BYTES = 32_000_000
GRADIENT_ROWS = 256


class Regressor(RegressorMixin, KernelEstimator):
    """The base of every regressor."""

    _is_learnt: ClassVar[bool] = False

    def predict(self, X: Any) -> Any:
        """The predictions: a NumPy array for data in memory, and a lazy Dask array for Dask or zarr."""
        return self.model_.predict(self._features(X), self._evaluate)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the targets, and streamed. A constant target scores as in scikit-learn."""
        model, total = self.model_, None
        with self._opened(self._features(X), y, sample_weight) as (session, dataset):
            _require_targets(model, dataset)
            for span, values in predict_in_parts(model.fit, dataset.X, session.runtime):
                if (weights := dataset.read_weights(span)) is None or weights.any():
                    predictions = model.link.to_target(values) if model.link else values
                    squares = Squares.of(dataset.read_targets(span), predictions[:, None], weights)
                    total = squares if total is None else total + squares
        return float("nan") if total is None or len(dataset.X) < 2 else float(total.scores("r2").mean())

    def predict_interval(self, X: Any, level: float = 0.95, std_method: str | None = None) -> Any:
        """Bounds that hold a new observation with this chance: (rows, 2), or (rows, targets, 2). Lazy for lazy rows.

        They rest on held-out errors if the model has any, and otherwise on its Gaussian process.
        """
        Z, method = self._features(X), self._std_method(std_method)
        if not (is_dask(Z) or is_zarr(Z)):
            return self.model_.shaped(self._interval(Z, level, method))
        self.check_interval(level)
        return self.model_.shaped(self._lazily(Z, "_interval", level, method))

    def check_interval(self, level: float) -> None:
        """Raise `InputError` if this model has no interval of this level."""
        self._uncertainty.quantiles(level)

    def has_ready_intervals(self, level: float) -> bool:
        """Whether intervals of this level come quickly, and without a refusal or a warning."""
        uncertainty, method = self._uncertainty, self._std_method(None)
        if not self.n_calibration_ and not uncertainty.has_quick_deviations:
            return False
        if not self.n_calibration_ and method == "auto":
            with suppress(InputError), open_session(self._settings()) as session:
                if uncertainty.interval_needs_solves(session):
                    return False
        with suppress(InputError, Warning), warnings.catch_warnings(action="error"):
            return bool(self._interval(np.zeros((1, self.model_.n_features)), level, method).size)
        return False

    def calibrate(self, X: Any, y: Any) -> Self:
        """Make the intervals hold for rows like these, which the fit has not seen. It samples a few thousand."""
        model = self.model_
        with self._opened(self._features(X), y, None) as (session, dataset):
            _require_targets(model, dataset)
            row_bytes = dataset.X.row_bytes + dataset.Y.row_bytes
            most = min(MOST_ROWS, CALIBRATION_BYTES // row_bytes + 100, len(dataset.X))
            rows = np.sort(np.random.default_rng(session.seed).choice(len(dataset.X), most, replace=False))
            Z, Y = dataset.X.take(rows), dense(dataset.Y.take(rows))
            held_out = model.held_out(Z, Y, predict(model.fit, MemoryRows(Z), session.runtime))
            calibration = self._uncertainty.calibration(session, [held_out])
        return self._adopt(replace(model, calibration=calibration))

    @property
    def n_calibration_(self) -> int:
        """The number of held-out rows that the intervals rest on."""
        calibration = self.model_.calibration
        return 0 if calibration is None else len(calibration.scores)

    def predict_gradient(self, X: Any) -> Matrix:
        """The prediction's slope in each column, in the input's units: (rows, columns), or (rows, targets, columns).

        A table's columns are those of `encoding_.names`. Dates count in seconds, and text has NaN.
        """
        model, parts = self.model_, []
        with self._opened_rows(self._features(X)) as (session, Z):
            model.fit.require_features(Z.shape[1])
            for span in spans(len(Z), min(GRADIENT_ROWS, Z.block_rows())):
                session.progress.report("gradients", span.start / len(Z))
                parts.append(model.gradient(dense(Z.read(span)).astype(np.float64)))
        return model.shaped(np.moveaxis(np.concatenate(parts, axis=1), 0, 1))

    def _std_method(self, given: str | None) -> str:
        return getattr(self, "std_method", "auto") if given is None else given

    def _interval(self, Z: Any, level: float, method: str) -> Matrix:
        """The intervals of features that are not lazy, as (rows, targets, 2)."""
        quantiles = self._uncertainty.quantiles(level)
        if np.shape(Z)[:1] == (0,):
            return np.empty((0, self.model_.n_targets, 2))
        with self._opened_rows(Z) as (session, rows):
            return self._uncertainty.interval(session, rows, quantiles, method)

    def _lazily(self, Z: Any, name: str, *arguments: Any) -> Any:
        """Map a method that gives (rows, targets, 2) over the blocks of Z.

        The blocks in one process take turns, so that they share one posterior's factor.
        """
        from bigkrr.routes.lazy import map_rows

        model = self.model_
        twin = copy(self).set_params(client=None, storage_options=None, workdir=None, progress=False)
        function = partial(_in_turn, SerializableLock(), getattr(twin._adopt(model), name), arguments)
        return map_rows(function, model.fit, Z, (model.n_targets, 2))

    @property
    def _uncertainty(self) -> Uncertainty:
        _ = self.model_
        return self._kept_uncertainty

    def _adopt(self, model: Model) -> Self:
        self._kept_uncertainty = Uncertainty(model, self._is_learnt)
        return super()._adopt(model)


@dataclass(eq=False, repr=False, kw_only=True)
class RidgeRegressor(MultiOutputMixin, Regressor):
    """The base of the regressors with the squared loss, whose prediction is the mean of a Gaussian process."""

    std_method: str = "auto"

    def check_parameters(self) -> None:
        super().check_parameters()
        checked_method(self.std_method)

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, std_method: str | None = None
    ) -> Any:
        """The predictions: a NumPy array for data in memory, and a lazy Dask array for Dask or zarr.

        With `return_std` or `return_cov`, also what `GaussianProcessRegressor` gives for this kernel and alpha. That
        is the function's uncertainty, without the noise: for error bars, use `predict_interval`.
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both.")
        model = self.model_
        if return_cov:
            mean, covariances = self._mean_and_covariances(X)
            if link := model.link:
                slope = link.slope(mean)
                mean, covariances = link.to_target(mean), covariances * slope * slope[:, None]
            return model.shaped(mean), covariances[..., 0] if model.is_vector else covariances
        Z = self._features(X)
        if not return_std:
            return model.predict(Z, self._evaluate)
        method = "nearest" if checked_method(self._std_method(std_method)) == "nearest" else "exact"
        if is_dask(Z) or is_zarr(Z):
            self._uncertainty.posterior()  # Any refusal comes now.
            pairs = self._lazily(Z, "_mean_and_std", method)
        else:
            pairs = self._mean_and_std(Z, method)
        return model.shaped(pairs[..., 0]), model.shaped(pairs[..., 1])

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Matrix:
        """Draws of the function, without noise: (rows, n_samples), or (rows, targets, n_samples)."""
        require_count("n_samples", n_samples, 1)
        model, (mean, covariances) = self.model_, self._mean_and_covariances(X)
        is_generator = isinstance(random_state, np.random.Generator)
        random = random_state if is_generator else check_random_state(random_state)
        parts = [
            random.multivariate_normal(
                mean[:, target], covariances[..., target], n_samples, check_valid="ignore"
            )
            for target in range(model.n_targets)
        ]
        draws = np.stack(parts, axis=2)
        return model.shaped(np.moveaxis(model.link.to_value(draws) if model.link else draws, 0, 2))

    def log_marginal_likelihood(self, *, return_std: bool = False) -> Any:
        """The log marginal likelihood of the training targets, summed over them. An intercept is integrated out.

        With many rows it is an estimate; `return_std` then also gives its standard error, which otherwise is 0.
        """
        with open_session(self._settings()) as session:
            found = self._uncertainty.log_likelihood(session)
        return found if return_std else found[0]

    @property
    def std_scale_(self) -> Any:
        """The factor that puts standard deviations in the target's units: the prior's likeliest amplitude."""
        try:
            return self.model_.shaped(self._uncertainty.std_scale()[None])[0]
        except InputError:
            raise AttributeError("This model has no standard deviation, and so no std_scale_.") from None

    def _mean_and_std(self, Z: Any, method: str) -> Matrix:
        """The predictions and deviations of features that are not lazy, as (rows, targets, 2)."""
        uncertainty = self._uncertainty
        if np.shape(Z)[:1] == (0,):
            uncertainty.posterior()  # A model that has no deviations refuses even no rows.
            return np.empty((0, self.model_.n_targets, 2))
        is_few = method == "exact" and type(Z) is np.ndarray and len(Z) <= FEW_ROWS
        if is_few and (pairs := uncertainty.mean_and_std_at_hand(as_rows(Z).read())) is not None:
            return pairs
        with self._opened_rows(Z) as (session, rows):
            return uncertainty.mean_and_std(session, rows, method)

    def _mean_and_covariances(self, X: Any) -> tuple[Matrix, Matrix]:
        with self._opened_rows(self._features(X)) as (session, Z):
            return self._uncertainty.mean_and_covariances(session, Z)

    def _adopt_ridge(self, model: Model) -> Self:
        """Become fitted. A small primal fit gets its dual coefficients now, so that a saved model has them."""
        self._adopt(model)
        training = model.fit.record.training
        if training and training.is_small and model.fit.alphas.all():
            self._primal_dual_coef()
        return self

    def _primal_dual_coef(self) -> Matrix:
        """W (y − f(X)) / alpha. It takes a pass over the rows, so with many it waits to be asked for."""
        fit = self.model_.fit
        if (training := fit.record.training) is None:
            raise AttributeError(
                'dual_coef_ needs the training rows, which a large primal model does not save. Use route="dual".'
            )
        if not fit.alphas.all():
            raise AttributeError('With alpha = 0 the primal route has no dual_coef_. Use route="dual".')
        X, weight_rows, Y = training.members
        dataset = Dataset(X, Y, weight_rows)
        with closing(Threads(Budget(), Progress())) as runtime:
            errors = dataset.read_targets() - predict(fit, dataset.X, runtime)
        weights = dataset.read_weights()
        coefficients = (errors if weights is None else weights[:, None] * errors) / fit.alphas
        fit = replace(fit, record=replace(fit.record, dual_coef=coefficients))
        self._adopt(replace(self.model_, fit=fit))
        return coefficients


def _require_targets(model: Model, dataset: Dataset) -> None:
    if dataset.Y.shape[1] != model.n_targets:
        raise InputError(f"y has {dataset.Y.shape[1]} targets, but the model predicts {model.n_targets}.")


def _in_turn(lock: Any, method: Any, arguments: tuple[Any, ...], Z: Rows) -> Matrix:
    with lock:
        return method(Z, *arguments)
