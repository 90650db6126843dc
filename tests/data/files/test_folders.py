"""A folder gives the table that its writer meant, and says what it leaves."""

import json
import shutil

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError
from tests.reading import SPARK, fitted, make_frame, predicted, rows_read
from tests.tables import write

FRAME, OLD = make_frame(), make_frame(seed=1)
X, CSV = FRAME[["a", "b"]].to_numpy(), FRAME.to_csv(index=False)
YEARS = FRAME.assign(year=np.repeat([2020, 2021, 2022], 4))


def assert_same_rows(actual, expected):
    assert_array_equal(sorted(actual.tolist()), sorted(np.asarray(expected).tolist()))


def write_years(folder):
    for year, rows in YEARS.groupby("year"):
        write(folder, rows.drop(columns="year").to_csv(index=False), f"year={year}/part-0.csv")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_dask_parts(tmp_path, compression):
    dd.from_pandas(FRAME, npartitions=11).to_csv(tmp_path, compression=compression)
    write(tmp_path, "About the data", "README.txt")
    assert_array_equal(rows_read(tmp_path, target="y"), X)


def test_parts_without_a_suffix_or_without_rows(tmp_path):
    FRAME[:5].to_parquet(tmp_path / "000000_0")
    FRAME[5:].to_parquet(tmp_path / "part-1.snappy.parquet")
    pd.DataFrame().to_parquet(tmp_path / "0.parquet")
    write(tmp_path, "", "000001_0")
    assert_array_equal(rows_read(tmp_path, target="y"), X)


@pytest.mark.parametrize("pattern", ["", "**", "**/*.csv", "*/*.csv", "year=*"])
def test_partitions_of_text_files_are_columns(tmp_path, pattern):
    write_years(tmp_path / "run=1")
    assert_array_equal(rows_read(tmp_path / "run=1" / pattern, target="y"), YEARS[["a", "b", "year"]])


def test_partitions_in_an_archive_and_at_predict(tmp_path):
    write_years(tmp_path / "t")
    model = fitted(shutil.make_archive(tmp_path / "t", "zip", tmp_path / "t"), target="y", out=tmp_path / "m")
    found = predicted(tmp_path / "m", tmp_path / "t/year=2021/part-0.csv", "--keep", "year")
    assert_allclose(found.y_pred, model.predict(YEARS[4:8]))
    assert set(found.year) == {"2021"}
    notes = fitted([tmp_path / "t/year=2020", tmp_path / "t/year=2021"], target="y").encoding_.notes
    assert any("in the paths given: year" in note for note in notes)


def test_null_and_escaped_partitions_from_spark(tmp_path):
    fitted(SPARK / "csv", target="label", out=tmp_path / "m")
    found = predicted(tmp_path / "m", SPARK / "csv", "--keep", "label,key").sort_values("label")
    assert found.key.fillna("null").tolist() == ["a b/c", "null", "x=1%", "plain"] * 2


@pytest.mark.parametrize("pattern", ["", "**", "**/*.csv"])
def test_unfinished_work_is_left_out_with_a_word(tmp_path, pattern):
    write(tmp_path, CSV, "_data/part-0.csv")
    write(tmp_path, OLD.to_csv(index=False), "_data/_temporary/0/task/part-1.csv")
    with pytest.warns(UserWarning, match="left out _temporary/0/task/part-1.csv"):
        assert_array_equal(fitted(tmp_path / "_data" / pattern, target="y").X_fit_, X)
    assert len(rows_read(tmp_path / "_d*/_temp*/**/*.csv", target="y")) == len(OLD)


@pytest.mark.parametrize("other", ["b.txt", "b.dat", "b.json", "b.xlsx", "_b.csv", "more/b.zip"])
def test_no_data_file_is_skipped_without_a_word(tmp_path, other):
    for name in ("a.csv", other, "README.md", ".a.csv.crc", "_SUCCESS", "__MACOSX/._a.csv"):
        write(tmp_path, CSV, name)
    with pytest.warns(UserWarning, match=f"left out {other}, since"):
        assert_array_equal(fitted(tmp_path, target="y").X_fit_, X)


def test_stores_and_folders_among_files_are_named(tmp_path):
    zarr.save_array(tmp_path / "X.zarr", X)
    with pytest.raises(InputError, match="holds a zarr store"):
        fitted(tmp_path, target="y")
    write(tmp_path, CSV)
    for source in (tmp_path, tmp_path / "*"):
        with pytest.warns(UserWarning, match=r"left out X\.zarr"):
            assert_array_equal(fitted(source, target="y").X_fit_, X)


def test_a_linked_folder_is_not_skipped_without_a_word(tmp_path):
    write(tmp_path, CSV, "t/a.csv")
    write(tmp_path, CSV, "elsewhere/b.csv")
    (tmp_path / "t/more").symlink_to(tmp_path / "elsewhere")
    with pytest.warns(UserWarning, match="left out more"):
        fitted(tmp_path / "t", target="y")


def test_columns_of_later_parts_are_not_dropped_without_a_word(tmp_path):
    FRAME.to_parquet(tmp_path / "0.parquet")
    YEARS.to_parquet(tmp_path / "1.parquet")
    with pytest.warns(UserWarning, match=r"1\.parquet has columns .*: year"):
        fitted(tmp_path, target="y")


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_delta_table_gives_its_current_rows(tmp_path, has_checkpoint):
    table = tmp_path / "t"
    write_deltalake(table, OLD.assign(year=2020), partition_by="year")
    write_deltalake(table, YEARS, mode="overwrite")
    if has_checkpoint:
        DeltaTable(table).create_checkpoint()
        (table / f"_delta_log/{0:020}.json").unlink()
    DeltaTable(table).delete("a > 0.5")
    write_deltalake(table, OLD.assign(year=2023), mode="append")
    expected = DeltaTable(table).to_pandas()[["a", "b", "year"]]
    assert 12 < len(expected) < 24
    for source in (table, tmp_path, table / "**/*.parquet", tmp_path / "*/*/*.parquet"):
        assert_same_rows(rows_read(source, target="y"), expected)
    assert_same_rows(rows_read(table / "year=2020", target="y"), expected[expected.year == 2020][["a", "b"]])
    with pytest.warns(UserWarning, match="Delta Lake table, so the files named in it may hold deleted rows"):
        fitted(sorted(table.glob("*/part*.parquet")), target="y")
    next((table / "year=2023").iterdir()).unlink()
    with pytest.raises(InputError, match="lost its file year=2023"):
        fitted(table, target="y")


def test_escaped_partitions_of_a_delta_table(tmp_path):
    keys = ["a b/c", None, "x=1%"] * 4
    write_deltalake(tmp_path / "t", FRAME.assign(key=keys, row=range(12)), partition_by="key")
    fitted(tmp_path / "t", target="y", drop="row", out=tmp_path / "m")
    found = predicted(tmp_path / "m", tmp_path / "t", "--keep", "row,key").astype({"row": int})
    assert found.sort_values("row").key.fillna("null").tolist() == [key or "null" for key in keys]


def test_delta_features_that_change_what_files_mean_are_refused(tmp_path):
    write_deltalake(tmp_path, FRAME)
    first, second = (tmp_path / f"_delta_log/{version:020}.json" for version in (0, 1))
    add = next(action["add"] for action in map(json.loads, first.read_text().splitlines()) if "add" in action)
    for action, message in (
        ({"add": {**add, "deletionVector": {"storageType": "u", "cardinality": 2}}}, "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"add": {**add, "path": "file:///elsewhere/a.parquet"}}, "files outside"),
        ({"add": {"size": 1}}, "log is damaged"),
    ):
        second.write_text(json.dumps(action))
        with pytest.raises(InputError, match=f"Delta Lake table .*{message}"):
            fitted(tmp_path, target="y")
    first.unlink()
    with pytest.raises(InputError, match="cannot follow"):
        fitted(tmp_path, target="y")


@pytest.mark.parametrize(
    ("mark", "name"),
    [
        ("metadata/00001-5e1f.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
        ("delta_0000001_0000001_0000/bucket_00000", "transactional Hive"),
    ],
)
def test_other_table_formats_are_refused_by_name(tmp_path, mark, name):
    write(tmp_path, "{}", f"t/{mark}")
    write(tmp_path, FRAME.to_parquet(), "t/data/year=2020/0.parquet")
    for source in ("", "t", "t/data", "t/data/year=2020", "t/**/*.parquet", "t/data/*/*.parquet"):
        with pytest.raises(InputError, match=f"{name} table, whose files may hold deleted rows"):
            fitted(tmp_path / source, target="y")


def test_a_spark_stream_gives_the_files_that_it_committed(tmp_path):
    folder = shutil.copytree(SPARK / "stream", tmp_path / "stream")
    shutil.copy(next(folder.glob("part*")), folder / "part-00001-of-a-failed-task.parquet")
    assert_array_equal(rows_read(folder, target="label")[:, 0], np.arange(8) / 4)
