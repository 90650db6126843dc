"""Scores that never hold all the rows."""

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.model.function import Model
from bigkrr.routes.prediction import predict_in_parts
from bigkrr.runtime.calls import Runtime


def r2_score(model: Model, dataset: Dataset, runtime: Runtime) -> float:
    """As `sklearn.metrics.r2_score` has it, including its answers for a constant target."""
    if dataset.Y.shape[1] != len(model.intercept):
        raise InputError(
            f"y has {dataset.Y.shape[1]} targets, but the model predicts {len(model.intercept)}."
        )
    total, mean, spread, errors = 0.0, 0.0, 0.0, np.zeros(dataset.Y.shape[1])
    for span, predictions in predict_in_parts(model, dataset.X, runtime):
        Y, weights = dataset.read_targets(span), dataset.read_weights(span)
        weights = np.ones(len(Y)) if weights is None else weights
        if added := weights.sum():
            own_mean = Y[0] + weights @ (Y - Y[0]) / added
            errors += weights @ (Y - predictions) ** 2
            spread += weights @ (Y - own_mean) ** 2 + (own_mean - mean) ** 2 * total * added / (total + added)
            total += added
            mean += (own_mean - mean) * (added / total)
    if len(dataset.X) < 2:
        return float("nan")
    return float(np.mean(1 - np.divide(errors, spread, out=np.sign(errors), where=np.greater(spread, 0))))
