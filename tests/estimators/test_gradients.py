"""Gradients against central differences of the predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bigkrr import InputError, Job, KernelHuberRegressor, KernelRidge
from bigkrr import kernels as k
from tests import oracle

X, Y, Z = oracle.sample(50, targets=2)
GAMMAS = [0.3, 1, 0.6]
WARPS = [(1, 0.2, 0.3, 0.1, 2)]


def differences(predict, rows, step=1e-6):
    steps = step * np.eye(rows.shape[1])
    return np.stack([(predict(rows + one) - predict(rows - one)) / (2 * step) for one in steps], axis=-1)


@pytest.mark.parametrize(
    "kernel",
    [
        *(kind(GAMMAS) for kind in (k.Gaussian, k.Abel, k.Laplacian, k.Matern, k.Chi2, k.Polynomial)),
        *(kind() for kind in (k.Linear, k.Cosine, k.Tanimoto, k.AdditiveChi2, k.Periodic)),
        k.Matern(0.5, 2.5),
        k.Sigmoid(0.1),
        k.RationalQuadratic(GAMMAS, 0.7),
        k.Periodic(GAMMAS, 1.7),
        k.Gaussian().on([2, 0]) * k.Linear().on(1) + 3 * k.Sphere(k.Gaussian(1e-4)).on([0, 1]),
        k.Warped(k.Gaussian(), WARPS) + k.Warped(k.Matern(), WARPS, in_place=False),
    ],
    ids=repr,
)
def test_every_kernel(kernel):
    model = KernelRidge(0.3, kernel=kernel, route="dual", fit_intercept=True).fit(X, Y)
    assert_allclose(model.predict_gradient(Z), differences(model.predict, Z), atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        KernelRidge(kernel="poly", gamma=GAMMAS, route="primal"),
        KernelRidge(kernel="rbf", route="centres", n_centres=9),
        KernelHuberRegressor(),
    ],
    ids=repr,
)
def test_every_route(model):
    assert_allclose(model.fit(X, Y[:, 0]).predict_gradient(Z), differences(model.predict, Z), atol=1e-6)


def test_at_the_training_rows_of_a_kernel_with_a_kink():
    model = KernelRidge(kernel="abel").fit(X, Y[:, 0])
    assert_allclose(model.predict_gradient(X), differences(model.predict, X), atol=1e-6)


def test_in_the_units_of_a_standardised_array():
    model = Job(X * [1, 1e3, 1e-2], y=Y).run()
    rows = Z * [1, 1e3, 1e-2]
    assert_allclose(model.predict_gradient(rows), differences(model.predict, rows), rtol=1e-4, atol=1e-7)


def test_in_the_units_of_a_rich_table_and_its_skewed_target():
    random = np.random.default_rng(0)
    logs, seconds = random.normal(size=200), random.integers(10**6, size=200) * 60 + 1800
    frame = pd.DataFrame({"town": random.choice(["a", "b"], 200), "mass": np.exp(2 * logs)})
    frame = frame.assign(time=pd.to_datetime(seconds, unit="s"), y=np.exp(logs + np.sin(seconds / 13751)))
    model, rows = Job(frame, target="y", encode="rich").run(), frame[:9]
    found = model.predict_gradient(rows)
    assert np.isnan(found[:, 0]).all()
    for place, name, step, size in ((1, "mass", 1e-6, 1e-6), (2, "time", pd.Timedelta("1s"), 1)):
        above, below = (model.predict(rows.assign(**{name: rows[name] + one})) for one in (step, -step))
        assert_allclose(found[:, place], (above - below) / (2 * size), rtol=1e-4)


def test_a_kernel_of_code_is_refused():
    with pytest.raises(InputError, match=r"bigkrr\.kernels"):
        KernelRidge(kernel=np.dot).fit(X[:5], Y[:5]).predict_gradient(Z)
