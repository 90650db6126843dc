"""Every way through gives the dense answer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.gaussian_process.kernels import RBF, WhiteKernel

from bigkrr import KernelRidge
from bigkrr.kernels import Gaussian, Kernel, Laplacian, Linear
from tests import oracle

DUAL_WAYS = [(solver, gram) for solver in ("direct", "cg", "minres") for gram in ("zarr", "recompute")]


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize(("solver", "gram"), DUAL_WAYS)
def test_dual_route(kernel, solver, gram, where):
    X, Y, Z = oracle.sample(41, targets=2)
    parameters = oracle.KERNELS[kernel]
    # Rounds are slow on a cluster, so there the preconditioner is left to do most of the work.
    rank = None if solver == "direct" or where else 6
    model = KernelRidge(
        0.5,
        kernel=kernel,
        route="dual",
        solver=solver,
        gram=gram,
        tile_size=16,
        rank=rank,
        tol=1e-10,
        client=where,
        **parameters,
    ).fit(X, Y)
    c, _ = oracle.solve(oracle.gram(X, X, kernel, **parameters), Y, 0.5)
    assert_allclose(model.dual_coef_, c, atol=1e-7)
    assert_allclose(model.predict(Z), oracle.gram(Z, X, kernel, **parameters) @ c, atol=1e-7)
    report = model.report_
    expected_solver = "minres" if solver == "cg" and kernel in ("sigmoid", "additive_chi2") else solver
    assert (report.route, report.solver, report.gram, report.converged) == (
        "dual",
        expected_solver,
        gram,
        True,
    )
    assert report.tiles_computed == (6 if gram == "zarr" else 0)


@pytest.mark.parametrize(("solver", "gram"), DUAL_WAYS)
def test_precomputed_and_callable_kernels(solver, gram, where):
    X, y, Z = oracle.sample(23)
    K, K_new = (oracle.gram(rows, X, "rbf", gamma=0.4) for rows in (X, Z))
    expected = K_new @ oracle.solve(K, y, 0.2)[0]
    options = {"solver": solver, "gram": gram, "tile_size": 9, "tol": 1e-10, "client": where}
    assert_allclose(
        KernelRidge(0.2, kernel="precomputed", **options).fit(K, y).predict(K_new), expected, atol=1e-7
    )

    def by_rows(x, z, width):
        return np.exp(-width * np.sum((x - z) ** 2))

    model = KernelRidge(0.2, kernel=by_rows, kernel_params={"width": 0.4}, **options)
    assert_allclose(model.fit(X, y).predict(Z), expected, atol=1e-7)


@pytest.mark.parametrize("kernel", ["linear", "poly"])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_primal_and_dual_are_one_model(kernel, fit_intercept, where):
    X, Y, Z = oracle.sample(90, targets=2)
    weights = np.random.default_rng(1).integers(0, 4, 90)
    parameters = oracle.KERNELS[kernel]
    c, b = oracle.solve(oracle.gram(X, X, kernel, **parameters), Y, 0.3, weights, fit_intercept)
    for route in ("auto", "dual"):
        model = KernelRidge(
            0.3, kernel=kernel, route=route, fit_intercept=fit_intercept, client=where, **parameters
        )
        model.fit(X, Y, weights)
        assert model.report_.route == {"auto": "primal", "dual": "dual"}[route]
        assert_allclose(model.dual_coef_, c, atol=1e-8)
        assert_allclose(model.intercept_, b, atol=1e-8)
        assert_allclose(model.predict(Z), oracle.gram(Z, X, kernel, **parameters) @ c + b, atol=1e-8)
        squares = np.diag(c.T @ oracle.gram(X, X, kernel, **parameters) @ c)
        assert_allclose(model.rkhs_norm_, np.sqrt(squares), rtol=1e-7)
        if kernel == "linear":
            assert_allclose(model.coef_.T, X.T @ c, atol=1e-8)


@given(
    n=st.integers(1, 40),
    tile_size=st.integers(2, 50),
    rank=st.integers(0, 45),
    kernel=st.sampled_from(list(oracle.KERNELS)),
    solver=st.sampled_from(["direct", "cg", "minres"]),
    precision=st.sampled_from(["mixed", "float64"]),
    fit_intercept=st.booleans(),
    seed=st.integers(0, 99),
)
def test_weights_intercept_and_penalties(n, tile_size, rank, kernel, solver, precision, fit_intercept, seed):
    X, Y, Z = oracle.sample(n, targets=3, seed=seed)
    X[n // 2 :: 3] = X[0]  # Duplicate rows make a block of pivots singular.
    weights = np.random.default_rng(seed).choice([0, 0.1, 1, 30], n)
    weights[0] = 1
    alphas, parameters = [0.05, 1, 20], oracle.KERNELS[kernel]
    model = KernelRidge(
        alphas,
        kernel=kernel,
        fit_intercept=fit_intercept,
        route="dual",
        solver=solver,
        precision=precision,
        tile_size=tile_size,
        rank=rank,
        tol=1e-10,
        **parameters,
    ).fit(X, Y, weights)
    for target, alpha in enumerate(alphas):
        c, b = oracle.solve(
            oracle.gram(X, X, kernel, **parameters), Y[:, target], alpha, weights, fit_intercept
        )
        expected = oracle.gram(Z, X, kernel, **parameters) @ c + b
        assert_allclose(model.predict(Z)[:, target], expected, atol=1e-5 * (1 + np.abs(expected).max()))


@pytest.mark.parametrize(
    "kernel", ["linear", "poly", "rbf", "laplacian", "sigmoid", "cosine", RBF(2) + WhiteKernel(0.5)]
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_defaults_are_scikit_learns(kernel, form):
    X, y, Z = oracle.sample(30, p=5)
    X[X < 1] = 0
    if not isinstance(kernel, str):
        form = np.asarray
    ours = KernelRidge(kernel=kernel).fit(form(X), y, sample_weight=2.0)
    theirs = kernel_ridge.KernelRidge(kernel=kernel).fit(X, y, sample_weight=2.0)
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=1e-9)
    assert_allclose(ours.predict(form(Z)), theirs.predict(Z), atol=1e-9)
    assert ours.score(form(X), y) == pytest.approx(theirs.score(X, y))
    assert ours.X_fit_.shape == X.shape


@pytest.mark.parametrize("kernel", ["rbf", "abel", "poly", "sigmoid"])
@pytest.mark.parametrize(
    ("gram", "precision"), [("recompute", "mixed"), ("zarr", "mixed"), ("zarr", "float64")]
)
def test_compiled_path_reports_the_true_residual(kernel, gram, precision):
    X, y, _ = oracle.sample(1500, p=4)
    parameters = oracle.KERNELS[kernel]
    model = KernelRidge(0.1, kernel=kernel, solver="cg", gram=gram, precision=precision, **parameters).fit(
        X, y
    )
    true = oracle.residual(oracle.gram(X, X, kernel, **parameters), y, 0.1, model.dual_coef_)
    assert true <= 1e-6
    assert model.report_.residual == pytest.approx(true, rel=1e-2, abs=1e-11)


class Cubic(Kernel):
    def __call__(self, X, Z):
        return (X @ Z.T) ** 3


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_own_and_combined_kernels(solver):
    X, y, Z = oracle.sample(50)
    gamma = np.array([0.2, 1.0, 0.0])

    def dense(A):
        rbf = oracle.gram(A * np.sqrt(gamma), X * np.sqrt(gamma), "rbf", gamma=1)
        return (
            2 * rbf * oracle.gram(A * gamma, X * gamma, "laplacian", gamma=1) + A @ X.T + 0.1 * (A @ X.T) ** 3
        )

    kernel = 2 * Gaussian(gamma) * Laplacian(gamma) + Linear() + Cubic() * np.float64(0.1)
    model = KernelRidge(kernel=kernel, solver=solver, tile_size=17, tol=1e-10).fit(X, y)
    assert_allclose(model.predict(Z), dense(Z) @ oracle.solve(dense(X), y, 1)[0], atol=1e-7)


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_a_kernel_that_hides_being_indefinite(solver):
    X, y, _ = oracle.sample(60)
    K = oracle.gram(X, X, "sigmoid", gamma=2, coef0=-3)
    model = KernelRidge(0.1, kernel="precomputed", solver=solver, tile_size=25).fit(K, y)
    assert model.report_.solver == {"direct": "direct", "cg": "minres"}[solver]
    assert oracle.residual(K, y, 0.1, model.dual_coef_) <= 1e-6
