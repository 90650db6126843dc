"""Pictures of a search, of a solve, and of a model's predictions and columns. They need matplotlib."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, dense
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.files.writing import require_new
from bigkrr.errors import InputError
from bigkrr.estimators.inputs import Encoded
from bigkrr.storage.folder import Folder
from bigkrr.storage.outputs import whole_file

SUFFIXES = (".png", ".svg", ".pdf")
MOST_POINTS = 5000
MOST_PANELS = 4
MOST_NAMED_CLASSES = 25
MOST_BARS, MOST_EFFECTS, MOST_LEVELS, MOST_CURVES = 20, 5, 15, 4
EFFECT_ROWS = 100
LEAST_IMPORTANCE = 0.005
EFFECT_QUANTILES = np.linspace(0.01, 0.99, 30)


def require_plottable(path: str) -> None:
    """Refuse, before any work, a picture that could not be written."""
    out = Folder(path)
    if not out.is_local or out.suffix not in SUFFIXES or out.path.is_dir():
        raise InputError(f"--plot must be a local file that ends in {', '.join(SUFFIXES)}, not {out}.")
    require_new(out, overwrite=True)
    if find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib. Install it with: pip install matplotlib")


def plot_search(path: str, findings: Mapping[str, Any], scoring: str) -> None:
    """Draw the score against alpha: a panel for each kernel, and a curve for each gamma."""
    results, best = findings["cv_results_"], findings["best_index_"]
    panels: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, parameters in enumerate(results["params"]):
        panels[str(parameters.get("kernel", ""))][parameters.get("gamma")].append(row)
    alphas = results["param_alpha"].data
    means = results["mean_test_score"]
    spreads = results["std_test_score"]
    with _figure(path, len(panels), sharey=True) as row_of_axes:
        for axes, (kernel, curves) in zip(row_of_axes, panels.items(), strict=True):
            for gamma in sorted(curves, key=lambda gamma: gamma if isinstance(gamma, float) else 0):
                rows = sorted(curves[gamma], key=alphas.__getitem__)
                label = f"gamma {gamma:.4g}" if isinstance(gamma, float) else f"gamma {gamma}"
                axes.errorbar(
                    alphas[rows], means[rows], spreads[rows], marker=".", elinewidth=0.5, label=label
                )
                if best in rows:
                    axes.plot(alphas[best], means[best], "k*", markersize=12, zorder=3)
            if None not in curves:
                axes.legend(fontsize="small")
            axes.set(title=kernel, xlabel="alpha", xscale="log" if alphas.all() else "symlog")
        row_of_axes[0].set_ylabel(f"cross-validated {scoring}")
        if (shortfall := means.max() - np.median(means)) and means.min() < means.max() - 6 * shortfall:
            # A few hopeless trials would flatten the rest.
            row_of_axes[0].set_ylim(means.max() - 6 * shortfall, means.max() + spreads[best] + shortfall)


def plot_history(path: str, history: Sequence[tuple[int, float]], solver: str, tol: float) -> None:
    iterations, residuals = np.array(history, float).reshape(-1, 2).T
    is_newton = solver == "newton"
    with _figure(path, 1) as (axes,):
        axes.semilogy(iterations, np.maximum(residuals, 1e-17), marker=".", label=solver)
        axes.axhline(tol, color="grey", linestyle="--", label="tol")
        axes.set(xlabel="iteration", ylabel="relative gradient norm" if is_newton else "relative residual")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.legend()


class Comparison:
    """Predicted against actual values, seen a block at a time: a sample of numbers, or counts of labels."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._random = np.random.default_rng(0)
        self._width = min(len(target.names), MOST_PANELS)
        self._points = np.empty((0, 1 + 2 * self._width))  # A random key, the actual, the predicted.
        n_classes = len(target.labels or ())
        self._counts = np.zeros((n_classes + 1, n_classes), int)  # The last row is for unseen labels.

    def add(self, actual: Matrix, predicted: Matrix) -> None:
        predicted = predicted.reshape(len(predicted), -1)
        if self._target.labels is not None:
            np.add.at(self._counts, (actual[:, 0].astype(int), predicted[:, 0].astype(int)), 1)
            return
        keys = self._random.random(len(actual))
        points = np.vstack(
            [self._points, np.column_stack([keys, actual[:, : self._width], predicted[:, : self._width]])]
        )
        self._points = points[np.argsort(points[:, 0])[:MOST_POINTS]]

    def plot(self, path: str) -> None:
        with _figure(path, self._width) as row_of_axes:
            for index, (axes, name) in enumerate(zip(row_of_axes, self._target.names, strict=False)):
                if self._target.labels is None:
                    actual, predicted = self._points[:, [1 + index, 1 + self._width + index]].T
                    axes.scatter(actual, predicted, s=6, alpha=0.4, linewidths=0)
                    axes.axline((actual[0], actual[0]), slope=1, color="grey", linestyle="--")
                    axes.set(title=name, xlabel="actual", ylabel="predicted")
                else:
                    self._draw_counts(axes, self._target.labels)
                    axes.set(title=name, xlabel="predicted", ylabel="actual")

    def _draw_counts(self, axes: Any, labels: tuple[str, ...]) -> None:
        counts = self._counts if self._counts[-1].any() else self._counts[:-1]
        axes.figure.colorbar(axes.imshow(counts, cmap="Blues", vmin=0), label="rows")
        if len(labels) <= MOST_NAMED_CLASSES:
            names = [_visible(label[:30]) for label in (*labels, "(unseen)")]
            axes.set_xticks(range(len(labels)), names[:-1], rotation=45, ha="right", parse_math=False)
            axes.set_yticks(range(len(counts)), names[: len(counts)], parse_math=False)
            for (row, column), count in np.ndenumerate(counts):
                colour = "white" if count > counts.max() / 2 else "black"
                axes.text(column, row, count, ha="center", va="center", color=colour, fontsize="small")


def _visible(text: str) -> str:
    """The text, with escapes for the characters that XML forbids, or that no font has."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: repr(found[0])[1:-1], text)


@contextmanager
def _figure(path: str, n_panels: int, sharey: bool = False, most_across: int = 100) -> Iterator[Any]:
    """Yield the axes of a new figure. Its file appears whole, or not at all."""
    from matplotlib.figure import Figure

    down, across = -(-n_panels // most_across), min(n_panels, most_across)
    picture = Figure(figsize=(1.5 + 4.5 * across, 0.8 + 4 * down), layout="constrained")
    panels = picture.subplots(down, across, squeeze=False, sharey=sharey).ravel()
    for axes in panels[n_panels:]:
        axes.remove()
    yield panels[:n_panels]
    for axes in picture.axes:
        axes.title.set(text=_visible(axes.get_title()), parse_math=False)  # A user's dollar signs are text.
    with whole_file(out := Folder(path)) as draft:
        picture.savefig(draft.path, format=out.suffix[1:], dpi=130)


def plot_columns(path: str, model: Any) -> None:
    """Draw the columns' importance, and the effect (partial dependence) of the leading ones.

    An effect is the mean prediction for some training rows, when all are given one value in the column.
    """
    order = np.argsort(-model.feature_importances_, kind="stable")[:MOST_BARS]
    names, importances = model.columns_[order], model.feature_importances_[order]
    rows = model.model_.fit.record.rows  # A saved primal model has none.
    leading = [] if rows is None else order[importances >= LEAST_IMPORTANCE][:MOST_EFFECTS]
    with _figure(path, 1 + len(leading), most_across=3) as (bars, *panels):
        bars.barh(np.arange(len(names)), importances)
        bars.set_yticks(np.arange(len(names)), _labels(names), parse_math=False)
        bars.invert_yaxis()
        bars.set(title="importance", xlabel="share of the predictions' variation")
        for axes, column in zip(panels, leading, strict=True):
            size = min(len(rows), max(10 * EFFECT_ROWS * 1000 // max(rows.shape[1], 1000), 20))
            X = dense(rows.take(np.random.default_rng(0).choice(len(rows), size, replace=False)))
            _draw_effect(axes, model, X, column)


def _draw_effect(axes: Any, model: Any, X: Matrix, column: int) -> None:
    encoding, name = model.encoding_, model.columns_[column]
    if isinstance(encoding, TableEncoding):
        features = encoding.feature_names.by_column[name]
        first = encoding.in_km(X.copy(), -1)[:, features[0]]
        places, values = _in_table(encoding, encoding.names.index(name), first, features)
    else:
        features, values = [column], np.quantile(X[:, [column]], EFFECT_QUANTILES, axis=0)
        offset, scale = (getattr(encoding, part, None) for part in ("offset", "scale"))
        places = values[:, 0] * (1 if scale is None else scale[column]) + (
            0 if offset is None else offset[column]
        )
    X, means = X[:EFFECT_ROWS].copy(), []
    function = getattr(model, "decision_function", model.predict)
    for value in values:
        X[:, features] = value
        means.append(np.atleast_1d(function(Encoded(X)).mean(axis=0))[:MOST_CURVES])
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
    cells = np.quantile(first, EFFECT_QUANTILES) * column.scale + column.offset
    return cells.astype("datetime64[s]") if column.kind == "date" else cells, features_of(cells)


def _labels(names: Any) -> list[str]:
    return [_visible(str(name)[:30]) for name in names]
