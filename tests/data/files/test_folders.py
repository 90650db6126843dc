"""A folder, a glob or an archive gives all of its rows once, or is refused."""

import gzip
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError, StorageError
from bigkrr.data.files.finding import find_files
from tests.cluster.sftp import sftp_server
from tests.reading import SPARK, command, fitted, make_frame, predicted, rows_read
from tests.tables import write

FRAME, OLD = make_frame(), make_frame(seed=1)
X, CSV = FRAME[["a", "b"]].to_numpy(), FRAME.to_csv(index=False)
YEARS = FRAME.assign(year=np.repeat([2020, 2021, 2022], 4))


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
    for names in (["t/year=2020", "t/year=2021"], ["t/year=2020/part-0.csv", "t/year=2021/part-0.csv"]):
        assert_array_equal(
            rows_read([tmp_path / n for n in names], target="y"), YEARS[["a", "b", "year"]][:8]
        )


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


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def sources_of(folder):
    return folder, folder / "*", folder / "**", shutil.make_archive(f"{folder}-all", "zip", folder)


@pytest.mark.parametrize("other", ["b.txt", "b.dat", "b", "b.tsv", "more/b.csv"])
def test_text_under_any_name_is_read_and_notes_are_not(tmp_path, other):
    write(tmp_path, CSV, "t/a.csv")
    write(tmp_path, OLD.to_csv(index=False, sep="\t"), f"t/{other}")
    notes = {
        "notes.text": "Sales, by day.\nAsk Ann, if in doubt.",
        "meta.json": '{"rows": 24}',
        "p.png": b"\x89PNG",
    }
    for name in (
        "README.md",
        ".a.csv.crc",
        "_SUCCESS",
        "__MACOSX/._a.csv",
        "load.py",
        "export.log",
        "SHA256SUMS",
        "VERSION",
        "schema.json",
        ".venv/iris.csv",
        *notes,
    ):
        write(tmp_path, notes.get(name, CSV), f"t/{name}")
    for source in sources_of(tmp_path / "t"):
        with pytest.warns(
            UserWarning, match="left out meta.json, notes.text, p.png, since they hold no rows"
        ):
            assert_array_equal(fitted(source, target="y").X_fit_, np.r_[X, OLD[["a", "b"]]])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("b.parquet", OLD.to_parquet),
        ("b", OLD.to_parquet),
        ("b.xlsx", OLD.to_excel),
        ("b.json", OLD.to_json),
        ("b.json", lambda path: OLD.to_json(path, orient="records", indent=2)),
        ("b.feather", OLD.to_feather),
        ("b.npy", lambda path: np.save(path, OLD)),
    ],
)
def test_files_of_several_kinds_are_refused(tmp_path, name, save):
    write(tmp_path, CSV, "t/a.csv")
    save(tmp_path / "t" / name)
    for source in sources_of(tmp_path / "t"):
        with pytest.raises(InputError, match=r"a\.csv and .* different kinds.*'\*\.csv\*'"):
            fitted(source, target="y")
    assert_array_equal(rows_read(tmp_path / "t/*.csv*", target="y"), X)


@pytest.mark.parametrize("name", ["_b.csv", ".b.csv", "_b.txt", "_old/b.csv"])
def test_a_hidden_file_that_looks_like_data_is_refused(tmp_path, name):
    for each in ("a.csv", name):
        write(tmp_path, CSV, f"t/{each}")
    for source in sources_of(tmp_path / "t"):
        with pytest.raises(InputError, match=f"{name} looks like data"):
            fitted(source, target="y")
    assert len(rows_read([tmp_path / "t/a.csv", tmp_path / "t" / name], target="y")) == 24


@pytest.mark.parametrize("name", ["a.csv.gz", "a.tsv", "a.csv.bak", "a (1).csv", "a.zip", "download.zip"])
def test_what_may_be_a_copy_is_refused(tmp_path, name):
    write(tmp_path, CSV, "a.csv")
    if name.endswith("zip"):
        zipped(tmp_path / name, {"a.csv": CSV})
    else:
        write(tmp_path, gzip.compress(CSV.encode()) if name.endswith("gz") else CSV, name)
    for source in (tmp_path, tmp_path / "*", [tmp_path / "a.csv", tmp_path / name]):
        with pytest.raises(InputError, match="would count twice"):
            fitted(source, target="y")


def test_archives_among_files_and_in_archives(tmp_path):
    write(tmp_path, FRAME[:4].to_csv(index=False), "t/0.csv")
    for number in (1, 2):
        zipped(tmp_path / f"t/{number}.zip", {"data.csv": FRAME[4 * number :][:4].to_csv(index=False)})
    assert_array_equal(rows_read(tmp_path / "t", target="y"), X)
    with pytest.raises(InputError, match=r"1\.zip is in another archive"):
        fitted(shutil.make_archive(tmp_path / "all", "zip", tmp_path / "t"), target="y")
    with zipfile.ZipFile(tmp_path / "t/1.zip", "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("data.csv", CSV)
    with pytest.raises(InputError, match="several files of one name"):
        fitted(tmp_path / "t", target="y")


def test_a_file_that_is_reached_twice_is_read_once(tmp_path):
    path = write(tmp_path, CSV, "t/a.csv")
    (tmp_path / "t/latest.csv").symlink_to("a.csv")
    (tmp_path / "t/hard.csv").hardlink_to(path)
    for names in (["t"], ["t/a.csv", "t/../t/a.csv"], ["t/a*", "t/*.csv"], ["t", "t/a.csv"]):
        assert_array_equal(rows_read([tmp_path / name for name in names], target="y"), X)


@pytest.mark.parametrize("pattern", ["", "*", "**", "*/*.csv", "**/*.csv", "year=*"])
def test_linked_partitions_and_loops(tmp_path, pattern):
    write_years(table := tmp_path / "t")
    (table / "year=2021").symlink_to((table / "year=2021").rename(tmp_path / "moved"))
    for name, target in {"current": "year=2022", "loop": ".", "year=2020/up": "..", ".#lock": "gone"}.items():
        (table / name).symlink_to(target)
    assert_array_equal(rows_read(table / pattern, target="y"), YEARS[["a", "b", "year"]])
    for target, message in (
        ("gone", "not there"),
        ("year=2023", "not there"),
        ("year=2020", "two partitions"),
    ):
        (table / "year=2023").symlink_to(target)
        with pytest.raises(InputError, match=message):
            fitted(table / pattern, target="y")
        (table / "year=2023").unlink()


def test_links_on_an_sftp_server(tmp_path):
    write(tmp_path, CSV, "t/k=1/a.csv")
    (tmp_path / "t/k=1/latest.csv").symlink_to("a.csv")
    with sftp_server(tmp_path) as (url, options):
        assert_array_equal(rows_read(f"{url}/t", target="y", storage_options=options), X)
        write(tmp_path, CSV, "moved/b.csv")
        (tmp_path / "t/k=2").symlink_to("../moved")
        for end in ("", "/*/*.csv"):
            with pytest.raises(InputError, match="k=2 is a link to a folder"):
                fitted(f"{url}/t{end}", target="y", storage_options=options)


def test_a_link_to_a_folder_above_the_source_is_refused(tmp_path):
    write(tmp_path, CSV, "t/a.csv")
    (tmp_path / "t/up").symlink_to("..")
    with pytest.raises(InputError, match="up is a link to a folder that holds the source"):
        fitted(tmp_path / "t", target="y")


@pytest.mark.skipif(os.geteuid() == 0, reason="The superuser can read any folder.")
def test_an_unreadable_partition_is_refused(tmp_path, request):
    write_years(tmp_path)
    (tmp_path / "year=2021").chmod(0)
    request.addfinalizer(lambda: (tmp_path / "year=2021").chmod(0o700))
    for source in (tmp_path, tmp_path / "*/*.csv"):
        with pytest.raises(StorageError, match="Permission denied"):
            fitted(source, target="y")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=5))
def test_any_links_among_folders_give_each_reachable_file_once(links):
    with tempfile.TemporaryDirectory() as root:
        for number in range(4):
            write(Path(root), CSV, f"{number}/{number}.csv")
        for number, (start, end) in enumerate(links):
            Path(root, f"{start}/link{number}").symlink_to(f"../{end}")
        reached = {0}
        for _ in links:
            reached |= {end for start, end in links if start in reached}
        assert sorted(int(Path(file.path).stem) for file in find_files([f"{root}/0"])) == sorted(reached)


def test_a_store_among_files_is_refused_unless_bigkrr_wrote_it(tmp_path):
    write(tmp_path, CSV)
    fitted(tmp_path, target="y", out=tmp_path / "model", workdir=tmp_path / "work")
    command("predict", tmp_path / "model", tmp_path, "--out", tmp_path / "p.zarr")
    for source in (tmp_path, tmp_path / "*"):
        assert_array_equal(rows_read(source, target="y"), X)
    zarr.save_array(tmp_path / "X.zarr", X)
    for source in (tmp_path, tmp_path / "*"):
        with pytest.raises(InputError, match=r"holds a zarr store, X\.zarr"):
            fitted(source, target="y")


@pytest.mark.parametrize(
    "names", [("1.csv", "2.csv"), ("k=1/p.csv", "k=1/q.csv"), ("1.parquet", "2.parquet")]
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_column_that_only_some_files_have_is_refused_unless_it_is_left_out(tmp_path, names, step):
    for name, frame in zip(names[::step], (FRAME, FRAME.assign(z=range(12))), strict=True):
        write(
            tmp_path, frame.to_csv(index=False) if name.endswith("csv") else frame.to_parquet(), f"t/{name}"
        )
    with pytest.raises(InputError, match=f'{names[::step][0]} has no column "z".*--drop z'):
        fitted(tmp_path / "t", target="y")
    for flags in ({"drop": "z"}, {"features": "a,b"}):
        assert_array_equal(rows_read(tmp_path / "t", target="y", **flags), np.r_[X, X])
    model = fitted(FRAME, target="y", out=tmp_path / "m")
    assert_allclose(predicted(tmp_path / "m", tmp_path / "t").y_pred, np.tile(model.predict(FRAME), 2))


def test_only_the_parts_of_one_file_go_on_under_its_header(tmp_path):
    for folder, names in {
        "split": ("xaa", "xab"),
        "parts": ("p9.csv", "p10.csv"),
        "two": ("a.csv", "b.csv"),
    }.items():
        write(tmp_path, FRAME[:5].to_csv(index=False), f"{folder}/{names[0]}")
        write(tmp_path, FRAME[5:].to_csv(index=False, header=False), f"{folder}/{names[1]}")
    for folder in ("split", "parts"):
        assert_array_equal(rows_read(tmp_path / folder, target="y"), X)
    with pytest.raises(InputError, match=r"b\.csv has no header"):
        fitted(tmp_path / "two", target="y")
    write(tmp_path, "A title\n" + CSV, "parts/p9.csv")
    with pytest.raises(InputError, match=r"p10\.csv has no header"):
        fitted(tmp_path / "parts", target="y", skip_rows=1)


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
