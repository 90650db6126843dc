"""Scores that never hold all the rows."""

from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.model.function import Model
from bigkrr.routes.prediction import predict_in_parts
from bigkrr.runtime.calls import Runtime
from bigkrr.tuning.squares import Squares


def r2_score(model: Model, dataset: Dataset, runtime: Runtime) -> float:
    """As `sklearn.metrics.r2_score` has it, including its answers for a constant target."""
    if dataset.Y.shape[1] != len(model.intercept):
        raise InputError(
            f"y has {dataset.Y.shape[1]} targets, but the model predicts {len(model.intercept)}."
        )
    total = None
    for span, predictions in predict_in_parts(model, dataset.X, runtime):
        if (weights := dataset.read_weights(span)) is None or weights.any():
            squares = Squares.of(dataset.read_targets(span), predictions[:, None], weights)
            total = squares if total is None else total + squares
    return float("nan") if total is None or len(dataset.X) < 2 else float(total.scores("r2").mean())
