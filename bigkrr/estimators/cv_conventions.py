"""scikit-learn's `cv`, `scoring` and `cv_results_`, to and from what a search takes and finds."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import PredefinedSplit, ShuffleSplit, check_cv

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import BigKRRError, InputError, suggest
from bigkrr.routes.folds import (
    SQUARED_SCORES,
    Fold,
    Scoring,
    correlations,
    make_folds,
    require_weight,
    runs_of_rows,
)
from bigkrr.rows.conversion import is_lazy
from bigkrr.rows.copies import find_copies
from bigkrr.selection.grid_search import Candidate

DEFAULT_FOLDS = 5
CORRELATION = "correlation"


def check_splitter(cv: Any) -> None:
    if isinstance(cv, Real):
        is_valid = int(cv) >= 2 if isinstance(cv, Integral) else 0 < float(cv) < 1
    else:
        is_valid = cv is None or (
            not isinstance(cv, str) and (hasattr(cv, "split") or hasattr(cv, "__iter__"))
        )
    if not is_valid:
        raise InputError(
            "cv must be two or more folds, a fraction to hold out, a splitter, or pairs of training and "
            f"held-out rows, not {cv!r}."
        )


def folds_of(cv: Any, X: Any, dataset: Dataset, groups: Any, seed: int) -> list[Fold]:
    """The folds that `cv` makes. A copy of a row goes where its original goes, unless `cv` knows row numbers."""
    if groups is not None and not hasattr(cv, "split"):
        raise InputError("groups needs a splitter that uses them, such as cv=GroupKFold().")
    copies = find_copies(dataset.X, dataset.Y) if _splits_any_rows(cv) else None
    rows = slice(None) if copies is None else copies.originals
    n_rows = len(dataset.X) if copies is None else len(copies.originals)
    if cv is None or isinstance(cv, Integral):
        folds = runs_of_rows(int(cv or DEFAULT_FOLDS), n_rows)
    else:
        splitter = ShuffleSplit(1, test_size=float(cv), random_state=seed) if isinstance(cv, Real) else cv
        y = dataset.read_targets()[rows]
        if groups is not None and len(groups := np.asarray(groups)) != len(dataset.X):
            raise InputError(f"groups has {len(groups):,} values, but X has {len(dataset.X):,} rows.")
        try:
            splits = check_cv(splitter).split(
                np.empty((n_rows, 0)) if copies or is_lazy(X) else X,
                y[:, 0] if dataset.Y.is_vector else y,
                *([] if groups is None else [groups[rows]]),
            )
            folds = make_folds(splits, n_rows)
        except BigKRRError:
            raise
        except ValueError as error:
            raise InputError(f"cv cannot split these rows: {error}") from None
    if copies is not None:
        folds = [Fold(fold.train[copies.codes], fold.test[copies.codes]) for fold in folds]
    require_weight(folds, dataset.read_weights())
    return folds


def _splits_any_rows(cv: Any) -> bool:
    """Whether `cv` can split any number of rows. Pairs of row numbers cannot, and a user's splitter may hold those."""
    is_known = type(cv).__module__.partition(".")[0] in ("sklearn", "bigkrr")
    return cv is None or isinstance(cv, Real) or (is_known and not isinstance(cv, PredefinedSplit))


def require_scorable(scoring: Scoring, folds: Sequence[Fold]) -> None:
    if scoring.metric == "r2" and any(np.count_nonzero(fold.test) < 2 for fold in folds):
        raise InputError(
            'R² is undefined for a fold that holds out 1 sample. Use fewer folds, or scoring="neg_mean_squared_error".'
        )


def scoring_of(scoring: Any, per_target: bool) -> Scoring:
    if scoring is None or (isinstance(scoring, str) and scoring in SQUARED_SCORES):
        return Scoring(scoring or "r2", per_target)
    if isinstance(scoring, str) and scoring == CORRELATION:
        return Scoring(correlations, per_target)
    if isinstance(scoring, str) and scoring not in get_scorer_names():
        raise InputError(
            f'Unknown scoring "{scoring}". {suggest(scoring, [*get_scorer_names(), CORRELATION])}'
        )
    if not isinstance(scoring, str) and not callable(scoring):
        raise InputError(f"scoring must be one name, or a function of (estimator, X, y), not {scoring!r}.")
    return Scoring(_Metric(scoring), per_target)


class _Metric:
    """A scorer as a function of predictions."""

    def __init__(self, scoring: Any) -> None:
        self._scorer = get_scorer(scoring) if isinstance(scoring, str) else scoring
        self._name = (
            f'"{scoring}"' if isinstance(scoring, str) else getattr(scoring, "__name__", repr(scoring))
        )
        parameters = signature(getattr(self._scorer, "_score_func", self._scorer)).parameters.values()
        self._takes_weights = any(
            one.name == "sample_weight" or one.kind is one.VAR_KEYWORD for one in parameters
        )
        self._has_warned = False

    def __call__(self, Y: Matrix, predictions: Matrix, weights: Vector | None) -> float:
        if Y.shape[1] == 1:
            Y, predictions = Y[:, 0], predictions[:, 0]
        if weights is not None and not self._takes_weights and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The scoring {self._name} takes no sample_weight, so the weights count in the fits, but not in "
                "the scores.",
                stacklevel=2,
            )
        keywords = {"sample_weight": weights} if weights is not None and self._takes_weights else {}
        try:
            return float(self._scorer(_PassThrough(), _PredictedRows(predictions), Y, **keywords))
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise InputError(
                f"The scoring {self._name} cannot judge these folds: {str(error).rstrip('.')}. A scorer gets only "
                "y and the continuous values of estimator.predict(X). Choose one for regression, such as "
                '"r2"; for classes, probabilities, or a scorer that reads X or the model, use GridSearchCV.'
            ) from error


@dataclass(frozen=True)
class _PredictedRows:
    """A scorer's X. It is no array, so that a scorer that reads features fails, and does not read predictions."""

    _predictions: Matrix

    def __len__(self) -> int:
        return len(self._predictions)


class _PassThrough(RegressorMixin, BaseEstimator):
    """A stand-in estimator, which lets a scorer judge predictions that exist already."""

    def predict(self, X: _PredictedRows) -> Matrix:
        return X._predictions

    decision_function = predict


def results_of(trials: Sequence[tuple[dict[str, Any], Candidate]]) -> dict[str, Any]:
    """`cv_results_`, with one row for each set of parameters."""
    params = [one for one, _ in trials]
    scores = np.array([candidate.scores[one["alpha"]] for one, candidate in trials])
    splits = scores.mean(axis=2)
    results = {
        "params": params,
        **{f"split{fold}_test_score": column for fold, column in enumerate(splits.T)},
        "mean_test_score": splits.mean(axis=1),
        "std_test_score": splits.std(axis=1),
        "rank_test_score": rankdata(-splits.mean(axis=1), method="min").astype(np.int32),
        "pruned": np.array([one["alpha"] in candidate.pruned for one, candidate in trials]),
    }
    if scores.shape[2] > 1:
        results["mean_test_score_by_target"] = scores.mean(axis=1)
    return with_parameter_columns(results)


def with_parameter_columns(results: dict[str, Any]) -> dict[str, Any]:
    """Add "param_alpha" and the like, masked where a kernel has no such parameter."""
    params, columns = results["params"], {}
    for name in sorted({name for one in params for name in one}):
        is_number = all(isinstance(one.get(name, 0.0), float) for one in params)
        columns[f"param_{name}"] = column = np.ma.masked_all(len(params), float if is_number else object)
        for row, one in enumerate(params):
            if name in one:
                column.data[row], column.mask[row] = one[name], False
    return columns | results
