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
from bigkrr.rows.zarr_rows import ZarrRows
from tests import oracle
from tests.budgets import tight_limit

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


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """45 MB of rows, their targets, and their zarr store."""
    rows = np.random.default_rng(0).normal(size=(1400, 4000))
    path = tmp_path_factory.mktemp("large") / "X.zarr"
    zarr.create_array(path, data=rows, chunks=(111, 4000), compressors=None)
    return rows, np.sin(rows[:, 0]), path


@pytest.mark.parametrize("kernel", PREDICTIONS)
@pytest.mark.slow
def test_rows_that_do_not_fit_are_staged(kernel, where, large, tmp_path):
    rows, targets, path = large
    K, lazy = oracle.gram(rows, rows, kernel), da.from_zarr(path)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        model = KernelRidge(
            kernel=kernel, solver="direct", tile_size=100, memory_limit=tight_limit(), client=where
        )
        model.fit(lazy, targets).set_params(memory_limit=None)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/rows-*/c/*/*")) >= rows.nbytes
        assert not isinstance(model.X_fit_, np.ndarray)
        assert np.array_equal(model.X_fit_, rows)
        assert_allclose(model.predict(rows[::10]), K[::10] @ oracle.solve(K, targets, 1)[0], atol=1e-9)
        with pytest.raises(BudgetError, match="Raise memory_limit or disk_limit"):
            KernelRidge(memory_limit=tight_limit(), disk_limit=100).fit(lazy, targets)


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
@pytest.mark.slow
def test_wide_rows_are_read_by_columns(kernel, solver, where, tmp_path):
    wide = np.random.default_rng(0).standard_normal((400, 28_000), np.float32)  # 45 MB
    targets = np.resize(y, len(wide))
    stored = zarr.create_array(tmp_path / "X.zarr", data=wide, chunks=(200, 2048), compressors=None)
    K = oracle.gram(wide.astype(float), wide.astype(float), kernel)
    model = KernelRidge(
        kernel=kernel,
        solver=solver,
        tile_size=200,
        rank=10 if solver == "cg" else None,
        tol=1e-9,
        client=where,
    )
    model.plan(wide[:200], targets[:200])  # What this imports would take from the limit.
    assert model.set_params(memory_limit=tight_limit()).plan(stored, targets).by_columns
    model.fit(stored, targets).set_params(memory_limit=None)
    assert not isinstance(model.X_fit_, np.ndarray)
    assert_allclose(model.predict(wide), K @ oracle.solve(K, targets, 1)[0], atol=1e-7)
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


def test_stages_share_one_disk_limit(large):
    lazy = da.from_zarr(large[2])
    with pytest.raises(BudgetError, match="disk that may be used"):
        KernelRidge(memory_limit=tight_limit(), disk_limit=lazy.nbytes + 100).fit(lazy, lazy + 1)


def test_a_lazy_prediction_names_stored_rows(large, tmp_path):
    rows, targets, path = large
    new = zarr.create_array(tmp_path / "Z.zarr", data=rows[:100])
    model = KernelRidge(kernel="rbf", solver="direct", tile_size=100, memory_limit=tight_limit()).fit(
        zarr.open_array(path), targets
    )
    pickled = cloudpickle.dumps(model.set_params(memory_limit=None).predict(new))
    assert len(pickled) < new.nbytes / 10
    assert_allclose(cloudpickle.loads(pickled).compute(), model.predict(rows[:100]))


def test_large_zarr_chunks_are_read_in_parts(large, tmp_path):
    rows = large[0]
    stored = zarr.create_array(tmp_path / "X.zarr", data=rows, chunks=(600, 1500), compressors=None)
    assert np.array_equal(ZarrRows(stored).read(slice(5, 1301), slice(1, 3900)), rows[5:1301, 1:3900])
