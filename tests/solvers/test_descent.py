"""The solvers of the streamed routes, on dense matrices and with rough preconditioners."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special

from bigkrr.solvers.descent import Descent, minimise_convex, minimise_quadratic

random = np.random.default_rng(0)
A = random.normal(size=(600, 12)) * np.logspace(0, 3, 12)
Y = random.normal(size=(600, 3)) * [1, 1e-3, 0]
H = A.T @ A + np.eye(12)


def squares(point):
    misfit = A @ point - Y
    return ((misfit**2).sum(axis=0) + (point**2).sum(axis=0)) / 2, A.T @ misfit + point


def from_a_tenth(gradient):
    return linalg.solve(10 * A[:60].T @ A[:60] + np.eye(12), gradient)


@pytest.mark.parametrize(("last", "stop"), [(100, "tolerance"), (2, "max_iter")])
def test_quadratic(last, stop):
    state, best = Descent(np.zeros((12, 3)), np.ones(3)), linalg.solve(H, A.T @ Y)
    assert minimise_quadratic(state, squares, from_a_tenth, 1e-9, last, lambda: None) == stop
    assert_allclose(state.value, squares(state.point)[0])
    assert np.linalg.norm(A @ (state.point - best)) < 2 * state.worst
    assert (state.worst <= 1e-9) == (stop == "tolerance")


@pytest.mark.parametrize("price", [1, 50])
def test_convex(price):
    signs = np.sign(A[:, :1] + Y[:, :1])

    def evaluate(point):
        margins = signs * (A @ point)
        value = np.logaddexp(0, -margins).sum(axis=0) + (point**2).sum(axis=0) / 2
        return value, point - A.T @ (signs * special.expit(-margins))

    def hessian(point):
        chances = special.expit(A @ point.reshape(12, 1))
        return A.T @ (chances * (1 - chances) * A) + np.eye(12)

    def hessians(point, damping):
        return linalg.inv(hessian(point)).__matmul__

    hessians.price = price
    state = Descent(np.zeros((12, 1)), np.ones(1))
    assert minimise_convex(state, evaluate, hessians, 0, 1e-8, 200, lambda: None) == "tolerance"
    best = optimize.root(lambda x: evaluate(x[:, None])[1][:, 0], np.zeros(12), jac=hessian, tol=1e-12).x
    assert_allclose(A @ state.point[:, 0], A @ best, atol=1e-6)
