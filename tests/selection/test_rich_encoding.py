"""Ordinary signals in a raw table, and kernels on its columns by name."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel

from benchmarks.signals import SIGNALS
from bigkrr import AutoJob, InputError, Job, KernelRidge, Predictor, TuningJob, load
from bigkrr.kernels import Abel, Gaussian, Linear, Warped
from tests import oracle
from tests.tables import learn, make_sales, sales_features


@pytest.mark.parametrize("name", SIGNALS)
@pytest.mark.slow
def test_auto_keeps_the_signal(name, tmp_path):
    frame, truth = SIGNALS[name](2600)
    train, test = frame[:2100], frame[2100:]
    model = AutoJob(train, target="y", kernel="matern", out=tmp_path / "model").run()
    predicted = model.predict(test)
    assert r2_score(truth[2100:], predicted) > 0.9
    assert model.columns_[model.feature_importances_.argmax()] == "signal"
    assert_allclose(
        Predictor(tmp_path / "model").predict(test[:3].to_dict("records")), predicted[:3], rtol=1e-6
    )


@pytest.mark.parametrize("name", SIGNALS)
def test_fit_keeps_it_when_asked_and_many_levels_always(name):
    frame, truth = SIGNALS[name](2000)
    basic, rich = (Job(frame[:1600], target="y", **own).run() for own in ({}, {"encode": "rich"}))
    scores = [r2_score(truth[1600:], model.predict(frame[1600:])) for model in (basic, rich)]
    assert scores[1] > 0.75
    assert scores[0] == scores[1] if name == "120 levels" else scores[0] < scores[1]
    if name == "skewed target":
        assert basic.predict(frame).min() < 0 < rich.predict(frame).min()


def test_a_rows_own_target_is_not_in_its_features():
    frame = SIGNALS["120 levels"](1000)[0]
    before = learn(frame, target="y", encode="rich").train.X
    frame.loc[7, "y"] += 3
    change = np.abs(learn(frame, target="y", encode="rich").train.X.read() - before.read()).max(axis=1)
    assert change[7] < 0.05 * np.median(change[frame.signal == frame.signal[7]])


def test_kernels_on_a_tables_columns(tmp_path):
    frame = make_sales()
    X, kernel = sales_features(frame), Gaussian(0.3).on(["area", "sold"]) + 2 * Linear().on("town")
    K = rbf_kernel(X[:, [0, 5]], gamma=0.3) + 2 * linear_kernel(X[:, 2:5])
    c, b = oracle.solve(K, frame.price, 0.1, fit_intercept=True)
    Job(frame, target="price", kernel=kernel, out=tmp_path / "model").run()
    assert_allclose(load(tmp_path / "model").predict(frame), K @ c + b, rtol=1e-6)


@pytest.mark.parametrize("kind", [Job, TuningJob])
@pytest.mark.parametrize("gamma", [{"area": 0.5, "Town": 2, "*": 0}, "area=0.5, town=2,change=0,sold=0"])
def test_gamma_by_name(kind, gamma):
    frame = make_sales()
    K = rbf_kernel(sales_features(frame) * np.sqrt([0.5, 0, 2, 2, 2, 0]), gamma=1)
    c, b = oracle.solve(K, frame.price, 0.1, fit_intercept=True)
    model = kind(frame, target="price", gamma=gamma, kernel="rbf", alpha=0.1).run()
    assert_allclose(model.predict(frame), K @ c + b, rtol=1e-6)


def test_names_that_are_wrong_or_missing():
    frame = pd.DataFrame(oracle.sample(20)[0], columns=["width", "height", "depth"])
    with pytest.raises(InputError, match=r'"widht".*width'):
        KernelRidge(kernel=Abel().on("widht")).fit(frame, frame.depth)
    with pytest.warns(UserWarning, match="does not name height, depth"):
        KernelRidge(kernel="rbf", gamma={"width": 1}).fit(frame, frame.depth)
    with pytest.raises(InputError, match="name=number"):
        Job(frame, gamma="width=1,height")


def test_a_tree_serves_warped_columns():
    X, y, Z = oracle.sample(600, 2)

    def warped(rows):
        return np.column_stack([rows[:, 0], np.arcsinh(rows[:, 1] / 0.1)])

    c, _ = oracle.solve(oracle.gram(warped(X), warped(X), "abel", gamma=1), y, 0.1)
    model = KernelRidge(0.1, kernel=Warped(Abel(), [(1, 0, 0.1)]), gram="tree").fit(X, y)
    assert_allclose(model.predict(Z), oracle.gram(warped(Z), warped(X), "abel", gamma=1) @ c, atol=1e-5)
