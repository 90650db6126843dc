"""The Vecchia preconditioner on tiles, alone and combined, against a dense solve."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import KFold

from bigkrr import InputError, KernelLogisticRegression, KernelRidge, KernelRidgeCV
from bigkrr.kernels import Laplacian, Matern
from tests import oracle

X, Y, Z = oracle.sample(1500, 6, targets=2)
X[100:400] = X[0]  # More duplicates than a supernode has room for.
ROUGH = {"kernel": "abel", "gamma": 0.3}
K = oracle.gram(X, X, **ROUGH)
KINDS = ["vecchia", "combined"]


@pytest.mark.parametrize("kind", KINDS)
def test_weights_an_intercept_and_a_penalty_for_each_target(kind, where):
    weights, alphas = np.random.default_rng(0).lognormal(0, 2, len(X)) * (X[:, 0] > 0.2), [1e-2, 1]
    model = KernelRidge(alphas, **ROUGH, fit_intercept=True, preconditioner=kind, client=where).fit(
        X, Y, weights
    )
    for target, alpha in enumerate(alphas):
        c, b = oracle.solve(K, Y[:, target], alpha, weights, True)
        assert_allclose(model.predict(Z)[:, target], oracle.gram(Z, X, **ROUGH) @ c + b, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.slow
def test_it_takes_fewer_iterations_on_a_rough_kernel(kind, make):
    model = KernelRidge(1e-3, **ROUGH, preconditioner=kind).fit(make(X), Y[:, 0])
    assert oracle.residual(K, Y[:, 0], 1e-3, model.dual_coef_) < 1.1e-6
    assert model.plan(X, Y[:, 0]).preconditioner == kind
    assert 2 * model.n_iter_ < KernelRidge(1e-3, **ROUGH, rank=256).fit(X, Y[:, 0]).n_iter_


@pytest.mark.parametrize(
    "kernel", [Laplacian(0.2).on([0, 1]) + 3 * Matern([1, 0, 2, 1, 1, 9]), "rbf", "poly"]
)
def test_other_kernels(kernel):
    model = KernelRidge(1e-2, kernel=kernel, route="dual", preconditioner="vecchia").fit(X, Y[:, 0])
    assert oracle.residual(model.kernel_(X, X), Y[:, 0], 1e-2, model.dual_coef_) < 1.1e-6


@pytest.mark.filterwarnings("ignore:The best alpha")
def test_folds_and_other_losses():
    rows, y, classes = X[400:1100], Y[400:1100, 0], np.digitize(Y[400:1100, 0], [-0.5, 0.5])
    for make, target, found in (
        (
            lambda **own: KernelRidgeCV([0.01, 1], cv=KFold(3), **own),
            y,
            lambda m: m.cv_results_["mean_test_score"],
        ),
        (KernelLogisticRegression, y > 0, lambda model: model.predict_proba(Z)),
        (KernelLogisticRegression, classes, lambda model: model.predict_proba(Z)),
    ):
        ours, dense = (make(**ROUGH, **own).fit(rows, target) for own in ({"preconditioner": "combined"}, {}))
        assert_allclose(found(ours), found(dense), atol=1e-5)


def test_an_indefinite_kernel_is_refused():
    with pytest.raises(InputError, match="positive definite"):
        KernelRidge(kernel="sigmoid", preconditioner="vecchia").fit(X, Y)
