"""Classifiers and other losses, against scikit-learn's linear models and dense minimisation."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression, RidgeClassifier

from bigkrr import (
    ConvergenceError,
    InputError,
    KernelHuberRegressor,
    KernelLogisticRegression,
    KernelLossRegressor,
    KernelRidge,
    KernelRidgeClassifier,
    Loss,
    PrecisionWarning,
)
from tests import oracle

X, y, Z = oracle.sample(90)
WEIGHTS = np.random.default_rng(1).integers(0, 4, len(X)).astype(float)
WILD = y + 20 * (np.arange(len(y)) % 20 == 0)
K = oracle.gram(X, X, "rbf", gamma=0.8)
SOLVERS = {
    "direct": {},
    "cg": {"solver": "cg", "tile_size": 50, "rank": 30},
    "mixed": {"precision": "mixed", "tile_size": 50, "rank": 30},
}


class Poisson(Loss):
    def value(self, y, f):
        return np.exp(f) - y * f

    def gradient(self, y, f):
        return np.exp(f) - y

    def curvature(self, y, f):
        return np.exp(f)


def labels(n_classes):
    ranks = np.argsort(np.argsort(y + 0.3 * np.random.default_rng(2).normal(size=len(y))))
    return np.array(["pear", "apple", "fig", "kiwi"])[(n_classes * (ranks / len(y)) ** 1.5).astype(int)]


def minimise(loss, n_outputs, alpha, fit_intercept, K=K):
    """The least objective and f on the rows, by L-BFGS over the features √K. `loss` gives a sum and its gradient."""
    values, vectors = np.linalg.eigh(K)
    A = np.column_stack([np.full(len(K), float(fit_intercept)), vectors * np.sqrt(np.maximum(values, 0))])
    penalties = alpha * (np.arange(A.shape[1]) > 0)[:, None]

    def objective(flat):
        B = flat.reshape(-1, n_outputs)
        total, gradient = loss(A @ B)
        return total + np.sum(penalties * B**2) / 2, (A.T @ gradient + penalties * B).ravel()

    options = {"ftol": 0, "gtol": 1e-9, "maxiter": 5000}
    found = optimize.minimize(
        objective, np.zeros(A.shape[1] * n_outputs), jac=True, method="L-BFGS-B", options=options
    )
    return found.fun, A @ found.x.reshape(-1, n_outputs)


def huber(target, delta, weights):
    def loss(F):
        errors = F[:, 0] - target
        clipped = np.clip(errors, -delta, delta)
        return weights @ (clipped * (errors - clipped / 2)), (weights * clipped)[:, None]

    return loss


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_logistic_reaches_the_optimum(solver, fit_intercept, n_classes):
    names = labels(n_classes)
    is_class = names[:, None] == np.unique(names)

    def logits(F):
        return np.column_stack([np.zeros(len(F)), F]) if n_classes == 2 else F

    def loss(F):
        logs = special.log_softmax(logits(F), axis=1)
        return -WEIGHTS @ logs[is_class], (WEIGHTS[:, None] * (np.exp(logs) - is_class))[:, -F.shape[1] :]

    least, F = minimise(loss, 1 if n_classes == 2 else n_classes, 0.05, fit_intercept)
    model = KernelLogisticRegression(
        0.05, gamma=0.8, fit_intercept=fit_intercept, tol=1e-9, **SOLVERS[solver]
    )
    model.fit(X, names, WEIGHTS)
    assert model.report_.objective == pytest.approx(least, rel=1e-10)
    assert_allclose(model.predict_proba(X), special.softmax(logits(F), axis=1), atol=1e-5)
    assert model.report_.gradient_norm == model.gradient_norm_ <= 1e-9
    assert model.n_iter_ < 15


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("delta", [0.02, 1])
def test_huber_reaches_the_optimum(solver, fit_intercept, delta):
    least, F = minimise(huber(WILD, delta, WEIGHTS), 1, 0.05, fit_intercept)
    model = KernelHuberRegressor(0.05, delta=delta, gamma=0.8, fit_intercept=fit_intercept, **SOLVERS[solver])
    model.fit(X, WILD, WEIGHTS)
    assert model.report_.objective == pytest.approx(least, rel=1e-8)
    assert_allclose(model.predict(X), F[:, 0], atol=1e-4)


@given(st.integers(0, 999), st.integers(-4, 2), st.integers(-3, 1), st.integers(-6, 6), st.booleans())
def test_the_reported_gradient_is_the_true_one(seed, log_alpha, log_delta, log_unit, fit_intercept):
    rows, target, _ = oracle.sample(25, seed=seed)
    rows[:3], alpha, unit = rows[3], 10.0**log_alpha, 10.0**log_unit
    target, delta = unit * (target + 30 * (np.arange(25) % 9 == 0)), unit * 10.0**log_delta
    model = KernelHuberRegressor(alpha, delta=delta, gamma=0.8, fit_intercept=fit_intercept).fit(rows, target)
    c = model.dual_coef_
    slopes = np.clip(oracle.gram(rows, rows, "rbf", gamma=0.8) @ c + model.intercept_ - target, -delta, delta)
    assert np.linalg.norm(slopes + alpha * c) <= 5 * delta * (model.gradient_norm_ + 1e-8) <= 6e-6 * delta
    assert abs(slopes.sum()) < 1e-4 * delta or not fit_intercept


def test_huber_beats_ridge_on_wild_targets():
    rows, target, _ = oracle.sample(500)
    wild = target[:300] + 20 * (np.arange(300) % 20 == 0)
    options = {"alpha": 0.1, "kernel": "rbf", "gamma": 0.8, "fit_intercept": True}
    robust, ridge = (kind(**options).fit(rows[:300], wild) for kind in (KernelHuberRegressor, KernelRidge))
    clean = KernelRidge(**options).fit(rows[:300], target[:300]).score(rows[300:], target[300:])
    assert robust.score(rows[300:], target[300:]) > clean - 0.05 > 0 > ridge.score(rows[300:], target[300:])


@pytest.mark.parametrize(
    "target", [np.full(90, 0.3), 1.0 * (np.arange(90) % 9 == 0)], ids=["constant", "mostly 0"]
)
def test_huber_finds_a_delta_where_most_targets_are_equal(target):
    model = KernelHuberRegressor().fit(X, target)
    assert model.delta_ == 1
    assert_allclose(
        model.predict(Z), KernelRidge(kernel="rbf", fit_intercept=True).fit(X, target).predict(Z), atol=1e-5
    )


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_a_users_loss(fit_intercept, where):
    counts = np.random.default_rng(0).poisson(np.exp(5 + y))
    least, F = minimise(
        lambda F: (np.sum(np.exp(F[:, 0]) - counts * F[:, 0]), np.exp(F) - counts[:, None]),
        1,
        10,
        fit_intercept,
    )
    model = KernelLossRegressor(Poisson(), 10, gamma=0.8, fit_intercept=fit_intercept, client=where, tol=1e-9)
    assert model.fit(X, counts).report_.objective == pytest.approx(least, rel=1e-9)
    assert_allclose(model.predict(X), F[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("gradient", lambda self, y, f: 2 * (np.exp(f) - y), "must agree"),
        ("curvature", lambda self, y, f: -np.exp(f), "must be convex"),
        ("value", lambda self, y, f: np.sum(np.exp(f) - y * f), "for each entry"),
    ],
)
def test_a_faulty_loss_is_refused(method, replacement, message):
    with pytest.raises(InputError, match=message):
        KernelLossRegressor(type("Faulty", (Poisson,), {method: replacement})()).fit(X, np.exp(y))


def test_a_loss_without_a_minimum_is_refused():
    with pytest.raises(InputError, match="No finite intercept"):
        KernelLossRegressor(Poisson()).fit(X, -np.exp(y))


@pytest.mark.parametrize(
    ("kind", "target"), [(KernelHuberRegressor, WILD), (KernelLogisticRegression, labels(3))]
)
def test_a_miss_raises_and_the_next_run_resumes(kind, target, tmp_path):
    with pytest.raises(ConvergenceError, match="after 2 Newton steps") as caught:
        kind(0.01, max_iter=2, workdir=tmp_path).fit(X, target)
    assert caught.value.residual > 1e-6
    resumed, fresh = kind(0.01, workdir=tmp_path).fit(X, target), kind(0.01).fit(X, target)
    assert (resumed.report_.resumed_from, resumed.history_[0][0]) == (2, 3)
    assert resumed.report_.objective == pytest.approx(fresh.report_.objective)
    assert kind(0.02, workdir=tmp_path).fit(X, target).report_.resumed_from == 0


def test_a_tol_beyond_float64_warns():
    with pytest.warns(PrecisionWarning, match="float64 cannot"):
        model = KernelLogisticRegression(1e-3, tol=1e-17).fit(X, labels(2))
    assert not model.report_.converged


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"pear": 3}])
def test_linear_classifiers_are_scikit_learns(n_classes, class_weight):
    names = labels(n_classes)
    for kind, theirs in (
        (KernelRidgeClassifier, RidgeClassifier(0.5, class_weight=class_weight)),
        (
            KernelLogisticRegression,
            LogisticRegression(C=2, class_weight=class_weight, solver="newton-cg", tol=1e-11),
        ),
    ):
        ours = kind(0.5, kernel="linear", class_weight=class_weight, tol=1e-10).fit(X, names)
        assert_allclose(ours.decision_function(Z), theirs.fit(X, names).decision_function(Z), atol=1e-6)
        assert_array_equal(ours.predict(Z), theirs.predict(Z))
        assert ours.score(X, names, WEIGHTS) == pytest.approx(theirs.score(X, names, WEIGHTS))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("numeric", [False, True])
def test_lazy_rows_and_labels(n_classes, numeric):
    names = np.unique(labels(n_classes), return_inverse=True)[1] * 5 if numeric else labels(n_classes)
    eager, rows = KernelLogisticRegression().fit(X, names), da.from_array(X, chunks=(40, -1))
    lazy = KernelLogisticRegression().fit(rows, da.from_array(names, chunks=25))
    assert_array_equal(lazy.predict(rows).compute(), eager.predict(X), strict=True)
    assert_allclose(lazy.predict_proba(rows).compute(), eager.predict_proba(X))
    assert lazy.score(rows, da.from_array(names)) == eager.score(X, pd.Series(names, dtype="category"))


@pytest.mark.parametrize(
    ("estimator", "target", "message"),
    [
        (KernelLogisticRegression(0), labels(2), "one positive number"),
        (KernelLogisticRegression(kernel="sigmoid"), labels(2), "not positive definite"),
        (KernelLogisticRegression(kernel=lambda x, z: -x @ z), labels(2), "not positive definite"),
        (KernelLogisticRegression(kernel=lambda x, z: -x @ z), labels(3), "not positive definite"),
        (KernelLogisticRegression(kernel="rbf", route="primal"), labels(2), "primal"),
        (KernelRidgeClassifier(), y, "continuous"),
        (KernelRidgeClassifier(), ["a"] * 90, "only one class"),
        (KernelRidgeClassifier(), ["a", "b", None] * 30, "no label at row 2"),
        (KernelRidgeClassifier(), np.array(["a", 1] * 45, object), "mixes kinds"),
        (KernelRidgeClassifier(), np.ones((90, 2)), "one label for each row"),
        (KernelRidgeClassifier(class_weight={"Pear": 2}), labels(2), "class_weight names"),
        (KernelRidgeClassifier(class_weight={"pear": -2}), labels(2), "class_weight must be"),
        (KernelHuberRegressor(delta=0), y, "delta must be"),
        (KernelHuberRegressor(), np.ones((90, 2)), "takes one target"),
        (KernelLossRegressor(Poisson), y, "an instance of"),
    ],
)
def test_bad_input(estimator, target, message):
    with pytest.raises(InputError, match=message):
        estimator.fit(X, target)
