"""The probabilities of a learning classifier, against those that made the labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.metrics import log_loss

from bigkrr import AutoKernelRidgeClassifier, InputError, KernelRidgeClassifier, Predictor, load
from bigkrr.model.calibration import ClassCalibration
from bigkrr.model.model import codes_of


def problem(n, n_classes, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 4))
    logits = np.column_stack([np.full(n, 1.5), 3 * np.sin(X[:, 0]), 2 * X[:, 1]])[:, :n_classes]
    return X, (logits + random.gumbel(size=logits.shape)).argmax(axis=1), softmax(logits, axis=1)


@pytest.mark.parametrize(
    ("n_classes", "route"),
    [
        (2, {}),
        (3, {}),
        (2, {"route": "centres", "n_centres": 60}),
        (3, {"route": "regions", "region_size": 300}),
    ],
)
def test_they_are_near_the_true_ones_on_every_route(n_classes, route, tmp_path):
    (X, y, _), (Z, labels, true) = problem(2500 if route else 1000, n_classes, 0), problem(2000, n_classes, 1)
    model = AutoKernelRidgeClassifier(kernel="rbf", **route).fit(X, y)
    found = model.predict_proba(Z)
    assert log_loss(labels, found) < log_loss(labels, true) + 0.04
    assert_array_equal(found.argmax(axis=1), model.predict(Z))
    assert min(trial["log_loss"] for trial in model.trials_) == pytest.approx(log_loss(labels, true), abs=0.1)
    model.save(tmp_path / "model")
    for saved in (load(tmp_path / "model"), Predictor(tmp_path / "model")):
        assert_allclose(saved.predict_proba(Z[:50]), found[:50], atol=1e-9)


def test_class_weights_tilt_them_as_they_do_the_labels():
    (X, y, _), (Z, _, true) = problem(1200, 2, 0), problem(1000, 2, 1)
    found = AutoKernelRidgeClassifier(kernel="rbf", class_weight={0: 1, 1: 4}).fit(X, y).predict_proba(Z)
    assert np.abs(found[:, 1] - 4 * true[:, 1] / (true @ [1, 4])).mean() < 0.06


def test_a_model_without_them_says_so(tmp_path):
    KernelRidgeClassifier().fit(*problem(30, 2, 0)[:2]).save(tmp_path / "model")
    with pytest.raises(InputError, match="no probabilities"):
        Predictor(tmp_path / "model").predict_proba([0.0] * 4)


@given(st.integers(0, 1000), st.integers(2, 300), st.sampled_from([1, 3, 7]), st.sampled_from([0, 0.3, 5]))
def test_a_calibration_keeps_the_order_and_is_never_certain(seed, n, width, noise):
    """With no noise, the scores separate the classes."""
    random = np.random.default_rng(seed)
    scores, new = random.normal(size=(n, width)), random.normal(0, 10, (50, width))
    classes = codes_of(scores + noise * random.normal(size=scores.shape))
    found = np.exp(ClassCalibration.of(scores, classes, np.ones(n)).log_probabilities(new))
    assert_allclose(found.sum(axis=1), 1)
    assert_array_equal(found.argmax(axis=1), codes_of(new))
    assert found.min() > 0
