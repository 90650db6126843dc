"""A Delta Lake table gives the rows and columns that the deltalake library reads from it."""

import json
import struct
import sys
import uuid
import zlib
from datetime import date

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError
from tests.cluster.s3 import s3_server
from tests.reading import fitted, make_frame, predicted, rows_read

FRAME, OLD = make_frame(), make_frame(seed=1)


def scanned(path):
    return pa.table(DeltaTable(path).scan())


def assert_reads_as(source, expected, **options):
    found, rows = fitted(source, target="y", **options), rows_read(expected, target="y")
    assert_allclose(sorted(found.X_fit_.tolist()), sorted(rows.tolist()))


def commit(path, *actions):
    version = len(list(path.glob("_delta_log/*.json")))
    (path / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def protocol(*features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    return {"protocol": versions | {"readerFeatures": features, "writerFeatures": features}}


def write_history(path, has_checkpoint):
    """Rows are replaced and deleted, and the table gains a column."""
    write_deltalake(path, OLD.assign(year=2020), partition_by="year")
    write_deltalake(path, FRAME.assign(year=np.repeat([2020, 2021, 2022], 4)), mode="overwrite")
    if has_checkpoint:
        DeltaTable(path).create_checkpoint()
        (path / f"_delta_log/{0:020}.json").unlink()
    DeltaTable(path).delete("a > 0.5")
    write_deltalake(path, OLD.assign(year=[2019, 2023] * 6, z=OLD.a**2), mode="append", schema_mode="merge")
    return scanned(path)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_the_current_rows_and_columns(tmp_path, has_checkpoint):
    rows = write_history(table := tmp_path / "a b#c", has_checkpoint)
    assert 12 < len(rows) < 24
    for source in (table, tmp_path, table / "**/*.parquet", table / "year=*", tmp_path / "*/*/*.parquet"):
        assert_reads_as(source, rows)
    assert_reads_as(table / "year=2020", rows.to_pandas().query("year == 2020"))
    assert_reads_as(DeltaTable(table).file_uris(), rows)
    with pytest.raises(InputError, match="not part of its table"):
        fitted(sorted(table.glob("*/*.parquet")), target="y")
    next((table / "year=2023").iterdir()).unlink()
    for source in (table, table / "*/*.parquet"):
        with pytest.raises(InputError, match="lost its file year=2023"):
            fitted(source, target="y")


def test_a_table_on_s3(tmp_path):
    rows = write_history(tmp_path / "t", has_checkpoint=True)
    with s3_server(tmp_path) as options:
        s3 = fsspec.filesystem("s3", **options)
        s3.put(str(tmp_path / "t"), "bucket/t", recursive=True)
        for end in ("", "/*/*.parquet"):
            assert_reads_as(f"s3://bucket/t{end}", rows, storage_options=options)


def test_a_column_or_a_field_that_no_file_has_yet(tmp_path):
    write_deltalake(tmp_path, pa.table(FRAME.assign(p=[{"u": a} for a in OLD.a])))
    later = pa.table(OLD.assign(p=[{"u": a, "v": a * a} for a in FRAME.a], e=list(OLD.to_numpy()), z=1.0))
    write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    assert_reads_as(tmp_path, scanned(tmp_path))
    model = fitted(tmp_path, target="y", out=tmp_path / "_model")
    DeltaTable(tmp_path).delete("z = 1")
    assert_allclose(predicted(tmp_path / "_model", tmp_path).y_pred, model.predict(scanned(tmp_path)))


@pytest.mark.parametrize(
    "values",
    [
        ["a b/c", None, "x=1%"],
        ["1", "02", "3"],
        [1, None, 3],
        [1.375, 2.125, 980.0],
        [date(2024, 1, d) for d in (1, 2, 3)],
    ],
)
def test_partitions_have_their_types(tmp_path, values):
    rows = pa.table(FRAME).add_column(0, "key", [values * 4])
    write_deltalake(tmp_path / "t", rows, partition_by="key")
    assert_reads_as(tmp_path / "t", rows, out=tmp_path / "m")
    found = predicted(tmp_path / "m", tmp_path / "t", "--keep", "a,key", "--keep-types")
    pd.testing.assert_series_equal(found.set_index("a").key[FRAME.a], rows.to_pandas().set_index("a").key)


def test_reader_features_and_damaged_logs(tmp_path):
    write_deltalake(tmp_path, FRAME)
    commit(
        tmp_path, protocol("deletionVectors", "columnMapping", "vacuumProtocolCheck")
    )  # Allowed, but not used.
    assert_array_equal(rows_read(tmp_path, target="y"), FRAME[["a", "b"]])
    for action in (
        protocol("typeWidening"),
        protocol("ofTheFuture"),
        {"protocol": {"minReaderVersion": 4, "minWriterVersion": 7}},
        {"add": {"size": 1}},
    ):
        (tmp_path / f"_delta_log/{1:020}.json").write_text(json.dumps(action))
        with pytest.raises(
            InputError, match=r"Delta Lake table (with the reader feature|that deltalake cannot)"
        ):
            fitted(tmp_path, target="y")


def test_deletion_vectors_are_refused_with_a_way_out(tmp_path):
    write_deltalake(table := tmp_path / "t", FRAME)
    log = (table / f"_delta_log/{0:020}.json").read_text().splitlines()
    (add,) = (action["add"] for action in map(json.loads, log) if "add" in action)
    # One 64-bit Roaring bitmap that holds row 3, in the file of the zero UUID.
    bitmap = struct.pack("<iqi2i2hih", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 3)
    stored = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (table / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(stored)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1, "sizeInBytes": len(bitmap)}
    removal = {"remove": {"path": add["path"], "dataChange": True}}
    commit(
        table,
        protocol("deletionVectors"),
        removal,
        {"add": add | {"deletionVector": vector | {"cardinality": 1}}},
    )
    fsspec.filesystem("memory").put(str(table), url := f"memory://{tmp_path.name}", recursive=True)
    for source in (table, url):
        with pytest.raises(InputError, match=r"with deletion vectors.*\.scan\(\)"):
            fitted(source, target="y")
    assert_array_equal(rows_read(scanned(table), target="y"), FRAME.drop(3)[["a", "b"]])


def test_column_mapping_is_refused_with_a_way_out(tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, FRAME.assign(k="x"), partition_by="k", configuration=mapped)
    for source in (tmp_path, next(tmp_path.glob("??"))):
        with pytest.raises(InputError, match=r"with column mapping.*\.scan\(\)"):
            fitted(source, target="y")
    assert_array_equal(rows_read(scanned(tmp_path), target="y"), FRAME[["a", "b"]])


def test_the_missing_library_is_named(tmp_path, monkeypatch):
    write_deltalake(tmp_path, FRAME)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match="pip install deltalake"):
        fitted(tmp_path, target="y")
