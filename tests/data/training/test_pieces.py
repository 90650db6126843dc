"""A table whose pieces are scanned side by side gives what one pass over it would."""

import dask.config
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError
from tests.budgets import tight_limit
from tests.tables import inputs, learn, make_large_sales, sales_features, write_pieces


def column_v(folder, **options):
    data = learn(folder, target="y", drop=["pad"], standardize=False, **options)
    column = data.encoding.columns[0]
    return column, np.split(data.train.X.read()[:, : column.width], len(list(folder.iterdir())))


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    frame, path = make_large_sales(), tmp_path_factory.mktemp("sales") / "sales.parquet"
    frame.to_parquet(path, row_group_size=50_000)
    assert len(inputs().open(path).pieces()) == 4
    return frame, path


@pytest.mark.parametrize("is_staged", [False, True])
def test_row_groups_give_the_features_that_pandas_does(sales, tmp_path, is_staged):
    frame, path = sales
    if is_staged:  # Constants take room among the values, and give no feature.
        frame.assign(**dict.fromkeys("abcdefghijkl", 0.1)).to_parquet(
            path := tmp_path / "wide.parquet", row_group_size=90_000
        )
    reader = inputs(
        target="price", holdout=0.25, drop=["day"], memory_limit=tight_limit() if is_staged else None
    )
    data = reader.training_set(path, False)
    is_held = frame.price.isin(data.test.y.read()[:, 0])
    assert is_held.sum() == len(frame) // 4
    assert bool(reader.budget.staged) == is_staged
    assert_allclose(data.train.X.read(), sales_features(frame[~is_held]), atol=1e-9)
    rows = np.random.default_rng(0).integers(is_held.sum(), size=100)
    assert_allclose(data.test.X.take(rows), sales_features(frame[is_held], frame[~is_held])[rows], atol=1e-9)


def test_no_bit_depends_on_the_threads_or_on_the_pieces(sales):
    frame, path = sales
    expected = learn(frame, target="price")
    for threads in (1, 3):
        with dask.config.set(num_workers=threads):
            data = learn(path, target="price")
        assert data.encoding.to_json() == expected.encoding.to_json()
        assert_array_equal(data.train.X.read(), expected.train.X.read())


def test_labels_and_groups_keep_their_meaning_from_piece_to_piece(sales):
    frame, path = sales
    data = learn(path, True, target="town", features=["price"], groups="day", holdout=0.3, standardize=False)
    known = frame.set_index("price")
    train, test = (known.loc[part.X.read()[:, 0]] for part in (data.train, data.test))
    assert_array_equal(data.encoding.target.decode(data.train.y.read()[:, 0]), train.town)
    assert not set(train.day) & set(test.day)
    assert len(test) == pytest.approx(0.3 * len(frame), rel=0.05)


def test_a_column_takes_its_kind_from_the_first_piece_that_fills_it(tmp_path):
    column, parts = column_v(write_pieces(tmp_path, [""], ["b", "a"], ["7", "8"]))
    assert column.levels == ("7", "8", "a", "b")
    assert_allclose(parts[0][0], 0.25)
    assert_array_equal([part[:2].argmax(axis=1) for part in parts[1:]], [[3, 2], [0, 1]])


def test_a_later_piece_reads_numbers_as_an_earlier_one_has_settled(tmp_path):
    _, parts = column_v(write_pieces(tmp_path, ["3", "4"], ["0,5"], ["1.250", "2.375"]))
    assert_array_equal([part[:2, 0] for part in parts], [[3, 4], [0.5, 0.5], [1250, 2375]])


def test_na_is_a_level_in_every_piece_or_in_none(tmp_path):
    column, parts = column_v(write_pieces(tmp_path, [""], ["EU", "NA"], ["NA"]))
    assert column.levels == ("EU", "NA")
    assert_array_equal(parts[2].mean(axis=0), [0, 1])


@pytest.mark.parametrize("threads", [1, 3])
def test_the_first_fault_is_named_with_its_file_line_and_column(tmp_path, threads):
    write_pieces(tmp_path, ["1", "2"], ["3"], ["4"], in_1={3900: "oops"}, in_2={2: "worse"})
    with (
        dask.config.set(num_workers=threads),
        pytest.raises(InputError, match=r'part-1.csv, line 3900: column "v" holds "oops" among numbers'),
    ):
        column_v(tmp_path)


def test_a_fault_in_a_later_row_group_is_named_by_its_row_in_the_file(sales, tmp_path):
    frame = sales[0].assign(area=sales[0].area.mask(sales[0].index == 250_007, np.inf))
    frame[:100].to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "b.parquet", row_group_size=3000)
    with pytest.raises(InputError, match=r'b.parquet, row 250008: column "area" holds "inf"'):
        learn(tmp_path, target="price")


def test_names_of_rows_and_dropped_rows_are_counted_over_all_the_pieces(tmp_path):
    n = 300_000
    x = np.random.default_rng(0).normal(size=n)
    frame = pd.DataFrame({"note": np.char.add("n", np.arange(n).astype(str)), "x": x, "y": x})
    frame.loc[::1000, "y"] = frame.loc[1::3000, "x"] = np.nan
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=170_000)
    notes = " ".join(learn(tmp_path, target="y").encoding.notes)
    assert "Left out, text of too many levels: note." in notes
    assert "Rows dropped for having no target: 300." in notes
    assert "filled with the mean: x (100)." in notes
