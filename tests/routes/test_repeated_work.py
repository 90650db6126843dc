"""Warm starts, and many targets."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.stats import pearsonr
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold

from bigkrr import InputError, KernelRidge, KernelRidgeClassifier, KernelRidgeCV, load
from bigkrr.routes.dual import Dual
from bigkrr.routes.primal import Primal
from tests import oracle

X, y, Z = oracle.sample(400)
DUAL = {"kernel": "abel", "gamma": 0.6, "alpha": 0.05, "solver": "cg", "rank": 20, "fit_intercept": True}
CHANGES = {
    "appended": lambda X, y: (X, y),
    "shuffled": lambda X, y: (X[::-1], y[::-1]),
    "removed": lambda X, y: (X[5:390], y[5:390]),
    "edited": lambda X, y: (X + 1e-4, y + 0.01 * X[:, 0]),
}


def exact(rows, targets, weights=None):
    c, b = oracle.solve(oracle.gram(rows, rows, "abel", gamma=0.6), targets, 0.05, weights, True)
    return oracle.gram(Z, rows, "abel", gamma=0.6) @ c + b


@pytest.mark.parametrize("change", CHANGES)
def test_a_dual_start_saves_iterations(change, tmp_path):
    KernelRidge(**DUAL).fit(X[:396], y[:396]).save(tmp_path / "model")
    rows, targets = CHANGES[change](X, y)
    warm = KernelRidge(**DUAL).fit(rows, targets, start=load(tmp_path / "model"))
    assert_allclose(warm.predict(Z), exact(rows, targets), atol=1e-5)
    assert warm.n_iter_ < KernelRidge(**DUAL).fit(rows, targets).n_iter_


def test_a_precomputed_matrix_may_grow_and_shrink():
    K = oracle.gram(X, X, "abel", gamma=0.6)
    model = KernelRidge(**DUAL | {"kernel": "precomputed", "gamma": None}, warm_start=True)
    fresh = model.fit(K[:396, :396], y[:396]).n_iter_
    for n in (400, 398):
        model.fit(K[:n, :n], y[:n])
        assert_allclose(
            model.predict(oracle.gram(Z, X[:n], "abel", gamma=0.6)), exact(X[:n], y[:n]), atol=1e-5
        )
        assert model.n_iter_ < fresh


@pytest.mark.parametrize(
    "targets", [1e-9 * y[::-1], 0 * y, np.column_stack([y, -y])], ids=["other", "zero", "two"]
)
def test_a_useless_start_costs_nothing(targets):
    model = KernelRidge(**DUAL, warm_start=True).fit(X, y).fit(X, targets)
    assert_allclose(model.predict(Z), exact(X, targets), atol=1e-5 * np.abs(targets).max())
    assert model.n_iter_ <= KernelRidge(**DUAL).fit(X, targets).n_iter_ + 1


def test_a_median_gamma_is_kept_and_classes_start_too(where):
    model = KernelRidgeClassifier(gamma="median", solver="cg", rank=5, warm_start=True, client=where)
    gamma, steps = model.fit(X[:300], y[:300] > 0).gamma_, model.n_iter_
    assert model.fit(X[:300], y[:300] > 0).n_iter_ == 1 < steps
    assert model.fit(X, y > 0).gamma_ == gamma
    with pytest.raises(InputError, match=r"bigkrr\.load"):
        model.fit(X, y > 0, start="model.zarr")


@pytest.mark.parametrize("alpha", [0, 2])  # By QR, and by the normal equations.
@pytest.mark.parametrize("make", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_the_primal_route_sums_only_the_new_rows(alpha, make, where, tmp_path):
    rows, weights = X + 3 * X[:, :1], 1 + X[:, 1]
    KernelRidge(alpha, fit_intercept=True).fit(make(rows[:300]), y[:300], weights[:300]).save(
        tmp_path / "model"
    )
    model, phases = load(tmp_path / "model"), set()
    model.set_params(warm_start=True, client=where, progress=lambda update: phases.add(update.phase))
    for n in (350, 400, 400):
        model.fit(make(rows[:n]), y[:n], weights[:n])
        assert_allclose(
            model.predict(Z), Ridge(alpha).fit(rows[:n], y[:n], weights[:n]).predict(Z), rtol=1e-8
        )
    assert phases - {"predicting"} == {"comparing the rows", "summing the new rows"}


@pytest.mark.parametrize(
    ("p", "n_targets", "alpha"),
    [(1030, 1, 1.0), (3, 1100, 1.0), (3, 1100, 0.0)],
    ids=["wide", "targets", "qr"],
)
def test_sums_too_large_for_the_model_are_summed_again(p, n_targets, alpha):
    random, phases = np.random.default_rng(0), []
    rows, Y = random.normal(size=(1300, p)), random.normal(size=(1300, n_targets))
    rows += 9 * rows[:, :1] * (not alpha)

    def fit(n, start):
        phases.clear()
        model = KernelRidge(alpha, fit_intercept=True, progress=lambda update: phases.append(update.phase))
        model.fit(rows[:n], Y[:n], start=start).set_params(progress=False)
        wanted = Ridge(alpha).fit(rows[:n], Y[:n]).predict(rows[-5:])
        assert_allclose(model.predict(rows[-5:]).ravel(), wanted.ravel(), atol=1e-9)
        return model

    first = fit(1100, None)
    assert first.report_.solver == ("cholesky" if alpha else "qr")
    assert "summary" not in first.model_.fit.record.arrays
    fit(1300, first)
    assert "summing the rows" in phases


@given(st.integers(0, 299), st.integers(0, 4), st.sampled_from([-1, 0, 1.001]))
def test_any_change_to_an_earlier_row_counts(row, column, factor):
    table = np.column_stack([X, y, 1 + X[:, 0]])
    model = KernelRidge(warm_start=True).fit(table[:300, :3], table[:300, 3], table[:300, 4])
    table[row, column] *= abs(factor) if column == 4 else factor
    parts = table[:, :3], table[:, 3], table[:, 4]
    assert_allclose(model.fit(*parts).coef_, Ridge(fit_intercept=False).fit(*parts).coef_, rtol=1e-10)


@pytest.mark.filterwarnings("ignore:The residual")
@pytest.mark.parametrize(("route", "shift"), [("dual", 5), ("primal", 5), ("primal", 1e7)])
@pytest.mark.slow
def test_more_targets_than_a_square_of_them_would_hold(route, shift, tmp_path):
    random = np.random.default_rng(0)
    rows, Y, alphas = (
        X[:40] + shift * X[:40, :1],
        random.normal(size=(40, 110_000)),
        random.choice([1, 9], 110_000),
    )
    model = KernelRidge(alphas, fit_intercept=True, route=route).fit(rows, Y)
    model.save(tmp_path / "model")
    some = slice(None, None, 997)
    peer = Ridge(alphas[some], solver="svd").fit(rows, Y[:, some])
    assert_allclose(load(tmp_path / "model").predict(rows[:3])[:, some], peer.predict(rows[:3]), atol=1e-6)
    assert_allclose(model.coef_[some], peer.coef_, atol=1e-6)


def test_the_limit_on_targets():
    with pytest.raises(InputError, match="limit is 1,000,000"):
        KernelRidge().fit(X[:2], np.zeros((2, 1_000_001)))


@pytest.mark.filterwarnings("ignore:The best alpha")
@pytest.mark.parametrize("scoring", ["correlation", "neg_mean_squared_error"])
@pytest.mark.parametrize("options", [{"route": "dual"}, {"route": "primal"}, {"solver": "cg"}], ids=str)
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_a_grouped_search_for_each_of_many_targets(scoring, options, fit_intercept, monkeypatch):
    for kind in (Dual, Primal):  # As a larger problem's batches would be.
        monkeypatch.setattr(kind, "targets_at_once", lambda *sizes: 128)
    random, alphas = np.random.default_rng(0), [0.1, 3, 100]
    rows, groups, weights = random.normal(2, 1, (60, 8)), np.arange(60) // 5, random.uniform(0.5, 2, 60)
    weights = None if scoring == "correlation" else weights
    Y = rows @ random.normal(size=(8, 300)) + random.normal(size=(60, 300)) * random.lognormal(1, 1, 300)
    folds, scores = list(GroupKFold(3).split(rows, groups=groups)), np.zeros((3, 300))
    for train, test in folds:
        for index, alpha in enumerate(alphas):
            peer = Ridge(alpha, fit_intercept=fit_intercept).fit(
                rows[train], Y[train], None if weights is None else weights[train]
            )
            predicted = peer.predict(rows[test])
            if weights is None:
                scores[index] += pearsonr(predicted, Y[test]).statistic / 3
            else:
                scores[index] -= np.average((predicted - Y[test]) ** 2, axis=0, weights=weights[test]) / 3
    search = {"kernel": "linear", "scoring": scoring, "fit_intercept": fit_intercept, "tol": 1e-9, **options}
    model = KernelRidgeCV(alphas, cv=folds, alpha_per_target=True, **search).fit(rows, Y, weights)
    assert_allclose(model.cv_results_["mean_test_score_by_target"], scores, rtol=1e-5, atol=1e-6)
    peer = Ridge(np.array(alphas)[scores.argmax(axis=0)], fit_intercept=fit_intercept).fit(rows, Y, weights)
    assert_allclose(model.predict(rows), peer.predict(rows), atol=1e-4)
    shared = KernelRidgeCV(alphas, cv=folds, **search).search(rows, Y, weights)
    assert_allclose(shared["cv_results_"]["mean_test_score"], scores.mean(axis=1), rtol=1e-6)


def test_the_walk_for_alpha_goes_on_while_that_helps():
    targets = np.sin(X[:150].sum(axis=1) / 2)
    with pytest.warns(UserWarning, match="Lower min_alpha"):
        short = KernelRidgeCV(gamma=0.1, min_alpha=1e-6).fit(X[:150], targets)
    with warnings.catch_warnings(action="error"):
        usual = KernelRidgeCV(gamma=0.1).fit(X[:150], targets)
    assert usual.alpha_ < short.alpha_ == pytest.approx(1e-6)
    assert 1 - usual.best_score_ < (1 - short.best_score_) / 3


def test_an_alpha_too_small_for_a_low_rank_factor_is_solved_directly():
    rows = np.random.default_rng(0).uniform(-1, 1, (4000, 4))
    assert KernelRidge(1e-9, kernel="rbf", gamma=0.25).plan(rows, np.sin(rows.sum(axis=1))).solver == "direct"
