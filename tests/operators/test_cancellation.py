"""Repeated rows in two tight clusters, where distances from dot products lose most. The residual stays honest."""

import warnings

import numpy as np
import pytest
from scipy import sparse

from bigkrr import KernelHuberRegressor, KernelRidge, KernelRidgeCV, PrecisionWarning


def clusters(n, p, gap, n_distinct):
    """The rows, the targets, and a function that gives a model's residual in extended precision."""
    random = np.random.default_rng(0)
    points = 0.2 * random.normal(size=(n_distinct, 3)) + gap * (np.arange(n_distinct) % 2)[:, None]
    points, kinds = (
        points @ np.linalg.qr(random.normal(size=(p, 3)))[0].T,
        random.integers(n_distinct, size=n),
    )
    y = random.normal(size=n_distinct)[kinds] + 0.01 * random.normal(size=n)
    K = np.exp(-np.square(points[:, None] - points.astype(np.longdouble)).sum(axis=2))

    def true_residual(model, alpha):
        sums = np.zeros(n_distinct, np.longdouble)
        np.add.at(sums, kinds, model.dual_coef_)
        return np.linalg.norm(y - (K @ sums)[kinds] - alpha * model.dual_coef_) / np.linalg.norm(y)

    return points[kinds], y, true_residual


@pytest.mark.filterwarnings("ignore:The best alpha")
@pytest.mark.slow
def test_a_search_that_begins_in_float32_and_walks_far_down():
    X, y, true_residual = clusters(5000, 3, 4, 60)
    options = {"tol": 3e-8, "precision": "mixed", "solver": "cg", "gram": "recompute"}
    model = KernelRidgeCV(kernel="rbf", gammas=[1], cv=2, **options).fit(X, y)
    assert model.alpha_ < 1e-5
    assert true_residual(model, model.alpha_) < model.report_.residual + 2 * model.report_.residual_floor


@pytest.mark.parametrize(("n", "solver"), [(500, "direct"), (2500, "cg")])
@pytest.mark.parametrize("p", [40, 140])
@pytest.mark.parametrize(("alpha", "is_within_tol"), [(1e-4, True), (3e-8, False)])
def test_wide_rows(n, solver, p, alpha, is_within_tol):
    X, y, true_residual = clusters(n, p, 15, 200)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = KernelRidge(alpha, kernel="rbf", gamma=1, solver=solver).fit(X, y)
    assert [warning.category for warning in caught] == [PrecisionWarning] * (not is_within_tol)
    assert (true_residual(model, alpha) <= 1e-6) == model.report_.converged == is_within_tol
    assert is_within_tol or 0.5 < true_residual(model, alpha) / model.report_.residual < 2


FITS = {
    "sparse": lambda alpha, X, y: KernelRidge(alpha, kernel="rbf", gamma=1).fit(sparse.csr_array(X), y),
    # So wide a quadratic part has the ridge system's gradient.
    "huber": lambda alpha, X, y: KernelHuberRegressor(
        alpha=alpha, kernel="rbf", gamma=1, delta=100.0, fit_intercept=False
    ).fit(X, y),
}


@pytest.mark.parametrize(("fit", "p"), [("sparse", 8), ("sparse", 40), ("huber", 40)])
@pytest.mark.parametrize(("alpha", "is_within_tol"), [(1e-5, True), (1e-8, False)])
def test_sparse_rows_and_other_losses(fit, p, alpha, is_within_tol):
    X, y, true_residual = clusters(500, p, 5, 200)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = FITS[fit](alpha, X, y)
    assert [warning.category for warning in caught] == [PrecisionWarning] * (not is_within_tol)
    assert (true_residual(model, alpha) <= 1e-6) == model.report_.converged == is_within_tol
    assert 0.5 < true_residual(model, alpha) / model.report_.residual < 2
