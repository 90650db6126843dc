"""Boosted trees on a raw table of up to some tens of thousands of rows, and the scores that they are compared by."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from benchmarks.processes import Record

EARLY_STOPPED = {
    "n_estimators": 3000,
    "learning_rate": 0.05,
    "num_leaves": 63,
    "subsample": 0.8,
    "subsample_freq": 1,
    "colsample_bytree": 0.8,
}
PATIENCE = 50


def scores_of(model: Any, X: pd.DataFrame, y: pd.Series) -> Record:
    """The model's "error" on these rows, which is a classifier's log-loss or else the RMSE, and its further scores."""
    predicted = np.ravel(model.predict(X))
    if hasattr(model, "predict_proba"):
        codes = pd.Index(map(str, model.classes_)).get_indexer(y.astype(str))
        probabilities = np.pad(model.predict_proba(X), ((0, 0), (0, 1)))  # For labels that it has not seen.
        loss = log_loss(codes % probabilities.shape[1], probabilities, labels=range(probabilities.shape[1]))
        return {"error": float(loss), "misclassified": float(np.mean(predicted.astype(str) != y.astype(str)))}
    error = float(np.sqrt(np.mean((y - predicted) ** 2)))
    return {"error": error, "test_rmse": error, "r2": 1 - error**2 / float(np.var(y))}


def with_categories(table: pd.DataFrame) -> pd.DataFrame:
    """The table with text as categories, and with numbers for names, since LightGBM refuses some characters."""
    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table = table.fillna(dict.fromkeys(text, "")).astype(dict.fromkeys(text, "category"))
    return table.set_axis(range(table.shape[1]), axis=1)


def _lightgbm(X: pd.DataFrame, y: pd.Series, has_classes: bool) -> Any:
    """Stopped early, on a tenth of the rows."""
    import lightgbm

    tenth, kind = len(X) // 10, lightgbm.LGBMClassifier if has_classes else lightgbm.LGBMRegressor
    is_held = (np.arange(len(X)) < tenth) & (y.isin(y[tenth:]) | (not has_classes))
    stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
    return kind(**EARLY_STOPPED, verbose=-1).fit(
        X[tenth:], y[tenth:], eval_set=[(X[is_held], y[is_held])], callbacks=[stopping]
    )


def _catboost(X: pd.DataFrame, y: pd.Series, has_classes: bool) -> Any:
    """With its defaults."""
    import catboost

    kind = catboost.CatBoostClassifier if has_classes else catboost.CatBoostRegressor
    return kind(verbose=0, allow_writing_files=False).fit(X, y, list(X.select_dtypes("category")))


RIVALS: dict[str, Callable[[pd.DataFrame, pd.Series, bool], Any]] = {
    "LightGBM": _lightgbm,
    "CatBoost": _catboost,
}
