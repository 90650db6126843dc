"""Open a saved model."""

from collections.abc import Mapping
from typing import Any

from bigkrr.errors import InputError
from bigkrr.estimators import state
from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier
from bigkrr.estimators.classifiers import KernelLogisticRegression, KernelRidgeClassifier
from bigkrr.estimators.loss_regressors import KernelHuberRegressor, KernelLossRegressor
from bigkrr.estimators.ridge import KernelRidge
from bigkrr.estimators.ridge_cv import KernelRidgeCV
from bigkrr.model.format import load_model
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
    model, description = load_model(folder)
    if description["class"] not in ESTIMATORS:
        raise InputError(f"{folder} holds a {description['class']}, which needs a newer bigkrr.")
    return state.restore(ESTIMATORS[description["class"]], description, model)
