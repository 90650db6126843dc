import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import BudgetError, InputError
from tests.budgets import tight_limit
from tests.tables import learn, make_sales, sales_features, write

SALES = make_sales()


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype({"town": "category", "area": object}),
        lambda frame: frame.astype(str),
        lambda frame: frame.assign(sold=frame.sold.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")),
        lambda frame: frame.assign(tags=[["a", "b"]] * len(frame)),
        pa.Table.from_pandas,
        lambda frame: dd.from_pandas(frame, npartitions=3),
    ],
)
def test_frames_of_any_types(convert):
    assert_allclose(learn(convert(SALES), target="price").train.X.read(), sales_features(SALES), atol=1e-9)


def test_a_dask_frame_is_computed_once_and_stays_aligned():
    calls = []

    def part(number):
        calls.append(number)
        x = np.random.default_rng().normal(size=5 * number)
        return pd.DataFrame({"x": x, "y": 2 * x})

    frame = dd.from_map(part, [2, 0, 3, 1], meta={"x": float, "y": float}).shuffle("x")
    train = learn(frame, target="y", standardize=False).train
    assert sorted(calls) == [0, 1, 2, 3]
    assert_array_equal(2 * train.X.read(), train.y.read())
    assert len(train.X) == 30


def test_a_parquet_folder_is_read_in_natural_order_without_its_index(tmp_path):
    for number, rows in ((2, SALES[:9]), (9, SALES[9:9]), (10, SALES[9:].iloc[:, ::-1])):
        rows.to_parquet(tmp_path / f"part.{number}.parquet", index=True, row_group_size=7)
    write(tmp_path, "", "_SUCCESS")
    for source in (tmp_path, tmp_path / "*.parquet"):
        assert_allclose(learn(source, target="price").train.X.read(), sales_features(SALES), atol=1e-9)


def test_partition_folders_become_a_column(tmp_path):
    SALES.to_parquet(tmp_path / "run=1", partition_cols=["town"])
    X = learn(tmp_path / "run=1", target="price", features="area,change,town,sold").train.X.read()
    assert_allclose(X, sales_features(SALES.sort_values("town", kind="stable")), atol=1e-9)


def test_columns_that_do_not_fit_in_memory_together_are_read_in_bands(tmp_path):
    more = np.random.default_rng(0).normal(size=(len(SALES), 600))
    path = tmp_path / "sales.parquet"
    SALES.join(pd.DataFrame(more).add_prefix("x")).to_parquet(path, row_group_size=25)
    X = learn(path, target="price", memory_limit=tight_limit()).train.X.read()
    assert_allclose(X, np.c_[sales_features(SALES), (more - more.mean(axis=0)) / more.std(axis=0)], atol=1e-9)
    with pytest.raises(BudgetError, match="disk"):  # The bands wait there.
        learn(path, target="price", memory_limit=tight_limit(), disk_limit=1000)


def test_faults_in_parquet_name_the_file(tmp_path):
    SALES.to_parquet(tmp_path / "a.parquet")
    for frame, message in (
        (
            SALES.assign(change=SALES.change.mask(SALES.index == 30, np.inf)),
            'b.parquet, row 31: column "change"',
        ),
        (SALES.drop(columns="town"), 'b.parquet has no column "town"'),
        (SALES.assign(area=SALES.sold), 'b.parquet, row 1: column "area".*of type timestamp'),
    ):
        frame.to_parquet(tmp_path / "b.parquet")
        with pytest.raises(InputError, match=message):
            learn(tmp_path, target="price")
    write(tmp_path, (tmp_path / "a.parquet").read_bytes()[:-20], "b.parquet")
    with pytest.raises(InputError, match=r"b\.parquet is damaged"):
        learn(tmp_path, target="price")
