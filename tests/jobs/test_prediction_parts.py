"""Predictions that tasks write in parts are those of one pass over the table."""

import dask.config
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import Job
from tests.cli.running import bigkrr
from tests.tables import make_large_sales, write_pieces


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    frame, folder = make_large_sales()[:200_000], tmp_path_factory.mktemp("sales")
    frame.loc[[5, 199_000], "area"] = 1e6
    frame.to_parquet(folder / "sales.parquet", row_group_size=100_000)
    return frame, folder


@pytest.fixture
def plain_model(tmp_path):
    """A model that predicts its column v."""
    values = np.linspace(0, 3000, 20)
    Job(
        pd.DataFrame({"v": values, "y": values}), target="y", kernel="linear", alpha=1e-9, out=tmp_path / "m"
    ).run()
    return tmp_path / "m"


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(("suffix", "kernel"), [("csv", "linear"), ("parquet", "rbf"), ("npy", "linear")])
def test_parts_join_in_order_and_odd_cells_are_counted_over_all(sales, tmp_path, suffix, kernel):
    frame, folder = sales
    model = Job(frame[10:210], target="price", drop=["day"], kernel=kernel, out=tmp_path / "m").run()
    out, keep = tmp_path / f"out.{suffix}", "--keep day --keep-types" * (suffix != "npy")
    with dask.config.set(num_workers=2):
        counts = bigkrr(f"predict {tmp_path}/m {folder} --out {out} {keep} --json")
    if keep:
        written = getattr(pd, f"read_{suffix}")(out)
        assert_array_equal(written.day, frame.day)
    assert_allclose(written.price_pred if keep else np.load(out), model.predict(frame), rtol=1e-7, atol=1e-7)
    assert (counts["n_samples"], counts["out_of_range"], counts["empty_cells"]) == (
        200_000,
        {"area": 2},
        {"area": 1},
    )
    assert counts["unseen_levels"] == {"town": (frame.town == "Bergen").sum()}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", out.name]


def test_classes_are_written_as_their_labels(sales, tmp_path):
    frame, folder = sales
    model = Job(frame[-300:], target="town", features=["price"], kernel="linear", out=tmp_path / "m").run()
    bigkrr(f"predict {tmp_path}/m {folder} --out {tmp_path}/out.parquet")
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet").town_pred, model.predict(frame))


def test_a_file_that_reads_otherwise_alone_is_read_as_the_files_before_it_settle(plain_model, tmp_path):
    folder = write_pieces(tmp_path / "new", ["0,5"], ["1.250"])
    bigkrr(f"predict {plain_model} {folder} --keep x --out {tmp_path}/out.csv")
    assert_allclose(pd.read_csv(tmp_path / "out.csv").y_pred.iloc[[0, -1]], [0.5, 1250], rtol=1e-6)


def test_a_fault_in_a_later_file_is_named_and_leaves_no_output(plain_model, tmp_path):
    folder = write_pieces(tmp_path / "new", ["1"], ["2"], in_1={77: "oops"})
    said = bigkrr(f"predict {plain_model} {folder} --out {tmp_path}/out.csv", status=2)
    assert 'part-1.csv, line 77: column "v" holds "oops"' in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "new"]
