"""Open a saved model."""

from collections.abc import Mapping
from typing import Any

from bigkrr.data.encoding import encoding_from_json
from bigkrr.errors import InputError
from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier
from bigkrr.estimators.classifiers import KernelLogisticRegression, KernelRidgeClassifier
from bigkrr.estimators.loss_regressors import KernelHuberRegressor, KernelLossRegressor
from bigkrr.estimators.parameters import from_json
from bigkrr.estimators.ridge import KernelRidge
from bigkrr.estimators.ridge_cv import KernelRidgeCV
from bigkrr.model.model import Model
from bigkrr.storage.folder import Folder, Location

ESTIMATORS = {
    kind.__name__: kind
    for kind in (
        AutoKernelRidge,
        AutoKernelRidgeClassifier,
        KernelRidge,
        KernelRidgeCV,
        KernelRidgeClassifier,
        KernelLogisticRegression,
        KernelHuberRegressor,
        KernelLossRegressor,
    )
}


def load(path: Location, storage_options: Mapping[str, Any] | None = None) -> Any:
    """The estimator that was saved at this path or URL. Opening a model runs none of its content."""
    folder = Folder(path, storage_options)
    model, saved = Model.load(folder, encoding_from_json)
    if saved["class"] not in ESTIMATORS:
        raise InputError(f"{folder} holds a {saved['class']}, which needs a newer bigkrr.")
    parameters = {name: from_json(value) for name, value in saved["parameters"].items()}
    estimator = ESTIMATORS[saved["class"]](**parameters)._adopt(model)
    estimator._restore_state(saved["state"])
    return estimator
