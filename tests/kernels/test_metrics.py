"""The NumPy path, for sparse and very wide rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from bigkrr.kernels import Abel, Gaussian, Linear, Polynomial
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.registry import kernel_key, make_kernel
from bigkrr.rows.blocks import WideBlock
from bigkrr.rows.sources import MemoryRows
from tests import oracle


@pytest.mark.parametrize("name", oracle.KERNELS)
@pytest.mark.parametrize("form", [sparse.csr_array, lambda X: WideBlock(MemoryRows(X), slice(0, len(X)))])
def test_wide_rows(name, form):
    X = sparse.random_array((12, 4500), density=0.002, rng=0).toarray()
    X[3], X[4] = X[2], 0
    given = oracle.KERNELS[name]
    kernel = make_kernel(name, given.get("gamma"), given.get("degree", 3), given.get("coef0", 1), None, 4500)
    expected = oracle.gram(X, X, name, **given)
    assert_allclose(kernel(form(X), form(X[:5])), expected[:, :5], atol=1e-12)
    assert_allclose(kernel.diagonal(form(X)), np.diag(expected), atol=1e-12)


@pytest.mark.parametrize("name", ["rbf", "abel", "laplacian", "matern", "poly", "sigmoid", "chi2"])
def test_equal_gammas_are_one_gamma(name):
    X, _, Z = oracle.sample(9)
    one, each = (make_kernel(name, gamma, 2, 0.5, None, 3) for gamma in (0.3, [0.3] * 3))
    assert_allclose(each(X, Z), one(X, Z))


@pytest.mark.parametrize(
    "kernel", [Polynomial(0.3, 3, 0.7), Polynomial([1, 2, 0.5], 2, 0), Polynomial(2, 0, 1)]
)
def test_polynomial_features_give_the_kernel(kernel):
    X, _, Z = oracle.sample(9)
    features = feature_map(kernel, 3)
    assert_allclose(features(X) @ features(Z).T, ((X * kernel.gamma) @ Z.T + kernel.coef0) ** kernel.degree)
    assert features(X).shape[1] == features.width


def test_only_real_finite_feature_sets_are_offered():
    assert [feature_map(k, 3) for k in (Gaussian(), Polynomial(1, 2.5), Polynomial(1, 2, -1))] == [None] * 3


def test_keys_tell_kernels_apart_and_code_has_none():
    class Other(Gaussian):
        pass

    kernels = (
        Gaussian(1),
        Gaussian(2),
        Abel(1),
        Gaussian(1) + Linear(),
        Gaussian(1) * Linear(),
        2 * Gaussian(1),
    )
    assert len({kernel_key(kernel) for kernel in kernels} - {None}) == len(kernels)
    assert kernel_key(Other(1)) is None
    assert kernel_key(Linear() + Other(1)) is None
    assert kernel_key(make_kernel(np.dot, None, 3, 1, None, 3)) is None
