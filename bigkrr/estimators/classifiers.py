"""Kernel ridge classification and kernel logistic regression."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.estimators.inputs import flattened
from bigkrr.estimators.labels import distinct_values, encode_labels, signs_of, weigh_classes
from bigkrr.estimators.parameters import one_penalty, projection_of
from bigkrr.estimators.ridge import WarmStarting
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.function import Fit
from bigkrr.model.model import codes_of
from bigkrr.planning.plan import Plan
from bigkrr.planning.problem import Request
from bigkrr.routes.fitting import fit_newton, fit_ridge, newton_request
from bigkrr.routes.planner import plan_fit
from bigkrr.routes.session import Session
from bigkrr.rows.conversion import as_rows, is_dask, is_lazy
from bigkrr.solvers.losses import Logistic, Softmax


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, KernelEstimator):
    """The base of every classifier. Results are NumPy arrays, or for Dask and zarr input lazy Dask arrays."""

    class_weight: Any = None

    def check_parameters(self) -> None:
        super().check_parameters()
        given = self.class_weight
        if isinstance(given, Mapping):
            is_valid = all(isinstance(one, Real) and 0 <= float(one) < math.inf for one in given.values())
        else:
            is_valid = given is None or (isinstance(given, str) and given == "balanced")
        if not is_valid:
            raise InputError(
                f'class_weight must be None, "balanced", or a non-negative number by label, not {given!r}.'
            )

    @property
    def classes_(self) -> Any:
        return self.model_.labels

    def decision_function(self, X: Any) -> Any:
        """The scores: (n_samples, n_classes); with two classes (n_samples,), and positive for `classes_[1]`."""
        return self.model_.decision_function(self._features(X), self._evaluate)

    def predict(self, X: Any) -> Any:
        return self.model_.predict(self._features(X), self._evaluate)

    def predict_encoded(self, X: Any) -> Indices:
        """The place in `classes_` of each numeric row's class."""
        return codes_of(super().predict_encoded(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        with self._labelled(self._features(X), y, sample_weight) as (_, dataset, labels):
            predicted = self.model_.predict(dataset.X, self._compute)
            if isinstance(labels[0], str) != isinstance(predicted[0], str):
                raise InputError(
                    f"y has labels such as {labels[0]!r}, but the classes are such as {predicted[0]!r}."
                )
            return float(np.average(predicted == labels, weights=dataset.read_weights()))

    @contextmanager
    def _labelled(self, X: Any, y: Any, sample_weight: Any) -> Iterator[tuple[Session, Dataset, Vector]]:
        """Open the data, with the labels in memory. Lazy numbers are read with X, so that a shared graph runs once."""
        if _are_lazy_numbers(y):
            with self._opened(X, y, sample_weight) as (session, dataset):
                yield session, dataset, _one_column(dataset.read_targets()).astype(y.dtype)
            return
        labels = _one_column(np.asarray(flattened(y.compute() if is_dask(y) else y)))
        with self._opened(X, np.broadcast_to(0.0, len(labels)), sample_weight) as (session, dataset):
            yield session, dataset, labels

    @contextmanager
    def _coded(self, X: Any, y: Any, sample_weight: Any) -> Iterator[tuple[Session, Dataset, Vector, Vector]]:
        """Open the data, with the classes and the number that stands for each in y. Lazy numbers stay lazy."""
        if _are_lazy_numbers(y):
            with self._opened(X, y, sample_weight) as (session, dataset):
                _require_one_column(dataset.Y.shape)
                values = distinct_values(dataset.Y)
                yield session, dataset, encode_labels(values.astype(y.dtype))[0], values
            return
        with self._labelled(X, y, sample_weight) as (session, dataset, given):
            classes, codes = encode_labels(given)
            yield session, replace(dataset, Y=as_rows(codes, "y")), classes, np.arange(len(classes))

    @contextmanager
    def _prepared(self, X: Any, y: Any, sample_weight: Any) -> Iterator[tuple[Session, Dataset, Vector]]:
        """Open the data, with ±1 for targets, the class weights among its weights, and the classes."""
        with self._coded(X, y, sample_weight) as (session, dataset, classes, values):
            weights = weigh_classes(self.class_weight, classes, dataset.Y, values, dataset.weights)
            yield session, replace(dataset, Y=signs_of(dataset.Y, values), weights=weights), classes

    def _adopt_classes(self, fit: Fit, X: Any, classes: Vector, **parts: Any) -> Self:
        model = self._model_of(fit, X, None, None, is_vector=len(classes) == 2, classes=classes, **parts)
        return self._adopt(model)


def _has_probabilities(classifier: Classifier) -> bool:
    if classifier.__sklearn_is_fitted__() and not classifier.model_.has_probabilities:
        raise AttributeError("This model was saved without probabilities. Fit it again.")
    return True


class ProbabilisticClassifier(Classifier):
    """The base of the classifiers that give probabilities."""

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """The probabilities: (n_samples, n_classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        return self.model_.log_probabilities(self._features(X), self._evaluate)


@dataclass(eq=False, repr=False)
class _FixedClassifier(Classifier):
    """The base of the classifiers that are given their kernel and penalty."""

    alpha: float = 1

    def check_parameters(self) -> None:
        super().check_parameters()
        self._penalty()

    def plan(self, X: Any, y: Any, sample_weight: Any = None, **projection: Any) -> Plan:
        """The plan of one ridge solve, as in `KernelRidge.plan`. A logistic fit takes a few times as long."""
        with self._prepared(X, y, sample_weight) as (session, dataset, _):
            kernel = self._kernel_for(session, dataset, self.gamma)
            request = self._request(session, dataset, kernel)
            return plan_fit(session, dataset, kernel, request, projection_of(projection), self.fit_intercept)

    def _penalty(self) -> float:
        raise NotImplementedError

    def _request(self, session: Session, dataset: Dataset, kernel: Kernel) -> Request:
        return Request(np.full(dataset.Y.shape[1], self._penalty()))


@dataclass(eq=False, repr=False)
class KernelRidgeClassifier(WarmStarting, _FixedClassifier):
    """Kernel ridge regression on +1 for a row's class and −1 for the others, as in scikit-learn's `RidgeClassifier`.

    Parameters
    ----------
    alpha : float
    class_weight : None, "balanced", or a dictionary from labels to weights

    The others are those of `KernelRidge`, but by default the kernel is "rbf" and there is an intercept.
    """

    def _penalty(self) -> float:
        return one_penalty(self.alpha, may_be_zero=True)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, start: Any = None) -> Self:
        """Fit the model. y holds each row's label: text, a whole number or a boolean.

        `start` is as in `KernelRidge.fit`.
        """
        earlier, X = self._starting_point(start, X)
        with self._prepared(X, y, sample_weight) as (session, dataset, classes):
            kernel = self._kernel_after(earlier, session, dataset)
            alphas = np.full(dataset.Y.shape[1], self._penalty())
            fit = fit_ridge(session, dataset, kernel, alphas, self.fit_intercept, earlier)
        return self._adopt_classes(fit, X, classes)


class KernelLogisticRegression(_FixedClassifier, ProbabilisticClassifier):
    """Minimises −Σ w log p(y | x) + (alpha / 2) ‖f‖² by Newton's method; multinomial for more than two classes.

    Parameters
    ----------
    alpha : a positive float; 1 / C in scikit-learn's `LogisticRegression`
    class_weight : None, "balanced", or a dictionary from labels to weights
    tol, max_iter : limits on the gradient's relative norm, and on Newton's steps in one run

    The others are those of `KernelRidge`, but by default the kernel is "rbf" and there is an intercept.
    """

    @property
    def gradient_norm_(self) -> float:
        """‖ℓ′ + alpha c‖, relative to its value at the start; at most `tol`."""
        return self.report_.residual

    def _penalty(self) -> float:
        return one_penalty(self.alpha)

    def _request(self, session: Session, dataset: Dataset, kernel: Kernel) -> Request:
        return newton_request(session, dataset, kernel, self._penalty())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. y holds one label for each row: text, whole numbers or booleans."""
        with self._prepared(X, y, sample_weight) as (session, dataset, classes):
            kernel = self._kernel_for(session, dataset, self.gamma)
            loss = Logistic() if dataset.Y.is_vector else Softmax()
            fit = fit_newton(session, dataset, kernel, loss, self._penalty(), self.fit_intercept)
        return self._adopt_classes(fit, X, classes)


def _are_lazy_numbers(y: Any) -> bool:
    """Whether the labels are numbers that can stay lazy. `None` counts, so that `_opened` refuses it."""
    dtype = getattr(y, "dtype", None)
    return y is None or (is_lazy(y) and isinstance(dtype, np.dtype) and dtype.kind in "fiub")


def _one_column(labels: Matrix) -> Vector:
    _require_one_column(labels.shape)
    return labels.reshape(-1)


def _require_one_column(shape: tuple[int, ...]) -> None:
    if not shape or shape[1:] not in ((), (1,)):
        raise InputError(f"y must hold one label for each row, but its shape is {shape}.")
