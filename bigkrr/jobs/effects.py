"""A picture of what a model has learnt: its columns' importance, and the effect of the leading ones."""

from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, dense
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.jobs.plots import figure, visible

MOST_BARS, MOST_EFFECTS, MOST_LEVELS, MOST_CURVES = 20, 5, 15, 4
ROWS, POINTS = 100, 30
LEAST_IMPORTANCE = 0.005
SHARES = np.linspace(0.01, 0.99, POINTS)


def plot_columns(path: str, model: Any) -> None:
    """An effect is the mean prediction for some training rows, when all are given one value in the column."""
    order = np.argsort(-model.feature_importances_, kind="stable")[:MOST_BARS]
    names, importances = model.columns_[order], model.feature_importances_[order]
    rows = model.model_.record.rows  # A saved primal model has none.
    leading = [] if rows is None else order[importances >= LEAST_IMPORTANCE][:MOST_EFFECTS]
    with figure(path, 1 + len(leading), most_across=3) as (bars, *panels):
        bars.barh(np.arange(len(names)), importances)
        bars.set_yticks(np.arange(len(names)), _labels(names), parse_math=False)
        bars.invert_yaxis()
        bars.set(title="importance", xlabel="share of the predictions' variation")
        for axes, column in zip(panels, leading, strict=True):
            size = min(len(rows), max(10 * ROWS * 1000 // max(rows.shape[1], 1000), 20))
            X = dense(rows.take(np.random.default_rng(0).choice(len(rows), size, replace=False)))
            _draw_effect(axes, model, X, column)


def _draw_effect(axes: Any, model: Any, X: Matrix, column: int) -> None:
    encoding, name = model.encoding_, model.columns_[column]
    if isinstance(encoding, TableEncoding):
        features = encoding.feature_names.by_column[name]
        places, values = _in_table(encoding, encoding.names.index(name), X[:, features[0]], features)
    else:
        features, values = [column], np.quantile(X[:, [column]], SHARES, axis=0)
        offset, scale = (getattr(encoding, part, None) for part in ("offset", "scale"))
        places = values[:, 0] * (1 if scale is None else scale[column]) + (
            0 if offset is None else offset[column]
        )
    X, means = X[:ROWS].copy(), []
    for value in values:
        X[:, features] = value
        means.append(np.atleast_1d(KernelEstimator.predict_encoded(model, X).mean(axis=0))[:MOST_CURVES])
    is_text = places.dtype.kind == "U"
    lines = axes.plot(np.arange(len(places)) if is_text else places, means, "o" if is_text else "-")
    if is_text:
        axes.set_xticks(np.arange(len(places)), _labels(places), parse_math=False)
    if is_text or places.dtype.kind == "M":
        axes.tick_params(axis="x", labelrotation=60)
    classes = getattr(model, "classes_", None)
    titles = _labels(classes[len(classes) == 2 :] if classes is not None else model.target_names_)
    if len(lines) > 1:
        for text in axes.legend(lines, titles[: len(lines)]).get_texts():
            text.set_parse_math(False)
    kind = "mean prediction" if classes is None else "mean score"
    axes.set_title(name)
    axes.set_ylabel(kind + f" for {titles[0]}" * (len(lines) == 1), parse_math=False)


def _in_table(
    encoding: TableEncoding, index: int, first: Vector, features: list[int]
) -> tuple[Vector, Matrix]:
    """Typical values of a column as the user wrote them, and their features. `first` samples its first feature."""
    column = encoding.columns[index]

    def features_of(cells: Vector) -> Matrix:
        values = np.full((len(cells), len(encoding.columns)), np.nan)
        values[:, index] = cells
        return encoding.features(values)[:, features]

    if column.kind == "text":
        codes = np.sort(np.argsort(column.shares, kind="stable")[-MOST_LEVELS:])
        return np.array(column.levels)[codes], features_of(codes)
    cells = np.quantile(first, SHARES) * column.scale + column.offset
    return cells.astype("datetime64[s]") if column.kind == "date" else cells, features_of(cells)


def _labels(names: Any) -> list[str]:
    return [visible(str(name)[:30]) for name in names]
