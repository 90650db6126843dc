"""Columns that are constant but for rounding, and new columns that are unlike those at fit."""

import re
import time
import warnings
from dataclasses import replace
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.preprocessing import StandardScaler

import bigkrr
from bigkrr.data.encoding import encoding_from_json
from tests.tables import learn, make_sales

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
SALES, NEW = make_sales(200), make_sales(50, seed=1)
SINGLE = np.float32(0.3)
SHARES = RANDOM.dirichlet(np.ones(30), 60)


def alternating(first, second):
    return np.array([first, second] * 30)


def warnings_of(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    "column",
    [
        alternating(0.3, 0.1 + 0.2),
        alternating(-3e20, np.nextafter(-3e20, 0)),
        alternating(SINGLE, np.nextafter(SINGLE, 1)),
        alternating(SINGLE, np.nextafter(SINGLE, 1)).astype(float),
        alternating(SINGLE * 2**30, np.nextafter(SINGLE * 2**30, 0)),
        alternating(0.3, float(SINGLE)),
        alternating(-1 / 3, float(np.float32(-1 / 3))),
        alternating(0.1, 1000.1 - 1000),
        (np.arange(60) * 1e4 + 0.7) - np.arange(60) * 1e4,
        SHARES.cumsum(axis=1)[:, -1],
        SHARES.astype(np.float32).sum(axis=1),
    ],
)
def test_rounding_is_not_standardised(column):
    frame = pd.DataFrame({"x": X[:, 0], "c": column, "y": X[:, 1]})
    assert "Left out, constant: c." in learn(frame, target="y").encoding.notes
    matrix = np.column_stack([X[:, 0].astype(column.dtype), column])
    for given in (matrix, sparse.csr_array(matrix)):
        features = learn(given, y=X[:, 1]).encoding.apply(np.array([[0, column[0]], [0, column[0] * 1.0003]]))
        assert abs(features[1, 1] - features[0, 1]) < 1e-3


@pytest.mark.parametrize(
    "column",
    [
        1e-15 * X[:, 2],
        (1e-15 * X[:, 2]).astype(np.float32),
        1.7e9 + 1e-3 * X[:, 2],
        1 + 1e-10 * X[:, 2],
        1000.5 + 1e-7 * np.arange(60),
        1.7e9 + np.arange(60) / 1024,
        alternating(1e15, 1e15 + 1),
        alternating(1e6, 1e6 + 0.125),
        alternating(1e7, 1e7 + 1).astype(np.float32),
        (59.9 + 1e-4 * X[:, 2]).astype(np.float32),
    ],
)
def test_a_small_true_spread_counts(column):
    shifted = column.astype(float) - float(column[0])
    expected = (shifted - shifted.mean()) / shifted.std()
    table = learn(pd.DataFrame({"c": column, "y": X[:, 1]}), target="y")
    for data in (table, learn(column[:, None], y=X[:, 1])):
        assert_allclose(data.train.X.read()[:, 0], expected, atol=1e-3)


def test_a_column_too_small_to_square_is_no_constant():
    with pytest.raises(bigkrr.InputError, match="Column 1 holds numbers too small"):
        learn(X * [1, 1e-170, 1], y=X[:, 0])


def as_released(encoding):
    added = ("ranges", "empty_shares", "reading", "names")
    return encoding_from_json({key: value for key, value in encoding.to_json().items() if key not in added})


@pytest.mark.parametrize("age", [as_released, lambda encoding: encoding])
@pytest.mark.parametrize(
    "convert", [pd.DataFrame, lambda frame: frame.to_dict("records"), lambda frame: dd.from_pandas(frame, 4)]
)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"area": np.nan}, '"area" is empty in all'),
        ({"town": None}, '"town" is empty in all'),
        ({"area": 1000 * NEW.area}, r'"area" has \d+ cell\(s\) far outside'),
        ({"change": NEW.change.mask(NEW.index == 7, -9999)}, r'"change" has 1 cell.* -9999'),
        ({"sold": pd.Timestamp(0)}, '"sold" has .* 1970-01-01'),
    ],
)
def test_a_broken_column_is_named_once(age, convert, changes, message):
    encoding = age(learn(SALES, target="price").encoding)
    assert not warnings_of(lambda: np.asarray(encoding.apply(convert(NEW))))
    (said,) = warnings_of(lambda: np.asarray(encoding.apply(convert(NEW.assign(**changes)))))
    assert re.search(message, said)


def test_a_mostly_empty_column_is_named_only_if_its_share_at_fit_is_known():
    encoding = learn(SALES, target="price").encoding
    gappy = NEW.assign(change=NEW.change.where(NEW.index % 10 == 0))
    (said,) = warnings_of(lambda: encoding.apply(gappy))
    assert '"change" is empty in 45 of' in said
    for rows in (gappy, gappy[1:4]):
        assert not warnings_of(partial(as_released(encoding).apply, rows))


def test_a_column_in_too_large_a_unit_is_named():
    encoding = learn(SALES, target="price", standardize=False).encoding
    (said,) = warnings_of(lambda: encoding.apply(NEW.assign(area=NEW.area / 1000)))
    assert '"area" has no cell inside its range' in said


def test_a_row_without_any_value_is_warned_of():
    encoding = learn(SALES, target="price").encoding
    (said,) = warnings_of(lambda: encoding.apply(NEW.reindex(range(-2, 50))))
    assert said.startswith("2 row(s) have no value")


def test_empty_cells_as_at_fit_are_not_warned_of():
    encoding = learn(SALES.assign(area=SALES.area.where(SALES.index % 3 == 0)), target="price").encoding
    assert not warnings_of(lambda: encoding.apply(NEW[:2].assign(area=np.nan)))
    assert warnings_of(lambda: encoding.apply(NEW.assign(area=np.nan)))


@pytest.mark.parametrize(
    "convert", [np.array, np.ndarray.tolist, sparse.csr_array, lambda Z: da.from_array(Z, 9)]
)
@pytest.mark.parametrize("options", [{}, {"standardize": False}])
def test_a_broken_column_of_an_array_is_named_once(convert, options):
    encoding = learn(sparse.csr_array(X) if convert is sparse.csr_array else X, y=X[:, 0], **options).encoding

    def said(Z):
        return warnings_of(lambda: getattr(encoding.apply(convert(Z)), "compute", list)())

    assert not said(1.2 * X)
    (warning,) = said(X * [1, 1000, 1])
    assert warning.startswith('Column "column1" has')


def test_a_model_warns_in_the_library(tmp_path):
    bigkrr.Job(data=X, y=X[:, 0], out=tmp_path / "model").run()
    model = bigkrr.load(tmp_path / "model")
    for encoding in (model.encoding_, as_released(model.encoding_)):
        model.model_ = replace(model.model_, encoding=encoding)
        with pytest.warns(UserWarning, match='"column2" has .* far outside'):
            model.predict(X * [1, 1, 1000])


@pytest.mark.timeout(60)
def test_a_warning_on_a_worker_reaches_the_client(client):
    lazy = learn(SALES, target="price").encoding.apply(dd.from_pandas(NEW.assign(area=np.nan), 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        client.compute(lazy).result()
        while not caught:  # Events travel apart from results.
            time.sleep(0.01)
    assert '"area" is empty' in str(caught[0].message)


def test_a_frame_with_y_beside_it_keeps_its_names():
    frame = pl.DataFrame(X, ["a", "b", "c"])
    encoding = encoding_from_json(learn(frame, y=X[:, 0]).encoding.to_json())
    for Z in (frame.select("c", "a", "b"), X):
        assert_allclose(encoding.apply(Z), StandardScaler().fit_transform(X))


def test_the_advice_on_categories_can_be_followed():
    frame = make_sales(1200).assign(
        few=[f"f{i % 900}" for i in range(1200)], many=[f"m{i}" for i in range(1200)]
    )
    assert [note for note in learn(frame, target="price").encoding.notes if "Left out" in note] == [
        "Left out, many levels that say nothing of the target: few, many."
    ]
    assert learn(frame, target="price", categorical="few").train.X.shape[1] == 906
    with pytest.raises(bigkrr.InputError, match=r"--drop sold\.$"):
        learn(frame.assign(sold=frame.sold.astype(str).mask(frame.index == 5, "soon")), target="price")
    with pytest.raises(bigkrr.InputError, match=r"Choose from: price\.$"):
        learn(frame[["price"]], target="zzz")


def test_the_spill_of_a_dask_frame_counts_against_the_disk_limit():
    frame = dd.from_pandas(make_sales(4000), npartitions=4)
    with pytest.raises(bigkrr.BudgetError, match=r"Dask frame.*disk_limit"):
        learn(frame, target="price", disk_limit="100kB")
    assert len(learn(frame, target="price", disk_limit="1MB").train.X) == 4000
