"""Regressors of the squared loss, whose prediction is the mean of a Gaussian process."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import MultiOutputMixin
from sklearn.utils import check_random_state

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError, suggest, warn_caller
from bigkrr.estimators.regressor import Regressor
from bigkrr.kernels.metrics import FEW_ROWS
from bigkrr.model.calibration import Calibration, HeldOut
from bigkrr.model.function import CentresRecord, DualRecord, Fit, PrimalRecord
from bigkrr.progress import Progress
from bigkrr.routes.centres.posterior import CentresPosterior
from bigkrr.routes.dual.posterior import DualPosterior
from bigkrr.routes.posterior import Posterior, WeightSummary, multiplicity_of
from bigkrr.routes.prediction import predict
from bigkrr.routes.primal.posterior import PrimalPosterior
from bigkrr.routes.session import Session, open_session
from bigkrr.routes.settings import require_count
from bigkrr.rows.conversion import as_rows, is_dask, is_zarr
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.threads import Threads

STD_METHODS = "auto", "exact", "nearest"
POSTERIORS: dict[type, type[Posterior]] = {
    DualRecord: DualPosterior,
    PrimalRecord: PrimalPosterior,
    CentresRecord: CentresPosterior,
}


@dataclass(eq=False, repr=False, kw_only=True)
class _Method(Regressor):
    std_method: str = "auto"


class RidgeRegressor(MultiOutputMixin, _Method):
    _kept_posterior: Posterior | None = None
    _has_intercept: bool  # As `fit_intercept` was at the fit.
    _weighing: WeightSummary
    _multiplicity = 1.0  # Training rows for each distinct one.

    def check_parameters(self) -> None:
        super().check_parameters()
        self._method(None, "exact")

    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, std_method: str | None = None
    ) -> Any:
        """A NumPy array for data in memory, and a lazy Dask array for Dask or zarr.

        With `return_std` or `return_cov`, also what `GaussianProcessRegressor` gives for this kernel and alpha. That
        is the function's uncertainty, without the noise: for error bars, use `predict_interval`.
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both.")
        if return_cov:
            mean, covariances = self._joint(X)
            if link := self.model_.link:
                mean, covariances = (
                    link.to_target(mean),
                    covariances * link.slope(mean) * link.slope(mean)[:, None],
                )
            return self._shaped(mean), covariances[..., 0] if self._target_is_vector else covariances
        if not return_std:
            return self._evaluate(X)
        X, method = self._numeric(X), self._method(std_method, "exact")
        if not (is_dask(X) or is_zarr(X)):
            return self.predict_with_std_encoded(X, method)
        self._posterior()  # Any refusal comes now.
        pairs = self._lazily(X, "_mean_and_std", method)
        return self._shaped(pairs[..., 0]), self._shaped(pairs[..., 1])

    def predict_with_std_encoded(self, X: Any, std_method: str | None = None) -> tuple[Matrix, Matrix]:
        """On numeric rows, with no table encoding applied and nothing left lazy."""
        pairs = self._mean_and_std(X, self._method(std_method, "exact"))
        return self._shaped(pairs[..., 0]), self._shaped(pairs[..., 1])

    def has_ready_intervals(self, level: float) -> bool:
        if not self.n_calibration_ and self.std_method == "auto" and self._has_quick_deviations:
            with (
                suppress(InputError),
                self._process(is_quiet=True) as posterior,
                open_session(self._settings()) as session,
            ):
                if posterior.needs_solves(session):
                    return False
        return super().has_ready_intervals(level)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Matrix:
        """Draws of the function, without noise: (rows, n_samples), or (rows, targets, n_samples)."""
        require_count("n_samples", n_samples, 1)
        mean, covariances = self._joint(X)
        random = (
            random_state
            if isinstance(random_state, np.random.Generator)
            else check_random_state(random_state)
        )
        parts = [
            random.multivariate_normal(
                mean[:, target], covariances[..., target], n_samples, check_valid="ignore"
            )
            for target in range(mean.shape[1])
        ]
        draws = np.stack(parts, axis=2)
        if link := self.model_.link:
            draws = link.to_value(draws)
        return self._shaped(np.moveaxis(draws, 0, 2))

    def log_marginal_likelihood(self, *, return_std: bool = False) -> Any:
        """Of the training targets, summed over them. An intercept is integrated out.

        With many rows it is an estimate; `return_std` then also gives its standard error, which otherwise is 0.
        """
        with self._process() as posterior, open_session(self._settings()) as session:
            found = posterior.log_likelihood(session, self._weighing, self._amplitudes(posterior))
        return found if return_std else found[0]

    @property
    def std_scale_(self) -> Any:
        """The factor that puts standard deviations in the target's units: the prior's likeliest amplitude."""
        try:
            posterior = self._posterior()
        except InputError:
            raise AttributeError("This model has no standard deviation, and so no std_scale_.") from None
        return self._shaped(
            (posterior.amplitudes(self._weighing.n_rows) / self._amplitudes(posterior))[None]
        )[0]

    def _amplitudes(self, posterior: Posterior) -> Vector:
        """Of the prior that deviations are given for."""
        return np.ones(len(self.model_.alphas))

    def _mean_and_std(self, X: Any, method: str) -> Matrix:
        """(rows, targets, 2)"""
        function = replace(self._fitted, link=None) if self._fitted.link else self._fitted
        with self._process() as posterior:
            if not is_dask(X) and np.shape(X)[:1] == (0,):
                return np.empty((0, len(function.alphas), 2))
            few = (
                as_rows(X).read()
                if method == "exact" and type(X) is np.ndarray and len(X) <= FEW_ROWS
                else None
            )
            if few is not None and (variances := posterior.variances_at_hand(few)) is not None:
                mean = function.predict(few)
            else:
                with self._opened(X, None, None, needs_target=False) as (session, dataset):
                    variances = posterior.variances(session, dataset.X, method)
                    mean = predict(function, dataset.X, session.runtime)
            std = np.sqrt(variances) * self._amplitudes(posterior)
        if link := self.model_.link:
            mean, std = link.to_target(mean), std * link.slope(mean)
        return np.stack([mean, std], axis=2)

    def _joint(self, X: Any) -> tuple[Matrix, Matrix]:
        """The function's mean and covariances."""
        with (
            self._process() as posterior,
            self._opened(self._numeric(X), None, None, False) as (session, dataset),
        ):
            covariances = posterior.covariances(session, dataset.X) * self._amplitudes(posterior) ** 2
            return predict(replace(self.model_, link=None), dataset.X, session.runtime), covariances

    def _deviations(
        self, session: Session, Z: Rows, method: str | None, counts: Vector | None = None
    ) -> Matrix:
        with self._process(is_quiet=True) as posterior:
            method = method if method == "quick" else self._method(method, "auto")
            variances = posterior.variances(session, Z, method, counts)
        weights = getattr(self.model_.record, "weights", None)
        weight = self._weighing.mean or (1.0 if weights is None else weights[weights > 0].mean())
        return np.sqrt(variances + self.model_.alphas / (weight * self._multiplicity))

    def _calibrate(self, session: Session, parts: Sequence[HeldOut]) -> None:
        super()._calibrate(session, parts)
        self._kept_posterior = (
            None  # Its factor may be large, and only a caller's own deviations should keep it.
        )

    def _assumed_quantiles(self, level: float) -> Vector:
        count = self._weighing.n_rows
        return special.stdtrit(
            max(count / self._multiplicity - self._has_intercept, 1), (1 + level) / 2
        ) * self._posterior().amplitudes(count)

    def _method(self, given: str | None, usual: str) -> str:
        method = self.std_method if given is None else given
        if not isinstance(method, str) or method not in STD_METHODS:
            raise InputError(f'Unknown std_method "{method}". {suggest(method, STD_METHODS)}')
        return usual if method == "auto" else method

    @contextmanager
    def _process(self, is_quiet: bool = False) -> Iterator[Posterior]:
        # Taken while in use, so that no other thread shares it, and no failure leaves it half done.
        posterior = self.__dict__.pop("_kept_posterior", None) or self._posterior()
        if posterior.caveat and not is_quiet:
            warn_caller(posterior.caveat)
        yield posterior
        self._kept_posterior = posterior

    def _posterior(self) -> Posterior:
        posterior = POSTERIORS[type(self._fitted.record)](self.model_, self._has_intercept)
        posterior.multiplicity = self._multiplicity
        return posterior

    def _adopt_ridge(self, model: Fit, X: Any, dataset: Dataset) -> Self:
        self.__dict__.update(self._process_state(model, dataset))
        self._adopt(model, X, dataset.Y.is_vector)
        if (training := getattr(model.record, "training", None)) and training.is_small and model.alphas.all():
            self._primal_dual_coef()  # Now, so that a saved model has it.
        return self

    def _process_state(self, model: Fit, dataset: Dataset) -> dict[str, Any]:
        """The attributes that the process needs besides the model."""
        return {
            "_kept_posterior": None,
            "_has_intercept": bool(self.fit_intercept),
            "_weighing": WeightSummary.of(len(dataset.X), dataset.weights),
            "_multiplicity": multiplicity_of(dataset, len(model.coefficients)),
        }

    def _calibration_of(
        self, session: Session, model: Fit, dataset: Dataset, parts: list[HeldOut]
    ) -> Calibration | None:
        """Before the model is adopted, so that an interruption leaves an earlier fit whole."""
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), model_=model, **self._process_state(model, dataset))
        with session.progress.within("calibrating the intervals"):
            twin._calibrate(session, parts)
        return twin._calibration

    def _saved_state(self) -> dict[str, Any]:
        count, *weights = self._weighing
        return super()._saved_state() | {
            "has_intercept": self._has_intercept,
            "n_weighted": count,
            "weights": weights,
            "multiplicity": self._multiplicity,
        }

    def _restore_state(self, saved: dict[str, Any]) -> None:
        super()._restore_state(saved)
        self._has_intercept, self._multiplicity = saved["has_intercept"], saved.get("multiplicity", 1.0)
        self._weighing = WeightSummary(saved["n_weighted"], *saved.get("weights", ()))

    def _primal_dual_coef(self) -> Matrix:
        """W (y − f(X)) / alpha. It takes a pass over the rows, so with many it waits to be asked for."""
        model = self.model_
        if (training := getattr(model.record, "training", None)) is None:
            raise AttributeError(
                'dual_coef_ needs the training rows, which a large primal model does not save. Use route="dual".'
            )
        if not model.alphas.all():
            raise AttributeError('With alpha = 0 the primal route has no dual_coef_. Use route="dual".')
        X, weight_rows, Y = training.members
        dataset = Dataset(X, Y, weight_rows)
        with closing(Threads(Budget(), Progress())) as runtime:
            errors = dataset.read_targets() - predict(replace(model, link=None), dataset.X, runtime)
        weights = dataset.read_weights()
        coefficients = (errors if weights is None else weights[:, None] * errors) / model.alphas
        self.model_ = replace(model, record=replace(model.record, dual_coef=coefficients))
        return coefficients

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept_posterior": None}
