"""A file is read as what it is, whatever its name, or refused as what it is."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import sys
import tarfile
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.kernel_ridge import KernelRidge

from bigkrr import BudgetError, InputError
from tests.reading import SPARK, command, fitted, make_frame, predicted, rows_read
from tests.tables import make_sales, sales_features, write

FRAME = make_frame()
X, y, CSV = FRAME[["a", "b"]].to_numpy(), FRAME.y.to_numpy(), FRAME.to_csv(index=False).encode()
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
    "lz4": partial(pa.compress, codec="lz4", asbytes=True),
}


@pytest.mark.parametrize("suffix", PACKERS)
def test_compression(tmp_path, suffix):
    packed = PACKERS[suffix](CSV)
    for name in (f"folder/t.csv.{suffix}", "t.csv"):
        assert_array_equal(rows_read(write(tmp_path, packed, name), target="y"), X)
    assert_array_equal(rows_read(tmp_path / "folder", target="y"), X)
    with pytest.raises(InputError, match="damaged"):
        fitted(write(tmp_path, packed[:-10], f"cut.csv.{suffix}"), target="y")


@pytest.mark.parametrize("name", ["df.parquet.gzip", "df.parquet.gz", "df.snappy", "df", "df.csv"])
def test_parquet_under_any_name(tmp_path, name):
    FRAME.to_parquet(tmp_path / name, compression="gzip")
    assert_array_equal(rows_read(tmp_path / name, target="y"), X)
    assert_array_equal(rows_read(tmp_path, target="y"), X)


def test_arrays_under_any_name(tmp_path):
    with open(tmp_path / "X.bin", "wb") as one, open(tmp_path / "both", "wb") as both:
        np.save(one, X)
        np.savez(both, X=X, y=y)
    assert_array_equal(rows_read(tmp_path / "X.bin", y=y), X)
    assert_array_equal(rows_read(tmp_path / "both"), X)


@pytest.mark.parametrize("header", ["PAR1,PAR2", "BZh,b", "ORC,b", "CDF,b", "[m],[s]", "MATLAB,b"])
def test_a_header_is_not_taken_for_a_signature(tmp_path, header):
    assert_array_equal(rows_read(write(tmp_path, CSV.replace(b"a,b", header.encode())), target="y"), X)


def test_a_signed_url(tmp_path):
    write(tmp_path, gzip.compress(CSV), "t.csv.gz")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/t.csv.gz?sig=a.json&path=k=v/x"
            assert_array_equal(rows_read(url, target="y"), X)
        finally:
            server.shutdown()


def to_sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        FRAME.to_sql("t", connection)


def to_tar(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(__file__, "t.csv")


@pytest.mark.parametrize(
    ("save", "name", "message"),
    [
        (lambda path: scipy.io.savemat(path, {"X": X}, appendmat=False), "t", "MATLAB.*loadmat"),
        (FRAME.to_stata, "t.dta", "Stata.*read_stata"),
        (partial(FRAME.to_stata, version=118), "t", "Stata"),
        (
            lambda path: path.write_text("% Iris\n\n@RELATION iris\n@ATTRIBUTE a REAL\n"),
            "t",
            "ARFF.*loadarff",
        ),
        (lambda path: scipy.io.mmwrite(path, X), "t.mtx", "Matrix Market"),
        (lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "t", "HDF5"),
        (FRAME.to_feather, "t", "Feather"),
        (FRAME.to_orc, "t", "ORC"),
        (FRAME.to_pickle, "t.gz", "pickle"),
        (partial(FRAME.to_json, orient="records", lines=True), "0.part", "JSON"),
        (to_sqlite, "t.db", "database"),
        (to_tar, "t.tar.gz", "tar.*Unpack"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, save, name, message):
    save(tmp_path / name)
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=f"{name} is an? .*{message}"):
            fitted(source, target="y")


def test_hadoop_codecs_are_refused_by_name():
    with pytest.raises(InputError, match="Hadoop"):
        fitted(SPARK / "snappy", target="y")


def test_a_workbook(tmp_path):
    sales = make_sales()
    with pd.ExcelWriter(tmp_path / "sales.xlsx") as writer:
        pd.DataFrame().to_excel(writer, sheet_name="Empty")
        FRAME.to_excel(writer, sheet_name="Other")
        sales.to_excel(writer, sheet_name="Sales", index=False, startrow=2)
        writer.sheets["Sales"]["A1"] = "Houses sold"
    with pytest.warns(UserWarning, match='left out the sheet "Other"'):
        model = fitted(tmp_path / "sales.xlsx", target="price", standardize=True, out=tmp_path / "m")
    assert_allclose(model.X_fit_, sales_features(sales), atol=1e-9)
    sales.to_csv(tmp_path / "sales.csv", sep=";", decimal=",")
    for name in ("sales.xlsx", "sales.csv"):
        assert_allclose(predicted(tmp_path / "m", tmp_path / name).price_pred, model.predict(sales))


def test_the_sheets_of_one_table_are_all_read(tmp_path):
    def workbook(second, state="visible", **options):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
            FRAME[:5].to_excel(writer, sheet_name="Jan", index=False)
            second.to_excel(writer, sheet_name="February", index=False, **options)
            writer.sheets["February"].sheet_state = state
        return tmp_path / "t.xlsx"

    model = fitted(workbook(FRAME[5:].iloc[:, ::-1]), target="y", out=tmp_path / "m")
    assert_array_equal(model.X_fit_, X)
    assert_allclose(predicted(tmp_path / "m", tmp_path / "t.xlsx").y_pred, model.predict(FRAME))
    for second, options, message in (
        (FRAME[5:], {"state": "hidden"}, "is hidden"),
        (FRAME[:6], {}, "repeats its rows"),
        (FRAME[5:], {"header": False}, "has no header"),
        (FRAME[5:].drop(columns="b"), {}, 'has no column "b"'),
    ):
        with pytest.raises(InputError, match=f'sheet "February" .*{message}'):
            fitted(workbook(second, **options), target="y")


def test_a_workbook_without_its_library_names_that(tmp_path, monkeypatch):
    FRAME.to_excel(tmp_path / "t.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match="pip install openpyxl,"):
        fitted(tmp_path / "t.xlsx", target="y")


def test_faults_in_a_workbook(tmp_path):
    FRAME.astype(object).mask(FRAME.a.eq(FRAME.a[3]), "#DIV/0!").to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(InputError, match=r"t\.xlsx, line 5: .*#DIV/0!"):
        fitted(tmp_path / "t.xlsx", target="y")
    with pytest.raises(InputError, match="damaged"):
        fitted(write(tmp_path, CSV, "text.xlsx"), target="y")


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("pack", [bytes, PACKERS["bz2"], PACKERS["zst"]], ids=["plain", "bz2", "zst"])
def test_libsvm_at_fit_predict_and_score(tmp_path, zero_based, pack):
    dump_svmlight_file(
        rows := np.maximum(X, 0), y, text := io.BytesIO(), zero_based=zero_based, query_id=[1] * 12
    )
    path, model = write(tmp_path, pack(text.getvalue()), "train.txt"), tmp_path / "model"
    command(
        "fit",
        path,
        "--kernel",
        "linear",
        "--alpha",
        1,
        "--no-standardize",
        "--no-intercept",
        "--out",
        model,
    )
    expected = KernelRidge(alpha=1).fit(rows, y).predict(rows)
    assert_allclose(predicted(model, path).iloc[:, 0], expected, atol=1e-6)
    scores = json.loads(command("score", model, path, "--json").stdout)
    assert_allclose(scores["rmse"], np.sqrt(np.mean((expected - y) ** 2)), rtol=1e-5)


def test_libsvm_takes_its_width_from_the_model(tmp_path):
    model = fitted(np.c_[X, X], y=y, out=tmp_path / "m")
    for text, row in (("0 0:1 2:3", [1, 0, 3, 0]), ("0 2:3 4:1", [0, 3, 0, 1]), ("0 2:3", [0, 3, 0, 0])):
        assert_allclose(predicted(tmp_path / "m", write(tmp_path, text)).iloc[:, 0], model.predict([row]))
    assert (
        "counting from 1"
        in command("predict", tmp_path / "m", tmp_path / "table.csv", "--out", tmp_path / "p.csv").output
    )
    with pytest.raises(AssertionError, match="has 5 features, but the model was fitted on 4"):
        predicted(tmp_path / "m", write(tmp_path, "0 5:1"))
    assert not len(predicted(tmp_path / "m", write(tmp_path, "", "none.libsvm")))


def test_libsvm_parts_differ_in_width_and_share_their_first_index(tmp_path):
    for number, text in enumerate(["\ufeff1.5 1:0.5\r\n2\r\n", "", "# A note\n-1 0:2 3:1e-2 # b\n"]):
        write(tmp_path, text, f"part-{number}")
    assert_array_equal(fitted(tmp_path).X_fit_.toarray(), [[0, 0.5, 0, 0], [0, 0, 0, 0], [2, 0, 0, 0.01]])
    assert_array_equal(fitted(SPARK / "libsvm").X_fit_.toarray()[2:4], [[0, 3, 0], [3, 1, 6]])


def test_libsvm_with_long_lines_and_with_faults(tmp_path):
    wide = sparse.random(3, 9000, 1, random_state=0).tocsr()
    dump_svmlight_file(wide, y[:3], str(tmp_path / "wide"))
    assert_allclose(fitted(tmp_path / "wide").X_fit_.toarray(), wide.toarray())
    for text in ("1,2 1:0.5 2:1\n3 1:1\n", "1 1:0.5 2:1\n3 1:one\n", "1 1:nan 2:1\n3 1:1\n"):
        with pytest.raises(InputError, match=r"cannot be read as libsvm|NaN at row 0"):
            fitted(write(tmp_path, text))
    odds = write(tmp_path, "5 3:1\n7 2:1\n" * 3)
    assert rows_read(odds, target="column0", delimiter="space", no_header=True).shape == (6, 2)
    times = write(tmp_path, "".join(f"{i} 1{i}:30\n" for i in range(9)), "times.txt")
    assert_array_equal(np.diff(rows_read(times, target="column0")[:, 0]), 3600)


def test_unpacked_arrays_count_against_the_disk_limit_together(tmp_path):
    np.save(packed := io.BytesIO(), np.zeros((100, 1000)))  # 800 kB, and 1 kB packed.
    for name in ("0.npy.gz", "1.npy.gz"):
        write(tmp_path, gzip.compress(packed.getvalue()), name)
    fitted(tmp_path / "0.npy.gz", y=np.ones(100), disk_limit="1MB")
    with pytest.raises(BudgetError, match=r"unpacked .*1\.npy\.gz.*disk_limit"):
        fitted(tmp_path, y=np.ones(200), disk_limit="1MB")
