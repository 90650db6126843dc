"""Tables as Databricks, Hive, Dask, NumPy, pandas and xarray leave them."""

import json
import shutil
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

import bigkrr
from tests.reading import fitted, make_frame, predicted, rows_read

FRAME = make_frame()
X = FRAME[["a", "b"]].to_numpy()


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def test_databricks_markers_say_which_files_count():
    old, new, unfinished = (f"part-00000-tid-{tid}-a.c000.snappy.parquet" for tid in (1, 2, 3))
    make_frame(seed=1).to_parquet(f"in/{old}")
    FRAME.to_parquet(f"in/{new}")
    Path("in/_committed_1").write_text(json.dumps({"added": [old], "removed": []}))
    Path("in/_committed_2").write_text(json.dumps({"added": [new], "removed": [old]}))
    for source in ("in", "in/*.parquet", shutil.make_archive("all", "zip", ".", "in")):
        assert_array_equal(rows_read(source, target="y"), X)
    with pytest.raises(bigkrr.InputError, match="not part of its table"):
        fitted([f"in/{old}", f"in/{new}"], target="y")
    FRAME.to_parquet(f"in/{unfinished}")
    Path("in/_started_3").touch()
    with pytest.warns(UserWarning, match="tid-3.*did not commit"):
        assert_array_equal(fitted("in", target="y").X_fit_, X)
    Path("in/_committed_3").write_text("{")
    with pytest.raises(bigkrr.InputError, match=r"_committed_3.*damaged"):
        fitted("in", target="y")


def test_a_header_in_the_first_part_only():
    dd.from_pandas(FRAME, 3).to_csv("in", header_first_partition_only=True, index=False)
    assert_array_equal(rows_read("in", target="y"), X)


@pytest.mark.parametrize(("header", "delimiter"), [("a b y", ","), ("a,b,y", " "), ("a, b, y", "\t")])
def test_a_header_that_is_parted_otherwise_than_the_cells(header, delimiter):
    np.savetxt("t.csv", FRAME, header=header, delimiter=delimiter)
    assert_array_equal(rows_read("t.csv", target="y", features=["b", "a"]).sum(axis=1), X.sum(axis=1))


def test_the_delimiter_of_hive():
    FRAME.to_csv("in/000000_0", sep="\x01", header=False, index=False)
    assert_array_equal(rows_read("in", target="column2"), X)
    FRAME.to_csv("t.csv", sep="\x01", index=False)
    with pytest.raises(bigkrr.InputError, match=r"a\\x01b"):
        fitted("t.csv", target="price", delimiter=",")


@pytest.mark.parametrize("name", ["t.mat", "t.xls", "t.json"])
def test_a_text_table_under_the_name_of_another_format(name):
    FRAME.to_csv(name, sep="\t", index=False)
    assert_array_equal(rows_read(name, target="y"), X)


@pytest.mark.parametrize("share", [1, 0.6])
def test_libsvm_values_that_look_like_minutes(share):
    random = np.random.default_rng(0)
    values = random.integers(10, 60, (12, 4)) * (random.random((12, 4)) < share)
    dump_svmlight_file(values, FRAME.y, "t.txt", zero_based=False)
    assert_array_equal(fitted("t.txt").X_fit_.toarray(), values)


def test_two_times_of_day_are_no_libsvm():
    Path("t.txt").write_text("".join(f"{i / 7:.2f} {1 + i}:15 {12 + i}:30\n" for i in range(9)))
    assert [column.kind for column in fitted("t.txt", target="column0").encoding_.columns] == ["date"] * 2


@pytest.mark.parametrize("convert", [pd.DataFrame, xr.DataArray])
def test_labelled_columns_of_xarray_go_by_name(convert):
    rows, turned = convert(FRAME[["a", "b"]]), xr.DataArray(FRAME[["b", "a"]])
    estimator = bigkrr.KernelRidge(kernel="rbf").fit(rows, FRAME.y)
    for model in (estimator, fitted(rows, y=FRAME.y), fitted(convert(FRAME), target="y")):
        model.save("model")
        for predict in (model.predict, bigkrr.Predictor("model").predict):
            assert_allclose(predict(turned), predict(FRAME[["a", "b"]]))
            assert_allclose(predict(turned[3]), predict(FRAME[["a", "b"]])[3:4])


@pytest.mark.parametrize("n_rows", [12, 0])
def test_kept_columns_come_back_from_pandas_as_they_were(n_rows):
    fitted(FRAME, target="y", out="model")
    kept = pd.DataFrame(
        {"p": pd.period_range("2020", periods=12, freq="M"), "n": pd.array([2**60 + 1, None] * 6)}
    )
    FRAME.join(kept).set_axis(pd.RangeIndex(100, 124, 2, name="id"))[:n_rows].to_parquet(
        "t.parquet", row_group_size=5
    )
    found = predicted("model", "t.parquet", "--keep", "id,p,n", "--keep-types")
    pd.testing.assert_frame_equal(found[["p", "n"]], kept[:n_rows])
    assert list(found.id) == list(range(100, 124, 2))[:n_rows]


def test_an_index_that_is_only_in_the_metadata_can_be_named():
    frame = FRAME.set_axis(pd.RangeIndex(5, 17, name="id"))
    frame.to_parquet("t.parquet")
    for source in ("t.parquet", pa.table(frame)):
        assert_array_equal(rows_read(source, target="y"), X)
        assert_array_equal(fitted(source, target="y", features=["id"]).X_fit_[:, 0], frame.index)


@pytest.mark.parametrize("values", [[2020, 2021], ["2020", "2021"]])
def test_a_kept_partition_has_its_type(values):
    fitted(FRAME, target="y", out="model")
    FRAME.assign(year=values * 6).to_parquet("in", partition_cols=["year"])
    assert sorted(set(predicted("model", "in", "--keep", "year", "--keep-types").year)) == values
