"""Outliers, offsets and extreme scales: the answer is right, or it is refused, or it comes with a warning."""

import warnings

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bigkrr import (
    BigKRRError,
    FitInterrupted,
    InputError,
    KernelHuberRegressor,
    KernelLossRegressor,
    KernelRidge,
    KernelRidgeCV,
    PrecisionWarning,
)
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error")

random = np.random.default_rng(0)
X = random.normal(size=(1200, 4))
y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * random.normal(size=len(X))
RBF = {"alpha": 0.1, "kernel": "rbf", "gamma": 0.25}
SOLVERS = {"direct": {"solver": "direct"}, "cg": {"rank": 100}, "mixed": {"rank": 100, "precision": "mixed"}}


def fitted_values(K, y, alpha, weights=None, fit_intercept=False):
    """From (K + alpha / w) c + b = y, which no weight puts out of scale."""
    A = K + np.diag(alpha / (np.ones(len(y)) if weights is None else weights))
    C = np.linalg.solve(A, np.column_stack([y, np.ones(len(y))]))
    b = fit_intercept * C[:, 0].sum() / C[:, 1].sum()
    return K @ (C[:, 0] - b * C[:, 1]) + b


def spoiled(fault):
    rows, targets, weights = X.copy(), y.copy(), np.ones(len(y))
    if fault == "far outlier":
        rows[0], targets[0] = 999, 1e6
    elif fault == "many outliers":
        rows[:100] += 999
        targets[:100] *= -1e6
    elif fault in ("mostly outliers", "mostly a sentinel"):
        rows[:700] += 999
        targets[:700] = 1e6 * (targets[:700] if fault == "mostly outliers" else 1)
    elif fault == "offset":
        targets += 1e6
    elif fault == "heavy row":
        weights[0] = 1e14
    elif fault == "heavier rows":
        weights[:3] = 1e18, 1e24, 1e30
    elif fault == "heavy far rows":
        rows[:700] += 999 * np.arange(1, 701)[:, None]
        weights[:700] = 1e10
    return rows, targets, weights


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        "far outlier",
        "many outliers",
        "mostly outliers",
        "mostly a sentinel",
        "offset",
        "heavy row",
        "heavier rows",
        "heavy far rows",
    ],
)
@pytest.mark.slow
def test_a_few_rows_do_not_hide_the_rest(fault, fit_intercept, solver):
    rows, targets, weights = spoiled(fault)
    options = (
        {"solver": "cg"} if (fault, solver) == ("heavy far rows", "mixed") else SOLVERS[solver]
    )  # Too stiff.
    model = KernelRidge(**RBF, fit_intercept=fit_intercept, **options).fit(rows, targets, weights)
    right = fitted_values(gaussian(rows), targets, 0.1, weights, fit_intercept)
    assert model.report_.converged
    assert_allclose(model.predict(rows)[700:], right[700:], rtol=0, atol=1e-4 * y.std())


def gaussian(rows):
    return np.exp(-0.25 * oracle.cdist(rows, rows, "sqeuclidean"))


@pytest.mark.parametrize("fault", ["far outlier", "heavy row"])
def test_nor_in_newtons_method(fault):
    rows, targets, weights = spoiled(fault)
    model = KernelLossRegressor(**RBF, fit_intercept=False, rank=100).fit(rows, targets, weights)
    assert_allclose(
        model.predict(rows)[1:], fitted_values(gaussian(rows), targets, 0.1, weights)[1:], rtol=0, atol=1e-4
    )


def test_nor_in_a_fold():
    rows, targets, _ = spoiled("far outlier")
    folds = [(np.arange(900), np.arange(900, 1200))]
    ours = KernelRidgeCV([0.1], cv=folds, gamma=0.25, rank=100).fit(rows, targets)
    assert ours.best_score_ == pytest.approx(
        KernelRidge(**RBF).fit(X[1:900], y[1:900]).score(X[900:], y[900:]), abs=1e-5
    )


@pytest.mark.parametrize("factor", [1e-170, 1e140])
@pytest.mark.parametrize(
    "model",
    [
        *(KernelRidge(**RBF, fit_intercept=True, **options) for options in SOLVERS.values()),
        KernelRidge(kernel="sigmoid", solver="minres"),
        KernelRidge(fit_intercept=True),
        KernelRidgeCV([1e-6, 0.1, 1e3], gamma=0.25, cv=2),
        KernelRidgeCV([30], kernel="linear", cv=2),
    ],
)
def test_the_targets_unit_does_not_matter(model, factor):
    rows, targets = X[:200], y[:200]
    right, score, norm = model.fit(rows, targets).predict(rows), model.score(rows, targets), model.rkhs_norm_
    assert_allclose(model.fit(rows, factor * targets).predict(rows) / factor, right, atol=1e-4)
    assert model.score(rows, factor * targets) == pytest.approx(score, abs=1e-4)
    assert_allclose(model.rkhs_norm_ / factor, norm, rtol=1e-3)


def test_newtons_method_refuses_targets_that_it_cannot_square():
    with pytest.raises(InputError, match="Rescale"):
        KernelHuberRegressor(**RBF).fit(X[:200], 1e-170 * y[:200])


@pytest.mark.parametrize("weight", [1e14, 1e24])
def test_a_heavy_row_on_the_primal_route(weight):
    weights = np.ones(len(y))
    weights[500] = weight
    model = KernelRidge(0.1, fit_intercept=True).fit(X, y, weights)
    assert_allclose(model.predict(X), fitted_values(X @ X.T, y, 0.1, weights, True), atol=1e-6)


def test_the_last_fallback_reports_and_can_be_stopped():
    def stop(update):
        seen.append(update.phase)
        if seen.count("finding the eigenvalues") == 1:
            raise FitInterrupted

    seen = []
    with pytest.raises(FitInterrupted):
        KernelRidge(0, kernel="rbf", progress=stop).fit(np.tile(X[:50], (2, 1)), y[:100])


def extended_solve(A, B):
    """Gaussian elimination in extended precision."""
    M = np.column_stack([A, B]).astype(np.longdouble)
    for i in range(len(A)):
        M[i] /= M[i, i]
        others = np.arange(len(A)) != i
        M[others] -= np.outer(M[others, i], M[i])
    return M[:, len(A) :]


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    solver=st.sampled_from(
        [{"solver": "direct"}, {"rank": 0}, {"rank": 25}, {"rank": 25, "precision": "mixed"}]
    ),
    kernel=st.sampled_from(["rbf", "abel"]),
    weight_orders=st.sampled_from([0, 3, 10, 30]),
    target_orders=st.sampled_from([0, 3, 10, 30]),
    share=st.sampled_from([0.02, 0.08, 1]),
    n_duplicates=st.sampled_from([0, 8]),
    offsets=st.tuples(*[st.sampled_from([0, 1e3, 1e7])] * 2),
    fit_intercept=st.booleans(),
)
@pytest.mark.slow
def test_hard_things_together(
    seed, solver, kernel, weight_orders, target_orders, share, n_duplicates, offsets, fit_intercept
):
    random, n = np.random.default_rng(seed), 60
    rows = random.normal(size=(n, 2))
    targets, alpha = np.sin(2 * rows[:, 0]) + 0.1 * random.normal(size=n), 10 ** random.uniform(-4, 1)
    weights = 10 ** (weight_orders * random.uniform(-0.5, 0.5, n) * (random.random(n) < share))
    is_odd = random.random(n) < share
    targets *= 10 ** (target_orders * random.random(n) * is_odd)
    rows += 999 * (is_odd & (random.random(n) < 0.5))[:, None] * random.normal(size=(n, 2))
    rows[:n_duplicates] = rows[n - n_duplicates :]
    rows, targets = rows + offsets[0], (targets + offsets[1]) * 10 ** random.uniform(-15, 15)
    model = KernelRidge(alpha, kernel=kernel, gamma=0.5, fit_intercept=fit_intercept, max_iter=3000, **solver)
    try:
        with warnings.catch_warnings(action="error"):
            predicted = model.fit(rows, targets, weights).predict(rows)
    except (BigKRRError, PrecisionWarning) as error:
        event(type(error).__name__)
        assert weight_orders > 3 or target_orders > 3 or offsets[1] > 1e3  # Mild cases are simply solved.
        return
    K = np.exp(-0.5 * oracle.cdist(rows, rows, "sqeuclidean" if kernel == "rbf" else "euclidean"))
    C = extended_solve(
        K + np.diag(alpha / weights.astype(np.longdouble)), np.column_stack([targets, np.ones(n)])
    )
    b = fit_intercept * C[:, 0].sum() / C[:, 1].sum()
    right = K @ (C[:, 0] - b * C[:, 1]) + b
    spread = max(np.quantile(np.abs(values - np.median(values)), 0.9) for values in (targets, right))
    assert (np.abs(predicted - right) <= 1e-3 * spread + 1e-9 * np.abs(right)).all()


def test_a_kernel_that_is_zero_on_the_whole_sample():
    rows = np.zeros((9000, 5))
    rows[17] = 1
    model = KernelRidge(kernel="poly", coef0=0, route="dual").fit(rows, np.ones(9000))
    assert_allclose(model.dual_coef_, 1 - rows[:, 0] / 2, atol=1e-5)
