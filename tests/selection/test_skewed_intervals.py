"""The intervals of a learnt model follow its noise, and `Predictor` serves them."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared

from bigkrr import AutoKernelRidge, InputError, KernelRidge, KernelRidgeClassifier, Predictor
from bigkrr.kernels import Gaussian, Periodic
from bigkrr.model.neighbours import NEIGHBOURS, LocalProcess, NearestSearch, RowVariances
from bigkrr.rows.sources import MemoryRows


def problem(n, seed):
    """The noise grows with the mean, and has a long upper tail."""
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (n, 4))
    mean = 10 * X[:, 0] + np.sin(3 * X[:, 1])
    return X, mean + (1.2 + mean / 10) * (random.exponential(size=n) - 1)


@pytest.mark.parametrize(
    "route", [{}, {"route": "centres", "n_centres": 60}, {"route": "regions", "region_size": 300}], ids=str
)
def test_each_tail_holds_in_each_fifth(route, tmp_path):
    (X, y), (Z, wanted) = problem(12_000 if "region_size" in route else 2200, 0), problem(4000, 1)
    model = AutoKernelRidge(kernel="rbf", **route).fit(X, y)
    ends = model.predict_interval(Z, 0.8)
    for fifth in np.array_split(np.argsort(model.predict(Z)), 5):
        below, above = np.mean(wanted[fifth] < ends[fifth, 0]), np.mean(wanted[fifth] > ends[fifth, 1])
        assert (below, above) == pytest.approx((0.1, 0.1), abs=0.07)
    model.save(tmp_path / "model")
    served = Predictor(tmp_path / "model")
    assert_allclose(served.predict_interval(Z[:40], 0.8), ends[:40], atol=1e-3)
    assert_allclose(served.predict_interval(Z[3], 0.8), ends[3:4], atol=1e-3)
    assert served.predict_interval(Z[:0]).shape == (0, 2)


def test_they_are_served_without_dask_or_scikit_learn(tmp_path):
    AutoKernelRidge(kernel="rbf").fit(*problem(100, 0)).save(tmp_path / "model")
    code = (
        "import sys, bigkrr; (low, high), = bigkrr.Predictor(sys.argv[1]).predict_interval([0, 0, 0, 0], 0.9);"
        "print(low < 0 < high, {'dask', 'sklearn'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], text=True) == "True set()\n"
    )


def test_other_models_are_served_as_they_are_loaded(tmp_path):
    (X, y), (Z, _) = problem(100, 0), problem(5, 1)
    (model := KernelRidge(0.1, kernel="rbf").fit(X, y)).save(tmp_path / "model")
    assert_allclose(Predictor(tmp_path / "model").predict_interval(Z), model.predict_interval(Z))
    with pytest.raises(InputError, match="level must lie"):
        Predictor(tmp_path / "model").predict_interval(Z, 95)
    KernelRidgeClassifier().fit(X, y > 0).save(tmp_path / "model")
    with pytest.raises(InputError, match="classes has no intervals"):
        Predictor(tmp_path / "model").predict_interval(Z)


@pytest.mark.parametrize("n", [9, 300, 6000])
def test_the_nearest_rows_are_found(n):
    (X, _), (Z, _) = problem(n, 0), problem(8, 1)
    expected = np.argsort(cdist(Z, X))[:, :NEIGHBOURS]
    assert_array_equal(np.sort(NearestSearch(X)(Z)), np.sort(expected))


def test_variances_are_those_given_the_landmarks_and_the_neighbours():
    (X, _), (Z, _) = problem(30, 0), problem(8, 1)
    process = LocalProcess(Gaussian(2.0), X[:20], 200)
    found = process.variances(Z, lambda block: np.tile(X[20:], (len(block), 1)), np.array([0.01, 0.5]))
    for noise, variances in zip([0.01, 0.5], found.T, strict=True):
        theirs = GaussianProcessRegressor(
            RBF(0.5), alpha=np.repeat([noise / 10, noise], [20, 10]), optimizer=None
        )
        assert_allclose(variances, theirs.fit(X, np.zeros(30)).predict(Z, return_std=True)[1] ** 2, 1e-5)


def test_a_smooth_forecast_has_about_the_exact_deviations():
    """The nearest rows alone would make the last ones several times too large."""
    X, Z = np.arange(500)[:, None] / 24, 21 + np.arange(5)[:, None]
    kernel = 100 * Gaussian(0.5 / 30**2) + Periodic(1.0, 1.0)
    theirs = GaussianProcessRegressor(100 * RBF(30) + ExpSineSquared(), alpha=0.01, optimizer=None)
    exact = theirs.fit(X, np.zeros(500)).predict(Z, return_std=True)[1] ** 2
    found = RowVariances(kernel, MemoryRows(X))(Z, np.array([0.01]))[:, 0]
    assert_allclose(np.sqrt(found + 0.01), np.sqrt(exact + 0.01), rtol=0.1)
