"""Standard deviations against GaussianProcessRegressor."""

import pickle
import re

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern

from bigkrr import AutoKernelRidge, ConvergenceError, InputError, KernelRidge, KernelRidgeCV, load
from bigkrr.kernels import Clipped, Gaussian, Warped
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


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize(
    ("kernel", "mapped"),
    [
        (Warped(Gaussian(0.5), [(2, 0, 1)]), lambda A: np.column_stack([A[:, :2], np.arcsinh(A[:, 2])])),
        (Warped(Gaussian(0.5), [(2, 0, 1)], False), lambda A: np.column_stack([A, np.arcsinh(A[:, 2])])),
        (Clipped(Gaussian(0.5), [(2, 0.5, 1)]), lambda A: np.column_stack([A[:, :2], A[:, 2].clip(0.5, 1)])),
    ],
)
def test_iterative_solves_map_the_new_rows_too(kernel, mapped, fit_intercept):
    model = KernelRidge(0.01, kernel=kernel, fit_intercept=fit_intercept, **CG).fit(X, y)
    prior = RBF(1) + ConstantKernel(1e5) if fit_intercept else RBF(1)
    theirs = GaussianProcessRegressor(prior, alpha=0.01, optimizer=None).fit(mapped(X), y)
    covariance = theirs.predict(mapped(Z), return_cov=True)[1]
    assert_allclose(model.predict(Z, return_std=True)[1], np.sqrt(covariance.diagonal()), rtol=1e-3)
    assert_allclose(model.predict(Z, return_cov=True)[1], covariance, atol=1e-4)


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


@pytest.mark.parametrize("case", [*CASES, "centres"])
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.filterwarnings("ignore:.*approximation on")
def test_the_covariance_and_the_likelihood(case, fit_intercept):
    parameters, kernel = CASES.get(case, (GAUSSIAN | {"route": "centres", "n_centres": 120}, RBF(1)))
    model = KernelRidge(0.05, fit_intercept=fit_intercept, **parameters).fit(X, y, WEIGHTS)
    theirs = process(kernel + ConstantKernel(1e6) if fit_intercept else kernel, 0.05, WEIGHTS)
    ours, wanted = (one.predict(NEW, return_cov=True)[1] for one in (model, theirs))
    assert_allclose(ours, wanted, atol=1e-4 * wanted.max())
    found, error = model.log_marginal_likelihood(return_std=True)
    # A flat prior is a wide one without its normalising constant.
    wanted = theirs.log_marginal_likelihood() + fit_intercept * np.log(2 * np.pi * 1e6) / 2
    assert found == pytest.approx(wanted, abs=0.01 + 4 * error)
    assert (0 < error < 1) if "solver" in parameters else error == 0


def test_a_likelihood_by_quadrature_with_no_factor_and_on_workers(where):
    Y = np.column_stack([y, 2 * y])
    model = KernelRidge(0.05, **GAUSSIAN, **CG | {"rank": 0}, client=where).fit(X, Y)
    found, error = model.log_marginal_likelihood(return_std=True)
    wanted = GaussianProcessRegressor(RBF(1), alpha=0.05, optimizer=None).fit(X, Y).log_marginal_likelihood()
    assert abs(found - wanted) < 3 * error < 20


def test_samples_are_scikit_learns():
    Y = np.column_stack([y, y**2])
    theirs = GaussianProcessRegressor(RBF(1), alpha=0.05, optimizer=None).fit(X, Y)
    model = KernelRidge(0.05, **GAUSSIAN).fit(X, Y)
    assert_allclose(
        model.sample_y(NEW, 4, random_state=3), theirs.sample_y(NEW, 4, random_state=3), atol=1e-6
    )
    assert model.fit(X, y).sample_y(NEW).shape == (len(NEW), 1)
    with pytest.raises(InputError, match="at most 5,000 rows"):
        model.sample_y(np.zeros((5001, 3)))


def test_lazy_rows_give_lazy_deviations(client):
    model = KernelRidge(0.01, **GAUSSIAN).fit(X, y)
    mean, std = model.predict(da.from_array(Z, 5), return_std=True)
    assert mean.chunks == std.chunks == ((5, 5, 2),)
    wanted = process(RBF(1), 0.01, np.ones(len(X))).predict(Z, return_std=True)
    assert_allclose(client.gather(client.compute([mean, std])), wanted, atol=1e-7)
    model.predict(Z, return_std=True)
    assert_allclose(model.predict(Z[:1], return_std=True), np.array(wanted)[:, :1], atol=1e-7)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.slow
def test_the_nearest_rows_give_a_close_upper_bound_on_a_map(fit_intercept, recwarn):
    rows, target, _ = oracle.sample(3000, 2)
    is_gap = np.hypot(*(rows - 1).T) < 0.4
    model = KernelRidge(1e-3, kernel="abel", gamma=3, fit_intercept=fit_intercept)
    model.fit(rows[~is_gap], target[~is_gap], 1 + rows[~is_gap, 0])
    exact, near = (
        model.predict(rows[is_gap], return_std=True, std_method=way)[1] for way in ("exact", "nearest")
    )
    assert (near >= exact * (1 - 1e-9)).all()
    assert (near <= exact * 1.05).all()
    assert not recwarn


@pytest.mark.slow
def test_they_warn_where_far_rows_matter():
    rows, target, new = oracle.sample(2500, 4)
    model = KernelRidge(3, kernel="rbf", gamma=0.02, std_method="nearest").fit(rows, target)
    with pytest.warns(UserWarning, match="too high") as caught:
        near = model.predict(new[:1], return_std=True)[1]
    excess = near / model.predict(new[:1], return_std=True, std_method="exact")[1] - 1
    assert 0.1 < float(re.search(r"(\d+)% too high", str(caught[0].message))[1]) / 100 < 2 * excess[0]


def plane_among_zeros(n):
    random = np.random.default_rng(0)
    rows = np.pad(random.random((n + 40, 2)), [(0, 0), (3, 0)])
    return rows[:n], np.sin(6 * rows[:n, 3]) + rows[:n, 4] + 0.02 * random.normal(size=n), rows[n:]


@pytest.mark.parametrize(("at_fit", "at_predict"), [(np.array, csr_array), (csr_array, np.array)])
def test_the_nearest_rows_are_found_whichever_rows_are_sparse(at_fit, at_predict):
    rows, targets, new = plane_among_zeros(1200)
    model = KernelRidge(1e-3, kernel="abel", gamma=3).fit(at_fit(rows), targets)
    theirs = GaussianProcessRegressor(Matern(1 / 3, nu=0.5), alpha=1e-3, optimizer=None).fit(rows, targets)
    std = model.predict(at_predict(new), return_std=True, std_method="nearest")[1]
    assert_allclose(std, theirs.predict(new, return_std=True)[1], rtol=0.01)


def test_the_neighbours_of_a_learnt_model_are_found_among_sparse_rows():
    rows, targets, new = plane_among_zeros(400)
    model = AutoKernelRidge(kernel="abel").fit(csr_array(rows), targets)
    cross, noise = model.kernel_(rows, new), model.alpha_
    explained = cross * np.linalg.solve(model.kernel_(rows, rows) + noise * np.eye(len(rows)), cross)
    exact = np.sqrt(1 - explained.sum(axis=0) + noise)
    assert_allclose(model.model_.neighbour_deviations(new)[:, 0], exact, rtol=0.05)
