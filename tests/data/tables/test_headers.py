"""Comments, short headers, row names and times, as NumPy, pandas and R write them."""

import csv

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError
from tests.tables import learn, make_sales, sales_features, write

SALES = make_sales().sample(frac=1, random_state=0)
ARRAY = np.random.default_rng(0).normal(size=(12, 3))


def assert_is_array(path, target, **options):
    train = learn(path, target=target, standardize=False, **options).train
    assert_array_equal(np.column_stack([train.X.read(), train.y.read()]), ARRAY)


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("mark", ["# ", "#", "% "])
@pytest.mark.parametrize(
    "comment",
    ["two words", "of three words", "shape 12 3", "y from a", "we model y", "a,b,c", "1\n" * 20 + "ok"],
)
def test_comments_are_neither_rows_nor_the_header(tmp_path, delimiter, mark, comment):
    path, names = tmp_path / "t.txt", delimiter.join("aby")
    np.savetxt(path, ARRAY, delimiter=delimiter, comments=mark, header=comment)
    assert_is_array(path, "column2")
    assert_is_array(path, "column2", no_header=True)
    np.savetxt(path, ARRAY, delimiter=delimiter, comments=mark, header=f"{comment}\n{names}")
    assert_is_array(path, "y")
    if mark != "% ":  # It may be part of a name.
        assert_array_equal(learn(path, target="a").train.y.read()[:, 0], ARRAY[:, 0])
    np.savetxt(
        path, ARRAY, delimiter=delimiter, comments="", header=f"{mark}{comment.split(chr(10))[-1]}\n{names}"
    )
    assert_is_array(path, "y")


def test_comments_below_the_header(tmp_path):
    np.savetxt(tmp_path / "t.txt", ARRAY, header="a b y\nm s kg", footer='the end\n5" disks, and all')
    assert_is_array(tmp_path / "t.txt", "y")
    with pytest.raises(InputError, match="has no column"):
        learn(tmp_path / "t.txt", target="z")


@pytest.mark.parametrize("first", ["#ff0000", "# 1", "#N/A"])
def test_a_row_that_begins_like_a_comment_is_a_row(tmp_path, first):
    others = ["7", "8"] if first == "#N/A" else ["#00ff00", "red"]
    rows = "".join(f"{cell},{i % 2},{i}\n" for i, cell in enumerate([first, *others] * 3))
    for content, target in ((rows, "column2"), (f"#,x,y\n{rows}", "y")):
        assert_array_equal(learn(write(tmp_path, content), target=target).train.y.read()[:, 0], range(9))


def write_table(frame, sep, **options):
    """As R does: the header has no cell for the row names."""
    named = frame.set_axis([str(label + 1) for label in frame.index])
    return named.to_csv(sep=sep, index_label=False, na_rep="NA", **options)


INDEXED = {
    "pandas": SALES.to_csv(),
    "text labels": SALES.rename(index="row {}".format).to_csv(),
    "dates": SALES.set_axis(pd.date_range("2020-01-01", periods=40)).to_csv(),
    "two levels": SALES.set_index([SALES.index % 2, SALES.index // 2]).to_csv(),
    "saved twice": SALES.reset_index(names="Unnamed: 0").to_csv(),
    "write.csv": SALES.rename(index=str).to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "write.table": write_table(SALES, " ", quoting=csv.QUOTE_NONNUMERIC),
    "write.table with commas": write_table(SALES, ",", quoting=csv.QUOTE_NONNUMERIC),
    "write.table without quotes": write_table(SALES, "\t"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", INDEXED)
def test_row_names_are_no_feature(tmp_path, form):
    data = learn(write(tmp_path, INDEXED[form]), target="price")
    assert_allclose(data.train.X.read(), sales_features(SALES), atol=1e-9)
    assert any(note.startswith("Left out, row names") for note in data.encoding.notes)


def test_row_names_in_frames_and_beside_arrays(tmp_path):
    path = write(tmp_path, INDEXED["pandas"])
    for frame in (pd.read_csv(path), pl.read_csv(path), pa.table(SALES), pa.table(SALES.rename_axis("key"))):
        assert_allclose(learn(frame, target="price").train.X.read(), sales_features(SALES), atol=1e-9)
    for name in ("price", None):
        y = write(tmp_path, SALES.price[:12].rename(name).to_csv(), "y.csv")
        assert_array_equal(learn(ARRAY, y=y).train.y.read(), SALES[["price"]][:12])


def test_row_names_in_the_parts_of_a_folder(tmp_path):
    for year, rows in ((2020, SALES[:20]), (2021, SALES[20:])):
        write(tmp_path, rows.reset_index(drop=True).to_csv(), f"year={year}/0.csv")
    assert_allclose(
        learn(tmp_path, target="price", drop="year").train.X.read(), sales_features(SALES), atol=1e-9
    )


def test_an_index_is_a_feature_when_it_is_named(tmp_path):
    keyed = SALES.rename_axis("key")
    for source, name in (
        (write(tmp_path, INDEXED["pandas"]), "column0"),
        (keyed, "key"),
        (pa.table(keyed), "key"),
    ):
        data = learn(source, target="price", features=name, standardize=False)
        assert_array_equal(data.train.X.read()[:, 0], SALES.index)
    assert_array_equal(data.encoding.apply(keyed)[:, 0], SALES.index)


def test_what_may_not_be_row_names_is_warned_of_or_refused(tmp_path):
    for rows in (pd.concat([SALES, SALES]), SALES.set_axis([*range(20)] * 2)):
        assert learn(write(tmp_path, rows.to_csv()), target="price").train.X.shape[1] == 6
    with pytest.warns(UserWarning, match="may be an index.*--drop column0"):
        assert (
            learn(write(tmp_path, SALES.set_axis(["a", "b"] * 20).to_csv()), target="price").train.X.shape[1]
            == 8
        )
    with pytest.warns(UserWarning, match="one cell short"):
        learn(write(tmp_path, "x,y\n1,12,5\n2,13,4\n3,10,1\n"), target="y")
    with pytest.raises(InputError, match="line 2: the row has 3 cell"):
        learn(write(tmp_path, "x y\n1.5 12 5\n2.5 13 4\n"), target="y")


@pytest.mark.parametrize(
    "form",
    [
        "%d/%m/%Y %H.%M.%S",
        "%d.%m.%Y %H.%M",
        "%Y-%m-%dT%H.%M.%S.%fZ",
        "%d/%m/%Y %Hh%M",
        "%Y-%m-%d %H:%M:%S,%f",
    ],
)
def test_times_with_other_marks(tmp_path, form):
    path = write(tmp_path, SALES.to_csv(sep=";", index=False, date_format=form))
    assert_allclose(learn(path, target="price").train.X.read(), sales_features(SALES), atol=1e-9)
