"""A saved model, for serving: it starts without Dask, scikit-learn or SciPy, and answers one row in microseconds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.data.encoding import encoding_from_json
from bigkrr.data.encoding.columns import by_name
from bigkrr.data.tables.containers import has_names, is_records
from bigkrr.errors import InputError
from bigkrr.model.bases import TreeBasis
from bigkrr.model.classes import classes_from_json, codes_of, log_probabilities
from bigkrr.model.format import load_model
from bigkrr.rows.conversion import as_rows, is_dask, is_zarr
from bigkrr.rows.sources import Rows
from bigkrr.storage.folder import Folder, Location


class Predictor:
    """The model at a path or URL. It predicts as `bigkrr.load(path)` does, in the calling thread, and never lazily.

    Rows are an array, a frame, a dict of columns, a dict that is one row, or a list of dicts. A flat array is one row.
    """

    def __init__(self, path: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        self._model, saved = load_model(Folder(path, storage_options))
        self._kind, self._is_vector, self._names = (
            saved["class"],
            saved["target_is_vector"],
            saved["feature_names"],
        )
        self._encoding = saved["encoding"] and encoding_from_json(saved["encoding"])
        self.classes_ = classes_from_json(saved["state"]) if "classes" in saved["state"] else None
        if self.classes_ is not None and self._encoding:
            self.classes_ = self._encoding.target.decode(self.classes_)

    def predict(self, rows: Any) -> Matrix:
        """A value or a label for each row; (rows, targets) if there are several targets."""
        values = self.decision_function(rows)
        return values if self.classes_ is None else self.classes_[codes_of(values)]

    def predict_proba(self, rows: Any) -> Matrix:
        """(rows, classes), in the order of `classes_`."""
        if self._kind != "KernelLogisticRegression":
            raise InputError(f"Only a logistic model has probabilities, and this is a {self._kind}.")
        return np.exp(log_probabilities(self.decision_function(rows)))

    def decision_function(self, rows: Any) -> Matrix:
        """The fitted function."""
        Z, model = self._features(rows), self._model
        if (
            type(Z) is np.ndarray
            and Z.dtype == np.float64
            and Z.ndim == 2
            and len(Z) == 1
            and np.isfinite(Z).all()
        ):
            values = model.predict(Z)
        else:
            Z = as_rows(Z)
            model.require_features(None if Z.is_vector else Z.shape[1])
            values = self._many(Z)
        return values[:, 0] if self._is_vector else values

    def _many(self, Z: Rows) -> Matrix:
        model = self._model
        if isinstance(model.basis, TreeBasis) and model.basis.pays_for(len(Z)):
            from bigkrr.routes.prediction import predict_here  # Its imports take less than it saves.

            return predict_here(model, Z)
        return np.concatenate(
            [np.empty((0, len(model.intercept))), *(model.predict(Z.read(span)) for span in Z.spans())]
        )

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
        if self._encoding:
            return self._encoding.apply(rows)
        if self._names:
            return rows if type(rows) is np.ndarray and not rows.dtype.names else by_name(rows, self._names)
        if is_records(rows) and has_names(rows):
            raise InputError(
                "This model was fitted on an array, so its columns have no names. Give an array."
            )
        return rows


def _loaded(rows: Any) -> Any:
    """The values of a zarr array or a Dask collection."""
    if is_zarr(rows):
        stored = as_rows(rows)
        return stored.read()[:, 0] if stored.is_vector else stored.read()
    if not is_dask(rows):
        return rows
    from bigkrr.data.collections import computed

    return computed(rows)
