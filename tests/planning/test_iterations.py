"""A plan's iterations are those of the fit, which its time follows."""

import numpy as np
import pytest

from bigkrr import KernelRidge
from bigkrr.kernels import Laplacian, Matern


@pytest.mark.parametrize("alpha", [1e-2, 1e-5])
@pytest.mark.slow
def test_those_of_a_learnt_kernel(alpha):
    random = np.random.default_rng(1)
    X, gamma = random.normal(size=(4000, 10)), 0.4 ** np.arange(10)
    kernel = 0.3 * Laplacian(0.2 * gamma) + Matern(0.5 * gamma**2)
    model = KernelRidge(alpha, kernel=kernel, preconditioner="combined")
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * random.normal(size=len(X))
    assert 0.5 < model.plan(X, y).iterations / model.fit(X, y).n_iter_ < 2
