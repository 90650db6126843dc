"""KernelRidgeCV against GridSearchCV."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, median_absolute_error
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneOut,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)

from bigkrr import ConvergenceError, FitInterrupted, InputError, KernelRidge, KernelRidgeCV
from bigkrr.rows.sources import MemoryRows
from tests import oracle

pytestmark = pytest.mark.filterwarnings("ignore:The best .* edge of its grid")

X, y, Z = oracle.sample(83)
WEIGHTS = np.random.default_rng(1).integers(0, 4, len(X)).astype(float)
ALPHAS = [1, 1e-3, 0.03]
ROUTES = {
    "direct": ({"kernel": "rbf", "gamma": 0.5}, {}),
    "cg": ({"kernel": "rbf", "gamma": 0.5}, {"solver": "cg", "tile_size": 50, "rank": 40, "tol": 1e-10}),
    "primal": ({"kernel": "poly", "gamma": 0.5, "degree": 2}, {"route": "primal"}),
}
SPLITTERS = [
    4,
    ShuffleSplit(1, test_size=0.3, random_state=0),
    TimeSeriesSplit(3, gap=2),
    GroupKFold(3),
    RepeatedKFold(n_splits=2, n_repeats=6, random_state=0),
    [(np.r_[:50, :20], np.r_[40:83, 60:70])],
]


def assert_same_search(ours, theirs, tolerance=1e-7):
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key in (key for key in theirs.cv_results_ if key.endswith("_test_score") or key == "param_alpha"):
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], tolerance, tolerance, err_msg=key)
    assert (ours.best_params_, ours.best_index_) == (theirs.best_params_, theirs.best_index_)
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=tolerance)
    assert_allclose(ours.predict(Z), theirs.predict(Z), atol=10 * tolerance)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("cv", SPLITTERS, ids=lambda cv: type(cv).__name__)
def test_scores_are_those_of_a_grid_search(route, cv):
    kernel, settings = ROUTES[route]
    groups = np.arange(len(X)) % 7 if isinstance(cv, GroupKFold) else None
    ours = KernelRidgeCV(ALPHAS, cv=cv, **kernel, **settings).fit(X, y, groups=groups)
    theirs = GridSearchCV(kernel_ridge.KernelRidge(**kernel), {"alpha": ALPHAS}, cv=cv)
    assert_same_search(ours, theirs.fit(X, y, groups=groups))
    assert ours.report_.route == ("primal" if route == "primal" else "dual")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "scoring", [None, "neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error"]
)
def test_scorers_with_weights_and_several_targets(route, scoring):
    kernel, settings = ROUTES[route]
    Y = oracle.sample(83, targets=2)[1] * [1, 5]
    ours = KernelRidgeCV(ALPHAS, cv=3, scoring=scoring, **kernel, **settings).fit(X, Y, WEIGHTS)
    theirs = GridSearchCV(kernel_ridge.KernelRidge(**kernel), {"alpha": ALPHAS}, cv=3, scoring=scoring)
    assert_same_search(ours, theirs.fit(X, Y, sample_weight=WEIGHTS))


def test_kernels_and_gammas(where):
    grid = {"alpha": ALPHAS, "gamma": [2.0, 0.3], "kernel": ["rbf", "laplacian", "poly"]}
    ours = KernelRidgeCV(ALPHAS, grid["gamma"], 2, kernel=grid["kernel"], client=where).fit(X, y)
    theirs = GridSearchCV(kernel_ridge.KernelRidge(), grid, cv=2).fit(X, y)
    assert_same_search(ours, theirs)
    assert (ours.alpha_, ours.gamma_) == (theirs.best_params_["alpha"], theirs.best_params_["gamma"])


@pytest.mark.parametrize("settings", [{"route": "primal"}, {"route": "dual"}, {"solver": "cg", "tol": 1e-10}])
@pytest.mark.parametrize("scoring", ["r2", make_scorer(median_absolute_error, greater_is_better=False)])
def test_each_fold_has_its_own_intercept(settings, scoring):
    options = {"cv": KFold(3, shuffle=True, random_state=0), "scoring": scoring}
    ours = KernelRidgeCV(ALPHAS, kernel="linear", fit_intercept=True, **options, **settings).fit(X, y + 50)
    assert_same_search(ours, GridSearchCV(Ridge(), {"alpha": ALPHAS}, **options).fit(X, y + 50))


@pytest.mark.parametrize("form", [sparse.csr_array, lambda X: da.from_array(X, chunks=(20, -1))])
def test_other_sources_and_leave_one_out(form):
    options = {"cv": LeaveOneOut(), "scoring": "neg_mean_squared_error"}
    ours = KernelRidgeCV(ALPHAS[:2], kernel="linear", **options).fit(form(X[:14]), y[:14])
    theirs = GridSearchCV(kernel_ridge.KernelRidge(), {"alpha": ALPHAS[:2]}, **options)
    assert_same_search(ours, theirs.fit(X[:14], y[:14]))


def test_a_precomputed_kernel():
    K, grid = oracle.gram(X, X, "rbf", gamma=0.5), {"alpha": ALPHAS}
    theirs = GridSearchCV(kernel_ridge.KernelRidge(kernel="precomputed"), grid).fit(K, y)
    ours = KernelRidgeCV(ALPHAS, kernel="precomputed").fit(K, y)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


def test_primal_errors_keep_their_digits_when_the_fit_is_almost_exact():
    exact, options = X @ [1, 2, 3] + 1e-7 * y, {"cv": 3, "scoring": "neg_mean_squared_error"}
    ours = KernelRidgeCV([1e-9, 1e-4], kernel="linear", **options).fit(X, exact)
    theirs = GridSearchCV(Ridge(fit_intercept=False, solver="svd"), {"alpha": [1e-9, 1e-4]}, **options)
    assert_allclose(
        ours.cv_results_["mean_test_score"], theirs.fit(X, exact).cv_results_["mean_test_score"], 1e-5
    )


def test_one_primal_pass_serves_the_search_and_the_refit():
    phases = []
    KernelRidgeCV(kernel="linear", progress=lambda update: phases.append(update.phase)).fit(X, y)
    assert [phase for phase in phases if "summing" in phase or "factorising" in phase] == [
        "summing the folds"
    ]


@given(st.integers(2, 12), st.integers(24, 40), st.integers(0, 99), st.booleans())
def test_primal_and_dual_agree_on_any_shuffle(n_folds, n_rows, seed, fit_intercept):
    def scores(route):
        cv = ShuffleSplit(n_folds, test_size=0.4, random_state=seed)
        model = KernelRidgeCV(ALPHAS, cv=cv, kernel="linear", route=route, fit_intercept=fit_intercept)
        return model.fit(X[:n_rows], y[:n_rows]).cv_results_["mean_test_score"]

    assert_allclose(scores("primal"), scores("dual"), atol=1e-8)


@pytest.mark.parametrize("n_folds", [2, 11], ids=["together", "in batches"])
def test_pruning_keeps_the_winner_exact_and_marks_the_rest(n_folds):
    grid = {"alpha": [1e-3, 0.03, 1, 30], "gamma": [0.5, 20.0]}
    ours = KernelRidgeCV(*grid.values(), n_folds, prune=True, **ROUTES["cg"][1]).fit(X, y)
    theirs = GridSearchCV(kernel_ridge.KernelRidge(kernel="rbf"), grid, cv=n_folds).fit(X, y)
    errors = np.abs(ours.cv_results_["mean_test_score"] - theirs.cv_results_["mean_test_score"])
    pruned = ours.cv_results_["pruned"]
    assert pruned.sum() >= 5
    assert errors[~pruned].max() < 1e-8 < errors.max() < 5e-3
    assert ours.best_params_ == theirs.best_params_
    assert not pruned[ours.best_index_]


def test_the_warning_about_many_targets_at_an_edge_is_short():
    with pytest.warns(
        UserWarning, match=r"^The best alpha, 10, is at the edge of its grid for 300 of 300 targets"
    ):
        KernelRidgeCV([10, 20], gamma=1, alpha_per_target=True).fit(X, np.outer(y, np.arange(1, 301)))


def test_a_search_reads_its_rows_once_and_builds_one_factor_for_each_kernel(caplog, tmp_path):
    class Counted(MemoryRows):
        def _read(self, rows, columns):
            reads.append(rows)
            return super()._read(rows, columns)

    reads = []
    folds = list(KFold(3).split(X))  # For other folds, the rows are also read to find copies.
    with caplog.at_level("DEBUG", "bigkrr"):  # Below 1e-6, each alpha would get a factor of its own.
        search = KernelRidgeCV(cv=folds, min_alpha=1e-6, workdir=tmp_path, **ROUTES["cg"][1]).fit(
            Counted(X), y
        )
    gammas = [one["gamma"] for one in search.cv_results_["params"]]
    assert len(gammas) > 3 * len(set(gammas)) > 9  # Some kernels were tried more than once.
    assert caplog.messages.count("beginning a factor") == len(set(gammas))
    assert len(reads) == 1


@pytest.mark.parametrize("route", ROUTES)
def test_an_alpha_for_each_target(route):
    kernel, settings = ROUTES[route]
    Y, alphas = (
        np.column_stack([X[:, 0] * X[:, 1], np.random.default_rng(0).normal(size=len(X))]),
        [1e-3, 1, 100],
    )
    ours = KernelRidgeCV(alphas, alpha_per_target=True, prune=True, **kernel, **settings).fit(X, Y)
    each = [GridSearchCV(kernel_ridge.KernelRidge(**kernel), {"alpha": alphas}).fit(X, one) for one in Y.T]
    assert ours.alpha_.tolist() == [one.best_params_["alpha"] for one in each]
    assert ours.alpha_[0] < ours.alpha_[1]
    assert_allclose(ours.predict(Z).T, [one.predict(Z) for one in each], atol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_walk_is_as_good_as_a_full_grid_in_any_units(scale):
    walked = KernelRidgeCV(cv=3).fit(scale * X, y)
    full = KernelRidgeCV(np.logspace(-5, 1, 13), np.logspace(-2, 1, 7), 3).fit(X, y)
    assert walked.best_score_ > full.best_score_ - 0.003
    assert len(walked.cv_results_["params"]) < 70
    assert_allclose(
        walked.predict(scale * Z),
        KernelRidge(kernel="rbf", **walked.best_params_).fit(scale * X, y).predict(scale * Z),
    )


def test_a_best_value_at_the_edge_is_told(recwarn):
    KernelRidgeCV([1e-6, 0.01, 100], [1e-6, 0.3, 100]).fit(X, y)
    assert not recwarn
    with pytest.warns(UserWarning, match="best alpha, 10, is at the edge"):
        KernelRidgeCV([10, 100], gamma=0.3).fit(X, y)
    with pytest.warns(UserWarning, match="best gamma, 30, is at the edge"):
        KernelRidgeCV([0.1], [30, 100]).fit(X, y)


def test_a_fold_that_misses_tol_raises():
    with pytest.raises(ConvergenceError, match=r"alpha = 0\.001, a fold's residual"):
        KernelRidgeCV(ALPHAS, gamma=1, solver="cg", rank=0, max_iter=3).fit(X, y)


def test_a_stopped_search_resumes(tmp_path):
    def iterations(limit):
        seen = []

        def listen(update):
            seen.extend([update.iteration] * bool(update.iteration))
            if len(seen) == limit:
                raise FitInterrupted

        model = KernelRidgeCV(ALPHAS, gamma=1, solver="cg", rank=5, workdir=tmp_path, progress=listen)
        return model.fit(X, y), seen

    with pytest.raises(FitInterrupted):
        iterations(10)
    model, seen = iterations(None)
    assert seen[0] >= 10
    assert_array_equal(model.cv_results_["pruned"], False)
    theirs = GridSearchCV(kernel_ridge.KernelRidge(kernel="rbf", gamma=1), {"alpha": ALPHAS}).fit(X, y)
    assert_same_search(model, theirs, 1e-5)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"alphas": []}, "alphas must be"),
        ({"alphas": [1, -1]}, "alphas must be"),
        ({"gammas": []}, "gammas is empty"),
        ({"gammas": [1, -1]}, "gamma"),
        ({"gammas": [1], "gamma": 1}, "not both"),
        ({"gammas": [1], "kernel": "linear"}, "no effect"),
        ({"kernel": ["rbf", "rbff"]}, "Did you mean"),
        ({"cv": 1}, "cv must be"),
        ({"cv": 100}, "Cannot make 100 folds"),
        ({"cv": 83}, "R² is undefined"),
        ({"cv": GroupKFold(2)}, "groups"),
        ({"cv": [([0, 1], [83, 2])]}, "row numbers from 0 to 82"),
        ({"cv": [([], [1, 2])]}, "no training rows"),
        ({"cv": iter([])}, "no folds"),
        ({"scoring": "r3"}, "Unknown scoring"),
        ({"scoring": ["r2", "neg_max_error"]}, "one name"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(InputError, match=message):
        KernelRidgeCV(**parameters).fit(X, y)


def test_groups_are_never_ignored():
    with pytest.raises(InputError, match="GroupKFold"):
        KernelRidgeCV().fit(X, y, groups=np.arange(len(X)) % 5)
