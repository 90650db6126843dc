"""The whole model: from raw columns to predictions, labels and intervals, and to the disk and back.

    raw rows ─► encoding ─► features Z ─► fit ─► function values ─► link ─► predictions, or classes ─► labels

Estimators, jobs and `Predictor` all predict through `Model`. They differ only in the `Evaluate` that they hand it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector
from bigkrr.model.calibration import Calibration, ClassCalibration, HeldOut, log_softmax
from bigkrr.model.format import load_fit, save_fit
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.model.neighbours import variances_for
from bigkrr.storage.folder import Folder

# Gives a fit's values at the features Z, as (rows, targets): in this thread, on a runtime, or as a Dask array.
Evaluate = Callable[[Fit, Any], Any]


class ColumnEncoding(Protocol):
    """What a model needs of the encoding of its raw columns. `bigkrr.data.encoding` implements it."""

    @property
    def target(self) -> Any: ...
    def apply(self, Z: Any) -> Any: ...
    def pull(self, X: Matrix, G: Matrix) -> Matrix: ...
    def to_json(self) -> dict[str, Any]: ...


class Observations(NamedTuple):
    """What a ridge fit's Gaussian process needs to know of the training rows that had any weight."""

    has_intercept: bool
    n_rows: int
    mean_weight: float
    log_weight_sum: float | None  # A model of release 0.1.0 does not record it.
    multiplicity: float  # Training rows for each distinct one.

    @property
    def degrees_of_freedom(self) -> float:
        return max(self.n_rows / self.multiplicity - self.has_intercept, 1)


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted function, with all that stands between it and the user's columns and targets."""

    fit: Fit
    # Whether y had one dimension, or two classes. The results then lose their target axis.
    is_vector: bool = False
    feature_names: Vector | None = None  # Those of the frame that an estimator was given.
    encoding: ColumnEncoding | None = None
    link: Link | None = None
    # As y held them. After a job, these are the codes of the encoding's labels.
    classes: Vector | None = None
    calibration: Calibration | None = None
    observations: Observations | None = None  # Only regression with the squared loss has them.
    probabilities: ClassCalibration | None = None  # Turns a ridge classifier's scores into logits.
    class_counts: list[int] | None = None  # The training rows in each class, if a job counted them.

    @property
    def n_features(self) -> int:
        return self.fit.basis.n_features

    @property
    def n_targets(self) -> int:
        return len(self.fit.intercept)

    @property
    def has_probabilities(self) -> bool:
        """Whether it is a logistic model, or a ridge classifier with calibrated scores."""
        return self.classes is not None and (bool(self.probabilities) or self.fit.report.solver == "newton")

    @cached_property
    def labels(self) -> Vector | None:
        """The classes, as the user wrote them."""
        if self.classes is None or self.encoding is None:
            return self.classes
        return self.encoding.target.decode(self.classes)

    def predict(self, Z: Any, evaluate: Evaluate) -> Any:
        """A classifier's label for each row of features, or a regressor's predictions."""
        if self.labels is None:
            return self.decision_function(Z, evaluate)
        return _by_block(partial(_labels_of, self.labels), evaluate(self.fit, Z))

    def decision_function(self, Z: Any, evaluate: Evaluate) -> Any:
        """The fitted function, through the link: a regressor's predictions, or a classifier's scores."""
        values = evaluate(self.fit, Z)
        return self.shaped(values if self.link is None else _by_block(self.link.to_target, values))

    def log_probabilities(self, Z: Any, evaluate: Evaluate) -> Any:
        """The log-probabilities, as (rows, classes), of a model that `has_probabilities`."""
        function = self.probabilities.log_probabilities if self.probabilities else log_softmax
        return _by_block(function, evaluate(self.fit, Z))

    def interval(self, values: Matrix, quantiles: Matrix, deviations: Any) -> Matrix:
        """The intervals about the function's values, as (rows, targets, 2), from a low and a high quantile."""
        offsets = quantiles[:, None] * deviations
        if self.calibration is not None:
            offsets = offsets * self.calibration.spread(values, offsets)
        return (self.link.interval(values, offsets) if self.link else values + offsets).transpose(1, 2, 0)

    def neighbour_deviations(self, Z: Block, kept: Indices | None = None) -> Matrix:
        """The deviations of new observations given their nearest rows, or the nearest of those that are `kept`."""
        variances = self._neighbour_variances if kept is None else variances_for(self.fit.basis, kept)
        noise, kinds = self._distinct_noise
        return np.sqrt(variances(Z, noise) + noise)[:, kinds]

    @property
    def noise(self) -> Vector:
        """The variance of a new observation about the function, where the prior's is that of the kernel."""
        assert self.observations is not None
        return self.fit.alphas / (self.observations.mean_weight * self.observations.multiplicity)

    @cached_property
    def _distinct_noise(self) -> tuple[Vector, Indices]:
        return np.unique(self.noise, return_inverse=True)

    @cached_property
    def _neighbour_variances(self) -> Callable[[Block, Vector], Matrix]:
        return variances_for(self.fit.basis)

    def __getstate__(self) -> dict[str, Any]:
        """The fields, without what the cached properties have prepared."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def held_out(self, Z: Block, Y: Matrix, values: Matrix) -> HeldOut:
        """The errors of these values on the function's own scale, which is where intervals are calibrated."""
        return HeldOut(Z, values, (self.link.to_function(Y) if self.link else Y) - values)

    def gradient(self, Z: Matrix) -> Matrix:
        """The predictions' slopes in the raw columns, as (targets, rows, columns). At a bound they are zero."""
        G, link = self.fit.gradient(Z), self.link
        if link is not None:
            values = self.fit.predict(Z)
            predictions = link.to_target(values)
            G = G * (link.slope(values) * ((link.low < predictions) & (predictions < link.high))).T[..., None]
        return G if self.encoding is None else self.encoding.pull(Z, G)

    def shaped(self, columns: Any) -> Any:
        """An array whose second axis is the targets', without that axis if y had none."""
        return columns[:, 0] if self.is_vector else columns

    def save(self, target: Folder, estimator: Mapping[str, Any], overwrite: bool = True) -> None:
        """Write the model. `estimator` holds the "class", "parameters" and "state" that `load` hands back."""
        state = {} if self.classes is None else _classes_to_json(self.classes)
        if self.class_counts is not None:
            state["class_counts"] = self.class_counts
        if self.calibration is not None:
            state["calibration"] = self.calibration.to_json()
        if self.probabilities is not None:
            state["probabilities"] = self.probabilities.to_json()
        if (seen := self.observations) is not None:
            state |= {
                "has_intercept": seen.has_intercept,
                "n_weighted": seen.n_rows,
                "weights": [seen.mean_weight, seen.log_weight_sum],
                "multiplicity": seen.multiplicity,
            }
        description = {
            **estimator,
            "target_is_vector": self.is_vector,
            "feature_names": None if self.feature_names is None else self.feature_names.tolist(),
            "encoding": None if self.encoding is None else self.encoding.to_json(),
            "state": state | estimator["state"],
        }
        save_fit(self.fit, description, target, overwrite, self.link)

    @classmethod
    def load(
        cls, folder: Folder, read_encoding: Callable[[dict[str, Any]], ColumnEncoding]
    ) -> tuple["Model", dict[str, Any]]:
        """The model in this folder, and the description of the estimator that saved it."""
        fit, link, saved = load_fit(folder)
        state, names = saved["state"], saved["feature_names"]

        def read(key: str, from_json: Callable[[Any], Any]) -> Any:
            return from_json(state[key]) if key in state else None

        model = cls(
            fit,
            is_vector=saved["target_is_vector"],
            feature_names=None if names is None else np.array(names, object),
            encoding=None if saved["encoding"] is None else read_encoding(saved["encoding"]),
            link=link,
            classes=_classes_from_json(state) if "classes" in state else None,
            calibration=read("calibration", Calibration.from_json),
            observations=_observations_from_json(state, fit) if "n_weighted" in state else None,
            probabilities=read("probabilities", ClassCalibration.from_json),
            class_counts=state.get("class_counts"),
        )
        return model, saved


def codes_of(scores: Matrix) -> Indices:
    """The class that each row of signs or decision values stands for."""
    if scores.ndim == 1 or scores.shape[1] == 1:
        return (scores.reshape(-1) > 0).astype(np.intp)
    return scores.argmax(axis=1)


def _labels_of(labels: Vector, scores: Matrix) -> Vector:
    return labels[codes_of(scores)]


def _by_block(function: Callable[[Matrix], Matrix], values: Any) -> Any:
    """Apply a function of (rows, targets) values: at once to a NumPy array, and lazily to a Dask array."""
    if isinstance(values, np.ndarray):
        return function(values)
    meta = function(np.empty((0, values.shape[1])))
    chunks = (values.chunks[0], *((size,) for size in meta.shape[1:]))
    return values.map_blocks(function, chunks=chunks, drop_axis=[1] * (meta.ndim == 1), meta=meta)


def _observations_from_json(saved: Mapping[str, Any], fit: Fit) -> Observations:
    mean, log_sum = saved.get("weights", (None, None))
    if mean is None:  # Version 1 has only the weights themselves, and those only on the dual route.
        weights = fit.record.arrays.get("weights", np.ones(1))
        mean = float(weights[weights > 0].mean())
    multiplicity = saved.get("multiplicity", 1.0)
    return Observations(saved["has_intercept"], saved["n_weighted"], mean, log_sum, multiplicity)


def _classes_to_json(classes: Vector) -> dict[str, Any]:
    labels = np.char.decode(classes, "latin1") if classes.dtype.kind == "S" else classes
    if classes.dtype.kind in "Mm":
        labels = classes.astype(np.int64)
    return {"classes": labels.tolist(), "class_type": classes.dtype.str}


def _classes_from_json(saved: Mapping[str, Any]) -> Vector:
    dtype, labels = np.dtype(saved["class_type"]), saved["classes"]
    return np.char.encode(labels, "latin1") if dtype.kind == "S" else np.array(labels, dtype)
