"""New rows are matched by name in any container, and plain values need no frame library."""

import json
import subprocess
import sys
import warnings
from collections import OrderedDict, defaultdict
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bigkrr import InputError
from bigkrr.data.encoding.table_encoding import by_name
from tests.tables import learn, make_sales, sales_features, write

SALES = make_sales()
NEW = make_sales(12, seed=1)
CONTAINERS = {
    "polars": pl.from_pandas,
    "polars categories": lambda frame: pl.from_pandas(frame).cast({"town": pl.Categorical}),
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "duckdb": lambda frame: duckdb.connect().from_df(frame),
    "stream": lambda frame: pa.Table.from_pandas(frame).to_reader(5),
    "dict of lists": lambda frame: frame.to_dict("list"),
    "dict of arrays": lambda frame: {name: frame[name].to_numpy() for name in frame},
    "dict of series": lambda frame: frame.to_dict("series"),
    "dict of dicts": lambda frame: frame.to_dict(),
    "list of dicts": lambda frame: frame.to_dict("records"),
    "list of dicts without their empty cells": lambda frame: [
        r.dropna().to_dict() for _, r in frame.iterrows()
    ],
    "list of series": lambda frame: [row for _, row in frame.iterrows()],
    "named tuples": lambda frame: list(frame.itertuples(index=False)),
    "structured array": lambda frame: frame.to_records(index=False),
}


@pytest.fixture(scope="module")
def encoding():
    return learn(SALES, target="price").encoding


@pytest.mark.parametrize("container", CONTAINERS)
def test_columns_are_found_by_name(encoding, container):
    convert = CONTAINERS[container]
    assert_allclose(encoding.apply(convert(NEW.iloc[:, ::-1])), sales_features(NEW, SALES), atol=1e-9)
    assert_allclose(by_name(convert(NEW), ["price", "change"]), NEW[["price", "change"]])
    assert_allclose(learn(convert(SALES), target="price").train.X.read(), sales_features(SALES), atol=1e-9)
    with pytest.raises(InputError, match='no column "change"'):
        encoding.apply(convert(NEW.drop(columns="change")))


def test_one_row(encoding):
    series = NEW.iloc[0, ::-1]
    row = series.to_dict()
    shouted = {f"{name.upper()} ": cell for name, cell in row.items()}
    record = NEW.to_records()[0]
    for Z in (series, row, [row], shouted, OrderedDict(row), row | {"tags": [1, 2]}, record, [record]):
        assert_allclose(encoding.apply(Z), sales_features(NEW[:1], SALES), atol=1e-9)
    assert_allclose(encoding.apply([row, shouted]), sales_features(NEW.iloc[[0, 0]], SALES), atol=1e-9)
    with pytest.raises(InputError, match='no column "change"'):
        encoding.apply(defaultdict(float, series.drop("change")))
    with pytest.raises(InputError, match="same length"):
        encoding.apply(row | {"area": [1, 2], "change": [1, 2, 3]})


def test_no_rows_give_no_features(encoding):
    for Z in (
        NEW[:0],
        pd.DataFrame(),
        pl.DataFrame(),
        pa.table(NEW)[:0].to_reader(),
        [],
        NEW[:0].to_dict("list"),
    ):
        assert encoding.apply(Z).shape == (0, 6)


def test_what_has_no_names_goes_by_position(encoding):
    cells = NEW.drop(columns="price").to_numpy()
    for Z in (cells, cells.tolist()):
        assert_allclose(encoding.apply(Z), sales_features(NEW, SALES), atol=1e-9)
    for Z in (np.eye(2), pd.DataFrame(np.eye(2))):
        assert by_name(Z, ["a", "b"]) is Z
    assert_allclose(by_name(NEW.price, ["price"]), NEW[["price"]])


def test_plain_values_import_no_frame_library(encoding):
    script = """
import datetime, json, sys
import numpy as np
from bigkrr.data.encoding import encoding_from_json
from bigkrr.data.encoding.table_encoding import by_name
table, array = map(encoding_from_json, json.load(sys.stdin))
row = {"Area": "75.5", "change": np.int8(1), "town": "oslo", "sold": "2024-03-01T10:00Z"}
other = {"area": None, "change": True, "town": "Bodø", "sold": datetime.date(2024, 3, 1)}
for rows in (row, [row, other], {name: [cell] for name, cell in row.items()}, [list(row.values())], []):
    table.apply(rows)
np.asarray(array.apply(np.eye(3)))
by_name(row, ["change", "area"])
print(*{"pandas", "pyarrow", "scipy", "dask", "distributed", "sklearn"} & set(sys.modules))
"""
    stored = json.dumps([encoding.to_json(), learn(np.eye(3), y=np.ones(3)).encoding.to_json()])
    done = subprocess.run([sys.executable, "-c", script], input=stored, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "\n"), done.stderr


FLOATS = st.floats(-1e12, 1e12)
BOOLEANS = st.booleans() | st.none()
EMPTY = st.sampled_from([None, np.nan, "", "NA"])
MOMENTS = st.datetimes(
    datetime(1900, 1, 1),
    datetime(2200, 1, 1),
    timezones=st.sampled_from([None, UTC, timezone(timedelta(hours=-7))]),
)
NUMBERS = [FLOATS, st.integers(-(10**18), 10**18), FLOATS.map(repr)]
NUMBERS += [st.floats(0, 2000).map("{:.3f}".format), st.integers(0, 999).map(" {} ".format)]
LEVELS = [st.sampled_from(["a", " A", "b.", "none", "2.50", "07"]), st.integers(6, 8)]
LEVELS += [st.sampled_from([2.5, 7.0, np.float64(0.1), -0.0, 1e-7, 1e11])]
DATES = [
    MOMENTS,
    MOMENTS.map(datetime.date),
    MOMENTS.map(datetime.isoformat),
    MOMENTS.map(lambda t: str(t.date())),
]
DATES += [MOMENTS.map(lambda moment: np.datetime64(moment.replace(tzinfo=None)))]


def columns_of(kinds, *unmixed):
    """Cells of one type, or of any."""
    cells = [*(kind | EMPTY for kind in (*kinds, st.one_of(kinds))), *unmixed]
    return st.one_of(st.lists(cell, min_size=3, max_size=3) for cell in cells)


@pytest.fixture(scope="module")
def spelled(tmp_path_factory):
    levels = ["a", "b", "none", "2.5", "7", "true", "0.1", "0", "1e-7"]
    lines = [f"{i}.5;{i},5;{i} kg;{level};2024-01-1{i};{i}\n" for i, level in enumerate(levels)]
    path = write(tmp_path_factory.mktemp("spelled"), "point;comma;unit;level;day;y\n" + "".join(lines))
    return learn(path, target="y", categorical="level").encoding


@settings(max_examples=150)
@given(
    st.fixed_dictionaries(
        dict.fromkeys(
            ["point", "comma", "unit"],
            columns_of(NUMBERS, BOOLEANS),
        )
        | {"level": columns_of(LEVELS, BOOLEANS), "day": columns_of(DATES)}
    )
)
@pytest.mark.slow
def test_plain_values_and_arrow_cells_give_the_same_features(spelled, columns):
    frame = pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})
    with warnings.catch_warnings(action="ignore"):
        for rows in (frame, frame[:1]):
            assert_allclose(spelled.apply(rows.to_dict("records")), spelled.apply(rows), rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("other", ["", " NA", "5"])
def test_a_float_among_text_is_never_thousands(spelled, other):
    frame = pd.DataFrame({"point": 0, "comma": [1.375, other], "unit": 0, "level": "a", "day": "2024-01-10"})
    assert spelled.apply(frame)[0, 1] == pytest.approx((1.375 - 4.5) / np.arange(9).std())
