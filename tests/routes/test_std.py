"""Standard deviations against GaussianProcessRegressor."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct

from bigkrr import ConvergenceError, InputError, KernelRidge, KernelRidgeCV, load
from tests import oracle

X, y, NEW = oracle.sample(120)
Z = np.vstack([NEW, X[:3], NEW[:2] + 30])
WEIGHTS = np.random.default_rng(1).integers(0, 4, len(X)).astype(float)
GAUSSIAN, CG = {"kernel": "rbf", "gamma": 0.5}, {"solver": "cg", "tile_size": 64, "rank": 20}
CASES = {
    "direct": (GAUSSIAN, RBF(1)),
    "cg": (GAUSSIAN | CG, RBF(1)),
    "mixed": (GAUSSIAN | CG | {"precision": "mixed"}, RBF(1)),
    "linear": ({"kernel": "linear"}, DotProduct(0, "fixed")),
    "poly": ({"kernel": "poly", "gamma": 1, "degree": 2}, DotProduct(1) ** 2),
    "poly by QR": ({"kernel": "poly", "gamma": 1, "degree": 5, "route": "primal"}, DotProduct(1) ** 5),
}


def process(kernel, alpha, weights):
    used = weights > 0
    return GaussianProcessRegressor(kernel, alpha=alpha / weights[used], optimizer=None).fit(X[used], y[used])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_agreement_after_saving(case, fit_intercept, tmp_path):
    parameters, kernel = CASES[case]
    KernelRidge(0.01, fit_intercept=fit_intercept, **parameters).fit(X, y, WEIGHTS).save(tmp_path / "model")
    mean, std = load(tmp_path / "model").predict(Z, return_std=True)
    # A constant with a wide prior is an intercept.
    theirs = process(kernel + ConstantKernel(1e7) if fit_intercept else kernel, 0.01, WEIGHTS)
    assert_allclose(std, theirs.predict(Z, return_std=True)[1], rtol=1e-3)
    assert_allclose(mean, theirs.predict(Z), rtol=1e-2, atol=1e-3)


def test_each_target_has_its_alpha_in_batches_of_lazy_rows(where):
    many = np.tile(Z, (175, 1))  # More than are solved at once.
    model = KernelRidge([1, 0.1, 1], **GAUSSIAN, **CG | {"rank": 60}, client=where).fit(
        X, np.column_stack([y] * 3)
    )
    theirs = [
        process(RBF(1), alpha, np.ones(len(X))).predict(many, return_std=True)[1] for alpha in (1, 0.1, 1)
    ]
    assert_allclose(model.predict(da.from_array(many, chunks=500), return_std=True)[1].T, theirs, rtol=1e-3)


def test_the_factor_is_kept_between_calls(where):
    phases = []
    model = KernelRidge(0.01, **GAUSSIAN, **CG, client=where).fit(X, y)
    theirs = process(RBF(1), 0.01, np.ones(len(X))).predict(Z, return_std=True)[1]
    for rows in (slice(6), slice(6, 12)):
        phases.append([])
        model.set_params(progress=lambda update, seen=phases[-1]: seen.append(update.phase))
        assert_allclose(model.predict(Z[rows], return_std=True)[1], theirs[rows], rtol=1e-3)
    assert "planning" in phases[0]
    assert "preconditioning" in phases[0]
    assert set(phases[1]) == {"standard deviations", "solving", "predicting"}
    model.set_params(client=None, progress=False)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(Z, return_std=True)[1], theirs, rtol=1e-3)
    refitted = model.set_params(alpha=1).fit(X, y).predict(Z, return_std=True)[1]
    assert_allclose(refitted, process(RBF(1), 1, np.ones(len(X))).predict(Z, return_std=True)[1], rtol=1e-3)


@given(st.integers(-10, 3), st.integers(0, 99))
def test_duplicates_and_tiny_alphas(log_alpha, seed):
    rows, target, new = oracle.sample(20, seed=seed)
    rows[:4], target[:4], new[0] = rows[4], target[4], rows[4]
    model = KernelRidgeCV([10.0**log_alpha], cv=2, **GAUSSIAN).fit(rows, target)
    theirs = GaussianProcessRegressor(RBF(1), alpha=10.0**log_alpha, optimizer=None).fit(rows, target)
    assert_allclose(
        model.predict(new, return_std=True)[1], theirs.predict(new, return_std=True)[1], rtol=1e-3
    )


@pytest.mark.parametrize("case", ["direct", "linear", "poly by QR"])
def test_the_scale_is_the_likeliest_amplitude(case):
    parameters, kernel = CASES[case]
    theirs = process(kernel, 0.01, WEIGHTS)
    scale = np.sqrt(theirs.y_train_ @ theirs.alpha_ / len(theirs.y_train_))
    assert KernelRidge(0.01, **parameters).fit(X, y, WEIGHTS).std_scale_ == pytest.approx(scale, rel=1e-5)


def test_a_solve_that_is_cut_short_raises():
    model = KernelRidge(1e-3, **GAUSSIAN, **CG).fit(X, y).set_params(max_iter=2)
    with pytest.raises(ConvergenceError, match="standard deviations"):
        model.predict(Z, return_std=True)


@pytest.mark.parametrize(
    ("parameters", "rows", "message"),
    [
        ({"kernel": "sigmoid"}, X, "positive definite"),
        ({"kernel": "precomputed"}, X @ X.T, r"k\(z, z\)"),
        ({"alpha": 0}, X, "positive alpha"),
        ({"route": "dual"}, X, "before saving"),
        ({"route": "primal"}, np.tile(X, 350), 'route="dual"'),
    ],
)
def test_refusals(parameters, rows, message, tmp_path):
    KernelRidge(**parameters).fit(rows, y).save(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "model").predict(rows, return_std=True)
