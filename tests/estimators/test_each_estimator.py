"""What every estimator beside KernelRidge owes: scikit-learn's checks, saving, and running on a cluster."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone, is_classifier
from sklearn.utils.estimator_checks import check_estimator

from bigkrr import (
    InputError,
    KernelHuberRegressor,
    KernelLogisticRegression,
    KernelLossRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    KernelRidgeCV,
    Loss,
    load,
)
from bigkrr.kernels import Gaussian, Kernel, Linear, Matern
from tests import oracle

pytestmark = pytest.mark.filterwarnings("ignore:The best .* edge of its grid")

X, y, Z = oracle.sample(60)
LABELS = np.array(["low", "middle", "high"])[np.digitize(y, np.quantile(y, [0.3, 0.6]))]
ESTIMATORS = [
    KernelRidgeCV([0.1, 1], [0.05], 2),
    KernelRidgeClassifier(),
    KernelLogisticRegression(),
    KernelHuberRegressor(),
    KernelLossRegressor(),
]


def name(estimator):
    return type(estimator).__name__


def outputs(model):
    return model.decision_function(Z) if is_classifier(model) else model.predict(Z)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=name)
@pytest.mark.slow
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=name)
@pytest.mark.slow
def test_fit_on_a_cluster_then_save_and_load(estimator, client, tmp_path):
    target = LABELS if is_classifier(estimator) else y
    local = clone(estimator).fit(X, target)
    model = clone(estimator).set_params(client=client, solver="cg", tile_size=32, rank=50).fit(X, target)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert type(loaded) is type(estimator)
    assert loaded.report_ == model.report_
    assert_allclose(outputs(loaded), outputs(local), atol=1e-4)
    for attribute in ("classes_", "delta_", "alpha_", "best_params_", "best_score_", "cv_results_"):
        assert_equal(getattr(loaded, attribute, None), getattr(model, attribute, None))


@pytest.mark.parametrize(
    "classes",
    [[True, False], [7, -2], [1.0, 3.0], [b"\xff", b"b"], np.array(["é", "=1"], object)],
    ids=repr,
)
def test_labels_keep_their_type(classes, tmp_path):
    labels = np.asarray(classes)[(y > np.median(y)).astype(int)]
    model = KernelRidgeClassifier(1e-9, gamma=100).fit(X, labels)
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict(X), labels, strict=True)


def test_combined_kernels_and_a_gamma_for_each_column_are_saved(tmp_path):
    kernel = 2 * Gaussian([0.1, 0.5, 2]) * Matern(0.9, nu=2.5) + Linear()

    def gram(A):
        roots = np.sqrt([0.1, 0.5, 2])
        gaussian = oracle.gram(A * roots, X * roots, "rbf", gamma=1)
        return 2 * gaussian * oracle.gram(A, X, "matern", nu=2.5, gamma=0.9) + A @ X.T

    KernelRidgeCV([0.1], kernel=[Linear(), kernel]).fit(X, y).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.kernel_ == loaded.best_params_["kernel"] == kernel
    assert_allclose(loaded.predict(Z), gram(Z) @ oracle.solve(gram(X), y, 0.1)[0])


class Minimum(Kernel):
    def __call__(self, X, Z):
        return np.minimum(X[:, None], Z).sum(axis=2)


@pytest.mark.parametrize("kernel", [Minimum(), Minimum() + Gaussian(1), np.dot])
@pytest.mark.parametrize("kind", [KernelRidge, KernelHuberRegressor])
def test_a_kernel_of_code_is_not_saved_but_pickles(kind, kernel, tmp_path):
    model = kind(kernel=kernel).fit(X[:20], y[:20])
    with pytest.raises(InputError, match="its kernel is Python code"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(Z), model.predict(Z))


def test_a_kernel_of_code_that_lost_does_not_prevent_saving(tmp_path):
    model = KernelRidgeCV([0.01], gamma=0.3, kernel=["rbf", 1e-9 * Minimum()]).fit(X, y)
    model.save(tmp_path / "model")
    assert_allclose(load(tmp_path / "model").predict(Z), model.predict(Z))
    assert load(tmp_path / "model").score(X, y) == model.score(X, y)


class LogCosh(Loss):
    def value(self, y, f):
        return np.logaddexp(f - y, y - f)

    def gradient(self, y, f):
        return np.tanh(f - y)

    def curvature(self, y, f):
        return 1 - np.tanh(f - y) ** 2


def test_a_model_is_saved_without_its_loss(tmp_path):
    model = KernelLossRegressor(LogCosh()).fit(X, y)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.score(X, y) == model.score(X, y)
    with pytest.raises(InputError, match="set the loss again"):
        loaded.fit(X, y)
