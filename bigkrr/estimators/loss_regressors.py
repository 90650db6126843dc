"""Regression with losses other than the square."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.estimators.inputs import flattened
from bigkrr.estimators.parameters import one_penalty, projection_of
from bigkrr.estimators.regressor import Regressor
from bigkrr.planning.plan import Plan
from bigkrr.routes.fitting import fit_newton, newton_request, streams_losses
from bigkrr.routes.planner import plan_fit
from bigkrr.solvers.losses import Huber, Loss, Squared

DELTA_ROWS = 1_000_000  # On the routes that keep nothing for each row, so many set the default delta.


class NewtonRegressor(Regressor):
    """The base of the regressors that Newton's method fits."""

    alpha: float

    def check_parameters(self) -> None:
        super().check_parameters()
        one_penalty(self.alpha)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. X, y and the weights are as in `KernelRidge.fit`."""
        with self._opened(X, flattened(y), sample_weight) as (session, dataset):
            loss = self._loss_for(_with_one_target(dataset))
            kernel = self._kernel_for(session, dataset, self.gamma)
            fit = fit_newton(session, dataset, kernel, loss, one_penalty(self.alpha), self.fit_intercept)
        model = self._model_of(fit, X, y, sample_weight, is_vector=True)
        self._keep_loss(loss)
        return self._adopt(model)

    def plan(self, X: Any, y: Any, sample_weight: Any = None, **projection: Any) -> Plan:
        """The plan of one ridge solve, as in `KernelRidge.plan`. A fit takes a few times as long."""
        with self._opened(X, y, sample_weight) as (session, dataset):
            kernel = self._kernel_for(session, _with_one_target(dataset), self.gamma)
            request = newton_request(session, dataset, kernel, one_penalty(self.alpha))
            return plan_fit(session, dataset, kernel, request, projection_of(projection))

    @property
    def gradient_norm_(self) -> float:
        """‖ℓ′ + alpha c‖, relative to its value at the start; at most `tol`."""
        return self.report_.residual

    def _loss_for(self, dataset: Dataset) -> Loss:
        raise NotImplementedError

    def _keep_loss(self, loss: Any) -> None:
        """Record what the data decided about the loss."""


@dataclass(eq=False, repr=False)
class KernelLossRegressor(NewtonRegressor):
    """Minimises Σ w loss(y, f(x)) + (alpha / 2) ‖f‖² for a loss of your own, by Newton's method.

    Parameters
    ----------
    loss : a `bigkrr.Loss`, or "squared". It is code, so a saved model keeps the fitted function without it.
    alpha : a positive float
    tol, max_iter : limits on the gradient's relative norm, and on Newton's steps in one run

    The others are those of `KernelRidge`, but by default the kernel is "rbf" and there is an intercept.
    `predict` returns f itself.
    """

    loss: Any = "squared"
    alpha: float = 1

    def _loss_for(self, dataset: Dataset) -> Loss:
        if isinstance(self.loss, Loss):
            return self.loss
        if isinstance(self.loss, str) and self.loss == "squared":
            return Squared()
        saved = " A saved model holds no code: set the loss again." * (self.loss is None)
        raise InputError(f'loss must be an instance of bigkrr.Loss, or "squared", not {self.loss!r}.{saved}')


@dataclass(eq=False, repr=False)
class KernelHuberRegressor(NewtonRegressor):
    """Kernel regression that wild targets cannot pull far: errors count squared up to `delta`, and linearly beyond.

    Parameters
    ----------
    alpha : a positive float. With a very large `delta`, the model is `KernelRidge` with this alpha.
    delta : in the target's units; "auto" is the target's median absolute deviation
    tol, max_iter : limits on the gradient's relative norm, and on Newton's steps in one run

    The others are those of `KernelRidge`, but by default the kernel is "rbf" and there is an intercept.

    Attributes
    ----------
    delta_, gradient_norm_, and those of `KernelRidge`
    """

    alpha: float = 1
    _: KW_ONLY
    delta: Any = "auto"

    def check_parameters(self) -> None:
        super().check_parameters()
        delta = self.delta
        is_positive = isinstance(delta, Real) and 0 < float(delta) < math.inf
        if not (is_positive or (isinstance(delta, str) and delta == "auto")):
            raise InputError(f'delta must be a positive number or "auto", not {delta!r}.')

    def _loss_for(self, dataset: Dataset) -> Loss:
        if not isinstance(self.delta, str):
            return Huber(float(self.delta))
        if streams_losses(self.route) and len(dataset.X) > DELTA_ROWS:
            rows = np.random.default_rng(0).integers(len(dataset.X), size=DELTA_ROWS)
            weights = None if dataset.weights is None else dataset.weights.take(rows)[:, 0]
            y = dataset.Y.take(rows)[:, 0].astype(np.float64)
        else:
            y, weights = dataset.read_targets()[:, 0], dataset.read_weights()
        weights = np.ones(len(y)) if weights is None or not weights.any() else weights

        def median(values: Any, weights: Any) -> float:
            return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))

        deviations = np.abs(y - median(y, weights))
        others = weights * (deviations > 0)  # They set the scale if most targets are equal.
        return Huber(median(deviations, weights) or (median(deviations, others) if others.any() else 1.0))

    def _keep_loss(self, loss: Any) -> None:
        self.delta_ = loss.delta

    def _saved_state(self) -> dict[str, Any]:
        return {"delta": self.delta_}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        self.delta_ = saved["delta"]


def _with_one_target(dataset: Dataset) -> Dataset:
    if dataset.Y.shape[1] > 1:
        raise InputError(f"This loss takes one target, but y has {dataset.Y.shape[1]}. Fit a model for each.")
    return dataset
