"""Estimators that learn their kernel, its scales and the penalty."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from bigkrr.arrays import Indices, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.tables.containers import is_frame
from bigkrr.data.tables.frames import as_frame
from bigkrr.data.tables.spelling import listed
from bigkrr.data.training.tails import describe_link, linked
from bigkrr.errors import InputError, suggest, warn_caller
from bigkrr.estimators.classifiers import Classifier, ProbabilisticClassifier
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.estimators.frames import encode_frame, group_codes, refuse_missing_codes, stand_in
from bigkrr.estimators.inputs import Encoded, as_encoded
from bigkrr.estimators.labels import accuracy_name, weighted_signs
from bigkrr.estimators.refreshing import earlier_of, require_refreshable, require_same_task
from bigkrr.estimators.regressor import RidgeRegressor
from bigkrr.kernels.columns import Names
from bigkrr.kernels.kernel import Clipped, Kernel, Precomputed, Warped, within
from bigkrr.kernels.registry import class_of, is_on_sphere
from bigkrr.model.calibration import UNCALIBRATED, Calibration
from bigkrr.model.function import Fit
from bigkrr.routes.session import Session
from bigkrr.routes.uncertainty import calibration_of, observations_of
from bigkrr.rows.copies import find_copies, weightless_rows
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import RemainingRows
from bigkrr.selection.candidates import DISTANCES
from bigkrr.selection.evaluator import OutOfTime, session_until
from bigkrr.selection.holdouts import SPLITS
from bigkrr.selection.learning import learn, placed_for_learning
from bigkrr.selection.problem import SearchSettings, Selected
from bigkrr.selection.refresh import refresh

CALIBRATING_SHARE = 0.07  # Of `max_time`. If that is too little, the intervals get one width.


class _Training(NamedTuple):
    """The encoded rows that tell something: those that have weight, and are no copy of another."""

    dataset: Dataset
    groups: Vector | None
    encoding: Any
    n_copies: int

    @property
    def given(self) -> list[str]:
        """What the rows have beside their features and targets."""
        parts = {"groups": self.groups, "weights": self.dataset.weights}
        return [name for name, part in parts.items() if part is not None]


@dataclass(eq=False, repr=False, kw_only=True)
class _Learning(KernelEstimator):
    """What the learning regressor and the learning classifier share."""

    kernel: Any = "auto"
    max_time: float | None = None
    split: str = "shuffled"
    __metadata_request__fit = {"groups": True}  # noqa: RUF012 (scikit-learn reads it)

    def check_parameters(self) -> None:
        super().check_parameters()
        seconds = self.max_time
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, Real) or not seconds > 0
        ):
            raise InputError(f"max_time must be a positive number of seconds, not {seconds!r}.")
        if not isinstance(self.split, str) or self.split not in SPLITS:
            raise InputError(f'Unknown split "{self.split}". {suggest(self.split, SPLITS)}')
        if self.gamma is not None and not self._kernels():
            raise InputError("gamma is learnt. To say where the learning starts, name a kernel too.")

    @property
    def alpha_(self) -> Any:
        """The learnt penalty: a float, or one for each target if they differ."""
        alphas = self.model_.fit.alphas
        return alphas if np.ptp(alphas) else float(alphas[0])

    @property
    def columns_(self) -> Vector:
        """The names of the columns that `scales_` and `feature_importances_` are in the order of."""
        return np.array(self._by_column("columns"), object)

    @property
    def scales_(self) -> Vector:
        """One standard deviation of each column, in the kernel's lengths. The kernel ignores a column near 0."""
        return np.array(self._by_column("scales"))

    @property
    def feature_importances_(self) -> Vector:
        """How much the predictions change when each column is shuffled. They add up to 1."""
        return np.array(self._by_column("importances"))

    @property
    def pairs_(self) -> list[tuple[str, str]]:
        """The pairs of columns that have a kernel term of their own."""
        return [tuple(pair) for pair in self._finding("pairs")]

    @property
    def best_score_(self) -> float | None:
        """The score that `scoring_` names, on the validation rows; `None` if there were too few rows."""
        return self._finding("score")

    @property
    def scoring_(self) -> str:
        """The score's name: "r2", "accuracy", or with class weights "balanced_accuracy" or "weighted_accuracy"."""
        return accuracy_name(self.class_weight) if isinstance(self, Classifier) else "r2"

    @property
    def trials_(self) -> list[dict[str, Any]]:
        """What was validated, in order."""
        return self._finding("trials")

    @property
    def notes_(self) -> list[str]:
        """What was chosen, in words."""
        link = self.model_.link
        return [*self._finding("notes"), *(describe_link(link, self.target_names_) if link else ())]

    @property
    def target_names_(self) -> tuple[str, ...]:
        return (self.encoding_.target if self.encoding_ else Target.unnamed(self.model_.n_targets)).names

    def _finding(self, name: str) -> Any:
        _ = self.model_
        return vars(self)["_findings"][name]

    def _by_column(self, name: str) -> list[Any]:
        """With zeros for the columns that a table's encoding left out."""
        found = dict(zip(self._finding("columns"), self._finding(name), strict=True))
        columns = getattr(self.encoding_, "offered", None) or list(found)
        return list(columns) if name == "columns" else [found.get(column, 0.0) for column in columns]

    def _training_rows(self, given: Any, session: Session, dataset: Dataset, groups: Any) -> _Training:
        """Encode a `given` frame, for which the dataset has a `stand_in`. Leave out copies and rows of no weight."""
        groups, encoding = group_codes(groups, len(dataset.X)), as_encoded(given).encoding
        has_labels = isinstance(self, Classifier)
        if is_frame(given):
            X, encoding = encode_frame(
                given, session, dataset, groups, self._kernels(), self.split, has_labels
            )
        if dataset.weights is not None:
            dataset, groups = _without(dataset, groups, weightless_rows(dataset.weights))
        if is_frame(given):
            dataset = replace(dataset, X=X, given_names=None)
        elif not isinstance(given, Rows | Encoded):  # A job has looked at its own.
            refuse_missing_codes(dataset, has_labels)
        if (copies := find_copies(dataset.X, dataset.Y)) is None:
            return _Training(dataset, groups, encoding, 0)
        distinct, groups = _without(dataset, groups, copies.repeats)
        if (weights := dataset.read_weights()) is not None:
            means = np.bincount(copies.codes, weights) / np.bincount(copies.codes)
            distinct = replace(distinct, weights=MemoryRows(means, "sample_weight"))
        return _Training(distinct, groups, encoding, len(copies.repeats))

    def _learn_or_refresh(
        self,
        session: Session,
        training: _Training,
        began: float,
        start: Any,
        class_weights: Vector | None = None,
    ) -> Selected:
        dataset, given = training.dataset, self._kernels()
        kernels = {_title(one): self._learnable(session, dataset, one) for one in given}
        are_plain = all(_is_distance(one) and not is_on_sphere(one) for one in given)
        search = SearchSettings(
            kernels or None,
            are_plain and self.gamma is None,
            class_weights,
            self.scoring_,
            self.fit_intercept,
            self.split,
            training.groups,
            began + (1 - CALIBRATING_SHARE) * (self.max_time or math.inf),
        )
        if start is not None:
            require_refreshable(start)
            missing = [name for name in start._finding("given") if name not in training.given]
            require_same_task(
                start, isinstance(self, Classifier), dataset.Y.shape[1], training.encoding, missing
            )
            if earlier := earlier_of(start, dataset, training.encoding):
                return refresh(session, dataset, search, earlier)
        return learn(session, dataset, search)

    def _keep_findings(self, selected: Selected, training: _Training) -> None:
        """Record what was learnt, in numbers and in words. Warn if the model is approximate."""
        names, notes = training.dataset.names, [f"Kernel: {selected.family}."]
        if training.n_copies:
            notes.append(f"Rows that are copies of others, and count once: {training.n_copies:,}.")
        notes += _describe_tails(selected.fit.kernel, names)
        pairs = [
            *selected.kept_pairs,
            *([names.columns[own[0]] for own in pair] for pair in selected.family.pairs),
        ]
        if pairs:
            notes.append(f"Pairs of columns with a term of their own: {'; '.join(map(' and '.join, pairs))}.")
        self._findings = {
            "columns": list(names.by_column),
            "scales": selected.scales.tolist(),
            "importances": selected.importances.tolist(),
            "pairs": pairs,
            "given": training.given,
            "score": selected.score,
            "trials": selected.trials,
            "notes": [*notes, *filter(None, [selected.comparison]), *selected.caveats],
        }
        if selected.caveats:
            warn_caller(" ".join(selected.caveats))

    def _learnable(self, session: Session, dataset: Dataset, given: Any) -> Kernel:
        """The kernel that learning starts from. A gamma of 1 stands for one that suits the rows."""
        gamma = 1.0 if (_is_distance(given) or given == "periodic") and self.gamma is None else self.gamma
        kernel = self._kernel_for(session, dataset, gamma, given)
        if isinstance(kernel, Precomputed) or not kernel.positive_definite:
            raise InputError(
                f"The kernel {_title(given)} cannot be learnt: that needs a positive definite function of the columns."
            )
        return kernel

    def _kernels(self) -> list[Any]:
        if isinstance(self.kernel, list | tuple):
            return list(self.kernel)
        return [] if isinstance(self.kernel, str) and self.kernel == "auto" else [self.kernel]

    def _kernel_choices(self) -> list[tuple[Any, Any]]:
        return [(kernel, self.gamma) for kernel in self._kernels()]

    def _saved_state(self) -> dict[str, Any]:
        return {"findings": self._findings}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        self._findings = {"pairs": [], "given": []} | saved["findings"]  # Version 2 has neither.


@dataclass(eq=False, repr=False)
class AutoKernelRidge(_Learning, RidgeRegressor):
    """Kernel ridge regression that chooses its kernel, and learns a scale for each column and the penalty.

    X may also be a frame with text, dates and empty cells. A skewed target may be fitted as its logarithm;
    predictions are in its own units.

    Parameters
    ----------
    kernel : "auto"; or a kernel whose scales and weights are to be learnt, or a list of those to choose from
    max_time : seconds for the whole fit. If they allow no exact fit, it warns, and fits all the rows approximately.
    route : by default exact; but where that is too dear, it warns, and takes the better of regions and centres
    split : the rows to validate on: "shuffled", the last ("ordered" or "time"), or "blocks" of a map

    The others are those of `KernelRidge`, but by default there is an intercept.

    Attributes
    ----------
    kernel_, alpha_, columns_, scales_, feature_importances_, pairs_, best_score_, scoring_, trials_, notes_,
    and those of `KernelRidge`
    """

    _is_learnt = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, start: Any = None) -> Self:
        """Learn the kernel, and fit. Rows that agree in `groups` are held out together.

        With a fitted `start`, it keeps that estimator's kernel, penalty, route and importances, and learns nothing.
        """
        began, X = time.monotonic(), as_frame(X) if is_frame(X) else X
        with self._opened(stand_in(X), y, sample_weight) as (session, given):
            session = placed_for_learning(session, given)
            training = self._training_rows(X, session, given, groups)
            dataset, selected = training.dataset, self._learn_or_refresh(session, training, began, start)
            fit, held_out = selected.fit, selected.held_out
            link = None if selected.link.is_identity else selected.link
            fitted = replace(dataset, Y=linked(dataset.Y, link)) if link else dataset
            seen = observations_of(fit, fitted, self.fit_intercept)
            calibration = Calibration.of(held_out) if held_out else None  # One width, if the time runs out.
            with suppress(OutOfTime), session_until(session, began + (self.max_time or math.inf)) as timed:
                calibration = calibration_of(timed, selected.validated or fit, seen, held_out, is_learnt=True)
        model = self._model_of(
            _final_fit(selected, len(given.X)),
            X,
            y,
            sample_weight,
            is_vector=dataset.Y.is_vector,
            encoding=training.encoding,
            link=link,
            calibration=calibration,
            observations=seen,
        )
        self._adopt_ridge(model)._keep_findings(selected, training)
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class AutoKernelRidgeClassifier(_Learning, ProbabilisticClassifier):
    """`KernelRidgeClassifier` that learns as `AutoKernelRidge` does, with the same parameters and class_weight.

    It is validated by log-loss, and its probabilities are calibrated on the validation rows.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, start: Any = None) -> Self:
        """Learn the kernel, and fit. Rows that agree in `groups` are held out together.

        With a fitted `start`, it keeps that estimator's kernel, penalty, route and importances, and learns nothing.
        """
        began, X = time.monotonic(), as_frame(X) if is_frame(X) else X
        with self._coded(stand_in(X), y, sample_weight) as (session, given, classes, values):
            session = placed_for_learning(session, given)
            training = self._training_rows(X, session, given, groups)
            dataset = training.dataset
            Y, weights, own = weighted_signs(self.class_weight, classes, dataset.Y, values, dataset.weights)
            training = training._replace(dataset=replace(dataset, Y=Y, weights=weights))
            selected = self._learn_or_refresh(session, training, began, start, own)
        fit, probabilities = _final_fit(selected, len(given.X)), selected.probabilities or UNCALIBRATED
        self._adopt_classes(fit, X, classes, encoding=training.encoding, probabilities=probabilities)
        self._keep_findings(selected, training)
        return self


def learning_of(model: Any) -> dict[str, Any]:
    """What a model has learnt, with the columns by falling importance; nothing for one that was told its kernel."""
    if not hasattr(model, "scales_"):
        return {}
    columns = zip(model.columns_, model.feature_importances_.tolist(), model.scales_.tolist(), strict=True)
    return {
        "kernel": model.kernel_,
        "alpha": model.alpha_,
        "best_score": model.best_score_,
        "scoring": model.scoring_,
        "columns": [
            {"name": name, "importance": importance, "scale": scale}
            for name, importance, scale in sorted(columns, key=lambda column: -column[1])
        ],
        "trials": model.trials_,
        "learnt": model.notes_,
    }


def _final_fit(selected: Selected, n_rows: int) -> Fit:
    """The selected fit. It reports all `n_rows`, since it accounts for copies and rows of no weight too."""
    return replace(selected.fit, report=replace(selected.fit.report, n_samples=n_rows))


def _describe_tails(kernel: Kernel, names: Names) -> Iterator[str]:
    for part in within(kernel):
        if isinstance(part, Clipped):
            own = listed([names.features[limit[0]] for limit in part.limits])
            yield f"With a few outlying values, so winsorised at 1% and 99%: {own}."
        if isinstance(part, Warped) and part.warps:
            own = listed([names.features[warp.column] for warp in part.warps])
            yield f"With a long tail, so {'' if part.in_place else 'also '}on a logarithmic scale: {own}."


def _without(dataset: Dataset, groups: Vector | None, rows: Indices) -> tuple[Dataset, Vector | None]:
    if not len(rows):
        return dataset, groups
    X, Y, weights = (one and RemainingRows(one, rows) for one in (dataset.X, dataset.Y, dataset.weights))
    return Dataset(X, Y, weights, dataset.names), None if groups is None else np.delete(groups, rows)  # type: ignore[arg-type]


def _is_distance(kernel: Any) -> bool:
    return isinstance(kernel, str) and class_of(kernel) in DISTANCES


def _title(kernel: Any) -> str:
    return kernel if isinstance(kernel, str) else repr(kernel)
