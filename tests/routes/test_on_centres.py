"""Fits on centres are the best model in their span, and no further from the exact one than they say."""

import json
import pickle
import re

import dask.array as da
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score

import bigkrr
from bigkrr import (
    BudgetError,
    ConvergenceError,
    FitInterrupted,
    InputError,
    KernelHuberRegressor,
    KernelLogisticRegression,
    KernelRidge,
    KernelRidgeClassifier,
    KernelRidgeCV,
)
from bigkrr.kernels import Abel, Gaussian, Linear
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error::bigkrr.PrecisionWarning")

X, Y, Z = oracle.sample(1200, targets=3)
y = Y[:, 0]
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(X)).astype(float)
RBF = {"kernel": "rbf", "gamma": 0.8}
CENTRES = {**RBF, "route": "centres"}
K = oracle.gram(X, X, **RBF)


def features(rows, centres, **kernel):
    """Nyström's, on which a fit on these centres is a linear one."""
    values, vectors = linalg.eigh(oracle.gram(centres, centres, **(kernel or RBF)))
    return oracle.gram(rows, centres, **(kernel or RBF)) @ (vectors / np.sqrt(values))


def distance(fitted, exact, targets, weights=None):
    spread = np.average((targets - np.average(targets, 0, weights)) ** 2, 0, weights)
    return np.sqrt(np.average((fitted - exact) ** 2, 0, weights) / spread).max()


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_it_is_the_best_model_in_the_span_of_its_centres(fit_intercept, where):
    alphas = [1e-3, 0.1, 10]
    model = KernelRidge(alphas, **CENTRES, n_centres=40, fit_intercept=fit_intercept, client=where)
    centres = model.fit(X, Y + 5, WEIGHTS).centres_
    assert (model.report_.route, model.report_.n_centres, centres.shape) == ("centres", 40, (40, 3))
    assert {tuple(row) for row in centres} <= {tuple(row) for row in X[WEIGHTS > 0]}
    ridge = Ridge(alphas, fit_intercept=fit_intercept).fit(features(X, centres), Y + 5, WEIGHTS)
    assert_allclose(model.predict(Z), ridge.predict(features(Z, centres)), rtol=0, atol=1e-5)
    assert_allclose(model.rkhs_norm_, np.linalg.norm(ridge.coef_, axis=1), rtol=1e-4)


@pytest.mark.slow
def test_a_sampled_preconditioner_changes_no_answer():
    rows, target, _ = oracle.sample(120_000, p=6)
    model = KernelRidge(0.01, **CENTRES, n_centres=400).fit(rows, target)
    assert 2 < model.n_iter_ < 15
    ridge = Ridge(0.01, fit_intercept=False).fit(design := features(rows, model.centres_), target)
    assert distance(model.predict(rows), ridge.predict(design), target) < 2e-6


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "abel", "laplacian", "matern", "cosine", "chi2"])
def test_centres_grow_until_the_distance_is_reached(kernel):
    parameters = {"kernel": kernel, **oracle.KERNELS[kernel]}
    model = KernelRidge(3, **parameters, route="centres", max_distance=0.02).fit(X, Y)
    gram = oracle.gram(X, X, **parameters)
    assert distance(model.predict(X), gram @ oracle.solve(gram, Y, 3)[0], Y) <= model.report_.distance <= 0.02
    assert model.report_.n_centres < len(X)


@example(1, 4, 0.0, 132)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 1, 4]), st.floats(-5, 0), st.integers(5, 150))
def test_the_distance_is_an_upper_estimate(seed, weight_spread, log_alpha, n_centres):
    random = np.random.default_rng(seed)
    rows = random.standard_t(3, (700, 3))
    target = np.sin(rows[:, 0]) + 0.1 * random.standard_t(2, 700)
    weights, alpha = np.exp(random.normal(0, weight_spread, 700)), 10**log_alpha
    model = KernelRidge(alpha, kernel="rbf", gamma=0.1, route="centres", n_centres=n_centres)
    fitted = model.set_params(fit_intercept=True).fit(rows, target, weights).predict(rows)
    gram = oracle.gram(rows, rows, "rbf", gamma=0.1)
    c, b = oracle.solve(gram, target, alpha, weights, True)
    for counted in (weights, None):
        assert distance(fitted, gram @ c + b, target, counted) <= model.report_.distance


def test_a_few_far_rows_among_many_are_found():
    rows, target, _ = oracle.sample(50_000)
    rows[[7, 30_000]], target[[7, 30_000]] = [[40, 0, 0], [0, -40, 0]], [30, -30]
    model = KernelRidge(0.01, **CENTRES).fit(rows, target)
    assert_allclose(model.predict(rows[[7, 30_000]]), np.array([30, -30]) / 1.01, rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_the_targets_unit_changes_nothing(unit):
    plain, scaled = (KernelRidge(0.1, **CENTRES, n_centres=30).fit(X, y * one) for one in (1, unit))
    assert_allclose(scaled.predict(Z) / unit, plain.predict(Z), atol=1e-6)
    assert scaled.report_.distance == pytest.approx(plain.report_.distance, rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "target"),
    [(X[:1], y[:1]), (np.tile(X[:4], (50, 1)), y[:200]), (X[:90], np.full(90, 3.0)), (X[:90], np.zeros(90))],
    ids=["one row", "duplicates", "constant", "zero"],
)
def test_degenerate_data_gives_the_exact_model(rows, target):
    model = KernelRidge(0.1, **CENTRES, n_centres=500).fit(rows, target)
    c = oracle.solve(oracle.gram(rows, rows, **RBF), target, 0.1)[0]
    assert_allclose(model.predict(Z), oracle.gram(Z, rows, **RBF) @ c, atol=1e-5)
    assert len(model.centres_) <= len(np.unique(rows, axis=0))


def test_any_form_of_the_rows_gives_the_same_model(client):
    model = KernelRidge(0.1, **CENTRES, n_centres=30)
    expected = model.fit(X, y).predict(Z)
    assert_allclose(model.fit(sparse.csr_array(X), y).predict(sparse.csr_array(Z)), expected, atol=1e-6)
    assert sparse.issparse(model.centres_)
    model.set_params(client=client).fit(da.from_array(X, 170), da.from_array(y, 500))
    assert_allclose(model.predict(Z), expected, atol=1e-6)
    model.set_params(client=None, kernel="precomputed", gamma=None).fit(K, y)
    assert_allclose(model.predict(oracle.gram(Z, X, **RBF)), expected, atol=1e-6)


def test_a_combination_of_kernels():
    kernel = Gaussian([0.3, 1, 0.1]) * Abel(0.01) + 0.1 * Linear()
    model, gram = KernelRidge(kernel=kernel, route="centres").fit(X, y), kernel(X, X)
    assert distance(model.predict(X), gram @ oracle.solve(gram, y, 1)[0], y) <= model.report_.distance <= 0.01


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kernel": "sigmoid"}, "not positive definite"),
        ({"kernel": lambda x, z: np.abs(x - z).sum() - 1}, "not positive definite"),
        ({"alpha": 0}, "positive alpha"),
        ({"max_distance": 0}, "positive number"),
        ({"n_centres": 0}, "n_centres"),
        ({"gram": "tree"}, "no Gram matrix"),
        ({"solver": "direct"}, "its own solver"),
    ],
)
def test_what_centres_cannot_serve_is_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(**CENTRES | parameters).fit(X[:30], y[:30])


@pytest.mark.slow
def test_a_distance_out_of_reach_is_an_error_that_prices_the_exact_fit():
    rows, target, _ = oracle.sample(30_000, p=8)
    model = KernelRidge(1e-3, kernel="abel", gamma=3, route="centres")
    with pytest.raises(ConvergenceError, match=r'distance .* route="auto", would take about') as caught:
        model.fit(rows, target)
    assert f"is {caught.value.residual:.3g}" in str(caught.value)
    assert caught.value.residual > 0.01
    assert not hasattr(model, "report_")
    count = int(re.search(r"n_centres=(\d+)", str(caught.value))[1])
    assert model.set_params(n_centres=count).fit(rows, target).report_.distance < 2 * caught.value.residual


def test_with_another_loss_the_exact_fit_that_is_priced_is_the_one_that_is_named():
    model = KernelLogisticRegression(kernel="poly", route="centres", max_distance=1e-12)
    with pytest.raises(ConvergenceError, match='route="primal", would take'):
        model.fit(X, y > 0)
    assert model.set_params(route="primal").fit(X, y > 0).report_.route == "primal"


def test_auto_stays_exact_and_names_the_cost_of_centres():
    rows, target, _ = oracle.sample(2000, p=8)
    model = KernelRidge(0.1, kernel="rbf", gamma=0.05)
    assert not model.plan(rows, target).alternative
    exact = model.plan(rows, target, rows=10**7)
    assert exact.route == "dual"
    assert 'route="centres", would take about' in exact.describe()
    with pytest.warns(UserWarning, match="no effect"):
        assert model.set_params(n_centres=500).fit(X, y).report_.distance is None
    assert not hasattr(model, "centres_")
    large, larger = (model.set_params(route="centres").plan(rows, target, rows=n) for n in (10**7, 10**8))
    assert larger.seconds < 12 * large.seconds < exact.seconds
    assert larger.memory == large.memory
    with pytest.raises(BudgetError, match="lower n_centres"):
        model.set_params(n_centres=20_000, memory_limit="1GB").plan(rows, target, rows=10**7)


@pytest.mark.parametrize("size", [{"n_centres": 300}, {"max_distance": 0.03}])
def test_a_stopped_fit_resumes_to_the_same_model(size, tmp_path):
    def stop(update):
        if update.phase == "surveying the rows" and surveys[-1:] != [update.phase]:
            surveys.append(update.phase)
            if surveys.count(update.phase) == 2:
                raise FitInterrupted
        elif update.phase != "surveying the rows":
            surveys.append(update.phase)

    surveys, again = [], []
    model = KernelRidge(1, kernel="abel", gamma=0.6, route="centres", **size)
    expected = model.fit(X, y).dual_coef_
    with pytest.raises(FitInterrupted):
        model.set_params(workdir=tmp_path, progress=stop).fit(X, y)
    assert_allclose(model.set_params(progress=again.append).fit(X, y).dual_coef_, expected, atol=1e-7)
    assert model.report_.resumed_from > 0 or "choosing centres" not in {update.phase for update in again}
    assert model.set_params(alpha=2).fit(X, y).report_.resumed_from == 0


def test_the_saved_model_holds_only_the_centres(tmp_path):
    model = KernelRidge(0.1, **CENTRES, n_centres=30).fit(X, Y)
    model.save(tmp_path / "model")
    mark = json.loads((tmp_path / "model/zarr.json").read_text())["attributes"]["bigkrr"]
    assert len(X) not in {side for shape in mark["model"]["shapes"].values() for side in shape}
    for loaded in (bigkrr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert (loaded.report_, loaded.n_centres) == (model.report_, 30)
        assert_array_equal(loaded.centres_, model.centres_)
        assert_array_equal(loaded.predict(Z), model.predict(Z))
    assert_allclose(bigkrr.Predictor(tmp_path / "model").predict(Z), model.predict(Z), atol=1e-9)


def test_deviations_are_those_of_the_approximation_and_say_so(tmp_path):
    KernelRidge([0.1, 2], **CENTRES, n_centres=25).fit(X, Y[:, :2], WEIGHTS).save(tmp_path / "model")
    model = bigkrr.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="approximation on 25 centres"):
        found = model.predict(Z, return_std=True)[1]
    design, new = features(X, model.centres_), features(Z, model.centres_)
    for column, alpha in enumerate([0.1, 2]):
        inverse = linalg.inv(design.T @ (WEIGHTS[:, None] * design) + alpha * np.eye(25))
        variances = 1 - (new**2).sum(axis=1) + alpha * (new @ inverse * new).sum(axis=1)
        assert_allclose(found[:, column], np.sqrt(variances), rtol=1e-4)


def test_cross_validation(where):
    alphas, folds = [1e-3, 0.3, 30], KFold(3)
    model = KernelRidgeCV(alphas, cv=folds, **CENTRES, n_centres=30, client=where).fit(X, y)
    design = features(X, model.centres_)
    expected = [cross_val_score(Ridge(a, fit_intercept=False), design, y, cv=folds).mean() for a in alphas]
    assert_allclose(model.cv_results_["mean_test_score"], expected, atol=1e-5)
    assert (model.alpha_, model.report_.route) == (alphas[np.argmax(expected)], "centres")


@pytest.mark.parametrize("labels", [y > 0, Y.argmax(axis=1)], ids=["two classes", "three"])
def test_logistic_regression_on_centres_and_on_features(labels, where):
    peer = LogisticRegression(C=10, tol=1e-10, solver="newton-cg")
    model = KernelLogisticRegression(0.1, **CENTRES, n_centres=30, client=where).fit(X, labels, WEIGHTS)
    peer.fit(features(X, model.centres_), labels, WEIGHTS)
    assert_allclose(model.predict_proba(Z), peer.predict_proba(features(Z, model.centres_)), atol=1e-4)
    model = KernelLogisticRegression(0.1, kernel="linear", route="primal", client=where)
    model.fit(da.from_array(X + 100, 500), da.from_array(labels, 500), WEIGHTS)
    assert model.report_.route == "primal"
    assert_allclose(model.predict_proba(Z + 100), peer.fit(X, labels, WEIGHTS).predict_proba(Z), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (KernelHuberRegressor, y + 1e4 * (np.arange(len(y)) % 50 == 0)),
        (KernelLogisticRegression, y > 0),
        (KernelRidgeClassifier, Y.argmax(axis=1)),
    ],
)
def test_other_estimators_come_near_their_exact_fits(kind, target):
    def scores(model):
        return getattr(model, "decision_function", model.predict)(X)

    ours, exact = (kind(0.1, **way).fit(X, target) for way in (CENTRES, RBF))
    assert ours.report_.distance <= 0.01
    assert np.sqrt(np.mean((scores(ours) - scores(exact)) ** 2)) < 0.01


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_huber_on_features_is_the_dual_model(kernel):
    wild = y + 50 * (np.arange(len(y)) % 20 == 0)
    primal, dual = (
        KernelHuberRegressor(0.1, kernel=kernel, delta=0.2, route=route, tol=1e-8).fit(X, wild)
        for route in ("primal", "dual")
    )
    assert_allclose(primal.predict(Z), dual.predict(Z), atol=1e-5)
    assert primal.report_.objective == pytest.approx(dual.report_.objective)
