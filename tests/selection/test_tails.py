"""A target's bounds and its logarithm hold only as far as the data shows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import bigkrr
from bigkrr import AutoKernelRidge, Job
from bigkrr.data.training.tails import link_for

RANDOM = np.random.default_rng(0)
t, NOISE = RANDOM.uniform(0, 5, (300, 1)), RANDOM.normal(size=300)


def link_of(y):
    return link_for(y[:, None], y.min(keepdims=True), y.max(keepdims=True))


@pytest.mark.parametrize("sign", [-1, 1])
def test_decay_and_growth_go_on_past_the_sample(sign):
    model = AutoKernelRidge(kernel="matern").fit(t, 100 * np.exp(sign * t[:, 0]) * (1 + 0.02 * NOISE))
    truth, ((low, high),) = 100 * np.exp(sign * 6), model.predict_interval([[6]])
    assert model.predict([[6]]) == pytest.approx(truth, rel=0.15)
    assert low < truth < high


@pytest.mark.parametrize(
    ("y", "bounds"),
    [
        (np.round(t[:, 0]) + 1, (-np.inf, np.inf)),
        (np.round(t[:, 0] + 20, 1), (-np.inf, np.inf)),
        (np.clip(t[:, 0], 1, 4), (1, 4)),
        (np.floor(t[:, 0]), (-np.inf, np.inf)),
        (RANDOM.poisson(0.4, 300) * 1.0, (0, np.inf)),
        (1.0 * (NOISE > 0), (0, 1)),
    ],
)
def test_a_bound_is_where_values_pile_up(y, bounds):
    link = link_of(y)
    assert (link.low[0], link.high[0]) == bounds


def test_an_interval_does_not_close_at_a_bound():
    y = np.clip(t[:, 0] + 0.1 * NOISE, 1, None)
    model = Job({"t": t[:, 0], "y": y}, target="y", encode="rich", kernel="linear").run()
    ((low, high),) = model.predict_interval({"t": -3})
    assert low == 1 < high - 0.1


@given(st.floats(-30, 1e4))
def test_the_link_is_invertible_and_grows_only_linearly_far_out(f):
    y = np.exp(NOISE)
    link, F = link_of(y + 1), np.array([[f]])
    assert_allclose(link.to_function(link.to_value(F)), F, atol=1e-9)
    assert link.to_target(F) < 10 * y.max() * max(f, 1)


def sizes(seed):
    return np.exp(0.6 * np.random.default_rng(seed).normal(size=(500, 3)))


def test_a_row_that_is_extreme_in_every_column_is_not_multiplied_out(tmp_path):
    X = sizes(0)
    y = np.exp(np.minimum(X, 3.5).sum(axis=1) / 3 + 0.2 * np.random.default_rng(1).normal(size=500))
    model = AutoKernelRidge(kernel="matern").fit(X, y)
    model.save(tmp_path / "model")
    assert "winsorised" in " ".join(model.notes_)
    assert bigkrr.Predictor(tmp_path / "model").predict([9.0, 9, 9]) == pytest.approx(np.exp(3.5), rel=0.6)
    step = np.array([1e-5, 0, 0])
    for row in np.array([[1.0, 1, 1], [9, 1, 1]]):
        slope = np.diff(model.predict([row - step, row + step])) / 2e-5
        assert model.predict_gradient([row])[0, 0] == pytest.approx(slope[0], rel=1e-3)


@pytest.mark.slow
def test_a_target_that_follows_a_tail_is_followed():
    X = sizes(0)
    y = X[:, 0] ** 2 * X[:, 1] * np.exp(0.1 * np.random.default_rng(1).normal(size=500))
    model, largest = AutoKernelRidge(kernel="matern").fit(X, y), X[:, 0].max()
    assert model.predict([[largest, 1, 1]]) == pytest.approx(largest**2, rel=0.25)
