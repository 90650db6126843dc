"""A model answers from the values of its fit, or refuses, whatever the caller does to their arrays afterwards."""

import inspect
import pickle

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import Ridge
from zarr.storage import MemoryStore

from bigkrr import InputError, KernelHuberRegressor, KernelRidge, KernelRidgeCV, load
from bigkrr.rows.guarding import GuardedRows
from bigkrr.rows.sources import MemoryRows
from tests import oracle
from tests.budgets import tight_limit

X, y, Z = oracle.sample(60)


def mapped(rows, folder):
    np.save(folder / "X.npy", rows)
    return np.load(folder / "X.npy", mmap_mode="r+")


FORMS = {
    "array": lambda rows, folder: rows.copy(),
    "sparse": lambda rows, folder: sparse.csr_array(rows),
    "memmap": mapped,
    "zarr": lambda rows, folder: zarr.create_array(
        folder / "X", data=rows, chunks=(100, 4000), compressors=None
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_rows_that_were_too_large_to_copy(form, tmp_path):
    rows = np.random.default_rng(0).random((300, 9000) if form == "sparse" else (1250, 4000))
    source, new = FORMS[form](rows, tmp_path), rows[:3] + 0.1
    model = KernelRidge(
        kernel="rbf", solver="direct", tile_size=30 if form == "sparse" else 100, memory_limit=tight_limit()
    )
    model.fit(source, rows[:, 0]).set_params(memory_limit=None)
    wanted = oracle.gram(new, rows, "rbf") @ model.dual_coef_
    assert_allclose(model.predict(new), wanted)
    model.save(tmp_path / "before")
    lazy = model.predict(da.from_array(new))
    if form == "sparse":
        source.data[-1] = 7
    else:
        source[0, 5] = 7
    assert "X_fit_" not in dir(model)
    for use in (
        lambda: model.predict(new),
        lambda: model.predict_gradient(new),
        lambda: model.predict_interval(new),
        lambda: model.predict(da.from_array(new)).compute(),
        lambda: model.save(tmp_path / "after"),
        lambda: pickle.dumps(model),
        lambda: np.asarray(model.X_fit_),
        *[lazy.compute] * (form != "memmap"),  # Mapped rows were copied into the graph.
    ):
        with pytest.raises(InputError, match="X has changed since the fit"):
            use()
    assert not (tmp_path / "after").exists()
    assert_allclose(load(tmp_path / "before").predict(new), wanted)


@given(st.booleans(), st.integers(0, 49), st.integers(0, 50), st.integers(0, 50))
def test_a_guard_gives_the_rows_until_they_change(is_sparse, row, start, stop):
    rows = np.random.default_rng(0).random((50, 1100))
    source, span = sparse.csr_array(rows) if is_sparse else rows.copy(), slice(*sorted((start, stop)))
    guard = GuardedRows(MemoryRows(source))
    assert_array_equal(sparse.csr_array(guard.read(span, slice(3, 9))).toarray(), rows[span, 3:9])
    source[row, 4] *= -1
    for read in (lambda: guard.read(slice(row, row + 1)), lambda: guard.take(np.array([row]))):
        with pytest.raises(InputError, match="has changed"):
            read()


@pytest.mark.parametrize("changed", range(3))
@pytest.mark.parametrize(
    "model", [KernelRidge(), KernelRidgeCV([1], kernel="linear", cv=2, fit_intercept=False)]
)
def test_large_primal_fits(model, changed):
    rows, targets, _ = oracle.sample(60_000, 10)
    data = rows, targets, 1 + rows[:, 0]
    wanted = data[2] * (targets - Ridge(fit_intercept=False).fit(*data).predict(rows))
    assert_allclose(model.fit(*data).dual_coef_, wanted, atol=1e-9)
    assert_array_equal(model.X_fit_, rows)
    model.fit(*data)
    data[changed][-1] += 1
    with pytest.raises(InputError, match="has changed since the fit"):
        _ = model.dual_coef_


class CountingStore(MemoryStore):
    n_reads = 0

    async def get(self, *arguments, **keywords):
        CountingStore.n_reads += 1
        return await super().get(*arguments, **keywords)


def test_showing_a_model_reads_no_rows():
    rows, targets, _ = oracle.sample(60_000, 10)
    model = KernelRidge().fit(zarr.create_array(CountingStore(), data=rows), targets)
    before = CountingStore.n_reads
    assert "coef_" in dict(inspect.getmembers(model))
    assert model._repr_mimebundle_()["text/html"]
    assert CountingStore.n_reads == before
    assert model.dual_coef_.shape == targets.shape
    assert CountingStore.n_reads > before


@pytest.mark.parametrize("model", [KernelRidge(), KernelHuberRegressor(kernel="linear")], ids=repr)
@pytest.mark.parametrize("n_rows", [500, 50_000])
def test_a_pickled_linear_model_holds_no_rows(model, n_rows):
    rows, targets, new = oracle.sample(n_rows, 10)
    stored = pickle.dumps(model.fit(rows, targets))
    assert len(stored) < rows.nbytes / 4
    assert rows[7].tobytes() not in stored
    assert targets[7].tobytes() not in stored
    assert_array_equal(pickle.loads(stored).predict(new), model.predict(new))


@pytest.mark.parametrize(
    "parameters", [{}, {"kernel": "rbf"}, {"kernel": "rbf", "route": "centres", "n_centres": 9}]
)
def test_small_data_and_what_the_model_hands_out(parameters):
    data, alpha = (X.copy(), y.copy(), np.ones(len(X))), np.array([0.1])
    model = KernelRidge(alpha, **parameters).fit(*data)
    bounds, rows = model.predict_interval(Z), model.X_fit_.copy()
    for array in (*data, alpha):
        array *= 3
    for name in {"X_fit_", "dual_coef_", "coef_", "centres_"} & set(dir(model)):
        with pytest.raises(ValueError, match="read-only"):
            getattr(model, name)[0] = 0
    assert_array_equal(model.X_fit_, rows)
    assert_array_equal(model.predict_interval(Z), bounds)


def test_a_precomputed_matrix_and_a_kernel_of_scikit_learn():
    kernel = Matern(nu=0.7)
    K, cross = kernel(X), kernel(Z, X)
    precomputed, called = KernelRidge(kernel="precomputed").fit(K, y), KernelRidge(kernel=kernel).fit(X, y)
    wanted = cross @ oracle.solve(K, y, 1)[0]
    K *= 2
    kernel.set_params(length_scale=9)
    assert_allclose(precomputed.predict(cross), wanted)
    assert_allclose(called.predict(Z), wanted)
    with pytest.raises(InputError, match="has changed"):
        _ = precomputed.X_fit_
