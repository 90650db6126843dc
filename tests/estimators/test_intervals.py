"""Intervals cover new observations as often as they say."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bigkrr import (
    AutoKernelRidge,
    InputError,
    Job,
    KernelHuberRegressor,
    KernelRidge,
    KernelRidgeCV,
    Predictor,
    load,
)
from bigkrr.estimators.inputs import Encoded
from tests.cli.running import bigkrr

pytestmark = pytest.mark.filterwarnings("ignore:The best alpha")
ROUTES = {
    "direct": {"kernel": "rbf", "gamma": 0.3},
    "cg": {"kernel": "rbf", "gamma": 0.3, "solver": "cg"},
    "primal": {"kernel": "poly", "degree": 2},
    "centres": {"kernel": "rbf", "gamma": 0.3, "route": "centres", "n_centres": 40},
}


def draw(n, seed, noise="standard_normal"):
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (n, 2))
    return X, 100 * (X[:, 0] * X[:, 1] + 0.1 * getattr(random, noise)(size=n))


def coverage(bounds, y):
    return np.mean((bounds[..., 0] <= y) & (y <= bounds[..., 1]))


@pytest.mark.parametrize("route", ROUTES)
def test_from_the_process_if_the_noise_is_normal(route):
    model, (Z, y) = KernelRidge(0.01, fit_intercept=True, **ROUTES[route]).fit(*draw(600, 0)), draw(3000, 1)
    assert coverage(model.predict_interval(Z), y) == pytest.approx(0.95, abs=0.025)
    near, far = np.diff(model.predict_interval([[0, 0], [4, 4]]))
    assert far > 1.3 * near


@pytest.mark.parametrize("route", ROUTES)
def test_from_a_searchs_errors_whatever_the_noise(route, tmp_path):
    KernelRidgeCV([1e-2, 10], cv=3, **{"gamma": 1} | ROUTES[route]).fit(*draw(900, 0, "laplace")).save(
        tmp_path / "model"
    )
    model, (Z, y) = load(tmp_path / "model"), draw(3000, 1, "laplace")
    assert model.n_calibration_ == 900
    # Normal errors of this variance would put 61% into the half.
    assert coverage(model.predict_interval(Z, level=0.5), y) == pytest.approx(0.5, abs=0.04)


def test_through_a_logarithm_for_each_target_and_lazily():
    (X, y), (Z, y_new) = draw(500, 0, "laplace"), draw(2000, 1, "laplace")
    model = AutoKernelRidge(kernel="rbf").fit(X, np.column_stack([np.exp(y / 25), y]))
    bounds = model.predict_interval(Z, 0.9)
    assert coverage(bounds[:, 0], np.exp(y_new / 25)) == pytest.approx(0.9, abs=0.035)
    assert coverage(bounds[:, 1], y_new) == pytest.approx(0.9, abs=0.035)
    assert bounds[:, 0].min() > 0
    lazy = model.predict_interval(da.from_array(Z, 700), 0.9)
    assert (lazy.shape, lazy.npartitions) == ((2000, 2, 2), 3)
    assert_allclose(lazy.compute(), bounds)
    assert_allclose(model.std_scale_, 1)  # A learnt model's deviations are in the target's units already.


def test_with_many_rows_and_weights():
    (X, y), (Z, y_new) = draw(4500, 0, "laplace"), draw(1500, 1, "laplace")
    model = (
        KernelRidge(50, kernel="abel").fit(X, y, np.full(len(y), 100)).calibrate(*draw(3000, 3, "laplace"))
    )
    assert coverage(model.predict_interval(Z), y_new) == pytest.approx(0.95, abs=0.02)
    assert model.fit(X[:50], y[:50]).n_calibration_ == 0


@pytest.mark.parametrize("model", [KernelHuberRegressor(), KernelRidge(0, kernel="poly")], ids=repr)
def test_a_model_without_a_process_needs_held_out_rows(model):
    Z, y = draw(2000, 1)
    with pytest.raises(InputError, match="--holdout"):
        model.fit(*draw(200, 0)).predict_interval(Z)
    assert coverage(model.calibrate(*draw(800, 2)).predict_interval(Z), y) == pytest.approx(0.95, abs=0.025)
    with pytest.warns(UserWarning, match="cannot vouch for a level of 0.9999"):
        assert coverage(model.predict_interval(Z, 0.9999), y) > 0.995
    with pytest.raises(InputError, match="between 0 and 1"):
        model.predict_interval(Z, 95)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (X, y) in {"train": draw(1500, 0, "laplace"), "new": draw(2000, 1, "laplace")}.items():
        pd.DataFrame(X, columns=["u", "v"]).assign(price=y).to_csv(f"{name}.csv", index=False)
    bigkrr("fit train.csv --target price --holdout 0.5 --out model")
    bigkrr("predict model new.csv --interval 0.5 --keep price --out out.csv")
    out = pd.read_csv("out.csv")
    assert list(out) == ["price", "price_pred", "price_low", "price_high"]
    scores = bigkrr("score model new.csv --interval 0.5 --json")
    assert (
        scores["coverage"]
        == out.price.between(out.price_low, out.price_high).mean()
        == pytest.approx(0.5, abs=0.04)
    )
    assert scores["width"] == pytest.approx((out.price_high - out.price_low).mean())
    assert "95% intervals cover 9" in bigkrr("score model new.csv")
    assert "coverage" not in bigkrr("score model new.csv --no-interval --json")
    assert "leave out the noise" in bigkrr("predict model new.csv --std --std-method nearest --out std.csv")


def test_a_jobs_link_serves_lazy_rows_encoded_rows_and_the_predictor(tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    model = Job(rows, y=np.exp(1.5 * rows[:, 0]), encode="rich", out=tmp_path / "model").run()
    assert any("logarithm" in note for note in model.encoding_.notes)
    right, features = model.predict(rows), model.encoding_.apply(rows)
    assert_allclose(right.mean(), np.exp(1.5 * rows[:, 0]).mean())
    assert_allclose(model.predict(da.from_array(rows, chunks=(70, 2))).compute(), right)
    assert_allclose(model.predict_encoded(features), right)
    assert_allclose(Predictor(tmp_path / "model").predict(rows), right)
    assert_allclose(model.predict_interval(Encoded(features)), model.predict_interval(rows))
