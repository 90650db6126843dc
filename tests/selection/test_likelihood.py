"""The likelihood against scikit-learn's, and its gradient against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

from bigkrr.kernels import (
    Abel,
    Gaussian,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    RationalQuadratic,
    Tanimoto,
    Warped,
)
from bigkrr.selection.candidates import families_for
from bigkrr.selection.likelihood import Estimate, Subset, maximise, negative_log_likelihood
from tests import oracle

KERNELS = [
    Abel(),
    Gaussian(),
    Laplacian(),
    *(Matern(nu=nu) for nu in (0.5, 1.5, 2.5)),
    RationalQuadratic(alpha=2) * Periodic(period=1.3).on(0) + Tanimoto(),
    Gaussian().on([0, 2]) * Abel().on(1) + 2 * Linear(),
    Warped(Laplacian() + Matern(), [(1, 0.0, 0.3)], in_place=False),
]


def parametrise(kernel, X):
    return families_for({"": kernel}, X, X[:, :1], len(X), may_warp=False)[0].parametrised


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("n_rows", [40, 160])
def test_the_gradient_and_the_kernel_that_it_is_of(kernel, n_rows):
    X, Y, _ = oracle.sample(n_rows, targets=2)
    X[1] = X[0]
    random, parametrised = np.random.default_rng(0), parametrise(kernel, X)
    subsets, point = (
        [Subset(X, Y, random.uniform(0.5, 1.5, n_rows))],
        random.normal(0, 0.3, parametrised.size + 1),
    )
    assert_allclose(parametrised.evaluate(point[:-1], X)[0], parametrised.kernel(point[:-1])(X, X), atol=1e-6)

    def cost(point):
        return negative_log_likelihood(parametrised, subsets, point[:-1], np.exp(point[-1]), map)

    assert_allclose(cost(point)[1], optimize.approx_fprime(point, lambda p: cost(p)[0], 1e-5), atol=5e-3)


def test_the_optimum_is_scikit_learns():
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 2))
    y = np.sin(3 * X[:, 0]) + np.sin(X[:, 1]) + 0.2 * random.normal(size=200)
    parametrised = parametrise(Gaussian(), X)
    found = maximise(
        parametrised,
        [Subset(X, y[:, None], np.ones(200))],
        Estimate(np.zeros(3), 0.1),
        100,
        100,
        lambda: True,
    )
    prior = 1.0 * theirs.RBF([1, 1]) + theirs.WhiteKernel(0.1) + theirs.ConstantKernel(1e3, "fixed")
    peer = GaussianProcessRegressor(prior).fit(X, y).kernel_.k1
    assert_allclose(
        (2 * np.array(parametrised.kernel(found.theta).gamma)) ** -0.5, peer.k1.k2.length_scale, rtol=0.05
    )
    assert found.noise == pytest.approx(peer.k2.noise_level / peer.k1.k1.constant_value, rel=0.15)
