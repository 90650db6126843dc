"""Faults that other solvers have shipped, each on every route that applies."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose

import bigkrr
from bigkrr.kernels import Abel, Laplacian
from tests import oracle

X = np.arange(4.0)[:, None]
y = np.array([1.0, 3, 2, 5])
COEFFICIENTS = [-1.4512069399, 5.1257877081, -4.3051838917, 6.3033159524]
AT_MIDDLE = 2.299429489

DUAL_WAYS = {
    "default": {},
    "direct in tiles": {"solver": "direct", "tile_size": 3, "gram": "zarr"},
    "cg": {"solver": "cg", "tile_size": 2},
    "cg on stored tiles": {"solver": "cg", "tile_size": 3, "gram": "zarr", "rank": 2},
    "cg in float32": {"solver": "cg", "tile_size": 3, "precision": "mixed", "rank": 1},
    "minres": {"solver": "minres", "tile_size": 3, "rank": 0},
}


@pytest.fixture(params=DUAL_WAYS)
def base(request):
    return partial(
        bigkrr.KernelRidge, alpha=0.1, kernel="rbf", gamma=0.5, tol=1e-11, **DUAL_WAYS[request.param]
    )


@pytest.fixture(params=["primal", *DUAL_WAYS])
def linear(request):
    way = {"route": "primal"} if request.param == "primal" else {"route": "dual", **DUAL_WAYS[request.param]}
    return partial(bigkrr.KernelRidge, alpha=1, tol=1e-10, **way)


@pytest.mark.parametrize(("offset", "dtype"), [(0, np.float64), (1.7e9, np.float64), (1e4, np.float32)])
@pytest.mark.parametrize("n_columns", [1, 40])
def test_distances_do_not_cancel(base, offset, dtype, n_columns):
    def far(rows):
        return (np.pad(rows, [(0, 0), (0, n_columns - 1)]) + offset).astype(dtype)

    model = base().fit(far(X), y)
    assert_allclose(model.dual_coef_, COEFFICIENTS, atol=1e-8)
    assert_allclose(model.predict(far([[1.5]])), AT_MIDDLE, atol=1e-8)


@pytest.mark.parametrize("n_columns", [1, 40])
def test_two_clusters_far_apart(base, n_columns):
    rows = np.pad(np.vstack([X, X + 1.7e9]), [(0, 0), (0, n_columns - 1)])
    assert_allclose(base(tile_size=8).fit(rows, np.tile(y, 2)).dual_coef_, COEFFICIENTS * 2, atol=1e-8)


BYTES = np.array([[0], [100], [200], [250]], np.uint8)


def test_integers_do_not_overflow_in_products(linear):
    assert_allclose(linear().fit(BYTES, y).coef_, 0.0173331793, atol=1e-8)


def test_integers_do_not_overflow_in_distances(base):
    assert_allclose(
        base(gamma=1e-4).fit(BYTES, y).predict(np.array([[150]], np.uint8)), 1.9120504735, atol=1e-8
    )


@pytest.mark.parametrize("tile_size", [None, 2])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_a_singular_system_warns(tile_size, fit_intercept):
    model = bigkrr.KernelRidge(0, kernel="rbf", tile_size=tile_size, fit_intercept=fit_intercept)
    with pytest.warns(bigkrr.PrecisionWarning, match="singular"):
        model.fit([[0], [0], [1]], [1, 3, 5])
    assert_allclose(model.predict([[0], [0], [1]]), [2, 2, 5])
    assert not model.report_.converged


def test_a_singular_primal_system_gets_the_least_coefficients():
    rows = np.array([[1.0, 2, 0], [2, 4, 0], [3, 6, 0], [5, 10, 0]])
    with pytest.warns(bigkrr.PrecisionWarning, match="singular"):
        model = bigkrr.KernelRidge(0).fit(rows, y)
    assert_allclose(model.coef_, np.linalg.pinv(rows) @ y, atol=1e-12)


def test_cg_refuses_no_penalty():
    with pytest.raises(bigkrr.InputError, match="positive alpha"):
        bigkrr.KernelRidge(0, kernel="rbf", solver="cg").fit([[0], [0], [1]], [1, 3, 5])


def test_zero_weight(base):
    assert_allclose(base().fit(X, y, [1, 1, 0, 1]).predict([[1.5]]), 3.4054410964, atol=1e-8)


def test_weights_twelve_orders_apart(base):
    weights = [1e6, 1, 1e-6, 1]
    c, _ = oracle.solve(oracle.gram(X, X, "rbf", gamma=0.5), y, 0.1, weights)
    assert_allclose(base().fit(X, y, weights).dual_coef_, c, atol=1e-6)


def test_a_column_of_targets_keeps_its_shape(base, linear):
    for make in (base, linear):
        model = make().fit(X, y[:, None])
        assert (model.dual_coef_.shape, model.predict(X[:3]).shape) == ((4, 1), (3, 1))


def test_a_penalty_for_each_target(base):
    model = base(alpha=[0.1, 1, 10]).fit(X, np.column_stack([y, y, y]))
    assert_allclose(model.predict([[1.5]]), [[AT_MIDDLE, 1.8796955088, 0.5191533125]], atol=1e-8)


def test_a_penalty_for_each_linear_target(linear):
    model = linear(alpha=[0.1, 10]).fit(X, np.column_stack([y, y]))
    assert_allclose(model.coef_, [[22 / 14.1], [22 / 24]])


def test_columns_are_not_taken_by_position(linear):
    import dask.dataframe as dd

    model = linear().fit(pd.DataFrame({"a": [1, 2, 3, 4], "b": [10, 30, 20, 50]}), y)
    assert_allclose(model.predict(pd.DataFrame({"a": [2], "b": [40]})), 3.9951791206, atol=1e-7)
    swapped = pd.DataFrame({"b": [40], "a": [2]})
    for frame in (swapped, dd.from_pandas(swapped, 1)):
        with pytest.raises(bigkrr.InputError, match="same order"):
            model.predict(frame)


def test_the_intercept_is_exact_and_free(base):
    model = base(fit_intercept=True).fit(X, y + 1000)
    assert_allclose(model.predict([[1.5], [100]]), [1002.4433903314, 1002.8615934843], atol=1e-8, rtol=0)


def test_odd_chunks(base):
    rows, targets = da.from_array(X, chunks=((3, 1), 1)), da.from_array(y, chunks=2)
    assert_allclose(base().fit(rows, targets).dual_coef_, COEFFICIENTS, atol=1e-8)
    padded = da.from_array(np.vstack([X[:2], [[-1], [-1]], X[2:]]), chunks=2)
    unknown = padded[padded[:, 0] >= 0]
    model = base().fit(unknown, targets)
    assert_allclose(model.dual_coef_, COEFFICIENTS, atol=1e-8)
    assert_allclose(model.predict(unknown).compute(), model.predict(X))
    assert np.isnan(unknown.shape[0])


@pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")
def test_predictions_written_from_uneven_blocks(tmp_path):
    model = bigkrr.KernelRidge(0.1, kernel="rbf", gamma=0.5).fit(X, y)
    Z = np.linspace(0, 3, 101)[:, None]
    model.predict(da.from_array(Z, chunks=((7, 50, 1, 43), 1))).to_zarr(tmp_path / "out.zarr")
    assert_allclose(
        zarr.open_array(tmp_path / "out.zarr")[:],
        oracle.gram(Z, X, "rbf", gamma=0.5) @ COEFFICIENTS,
        atol=1e-8,
    )


@pytest.mark.parametrize("precision", ["mixed", "float64"])
@pytest.mark.parametrize("rank", [0, None])
def test_the_reported_residual_is_the_true_one(precision, rank):
    rows = np.linspace(0, 1, 200, dtype=np.float32)[:, None]
    targets = np.sin(6 * rows[:, 0])
    model = bigkrr.KernelRidge(
        1e-3, kernel="rbf", gamma=10, solver="cg", precision=precision, rank=rank, tile_size=77
    )
    model.fit(rows, targets)
    K = oracle.gram(rows.astype(float), rows.astype(float), "rbf", gamma=10)
    true = oracle.residual(K, targets.astype(float), 1e-3, model.dual_coef_)
    assert true <= 1e-6
    assert model.report_.residual == pytest.approx(true, rel=1e-3, abs=1e-13)


@pytest.mark.parametrize("tiny", [1e-12, 1e-100])
def test_each_target_has_its_own_norm(base, tiny):
    model = base().fit(X, np.column_stack([y, 0 * y, tiny * y]))
    assert_allclose(model.dual_coef_, np.outer(COEFFICIENTS, [1, 0, tiny]), rtol=1e-8)


def test_laplacian_and_abel_are_different_kernels():
    for name, kernel, exponent in (
        ("laplacian", Laplacian(1), -7),
        ("abel", Abel(1), -5),
        ("exponential", Abel(1), -5),
    ):
        assert kernel([[0, 0]], [[3, 4]]) == pytest.approx(np.exp(exponent))
        model = bigkrr.KernelRidge(1, kernel=name, gamma=1).fit([[0, 0]], [2])
        assert model.predict([[3, 4]]) == pytest.approx(np.exp(exponent))


def test_a_linear_model_with_an_intercept_ignores_an_offset(linear):
    model = linear(alpha=0.1, fit_intercept=True).fit(X + 1.7e9, y)
    assert_allclose(model.predict([[1.7e9 + 1.5], [1.7e9 + 2.5]]), [2.75, 2.75 + 5.5 / 5.1], atol=1e-5)


@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_a_gram_matrix_that_has_lost_its_digits_never_passes(solver):
    model = bigkrr.KernelRidge(0.1, kernel="poly", degree=1, route="dual", solver=solver, fit_intercept=True)
    with pytest.warns(bigkrr.PrecisionWarning):
        assert not model.fit(X + 1.7e9, y).report_.converged


def test_primal_dual_coefficients_are_those_of_the_fit(tmp_path):
    targets = y.copy()
    model = bigkrr.KernelRidge().fit(X, targets)
    targets -= 5
    model.save(tmp_path / "model")
    for fitted in (model, bigkrr.load(tmp_path / "model")):
        assert_allclose(fitted.dual_coef_, oracle.solve(X @ X.T, y, 1)[0])
