"""Learning by leave-one-out error, and the warps that it learns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

from bigkrr import AutoKernelRidge, KernelRidge, Predictor, load
from bigkrr.kernels import Abel, Laplacian, Matern
from bigkrr.selection.candidates import families_for
from bigkrr.selection.leave_one_out import squared_error
from bigkrr.selection.likelihood import Subset
from bigkrr.selection.warps import bins_for, piecewise


def columns(n, seed=0):
    """Normal, log-normal, mostly zero, and binary."""
    random = np.random.default_rng(seed)
    rare = random.exponential(size=n) * (random.random(n) < 0.2)
    return np.column_stack([random.normal(size=n), random.lognormal(size=n), rare, random.random(n) < 0.3])


@pytest.fixture(scope="module")
def case():
    random, X = np.random.default_rng(1), columns(30)
    family = families_for(None, columns(12, 2), np.zeros((12, 1)), 5000, True)[1][
        -1
    ]  # X reaches past its knots.
    assert not family.is_by_likelihood
    batch = Subset(X, random.normal(size=(30, 2)), random.uniform(0.5, 1.5, 30))
    return family.parametrised, random.normal(0, 0.3, family.parametrised.size), batch


def test_the_error_is_that_of_fits_without_each_row(case):
    parametrised, theta, batch = case
    K, errors = parametrised.kernel(theta)(batch.X, batch.X), []
    for row in range(30):
        others = np.delete(np.arange(30), row)
        A = np.pad(
            K[np.ix_(others, others)] + np.diag(0.1 / batch.weights[others]), (0, 1), constant_values=1
        )
        A[-1, -1] = 0
        solution = np.linalg.solve(A, np.pad(batch.Y[others], ((0, 1), (0, 0))))
        errors.append(batch.Y[row] - np.append(K[row, others], 1) @ solution)
    expected = np.mean(batch.weights[:, None] * np.square(errors))
    assert squared_error(parametrised, theta, 0.1, batch)[0] == pytest.approx(expected, 1e-6)


def test_its_gradient(case):
    parametrised, theta, batch = case

    def error(point):
        return squared_error(parametrised, point[:-1], np.exp(point[-1]), batch)

    point = np.append(theta, -2)
    expected = optimize.approx_fprime(point, lambda point: error(point)[0], 1e-6)
    assert_allclose(error(point)[1], expected, atol=2e-4 * np.abs(expected).max())


@given(st.integers(0, 1000), st.integers(4, 200), st.sampled_from([1e-9, 1, 1e12]))
def test_a_warp_rises_also_past_the_training_rows(seed, n, unit):
    X = unit * columns(n, seed)
    bins = bins_for(X)
    slopes = np.random.default_rng(seed).normal(size=sum(len(one.rises) for one in bins))
    line = np.linspace(X.min(axis=0) - 5 * unit, X.max(axis=0) + 5 * unit, 300)
    assert (np.diff(piecewise(Abel(), bins, slopes).map(line), axis=0) > 0).all()


def test_a_column_of_mostly_zeros_has_bins_for_the_other_values():
    assert {one.column: len(one.rises) >= 9 for one in bins_for(columns(2000))} == {0: True, 1: True, 2: True}


def test_predictions_have_gradients_through_warps():
    X, Z = columns(60), columns(5, 3) + 0.01
    model = KernelRidge(0.1, kernel=piecewise(Matern() + Laplacian(), bins_for(X))).fit(X, X[:, 0] * X[:, 1])
    steps = [(model.predict(Z + step) - model.predict(Z - step)) / 2e-7 for step in 1e-7 * np.eye(4)]
    assert_allclose(model.predict_gradient(Z), np.transpose(steps), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_warps_find_thresholds(tmp_path):
    X = columns(3200)
    clean = 2.0 * (X[:, 0] > 0.4) * (X[:, 1] < 1.5) + (X[:, 2] > 0.3)
    y = clean + np.random.default_rng(0).normal(0, 0.1, len(X))
    model = AutoKernelRidge().fit(X[:2200], y[:2200])
    assert "warped" in model.notes_[0]
    scores = {trial["kernel"]: trial["score"] for trial in model.trials_ if "warped" not in trial["kernel"]}
    assert model.best_score_ > max(scores.values())
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").kernel_ == model.kernel_
    assert_allclose(Predictor(tmp_path / "model").predict(X[2200:]), model.predict(X[2200:]), atol=1e-9)
    assert np.mean(np.abs(model.predict(X[2200:]) - clean[2200:])) < 0.08
