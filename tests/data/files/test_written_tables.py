"""Predictions as other programs read them back."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from pyarrow import parquet

from bigkrr.data.files.writing import write_predictions
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import Folder

READERS = {
    "csv": pd.read_csv,
    "tsv": lambda path: pd.read_csv(path, sep="\t"),
    "parquet": pd.read_parquet,
    "npy": np.load,
    "zarr": lambda path: zarr.open_array(path)[...],
}


def written(path, *tables, is_vector=False):
    write_predictions(iter(tables), Folder(path), is_vector, Budget())
    return READERS[path.suffix[1:]](path)


@pytest.mark.parametrize("suffix", READERS)
def test_no_rows(tmp_path, suffix):
    empty = pa.table({"a": np.empty(0), "b": np.empty(0)})
    assert written(tmp_path / f"two.{suffix}", empty).shape == (0, 2)
    shape = written(tmp_path / f"one.{suffix}", empty.select(["a"]), is_vector=True).shape
    assert shape == ((0,) if suffix in ("npy", "zarr") else (0, 1))


def test_parquet_keeps_types_and_csv_keeps_all_text_inert(tmp_path):
    table = pa.table(
        {
            "id": pa.array([2**62 + 1, None]),
            "when": pa.array([1, 2], pa.timestamp("ns", "Europe/Paris")),
            "level": pa.array(["=1+1", " b "]).dictionary_encode(),
            "note": pa.array(["@x", ""], pa.large_string()),
        }
    )
    written(tmp_path / "p.parquet", table.slice(0, 0), table)
    assert parquet.read_table(tmp_path / "p.parquet").equals(table)
    text = written(tmp_path / "p.csv", table)
    assert (list(text.level), text.note[0]) == (["'=1+1", " b "], "'@x")
