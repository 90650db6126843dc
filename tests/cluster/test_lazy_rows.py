"""A lazy prediction is right or an error, whatever its workers can see."""

import shutil
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

from bigkrr import InputError, Job, KernelLogisticRegression, KernelRidge, Predictor, StorageError
from bigkrr.rows.conversion import as_rows
from tests.cluster.fits import X, Y, Z


@pytest.fixture(scope="module")
def methods():
    classifier = KernelLogisticRegression(kernel="rbf").fit(X, Y > 0)
    standardising = Job(X, y=Y).run()
    plain = KernelRidge(kernel="rbf").fit(X, Y)
    return [plain.predict, standardising.predict, classifier.decision_function, classifier.predict_proba]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_relative_path_is_read_by_workers_in_another_folder(
    cluster, methods, tmp_path, monkeypatch, zarr_format
):
    monkeypatch.chdir(tmp_path)
    stored = zarr.create_array("Z.zarr", data=Z, chunks=(7, 2), zarr_format=zarr_format)
    for method in methods:
        np.testing.assert_allclose(method(stored).compute(scheduler=cluster.client), method(Z), atol=1e-9)
    assert not stored.store.root.is_absolute()


def test_a_store_that_the_workers_cannot_see_is_an_error(cluster, methods, tmp_path):
    private = zarr.create_array(f"memory://{tmp_path.name}", data=Z)
    removed = zarr.create_array(tmp_path / "Z.zarr", data=Z)
    lazy = [method(stored) for method in methods for stored in (private, removed)]
    np.testing.assert_allclose(lazy[0].compute(scheduler="threads"), methods[0](Z))
    shutil.rmtree(tmp_path / "Z.zarr")
    for predictions in lazy:
        with pytest.raises(StorageError, match="cannot be seen from the process"):
            predictions.compute(scheduler=cluster.client)


def test_training_rows_that_stay_in_their_store(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    wide, new = rng.normal(size=(300, 200)), rng.normal(size=(5, 200))
    model = KernelRidge(kernel="rbf").fit(zarr.create_array("X.zarr", data=wide), wide[:, 0])
    expected = model.predict(new)
    stored = as_rows(zarr.open_array("X.zarr"))  # As a large model has them.
    fit = model.model_.fit
    model.model_ = replace(model.model_, fit=replace(fit, basis=replace(fit.basis, rows=stored)))
    lazy = model.predict(da.from_array(new))
    np.testing.assert_allclose(lazy.compute(scheduler=cluster.client), expected)
    shutil.rmtree("X.zarr")
    with pytest.raises(StorageError, match="training rows cannot be seen"):
        lazy.compute(scheduler=cluster.client)


@pytest.mark.parametrize(
    "lazy",
    [
        da.from_zarr,
        lambda stored: da.from_array(stored, inline_array=True),
        lambda stored: (da.from_zarr(stored) * 1.0).to_dask_dataframe(),
    ],
)
def test_a_relative_path_within_a_graph(cluster, methods, tmp_path, monkeypatch, lazy):
    monkeypatch.chdir(tmp_path)
    rows = lazy(zarr.create_array("X.zarr", data=X, chunks=(len(X) // 2, X.shape[1])))
    for method in methods[:2]:
        np.testing.assert_allclose(method(rows).compute(scheduler=cluster.client), method(X), atol=1e-9)
    fitted = KernelRidge(kernel="rbf", client=cluster.client).fit(rows, Y)
    np.testing.assert_allclose(fitted.predict(Z), methods[0](Z), atol=1e-4)


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_store_within_a_graph_that_cannot_be_seen(cluster, methods, tmp_path):
    xr.Dataset({"Z": (("row", "column"), Z)}).to_zarr(tmp_path / "Z.zarr")
    sources = da.from_zarr(tmp_path / "Z.zarr/Z"), xr.open_zarr(tmp_path / "Z.zarr").Z.data
    lazy = list(map(methods[0], sources))
    shutil.rmtree(tmp_path / "Z.zarr")
    for predictions in lazy:
        with pytest.raises(StorageError, match="cannot be seen from the process"):
            predictions.compute(scheduler=cluster.client)


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_packed_numbers_are_unpacked_or_refused(tmp_path):
    path, values = tmp_path / "Z.zarr", Z.round(2)
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -9999}
    xr.Dataset({"Z": (("row", "column"), values)}).to_zarr(path, encoding={"Z": packing})
    model = KernelRidge(kernel="rbf").fit(X, Y)
    model.save(tmp_path / "model")
    for predict in (model.predict, Predictor(tmp_path / "model").predict):
        for rows in (zarr.open_array(path / "Z"), xr.open_zarr(path).Z.data):
            np.testing.assert_allclose(np.asarray(predict(rows)), model.predict(values), atol=1e-9)
        with pytest.raises(InputError, match=r"packed.*xarray\.open_zarr"):
            np.asarray(predict(da.from_zarr(path / "Z")))
    with pytest.raises(InputError, match="packed"):
        model.fit(da.from_zarr(path / "Z"), Z[:, 0])
    marked = zarr.create_array(tmp_path / "marked", data=Z, attributes={"missing_value": -9999})
    np.testing.assert_allclose(model.predict(da.from_zarr(marked)).compute(), model.predict(Z))
    marked[0, 0] = -9999
    with pytest.raises(InputError, match="missing values"):
        model.predict(da.from_zarr(marked)).compute()
