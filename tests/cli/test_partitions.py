"""`predict --partition-by`: pyarrow and DuckDB read the folder as they read the one file."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyarrow import dataset, parquet

from bigkrr import Job
from bigkrr.data.files.writing import write_partitions
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import Folder
from tests.budgets import tight_limit
from tests.cli.running import bigkrr

ODD = [
    "a/b",
    "..",
    "../../up",
    "",
    None,
    "/",
    ".",
    "a=b",
    "50%",
    "%2F",
    "a b+c",
    "Tromsø",
    "NULL",
    "null",
    "a\\b",
    "_x",
    "*",
    "'\n",
]
TABLE = pd.DataFrame(
    {"id": range(54), "shop": ODD * 3, "year": [2024, 2025] * 27, "x": np.linspace(0, 1, 54)}
)
PREDICT = "predict model new.parquet --keep id --keep-types"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Job(TABLE[["x"]].assign(y=TABLE.x**2), target="y", out="model").run()
    TABLE.to_parquet("new.parquet")


def by_id(table, columns):
    return table.select(columns).sort_by("id").to_pylist()


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("keys", ["shop", "year,SHOP"])
def test_readers_get_the_unpartitioned_rows(keys):
    bigkrr(f"{PREDICT} --keep {keys} --out whole.parquet")
    whole, before = parquet.read_table("whole.parquet"), files_in(".")
    assert bigkrr(f"{PREDICT} --partition-by {keys} --out out --json")["n_samples"] == 54
    assert {path.parts[0] for path in files_in(".").keys() - before.keys()} == {"out"}
    for read in (
        dataset.dataset("out", partitioning="hive").to_table(),
        pa.table(duckdb.sql("from read_parquet('out/**/*.parquet', hive_partitioning = true)")),
    ):
        assert by_id(read, whole.column_names) == by_id(whole, whole.column_names)


@settings(max_examples=15)
@given(st.lists(st.none() | st.text(max_size=6), min_size=1, max_size=5), st.sampled_from(["k", "a/b c=%"]))
@example(ODD, "k")
def test_any_text_stays_text(tmp_path_factory, values, key):
    out = tmp_path_factory.mktemp("texts") / "out"
    table = pa.table({key: pa.array(values, pa.string()), "id": range(len(values))})
    write_partitions(iter([table[:1], table[1:]]), [key], Folder(out), Budget(), False)
    hive = dataset.partitioning(pa.schema([table.field(0)]), flavor="hive")
    assert by_id(dataset.dataset(out, partitioning=hive).to_table(), [key, "id"]) == table.to_pylist()
    assert all(len(path.relative_to(out).parts) == 2 for path in out.parent.rglob("*.parquet"))


def test_more_rows_than_are_held_keep_their_order():
    ids = np.arange(3_000_000)
    batches = (pa.table({"k": part % 2, "id": part}) for part in np.split(ids, 10))
    write_partitions(batches, ["k"], Folder("out"), Budget.parse(tight_limit(), None), False)
    assert len(list(Path("out/k=1").iterdir())) > 1
    np.testing.assert_array_equal(parquet.read_table("out/k=1")["id"], ids[1::2])


def test_whole_or_not_at_all():
    bigkrr(f"{PREDICT} --partition-by shop --out out")
    before = files_in(".")
    assert "already exists" in bigkrr(f"{PREDICT} --partition-by year --out out", 2)
    for last, words in (("long" * 99, "too long"), ("__HIVE_DEFAULT_PARTITION__", "empty cell")):
        TABLE.assign(shop=["a"] * 53 + [last]).to_parquet("new.parquet")
        for out in ("out", "other"):
            assert words in bigkrr(f"{PREDICT} --partition-by shop --out {out} --overwrite", 2)
    TABLE.to_parquet("new.parquet")
    assert files_in(".") == before
    bigkrr(f"{PREDICT} --partition-by year --out out --overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == ["_SUCCESS", "year=2024", "year=2025"]


def test_no_rows():
    TABLE[:0].to_parquet("new.parquet")
    bigkrr(f"{PREDICT} --partition-by shop --out out")
    assert parquet.read_table("out").column_names == ["id", "shop", "y_pred"]


def test_refusals():
    TABLE.to_parquet("mine", partition_cols=["year"])
    bigkrr(f"{PREDICT} --partition-by year --out added")
    Path("added/notes.txt").write_text("mine")
    for out in ("mine", "added"):
        assert "left as it is" in bigkrr(f"{PREDICT} --partition-by year --out {out} --overwrite", 2)
    assert "folder of Parquet files" in bigkrr(f"{PREDICT} --partition-by year --out p.csv", 2)
    assert 'no column "month"' in bigkrr(f"{PREDICT} --partition-by month --out out", 2)
    assert "no column in the files" in bigkrr("predict model new.parquet --partition-by y_pred --out out", 2)
    pd.DataFrame({"id": range(10_001), "x": 0.5, "_k": 1}).to_parquet("new.parquet")
    assert "more than 10,000" in bigkrr(f"{PREDICT} --partition-by id --out out", 2)
    assert "Readers skip" in bigkrr(f"{PREDICT} --partition-by _k --out out", 2)
    assert not Path("out").exists()
