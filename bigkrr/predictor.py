"""A saved model, for serving: it starts without Dask, scikit-learn or SciPy, and answers one row in microseconds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding import encoding_from_json
from bigkrr.data.encoding.table_encoding import by_name
from bigkrr.data.tables.containers import has_names, is_records
from bigkrr.errors import InputError
from bigkrr.model.bases import TreeBasis
from bigkrr.model.calibration import checked_level
from bigkrr.model.function import Fit
from bigkrr.model.model import Model
from bigkrr.rows.conversion import as_rows, is_dask, is_zarr
from bigkrr.rows.sources import Rows
from bigkrr.storage.folder import Folder, Location


class Predictor:
    """The model at a path or URL. It predicts as `bigkrr.load(path)` does, in the calling thread, and never lazily.

    Rows are an array, a frame, a dict of columns, a dict that is one row, or a list of dicts. A flat array is one row.
    """

    def __init__(self, path: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        self._model, saved = Model.load(Folder(path, storage_options), encoding_from_json)
        self._kind, self._names = saved["class"], saved["feature_names"]
        self._std_method = saved["parameters"].get("std_method", "auto")
        self._uncertainty: Any = None
        self.classes_ = self._model.labels

    def predict(self, rows: Any) -> Matrix:
        """A value or a label for each row; (rows, targets) if there are several targets."""
        return self._model.predict(self._features(rows), _evaluate)

    def predict_proba(self, rows: Any) -> Matrix:
        """The probabilities: (rows, classes), in the order of `classes_`."""
        if not self._model.has_probabilities:
            raise InputError(
                f"This {self._kind} has no probabilities. Fit its classes with auto, or with the logistic loss."
            )
        return np.exp(self._model.log_probabilities(self._features(rows), _evaluate))

    def predict_interval(self, rows: Any, level: float = 0.95) -> Matrix:
        """Bounds that hold a new observation with this chance: (rows, 2), or (rows, targets, 2).

        Those of a model of `auto` cost a few predictions. Others may take a solve, and import Dask for it.
        """
        model, Z = self._model, self._features(rows)
        if model.classes is not None:
            raise InputError("A model of classes has no intervals. Ask for its probabilities.")
        if model.calibration is None or model.calibration.deviations == "posterior":
            return model.shaped(self._interval_by_posterior(as_rows(Z), level))
        quantiles = model.calibration.quantiles(checked_level(level))
        values, deviations = _evaluate(model.fit, Z), np.ones(1)
        if model.calibration.deviations and len(values):
            deviations = model.neighbour_deviations(Z if type(Z) is np.ndarray else as_rows(Z).read())
        return model.shaped(model.interval(values, quantiles, deviations))

    def _interval_by_posterior(self, Z: Rows, level: float) -> Matrix:
        from bigkrr.routes.session import open_session
        from bigkrr.routes.settings import Settings
        from bigkrr.routes.uncertainty import Uncertainty

        self._uncertainty = uncertainty = self._uncertainty or Uncertainty(self._model)
        quantiles = uncertainty.quantiles(level)
        if not len(Z):
            return np.empty((0, self._model.n_targets, 2))
        with open_session(Settings()) as session:
            return uncertainty.interval(session, Z, quantiles, self._std_method)

    def decision_function(self, rows: Any) -> Matrix:
        """A classifier's scores, or a regressor's predictions."""
        return self._model.decision_function(self._features(rows), _evaluate)

    def _features(self, rows: Any) -> Matrix | Rows:
        if type(rows) not in (dict, np.ndarray):
            rows = _loaded(rows)
        if (
            isinstance(rows, np.ndarray | list | tuple)
            and len(rows)
            and not is_records(rows)
            and np.ndim(rows[0]) == 0
        ):
            rows = rows[None] if isinstance(rows, np.ndarray) else [rows]
        if (encoding := self._model.encoding) is not None:
            return encoding.apply(rows)
        if self._names:
            return rows if type(rows) is np.ndarray and not rows.dtype.names else by_name(rows, self._names)
        if is_records(rows) and has_names(rows):
            raise InputError(
                "This model was fitted on an array, so its columns have no names. Give an array."
            )
        return rows


def _evaluate(fit: Fit, Z: Any) -> Matrix:
    """The fit's values at these features, in the calling thread."""
    is_one_row = type(Z) is np.ndarray and Z.dtype == np.float64 and Z.ndim == 2 and len(Z) == 1
    if is_one_row and np.isfinite(Z).all():
        return fit.predict(Z)
    rows = as_rows(Z)
    fit.require_features(None if rows.is_vector else rows.shape[1])
    if isinstance(fit.basis, TreeBasis) and fit.basis.pays_for(len(rows)):
        from bigkrr.routes.prediction import predict_here  # Its imports take less than it saves.

        return predict_here(fit, rows)
    parts = (fit.predict(rows.read(span)) for span in rows.spans())
    return np.concatenate([np.empty((0, len(fit.intercept))), *parts])


def _loaded(rows: Any) -> Any:
    """The values of a zarr array or a Dask collection."""
    if is_zarr(rows):
        stored = as_rows(rows)
        return stored.read()[:, 0] if stored.is_vector else stored.read()
    if not is_dask(rows):
        return rows
    from bigkrr.data.dask_input import computed

    return computed(rows)
