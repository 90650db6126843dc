"""Lists of numbers and structs are used as the columns that they hold."""

import json

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError, Predictor
from bigkrr.data.tables.frames import FrameTable
from tests.reading import command, fitted, make_frame, predicted, rows_read

FLAT = make_frame().drop(columns="b")
E = np.random.default_rng(1).normal(size=(12, 3))
FRAME, X = FLAT.assign(e=list(E)), np.c_[FLAT.a, E]


def with_cells(cells):
    return pa.table(FLAT).append_column("e", cells)


def as_dask(frame):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame, 3).persist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: FRAME,
        lambda: FLAT.assign(e=E.tolist()),
        lambda: FLAT.assign(e=list(E[:, None])),
        lambda: pa.table(FRAME).to_pandas(types_mapper=pd.ArrowDtype),
        lambda: {"a": FLAT.a, "y": FLAT.y, "e": E},
        lambda: FRAME.to_dict("records"),
        lambda: as_dask(FRAME),
        lambda: pl.from_pandas(FRAME),
        lambda: pl.from_pandas(FLAT).with_columns(e=pl.Series(E)),
        lambda: with_cells(pa.FixedShapeTensorArray.from_numpy_ndarray(E)),
        lambda: with_cells(pa.array([{"x": row[0], "rest": row[1:]} for row in E])),
    ],
)
def test_frames_and_their_parquet_files(make, tmp_path):
    model = fitted(data := make(), target="y")
    assert_array_equal(model.X_fit_, X)
    assert_allclose(np.asarray(model.predict(data)), fitted(X, y=FLAT.y).predict(X))
    if isinstance(data, pa.Table | pl.DataFrame):
        pq.write_table(pa.table(data), tmp_path / "t.parquet", row_group_size=5)
        assert_array_equal(rows_read(tmp_path, target="y"), X)


def test_flags_commands_and_single_rows(tmp_path):
    FRAME.to_parquet(path := tmp_path / "t.parquet")
    assert_array_equal(rows_read(path, target="y", features="E"), E)
    assert_array_equal(rows_read(path, target="y", drop="e[1]"), X[:, [0, 1, 3]])
    assert fitted(path, target="e").predict(FLAT).shape == (12, 3)
    model = fitted(path, target="y", out=tmp_path / "m")
    assert [column.name for column in model.encoding_.columns] == ["a", "e[0]", "e[1]", "e[2]"]
    expected, predictor = model.predict(X), Predictor(tmp_path / "m")
    assert_allclose(predicted(tmp_path / "m", path).y_pred, expected)
    scores = json.loads(command("score", tmp_path / "m", path, "--json").stdout)
    assert_allclose(scores["rmse"], np.sqrt(np.mean((expected - FLAT.y) ** 2)))
    row = {"a": X[0, 0], "e": E[0].tolist()}
    for rows in (row, [row], FRAME.iloc[0], {"a": X[:1, 0], "e": E[:1]}):
        assert_allclose(predictor.predict(rows), expected[:1])
    means = model.predict(np.r_[X[0, 0], E.mean(axis=0)][None])
    for rows in (row | {"e": None}, row | {"e": [None] * 3}, FRAME[:1].assign(e=np.nan)):
        assert_allclose(predictor.predict(rows), means)
    for length in (0, 2, 4):
        with pytest.raises(
            InputError, match=r'row 1: column "e" does not hold a vector of 3 numbers, as at fit'
        ):
            predictor.predict(row | {"e": [1.0] * length})


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.none() | st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=2)), st.booleans())
def test_null_lists_and_elements_are_empty_cells(rows, is_fixed):
    rows = [*rows, [1, 2]]
    cells = pa.array([[0, 0], *rows], pa.list_(pa.int64(), 2 if is_fixed else -1))[1:]
    (batch,) = FrameTable(pa.table({"e": cells})).batches(["e[0]", "e[1]"])
    for index in (0, 1):
        assert batch.cells[f"e[{index}]"].to_pylist() == [row and row[index] for row in rows]


def test_a_first_partition_without_any_list(tmp_path):
    FRAME.assign(e=[None] * 4 + list(E[4:]), k=np.repeat([0, 1, 2], 4)).to_parquet(
        tmp_path, partition_cols="k"
    )
    assert_allclose(rows_read(tmp_path, target="y", features="e"), np.r_[[E[4:].mean(axis=0)] * 4, E[4:]])


@pytest.mark.parametrize("odd", [[], [1.0], [1.0] * 4])
def test_lists_of_unequal_length_are_refused_unless_left_out(tmp_path, odd):
    frame = FLAT.assign(e=[*E[:7].tolist(), odd, *E[8:].tolist()])
    frame[:7].to_parquet(tmp_path / "0.parquet")
    frame[7:].to_parquet(tmp_path / "1.parquet")
    for source, place in ((frame, "frame, row 8"), (tmp_path, "1.parquet, row 1")):
        with pytest.raises(InputError, match=f'(?s){place}: column "e" .* vector of 3.*--drop e'):
            fitted(source, target="y")
        for flags in ({"drop": "e"}, {"features": "a"}):
            assert_array_equal(rows_read(source, target="y", **flags), X[:, :1])


def test_a_kept_list_is_copied_whole(tmp_path):
    fitted(FRAME, target="y", out=tmp_path / "m")
    frame = FRAME.assign(seen=[list(range(n)) for n in range(12)])
    frame.to_parquet(tmp_path / "t.parquet")
    found = predicted(tmp_path / "m", tmp_path / "t.parquet", "--keep", "e,seen", "--keep-types")
    assert_array_equal(found.e.tolist(), E)
    assert list(map(list, found.seen)) == frame.seen.tolist()


def test_lists_that_have_become_text_are_refused():
    for frame in (dd.from_pandas(FRAME, 2), FLAT.assign(e=[*E[1:], 3.0])):
        with pytest.raises(InputError, match=r'"e" holds lists of numbers as text.*--drop e'):
            fitted(frame, target="y")
        assert_array_equal(rows_read(frame, target="y", drop="e"), X[:, :1])


def test_intervals_give_their_ends_and_bins_their_levels():
    frame = FLAT.assign(
        span=pd.IntervalIndex.from_arrays(E[:, 0], E[:, 0] + 1), bin=pd.cut(FLAT.a, [-9, 0, 9])
    )
    assert_array_equal(rows_read(frame, target="y"), np.c_[X[:, :2], E[:, 0] + 1, FLAT.a <= 0, FLAT.a > 0])


def test_a_list_beyond_the_limit_is_refused():
    frame = FLAT.assign(e=[np.zeros(50_001)] * 12)
    with pytest.raises(InputError, match=r"50,001 numbers.*--drop e"):
        fitted(frame, target="y")
    assert_array_equal(rows_read(frame, target="y", drop="e"), X[:, :1])
