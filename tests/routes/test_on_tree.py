"""Fits and predictions through the tree give the dense model, and keep the product's promises."""

import pickle
import re

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

import bigkrr
from bigkrr import (
    BudgetError,
    FitInterrupted,
    InputError,
    KernelHuberRegressor,
    KernelLogisticRegression,
    KernelRidge,
    KernelRidgeCV,
)
from bigkrr.kernels import Abel, Gaussian, Linear, Matern, Sphere
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error::bigkrr.PrecisionWarning")

X, Y, Z = oracle.sample(2000, p=2, targets=3)
y = Y[:, 0]
ABEL = {"kernel": "abel", "gamma": 2}
K = oracle.gram(X, X, **ABEL)


@pytest.mark.parametrize(
    ("p", "kernel", "alpha", "options"),
    [
        (1, Abel(3), 1e-3, {}),
        (1, Gaussian(300), 0.1, {}),
        (2, Matern([1, 8], 2.5), 0.01, {"tol": 1e-10}),
        (2, Gaussian(1), 1e-5, {}),
        (2, Gaussian(1), 0.1, {"rank": 50}),
        (2, Abel(1) + 3 * Gaussian([9, 1]), 1e-2, {"solver": "minres"}),
        (2, 1e6 * Abel(1), 1e-3, {"precision": "float64"}),
        (3, Abel(1), 1e-2, {}),
    ],
)
def test_the_true_residual_is_the_reported_one(p, kernel, alpha, options):
    rows, target, _ = oracle.sample(2000, p)
    model = KernelRidge(alpha, kernel=kernel, gram="tree", **options).fit(rows, target)
    report, true = model.report_, oracle.residual(kernel(rows, rows), target, alpha, model.dual_coef_)
    assert (report.gram, report.verified, report.converged) == ("tree", "sampled rows", True)
    assert true <= 1.05 * report.residual <= 1.05 * model.tol


def test_weights_an_intercept_and_a_penalty_for_each_target(where):
    weights, alphas = np.random.default_rng(0).integers(0, 4, len(X)).astype(float), [1e-3, 0.1, 10]
    model = KernelRidge(alphas, **ABEL, gram="tree", fit_intercept=True, client=where).fit(
        X, Y + 300, weights
    )
    for target, alpha in enumerate(alphas):
        c, b = oracle.solve(K, Y[:, target] + 300, alpha, weights, True)
        assert_allclose(model.predict(X)[:, target], K @ c + b, rtol=0, atol=2e-5)


@pytest.mark.parametrize("size", [1e-290, 1e290])
def test_targets_near_the_ends_of_float64(size):
    model = KernelRidge(0.01, **ABEL, gram="tree").fit(X, size * y)
    assert model.report_.gram == "tree"
    assert oracle.residual(K, y, 0.01, model.dual_coef_ / size) <= 1e-6


def test_a_warm_start_on_several_blocks():
    rows, target, _ = oracle.sample(4400, p=2)
    model = KernelRidge(0.1, **ABEL, gram="tree", preconditioner="vecchia", warm_start=True)
    c = model.fit(rows[:4000], target[:4000]).fit(rows, target).dual_coef_
    assert oracle.residual(oracle.gram(rows, rows, **ABEL), target, 0.1, c) <= 1e-6
    assert model.fit(rows, target).report_.n_iter == 1


def test_an_outlier_does_not_hide_the_trees_error():
    rows, target = np.vstack([X, [999, 999]]), np.append(y, 1e6)
    model = KernelRidge(0.01, **ABEL, gram="tree").fit(sparse.csr_array(rows), target)
    assert_allclose(model.predict(X), K @ oracle.solve(K, y, 0.01)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("n", [1, 2, 40])
def test_few_rows_are_all_verified(n):
    model = KernelRidge(**ABEL, gram="tree").fit(X[:n], y[:n])
    assert model.report_.verified == "all rows"
    assert_allclose(model.dual_coef_, oracle.solve(K[:n, :n], y[:n], 1)[0], atol=1e-6)


def test_the_whole_globe():
    random = np.random.default_rng(0)
    places = np.column_stack(
        [np.degrees(np.arcsin(random.uniform(-1, 1, 2500))), random.uniform(-180, 180, 2500)]
    )
    places[:300, 0], places[300:600, 1] = 90, random.choice([-180, 179.99, 180], 300)
    target, kernel = np.cos(np.radians(places)).prod(axis=1), Sphere(Abel(1e-3))
    model = KernelRidge(0.01, kernel=kernel, gram="tree").fit(places, target)
    assert oracle.residual(kernel(places, places), target, 0.01, model.dual_coef_) <= 1e-6


def test_cross_validation_and_deviations():
    ours, dense = (
        KernelRidgeCV([1e-3, 0.3, 30], cv=3, **ABEL, **way).fit(X, y)
        for way in ({"gram": "tree"}, {"solver": "direct"})
    )
    assert ours.report_.gram == "tree"
    assert_allclose(ours.cv_results_["mean_test_score"], dense.cv_results_["mean_test_score"], atol=1e-5)
    assert_allclose(ours.predict(Z, return_std=True), dense.predict(Z, return_std=True), rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (KernelHuberRegressor, y),
        (KernelLogisticRegression, y > 0),
        (KernelLogisticRegression, Y.argmax(axis=1)),
    ],
)
@pytest.mark.slow
def test_other_losses(kind, target):
    ours, dense = (
        kind(0.1, **ABEL, **way).fit(X, target) for way in ({"gram": "tree"}, {"solver": "direct"})
    )
    assert (ours.report_.gram, ours.report_.verified) == ("tree", "sampled rows")
    assert_allclose(K @ ours.dual_coef_, K @ dense.dual_coef_, atol=1e-3)


@pytest.mark.parametrize(
    ("parameters", "p", "message"),
    [
        ({"kernel": "laplacian"}, 2, "Gaussian, abel and Matérn"),
        ({"kernel": "linear"}, 2, "Gaussian, abel and Matérn"),
        ({"kernel": Abel() * Abel()}, 2, "their sums"),
        ({"kernel": Abel() + Linear()}, 2, "not Linear"),
        ({"kernel": "rbf"}, 4, "one to three columns, and X has 4"),
        ({"kernel": "rbf", "alpha": 0}, 2, "positive alpha"),
        ({"kernel": "rbf", "solver": "direct"}, 2, "iterative solver"),
    ],
)
def test_what_a_tree_cannot_serve_is_refused(parameters, p, message):
    with pytest.raises(InputError, match=message):
        KernelRidge(gram="tree", **parameters).fit(*oracle.sample(20, p)[:2])


def test_the_planner_takes_the_tree_where_it_pays():
    model = KernelRidge(1e-3, **ABEL)
    assert model.plan(X, y).gram != "tree"
    large, larger = (model.plan(X, y, rows=rows) for rows in (10**6, 10**7))
    assert large.gram == larger.gram == "tree"
    assert larger.seconds < 30 * large.seconds
    assert "Tiles would take" in large.describe()
    assert model.set_params(gram="recompute").plan(X, y, rows=10**6).gram == "recompute"
    with pytest.raises(BudgetError, match="memory_limit"):
        model.set_params(gram="tree", memory_limit="1GB").plan(X, y, rows=10**8, workers=2)


def test_a_tree_that_does_not_fit_names_a_limit_that_would_do():
    def planned(limit):
        return KernelRidge(1e-3, **ABEL, memory_limit=limit).plan(X, y, rows=8_400_000, cores=2)

    assert planned("4GB").gram == "tree"
    with pytest.raises(BudgetError) as refused:
        planned("1.4GB")
    for message in (str(refused.value), planned("2.3GB").alternative):
        assert planned(re.search(r"A tree .* Allow (.*?) or more", message)[1]).gram == "tree"


@pytest.mark.parametrize("resumed_on", ["tree", "recompute"])
def test_a_stopped_fit_resumes(resumed_on, tmp_path):
    def stop(update):
        phases.add(update.phase)
        if update.iteration == 3:
            raise FitInterrupted

    phases = set()
    model = KernelRidge(1e-3, **ABEL, gram="tree", solver="cg", workdir=tmp_path, progress=stop)
    with pytest.raises(FitInterrupted):
        model.fit(X, y)
    assert {"building the tree", "preconditioning", "solving"} <= phases
    assert model.set_params(progress=False, gram=resumed_on).fit(X, y).report_.resumed_from == 3
    assert oracle.residual(K, y, 1e-3, model.dual_coef_) <= 1e-6


@pytest.fixture(scope="module")
def large():
    rows, targets, _ = oracle.sample(60_000, p=2, targets=2)
    return rows, KernelRidge(0.01, **ABEL, fit_intercept=True).fit(rows, targets)


@pytest.mark.slow
def test_many_predictions_go_through_the_tree(large, where, tmp_path, caplog):
    rows, model = large
    assert model.report_.gram == "tree"
    new = np.random.default_rng(1).normal(1, 0.7, (40_000, 2))
    new[0] = 1e9
    right = np.exp(-2 * cdist(new[:200], rows)) @ model.dual_coef_ + model.intercept_
    model.save(tmp_path / "model")
    loaded = bigkrr.load(tmp_path / "model").set_params(client=where)
    assert loaded.report_ == model.report_
    with caplog.at_level("DEBUG", "bigkrr"):
        for predicted in (
            loaded.predict(new),
            pickle.loads(pickle.dumps(loaded))
            .predict(da.from_array(new, chunks=(20_000, 2)))
            .compute(scheduler="threads"),
            bigkrr.Predictor(tmp_path / "model").predict(new),
        ):
            assert_allclose(predicted[:200], right, rtol=0, atol=1e-6)
    assert caplog.messages.count("sorting the training rows into a tree") == 3
    assert_allclose(loaded.predict(new[:5]), right[:5], rtol=0, atol=1e-9)


GEOMETRIES = {
    "crowding towards 0": lambda U: U * 2.0 ** (-200 * U[::-1, :1]),
    "subnormal": lambda U: 1e-310 * U,
    "all equal": lambda U: 0 * U + 3.3,
    "one far outlier": lambda U: np.vstack([[1e30, 1e30], U[1:]]),
    "the whole range": lambda U: (2 * U - 1) * 2.0 ** (1023 * U[::-1, :1]),
}


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.slow
def test_extreme_geometry(geometry):
    random = np.random.default_rng(0)
    rows, new = (GEOMETRIES[geometry](random.random((n, 2))) for n in (1000, 1_000_000))
    target = np.sin(3 * rows[:, 0].clip(-9, 9)) + 0.1 * random.normal(size=len(rows))
    model = KernelRidge(0.01, kernel="matern", gram="tree", gamma=2, max_iter=200).fit(rows, target)

    def gram(Z):
        r = np.minimum(2 * np.sqrt(3) * cdist(Z, rows), 1e3)
        return (1 + r) * np.exp(-r)

    assert oracle.residual(gram(rows), target, 0.01, model.dual_coef_) <= 1e-6
    assert_allclose(model.predict(new)[:500], gram(new[:500]) @ model.dual_coef_, atol=1e-5)
