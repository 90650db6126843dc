import csv
import io
import os

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from numpy.testing import assert_array_equal
from scipy import sparse

from bigkrr import InputError, StorageError
from bigkrr.data.files.writing import require_writable, write_predictions
from bigkrr.rows.sources import MappedRows
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import Folder
from tests.budgets import tight_limit
from tests.tables import learn, write

X = np.random.default_rng(0).normal(size=(23, 3))
y = X.sum(axis=1)


def assert_holds_the_arrays(data, **options):
    train = learn(data, standardize=False, **options).train
    block = train.X.read()
    assert_array_equal(block.toarray() if train.X.is_sparse else block, X)
    assert_array_equal(train.y.read()[:, 0], y)
    assert train.y.is_vector
    return train


def test_npy_files_are_mapped(tmp_path):
    for name, array in {"X": X, "y": y, "both": np.c_[X, y], "p2": X[:9], "p10": X[9:]}.items():
        np.save(tmp_path / name, array)
    np.savetxt(tmp_path / "y.txt", y)
    assert isinstance(assert_holds_the_arrays(tmp_path / "X.npy", y=tmp_path / "y.npy").X, MappedRows)
    assert_holds_the_arrays(tmp_path / "p*.npy", y=tmp_path / "y.txt")
    assert_holds_the_arrays(tmp_path / "both.npy", target="column3")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_npz_members_are_not_loaded(tmp_path, save):
    save(tmp_path / "data.npz", x=np.asfortranarray(X), Y=y, w=y**2, X_test=X[:2])
    assert_array_equal(assert_holds_the_arrays(tmp_path / "data.npz", weight="w").weights.read()[:, 0], y**2)
    large = np.asfortranarray(np.tile(X, (50, 1100)))  # 30 MB
    save(tmp_path / "data.npz", x=large, Y=np.tile(y, 50))
    train = learn(tmp_path / "data.npz", standardize=False, memory_limit=tight_limit()).train
    assert isinstance(train.X, MappedRows)
    assert_array_equal(train.X.read(), large)
    assert_array_equal(train.y.read()[:, 0], np.tile(y, 50))


def test_sparse_npz_and_zarr(tmp_path):
    sparse.save_npz(tmp_path / "X.npz", sparse.csc_matrix(X))
    zarr.save_group(tmp_path / "data", X=X, y=y)
    assert assert_holds_the_arrays(tmp_path / "X.npz", y=tmp_path / "data").X.is_sparse
    assert_holds_the_arrays(tmp_path / "data")
    assert_holds_the_arrays(tmp_path / "data/X", y=tmp_path / "data/y")


def test_urls(tmp_path):
    root = f"memory://{tmp_path.name}"
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    frame.to_csv(f"{root}/data.csv.gz", index=False)
    frame.to_parquet(f"{root}/folder/part.parquet")
    with fsspec.open(f"{root}/X.npy", "wb") as file:
        np.save(file, X)
    assert_holds_the_arrays(f"{root}/data.csv.gz", target="y")
    assert_holds_the_arrays(f"{root}/folder", target="y")
    assert_holds_the_arrays(f"{root}/X.npy", y=y)
    with pytest.raises(InputError, match="not a usable URL"):
        learn("nonesuch://data.csv", target="y")
    write_predictions(iter([pa.table({"p": y})]), Folder(f"{root}/p.npy"), True, Budget())
    assert_array_equal(np.load(io.BytesIO(fsspec.filesystem("memory").cat(f"{root}/p.npy"))), y)


def test_unusable_sources_name_the_cause(tmp_path):
    np.savez(tmp_path / "pickled.npz", X=np.array([[{}]]), y=y[:1])
    np.savez(tmp_path / "short.npz", X=X, y=y[:5])
    np.savez(tmp_path / "nan.npz", X=np.where(X > 1, np.nan, X), y=y)
    np.savez(tmp_path / "other.npz", features=X, y=y)
    np.save(tmp_path / "X.npy", X)
    write(tmp_path, (tmp_path / "X.npy").read_bytes()[:-8], "cut.npy")
    write(tmp_path, "text", "text.npz")
    write(tmp_path, "", "notes/README.md")
    write(tmp_path, "", "book.xls")
    os.mkfifo(tmp_path / "pipe.csv")
    for name, message in {
        "pickled.npz": "pickled objects",
        "short.npz": "has 23 rows, but y in .* has 5",
        "nan.npz": "X in .* contains NaN at row",
        "other.npz": 'no array named "X"',
        "X.npy": "holds no y",
        "cut.npy": "cannot be read as an array",
        "text.npz": "damaged",
        "book.xls": "Save it as CSV",
        "notes": "holds no data file",
        "pipe.csv": "a pipe",
        "absent*.csv": "no such file",
    }.items():
        with pytest.raises(InputError, match=message):
            learn(tmp_path / name)


def batches():
    return (
        pa.table({"a": X[start : start + 5, 0], "b": X[start : start + 5, 1]}) for start in range(0, 23, 5)
    )


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("p.csv", lambda path: np.loadtxt(path, delimiter=",", skiprows=1)),
        ("p.tsv", lambda path: np.loadtxt(path, delimiter="\t", skiprows=1)),
        ("p.parquet", pd.read_parquet),
        ("p.npy", np.load),
        ("p.zarr", zarr.load),
    ],
)
def test_predictions_are_written_whole_or_not_at_all(tmp_path, name, read):
    def failing():
        yield next(batches())
        raise OSError(28, "No space left on device")

    out = Folder(tmp_path / name)
    write_predictions(batches(), out, False, Budget())
    with pytest.raises((StorageError, OSError)):
        write_predictions(failing(), out, False, Budget())
    assert_array_equal(read(tmp_path / name), X[:, :2])
    assert os.listdir(tmp_path) == [name]
    require_writable(out, overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        require_writable(out, overwrite=False)


def test_batches_need_not_line_up_with_the_chunks(tmp_path):
    values = np.random.default_rng(0).normal(size=(600_001, 2))
    parts = (pa.table({"a": part[:, 0], "b": part[:, 1]}) for part in np.array_split(values, 7))
    write_predictions(parts, Folder(tmp_path / "p.zarr"), False, Budget())
    written = zarr.open_array(tmp_path / "p.zarr")
    assert 1 < written.nchunks < 7
    assert_array_equal(written[:], values)


@pytest.mark.parametrize("name", ["mine.zarr", "mine.csv"])
def test_a_folder_that_is_not_ours_is_never_replaced(tmp_path, name):
    write(tmp_path, "precious", f"{name}/thesis.txt")
    with pytest.raises(InputError, match="left as it is"):
        require_writable(Folder(tmp_path / name), overwrite=True)


def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@x", " =1", "\t1"], ["-1.5", "007", 'a,"b"\nc']
    table = pa.table({"=name": formulas + harmless, 'a"b,': [-1.5] * 9})
    write_predictions(iter([table]), Folder(tmp_path / "p.csv"), True, Budget())
    with open(tmp_path / "p.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", 'a"b,']
    assert rows == [[cell, "-1.5"] for cell in [f"'{formula}" for formula in formulas] + harmless]
