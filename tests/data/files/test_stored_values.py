"""Stored numbers are read as the values that their writer meant."""

import json
import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge

from bigkrr import BudgetError, InputError, KernelRidge
from bigkrr.data.files.finding import find_files
from bigkrr.data.tables.parquet import ParquetTable
from bigkrr.data.tables.table import ReadOptions
from bigkrr.runtime.budget import Budget
from tests.reading import SPARK, fitted, make_frame, predicted, rows_read

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:saving variable")

X = 280 + np.random.default_rng(0).uniform(0, 2, size=(20, 3))
y, WEIGHTS = np.sin(X[:, 0]), X[:, 1] - 279.5
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -999}
DAYS = [
    "0001-01-01",
    "0250-06-01",
    "1500-02-28",
    "1500-03-01",
    "1582-10-04",
    "1582-10-15",
    "2024-02-29",
    "9999-12-31",
]


@pytest.fixture(params=[2, 3], ids=["v2", "v3"])
def save(request, tmp_path):
    def with_xarray(values=X, encoding=None, attributes=None, dimensions=("row", "column"), **others):
        dataset = xr.Dataset({"X": (dimensions, values, attributes), "y": ("row", y), **others})
        encodings = dict.fromkeys(dataset.data_vars if encoding is PACKED else ["X"], encoding or {})
        dataset.to_zarr(tmp_path / "d.zarr", mode="w", zarr_format=request.param, encoding=encodings)
        return tmp_path / "d.zarr"

    return with_xarray


def test_packed_arrays_in_every_role(save, tmp_path, where):
    path = save(encoding=PACKED, w=("row", WEIGHTS))
    meant, group = xr.open_zarr(path).compute(), zarr.open_group(path)
    oracle = kernel_ridge.KernelRidge(kernel="rbf").fit(meant.X.values, meant.y.values, meant.w.values)
    model = KernelRidge(kernel="rbf", client=where).fit(group["X"], group["y"], group["w"])
    assert_allclose(model.predict(group["X"]).compute(), oracle.predict(meant.X.values), atol=1e-6)
    model = fitted(path, weight="w", standardize=True, out=tmp_path / "m")
    expected = fitted(meant.X.values, y=meant.y.values, weight=meant.w.values, standardize=True).predict(
        meant.X.values
    )
    assert_allclose(model.predict(group["X"]).compute(), expected, atol=1e-6)
    assert_allclose(predicted(tmp_path / "m", path / "X").iloc[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int8", "_Unsigned": "true", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -1},
        {"dtype": "float32", "add_offset": 280.0},
        {"dtype": "float32", "_FillValue": 1e20},
        {"_FillValue": -9999.0},
        {"dtype": "int32", "scale_factor": np.float32(0.5), "missing_value": -1},
        PACKED,
    ],
)
def test_encodings_and_their_missing_values(save, encoding):
    path = save(encoding=encoding)
    assert_allclose(rows_read(path), xr.open_zarr(path).X, rtol=1e-7)
    path = save(np.where(X[7, 2] == X, np.nan, X), encoding)
    with pytest.raises(InputError, match="at row 7, column 2"):
        fitted(path)


@pytest.mark.parametrize("valid", [{"valid_range": [0, 200]}, {"valid_min": 280.0, "valid_max": 282.0}])
def test_valid_ranges(save, valid):
    assert_allclose(rows_read(save(X, PACKED, valid)), X, atol=0.0051)
    with pytest.raises(InputError, match=r"row 7, column 2.*outside its valid range"):
        fitted(save(np.where(X[7, 2] == X, 290, X), PACKED, valid))


@pytest.mark.parametrize("dtype", ["datetime64[s]", "timedelta64[s]"])
def test_times_are_refused(save, dtype):
    with pytest.raises(InputError, match="holds times"):
        fitted(save((1000 * X).astype(int).astype(dtype)))
    assert_array_equal(rows_read(save(X, attributes={"units": "days"})), X)


def test_dimensions_are_not_confused(save, tmp_path):
    with pytest.raises(InputError, match='run along "row"'):
        fitted(save(np.outer(y, WEIGHTS), dimensions=("column", "row")))
    group = zarr.open_group(tmp_path / "d.zarr")
    for fit in (KernelRidge().fit, lambda X, y: fitted(X, y=y)):
        with pytest.raises(InputError, match='run along "row"'):
            fit(group["X"], group["y"])
    xr.Dataset({"heat": (("y", "x"), X)}, {"y": y, "x": [1, 2, 3]}).to_zarr(tmp_path / "map")
    assert_array_equal(rows_read(tmp_path / "map", y=y), X)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"zarr_format": 3}, {"shards": (10, 3)}], ids=str)
def test_missing_chunks_are_refused(tmp_path, layout):
    array = zarr.open_group(tmp_path, zarr_format=layout.get("zarr_format")).create_array(
        "X", shape=X.shape, dtype=float, chunks=(5, 3), shards=layout.get("shards")
    )
    array[:10] = X[:10]
    for rows in (array, da.from_zarr(array)):
        with pytest.raises(
            InputError, match=r"lacks (2 of its 4|1 of its 2) chunks.*absent_chunks_hold_fill"
        ):
            KernelRidge().fit(rows, y)
    zarr.open_array(tmp_path / "X").attrs["absent_chunks_hold_fill_value"] = True
    assert_array_equal(rows_read(tmp_path, y=y), np.r_[X[:10], 0 * X[10:]])
    array[10:] = X[10:]
    assert_array_equal(rows_read(tmp_path, y=y), X)


def test_chunks_of_zeros_are_told_from_lost_ones(tmp_path):
    random = np.random.default_rng(0)
    rows, labels = random.normal(size=(200, 3)) * [1, 0, 1], (np.arange(200) > 120) * 1.0
    stored = zarr.create_array(tmp_path / "X", data=rows, chunks=(50, 1))
    with pytest.warns(UserWarning, match="lacks [24] of its"):
        model = fitted(stored, y=zarr.create_array(tmp_path / "y", data=labels, chunks=(50,)))
    assert_allclose(model.predict(rows), fitted(rows, y=labels).predict(rows))
    zarr.create_array(tmp_path / "mixed", data=random.permutation(labels), chunks=(50,))
    zarr.create_array(tmp_path / "tall", data=rows + 1, chunks=(200, 1))
    for lost in ("X/c/1/2", "mixed/c/3", "tall/c/0/1"):
        (tmp_path / lost).unlink()
    for data, y in ((stored, labels), (rows, tmp_path / "mixed"), (tmp_path / "tall", labels)):
        with pytest.raises(InputError, match="cut short"):
            fitted(data, y=y)


def test_consolidated_metadata_may_be_stale(tmp_path):
    zarr.save_group(tmp_path, X=X[:9], y=y[:9])
    zarr.consolidate_metadata(tmp_path)
    for name, values in {"X": X, "y": y}.items():
        zarr.open_array(tmp_path / name).append(values[9:])
    assert_array_equal(rows_read(tmp_path), X)


@pytest.mark.skipif(
    not hasattr(zarr.Array, "read_chunk_sizes"), reason="This zarr has no rectilinear chunks."
)
def test_rectilinear_chunks(tmp_path, where):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(tmp_path, shape=X.shape, dtype=float, chunks=[[2, 13, 5], [1, 2]])
    array[:] = X
    assert_array_equal(rows_read(tmp_path, y=y), X)
    model = KernelRidge(kernel="rbf", client=where).fit(array, y)
    assert_allclose(
        model.predict(array).compute(), kernel_ridge.KernelRidge(kernel="rbf").fit(X, y).predict(X)
    )


@pytest.mark.skipif(hasattr(zarr.Array, "read_chunk_sizes"), reason="This zarr reads rectilinear chunks.")
def test_rectilinear_chunks_ask_for_a_newer_zarr(tmp_path):
    zarr.create_array(tmp_path, data=X)
    grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [[7, 13], [3]]}}
    metadata = tmp_path / "zarr.json"
    metadata.write_text(json.dumps({**json.loads(metadata.read_text()), "chunk_grid": grid}))
    with pytest.raises(InputError, match=r"rectilinear chunks\. Upgrade zarr"):
        fitted(tmp_path, y=y)


TYPED = make_frame().assign(
    month=pd.PeriodIndex([*pd.period_range("2020-01", periods=11, freq="M"), None]),
    quarter=pd.period_range("2020Q1", periods=12, freq="Q-MAR"),
    grade=pd.Categorical([1, 5, 20] * 4),
    wait=pd.to_timedelta(range(12), "h"),
    id=np.arange(12)[::-1] ** 2,
    town=list("abc") * 4,
)


@pytest.mark.parametrize("index", ["id", ["town", "id"], "month"])
def test_a_frame_and_its_parquet_file_give_one_model(tmp_path, index):
    (frame := TYPED.set_index(index)).to_parquet(tmp_path / "t.parquet")
    model = fitted(tmp_path / "t.parquet", target="y", standardize=True)
    twin = fitted(frame, target="y", standardize=True)
    assert_array_equal(model.X_fit_, twin.X_fit_)
    assert_allclose(model.predict(pd.read_parquet(tmp_path / "t.parquet")), twin.predict(frame))


@pytest.mark.slow
def test_periods_in_a_process_where_pandas_has_not_met_parquet(tmp_path):
    TYPED.to_parquet(tmp_path / "t.parquet")
    model = fitted(TYPED, target="y", standardize=True, out=tmp_path / "m")
    subprocess.run(
        [sys.executable, "-m", "bigkrr", "predict", "m", "t.parquet", "--out", "p.npy"],
        cwd=tmp_path,
        check=True,
    )
    assert_allclose(np.load(tmp_path / "p.npy"), model.predict(TYPED))


def test_a_model_that_was_fitted_on_the_ordinals_of_periods(tmp_path):
    TYPED.to_parquet(tmp_path / "t.parquet")
    ordinals = TYPED.assign(quarter=TYPED.quarter.array.asi8)
    model = fitted(ordinals, target="y", standardize=True, out=tmp_path / "m")
    assert_allclose(predicted(tmp_path / "m", tmp_path / "t.parquet").y_pred, model.predict(ordinals))


def test_an_index_serves_those_that_name_it(tmp_path):
    """Such as a model that has it as a feature."""
    TYPED.set_index("id").to_parquet(path := tmp_path / "t.parquet")
    model = fitted(TYPED, target="y", features="a,id", standardize=True, out=tmp_path / "m")
    assert_allclose(predicted(tmp_path / "m", path).y_pred, model.predict(TYPED))
    assert_array_equal(rows_read(path, target="y", features="a,ID"), TYPED[["a", "id"]])
    assert_array_equal(rows_read(path, target="y", drop="id"), rows_read(path, target="y"))


def test_sparks_legacy_dates_are_refused_only_where_they_differ(tmp_path):
    with pytest.raises(InputError, match=r'"day" has a date before 1582-10-15.*--drop day'):
        fitted(SPARK / "legacy", target="label")
    with pytest.raises(InputError, match="--drop noon"):
        fitted(SPARK / "legacy", target="label", drop="day")
    assert rows_read(SPARK / "legacy", target="label", drop="day,noon").shape == (8, 4)
    (path,) = (SPARK / "legacy").glob("*.parquet")
    modern = pq.read_table(path, coerce_int96_timestamp_unit="us")[5:]
    pq.write_table(modern, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert_array_equal(
        rows_read(tmp_path, target="label"), rows_read(SPARK / "corrected", target="label")[5:]
    )
    zoned = modern.schema.metadata | {b"org.apache.spark.timeZone": b"Europe/Oslo"}
    pq.write_table(modern.replace_schema_metadata(zoned), tmp_path / "t.parquet")
    with pytest.raises(InputError, match='"noon" has a date before 1900'):
        fitted(tmp_path, target="label")


def test_sparks_vectors_decimals_and_dates():
    vectors = [[i, 1, 2 * i] if i % 2 else [0, i + 1, 0] for i in range(8)]
    days = np.array(DAYS, "datetime64[s]").astype(float)
    expected = np.column_stack([vectors, np.arange(8) / 4, days, days + 43_200])
    assert_array_equal(rows_read(SPARK / "corrected", target="label"), expected)
    assert_array_equal(rows_read(SPARK / "corrected", target="label", features="Features"), vectors)
    assert_array_equal(
        rows_read(SPARK / "corrected", target="label", drop="features,day"), expected[:, [3, 5]]
    )


def test_null_vectors_and_vectors_of_another_size(tmp_path):
    table = pq.read_table(SPARK / "corrected", columns=["label", "features"])
    pq.write_table(
        table.set_column(1, "features", table["features"].take([None, *range(1, 8)])), tmp_path / "0.pq"
    )
    assert_allclose(
        rows_read(tmp_path, target="label")[0], rows_read(tmp_path, target="label")[1:].mean(axis=0)
    )
    rows = table.to_pylist()
    rows[3]["features"]["values"].pop()
    pq.write_table(table.from_pylist(rows, table.schema), tmp_path / "1.pq")
    with pytest.raises(InputError, match=r"1\.pq, row 4: .* vector of 3"):
        fitted(tmp_path, target="label")


def test_files_without_rows_give_no_predictions(tmp_path):
    fitted(SPARK / "corrected", target="label", out=tmp_path / "table")
    pd.DataFrame().to_parquet(tmp_path / "bare.parquet")
    for path in (SPARK / "no-rows", tmp_path / "bare.parquet"):
        assert predicted(tmp_path / "table", path).shape == (0, 1)
    fitted(X, y=y, out=tmp_path / "array")
    np.save(tmp_path / "X.npy", X[:0])
    np.savez(tmp_path / "X.npz", X=X[:0])
    zarr.create_array(tmp_path / "X.zarr", data=X[:0])
    for name in ("X.npy", "X.npz", "X.zarr"):
        assert predicted(tmp_path / "array", tmp_path / name).shape == (0, 1)


def test_bands_of_a_wide_parquet_file_count_against_the_disk_limit(tmp_path):
    class Tight(Budget):
        def free_memory(self):
            return 1_000_000

    make_frame(10_000).to_parquet(tmp_path / "t.parquet", row_group_size=5000)  # 120 kB a group.

    def read(disk_limit):
        table = ParquetTable(find_files([tmp_path])[0], (), ReadOptions(), Tight(disk_limit=disk_limit))
        return sum(batch.n_rows for batch in table.batches(table.columns.names))

    assert read(150_000) == 10_000
    with pytest.raises(BudgetError, match="disk_limit"):
        read(100_000)


@pytest.mark.filterwarnings("ignore:.*lacks .* chunks")
def test_whole_arrays_with_chunks_of_zeros_are_read():
    def stored(values, chunks):
        array = zarr.create_array({}, shape=values.shape, chunks=chunks, dtype=float)
        array[:] = values
        return array

    rows = np.random.default_rng(0).normal(size=(400, 3)) * [1, 1, 0]
    labels, weights = np.eye(4)[np.repeat(range(4), 100)], np.repeat([1.0, 0], [300, 100])
    found = KernelRidge().fit(stored(rows, (100, 1)), stored(labels, (100, 1)), stored(weights, (100,)))
    assert_allclose(found.coef_, KernelRidge().fit(rows, labels, weights).coef_)
