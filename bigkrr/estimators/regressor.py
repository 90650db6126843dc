"""What the regressors share: scores, intervals and gradients."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from dask.utils import SerializableLock
from sklearn.base import RegressorMixin

from bigkrr.arrays import Matrix, Vector, dense, spans
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.kernels.registry import is_builtin
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.calibration import MOST_ROWS, Calibration, HeldOut, drift_together
from bigkrr.model.function import DualRecord, Fit
from bigkrr.routes.folds import Squares
from bigkrr.routes.prediction import predict, predict_in_parts
from bigkrr.routes.session import Session
from bigkrr.rows.conversion import is_dask, is_zarr
from bigkrr.rows.sources import MemoryRows, Rows

MOST_BYTES = 32_000_000
WIDE_ROWS, MANY_NUMBERS = 100, 20_000_000
GRADIENT_ROWS = 256
ONE_DEVIATION = 0.6827  # The level of such an interval.
NO_INTERVALS = "Intervals for this model need held-out errors. Fit it with --holdout, or call calibrate."


class Regressor(RegressorMixin, KernelEstimator):
    _calibration: Calibration | None = None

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

    def predict_interval(self, X: Any, level: float = 0.95, std_method: str | None = None) -> Any:
        """Bounds that hold a new observation with this chance: (rows, 2), or (rows, targets, 2). Lazy for lazy rows.

        They rest on held-out errors if the model has any, and otherwise on its Gaussian process.
        """
        X = self._numeric(X)
        self.check_interval(level)
        is_lazy = is_dask(X) or is_zarr(X)
        return self._shaped(
            self._lazily(X, "_bounds", level, std_method) if is_lazy else self._bounds(X, level, std_method)
        )

    def predict_interval_encoded(self, X: Any, level: float = 0.95) -> Matrix:
        """(rows, targets, 2), on numeric rows with no table encoding applied."""
        return self._bounds(X, level, None)

    def check_interval(self, level: float) -> None:
        """Raise `InputError` if this model has no interval of this level."""
        self._quantiles(level)

    def has_ready_intervals(self, level: float) -> bool:
        """Whether it gives them quickly, and without a refusal or a warning."""
        if self.n_calibration_ or self._has_quick_deviations:
            with suppress(InputError, Warning), warnings.catch_warnings(action="error"):
                return bool(self._bounds(np.zeros((1, self.model_.basis.n_features)), level, None).size)
        return False

    def calibrate(self, X: Any, y: Any) -> Self:
        """Make the intervals hold for rows like these, which the fit has not seen."""
        return self.calibrate_encoded(self._numeric(X), y)

    def calibrate_encoded(self, X: Any, y: Any) -> Self:
        """On numeric rows. A sample of a few thousand is enough."""
        model = self._fitted
        with self._opened(X, y, None) as (session, dataset):
            if dataset.Y.shape[1] != len(model.alphas):
                raise InputError(
                    f"y has {dataset.Y.shape[1]} targets, but the model predicts {len(model.alphas)}."
                )
            most = min(
                MOST_ROWS, MOST_BYTES // (dataset.X.row_bytes + dataset.Y.row_bytes) + 100, len(dataset.X)
            )
            rows = np.sort(np.random.default_rng(session.seed).choice(len(dataset.X), most, replace=False))
            Z, Y = dataset.X.take(rows), dense(dataset.Y.take(rows))
            values = predict(replace(model, link=None), MemoryRows(Z), session.runtime)
            self._calibrate(session, [HeldOut(Z, (model.link.to_function(Y) if model.link else Y) - values)])
        return self

    @property
    def n_calibration_(self) -> int:
        """The held-out rows that the intervals rest on."""
        _ = self._fitted
        return 0 if self._calibration is None else len(self._calibration.scores)

    def predict_gradient(self, X: Any) -> Matrix:
        """The prediction's slope in each column, in the input's units: (rows, columns), or (rows, targets, columns).

        A table's columns are those of `encoding_.names`. Dates count in seconds, and text has NaN.
        """
        X, model, parts = self._numeric(X), self._fitted, []
        with self._opened(X, None, None, needs_target=False) as (session, dataset):
            model.require_features(dataset.X.shape[1])
            for span in spans(len(dataset.X), min(GRADIENT_ROWS, dataset.X.block_rows())):
                session.progress.report("gradients", span.start / len(dataset.X))
                Z = dense(dataset.X.read(span)).astype(np.float64)
                G = model.gradient(Z)
                parts.append(G if self.encoding_ is None else self.encoding_.pull(Z, G))
        return self._shaped(np.moveaxis(np.concatenate(parts, axis=1), 0, 1))

    def _deviations(
        self, session: Session, Z: Rows, method: str | None, counts: Vector | None = None
    ) -> Matrix:
        """Of a new observation about the function, but for a factor for each target."""
        raise InputError(NO_INTERVALS)

    def _assumed_quantiles(self, level: float) -> Vector:
        raise InputError(NO_INTERVALS)

    def _quantiles(self, level: float) -> Vector:
        if isinstance(level, bool) or not isinstance(level, Real) or not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
        if self.n_calibration_ and self._calibration:
            return self._calibration.quantiles(float(level))
        try:
            return self._assumed_quantiles(level)
        except InputError as error:
            raise InputError(
                str(error) if str(error) == NO_INTERVALS else f"{error} {NO_INTERVALS}"
            ) from None

    def _bounds(self, X: Any, level: float, method: str | None) -> Matrix:
        model, calibration, reach = self._fitted, self._calibration, self._quantiles(level)
        if np.shape(X)[:1] == (0,):
            return np.empty((0, len(model.alphas), 2))
        with self._opened(X, None, None, needs_target=False) as (session, dataset):
            values = predict(replace(model, link=None), dataset.X, session.runtime)
            if (
                calibration is None or calibration.is_scaled
            ):  # Calibrated scores hold only for their own method.
                reach = reach * self._deviations(session, dataset.X, "quick" if calibration else method)
        ends = model.link.interval(values, reach) if model.link else (values - reach, values + reach)
        return np.stack(ends, axis=2)

    def _calibrate(self, session: Session, parts: Sequence[HeldOut]) -> None:
        deviations = None
        if self._has_quick_deviations:
            with suppress(InputError):
                deviations = [
                    self._deviations(session, MemoryRows(part.X), "quick", part.counts) for part in parts
                ]
        self._calibration = Calibration.of(parts, deviations) if parts else None
        if self._calibration and deviations and drift_together(parts):
            self._calibration = self._calibration.at_least(self._assumed_quantiles(ONE_DEVIATION))

    @property
    def _has_quick_deviations(self) -> bool:
        """Whether they take no longer than a fit or so. A saved linear model has no rows left to give any."""
        model = self.model_
        n_rows, width = model.report.n_samples, model.basis.n_features
        is_slow = not is_builtin(model.kernel) or (width > WIDE_ROWS and n_rows * width > MANY_NUMBERS)
        return not (
            isinstance(model.record, DualRecord) and (is_slow or isinstance(model.basis, FeatureBasis))
        )

    def _lazily(self, X: Any, name: str, *arguments: Any) -> Any:
        """A method that gives (rows, targets, 2), on each block. Those in one process take turns, to share a factor."""
        from bigkrr.routes.lazy import map_rows

        twin = copy(self).set_params(client=None, storage_options=None, workdir=None, progress=False)
        function = partial(_in_turn, SerializableLock(), getattr(twin, name), arguments)
        return map_rows(function, self.model_, X, (len(self.model_.alphas), 2))

    def _adopt(self, model: Fit, X: Any, target_is_vector: bool) -> Self:
        self.__dict__.pop("_calibration", None)
        return super()._adopt(model, X, target_is_vector)

    def _saved_state(self) -> dict[str, Any]:
        return {"calibration": self._calibration.to_json()} if self._calibration else {}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        self._calibration = Calibration.from_json(saved["calibration"]) if "calibration" in saved else None


def _in_turn(lock: Any, method: Any, arguments: tuple[Any, ...], Z: Rows) -> Matrix:
    with lock:
        return method(Z, *arguments)
