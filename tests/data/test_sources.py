"""Every kind of source gives the same model."""

import itertools

import cloudpickle
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose
from scipy import sparse

from bigkrr import BudgetError, InputError, KernelRidge
from bigkrr.data import staging
from bigkrr.rows import sources, zarr_rows
from tests import oracle

X, y, Z = oracle.sample(120)
PREDICTIONS = {
    kernel: oracle.gram(X, X, kernel) @ oracle.solve(oracle.gram(X, X, kernel), y, 1)[0]
    for kernel in ("linear", "rbf")
}
numbers = itertools.count()


def as_zarr(array, folder):
    chunks = (13, 2)[: array.ndim]
    return zarr.create_array(folder / f"{next(numbers)}.zarr", data=array, chunks=chunks)


def as_mapped(array, folder, order="C"):
    path = folder / f"{next(numbers)}.npy"
    np.save(path, np.asarray(array, order=order))
    return np.load(path, mmap_mode="r")


SOURCES = {
    "zarr": as_zarr,
    "mapped": as_mapped,
    "mapped by columns": lambda array, folder: as_mapped(array, folder, "F"),
    "dask": lambda array, _: da.from_array(array, chunks=((50, 0, 69, 1), 2)[: array.ndim]),
    "dask frame": lambda array, _: dd.from_pandas(
        (pd.Series if array.ndim == 1 else pd.DataFrame)(array), array.ndim + 2
    ),
    "list": lambda array, _: array.tolist(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kernel", PREDICTIONS)
def test_sources(source, kernel, where, tmp_path):
    data, targets = (SOURCES[source](array, tmp_path) for array in (X, y))
    model = KernelRidge(kernel=kernel, tile_size=50, client=where).fit(data, targets)
    predictions = model.predict(data)
    assert isinstance(predictions, da.Array) == ("dask" in source or source == "zarr")
    if isinstance(predictions, da.Array):
        predictions = predictions.compute(scheduler=where or "threads")
    assert_allclose(predictions, PREDICTIONS[kernel], atol=1e-9)
    assert model.score(data, targets) == pytest.approx(1 - np.mean((y - predictions) ** 2) / y.var())


@pytest.mark.parametrize("kernel", PREDICTIONS)
def test_rows_that_do_not_fit_are_staged(kernel, where, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_SHARE", 0)
    monkeypatch.setattr("bigkrr.routes.preparation.LOADED_SHARE", 0)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        model = KernelRidge(kernel=kernel, tile_size=50, client=where).fit(
            da.from_array(X, chunks=(17, 3)), y
        )
        assert isinstance(model.X_fit_, sources.StackedRows)
        assert_allclose(np.asarray(model.X_fit_), X)
        assert_allclose(model.predict(X), PREDICTIONS[kernel], atol=1e-9)
        with pytest.raises(BudgetError, match="Raise memory_limit or disk_limit"):
            KernelRidge(disk_limit=100).fit(da.from_array(X), y)


def test_a_source_is_computed_once():
    calls = []

    def load_block(seed):
        calls.append(seed)
        block = np.random.default_rng().random((40, 3))
        return np.column_stack([block, block @ [1, 2, 3]])

    table = da.concatenate([da.from_delayed(dask.delayed(load_block)(i), (40, 4), float) for i in range(5)])
    model = KernelRidge(0).fit(table[:, :3], table[:, 3], table[:, 0])
    assert_allclose(model.coef_, [1, 2, 3])
    assert sorted(calls) == list(range(5))


@pytest.mark.parametrize("change", ["shuffle", "sample", "filter", "none"])
def test_columns_of_one_frame_stay_aligned(change, where, tmp_path):
    table = pd.DataFrame(X, columns=[*"abc"]).assign(y=X @ [1, 2, 3], key=np.arange(len(X)) % 7)
    dd.from_pandas(table, 12).to_parquet(tmp_path, write_index=False)
    frame = dd.read_parquet(tmp_path)
    frame = {
        "shuffle": lambda: frame.shuffle("key"),
        "sample": lambda: frame.sample(frac=0.8),
        "filter": lambda: frame[frame.a > 1.5],
        "none": lambda: frame,
    }[change]()
    model = KernelRidge(0, client=where).fit(frame[[*"abc"]], frame.y, frame.b)
    assert_allclose(model.coef_, [1, 2, 3])
    assert list(model.feature_names_in_) == [*"abc"]


def test_text_in_a_dask_frame_is_refused():
    frame = dd.from_pandas(pd.DataFrame({"a": [1.0, 2], "b": ["x", "y"]}), 1)
    with pytest.raises(InputError, match="X must hold numbers"):
        KernelRidge().fit(frame, [1, 2])


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("solver", ["direct", "cg"])
def test_wide_rows_are_read_by_columns(kernel, solver, where, tmp_path, monkeypatch):
    monkeypatch.setattr("bigkrr.routes.preparation.LOADED_SHARE", 0)
    wide = np.random.default_rng(0).normal(size=(40, 5000)).astype(np.float32)
    stored = zarr.create_array(tmp_path / "X.zarr", data=wide, chunks=(20, 1000))
    model = KernelRidge(kernel=kernel, solver=solver, tile_size=16, tol=1e-9, client=where)
    assert model.plan(stored, y[:40]).by_columns
    K = oracle.gram(wide.astype(float), wide.astype(float), kernel)
    assert_allclose(model.fit(stored, y[:40]).predict(wide), K @ oracle.solve(K, y[:40], 1)[0], atol=1e-7)
    assert model.report_.route == "dual"


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_sparse_rows_stay_sparse(kernel):
    # Dense, these rows would take 24 GB.
    random = np.random.default_rng(0)
    places = np.repeat(np.arange(300), 20), random.integers(0, 500, 6000) * 20_000
    wide = sparse.csr_array((random.random(6000), places), shape=(300, 10_000_000))
    targets = random.normal(size=300)
    model = KernelRidge(kernel=kernel, gamma=0.1, solver="cg", tile_size=200).fit(wide, targets)
    narrow = wide[:, ::20_000].toarray()
    K = oracle.gram(narrow, narrow, kernel, **({"gamma": 0.1} if kernel == "rbf" else {}))
    assert_allclose(model.predict(wide[:9]), K[:9] @ oracle.solve(K, targets, 1)[0], atol=1e-4)


def test_frames_are_matched_by_position():
    table = pd.DataFrame(X, columns=[*"abc"]).assign(y=X @ [1, 2, 3]).sample(frac=1, random_state=0)
    frame = dd.from_pandas(table, 3, sort=False)
    assert_allclose(KernelRidge(0).fit(frame[[*"abc"]].reset_index(drop=True), frame.y).coef_, [1, 2, 3])


def test_separate_shuffles_are_refused():
    frame = dd.from_pandas(pd.DataFrame(X, columns=[*"abc"]).assign(y=X @ [1, 2, 3]), 4).shuffle("a")
    for data in (frame[[*"abc"]].values, frame[[*"abc"]]):
        with pytest.raises(InputError, match="may not line up"):
            KernelRidge().fit(data, frame.y.values)
    table = frame.values
    assert_allclose(KernelRidge(0).fit(table[:, :3], table[:, 3]).coef_, [1, 2, 3])


def test_stages_share_one_disk_limit(monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_SHARE", 0)
    with pytest.raises(BudgetError):
        KernelRidge(disk_limit=X.nbytes + 100).fit(da.from_array(X), da.from_array(X))


def test_a_lazy_prediction_names_stored_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("bigkrr.routes.preparation.LOADED_SHARE", 0)
    many = np.random.default_rng(0).normal(size=(100, 1000))
    stored = zarr.create_array(tmp_path / "X.zarr", data=many)
    model = KernelRidge(kernel="rbf").fit(stored, y[:100])
    pickled = cloudpickle.dumps(model.predict(stored))
    assert len(pickled) < many.nbytes / 10
    assert_allclose(cloudpickle.loads(pickled).compute(), model.predict(many))


def test_large_zarr_chunks_are_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_rows, "BLOCK_BYTES", 100)
    stored = zarr_rows.ZarrRows(as_zarr(X, tmp_path))
    assert_allclose(stored.read(slice(5, 101), slice(1, 3)), X[5:101, 1:])
