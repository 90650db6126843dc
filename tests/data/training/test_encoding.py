import json

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from bigkrr import InputError
from bigkrr.data.encoding import encoding_from_json
from bigkrr.data.training.moments import Moments
from bigkrr.data.training.sampling import held_out
from tests.budgets import tight_limit
from tests.tables import learn, make_sales, sales_features, write

SALES = make_sales()
NEW = make_sales(12, seed=1)


def restored(encoding):
    return encoding_from_json(json.loads(json.dumps(encoding.to_json(), allow_nan=False)))


@pytest.fixture(scope="module")
def encoding():
    return restored(learn(SALES, target="price").encoding)


def test_new_rows_are_matched_by_name_and_use_the_training_statistics(encoding):
    shuffled = NEW.iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()} ").assign(extra="x")
    assert_allclose(encoding.apply(shuffled), sales_features(NEW, SALES), atol=1e-9)
    lazy = encoding.apply(dd.from_pandas(shuffled, npartitions=3))
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), sales_features(NEW, SALES), atol=1e-9)
    with pytest.raises(InputError, match='no column "town"'):
        encoding.apply(NEW.drop(columns="town"))
    with pytest.raises(InputError, match='row 1: column "area" holds "big" among numbers'):
        encoding.apply(NEW.assign(area="big"))


def test_an_unseen_level_is_zeros_and_an_empty_one_the_training_mean(encoding):
    with pytest.warns(UserWarning, match='"town" has 1 cell.*"Bodø"'):
        X = encoding.apply(NEW[:3].assign(town=["Bodø", None, " OSLO"]))
    assert_allclose(X[:, 2:5], [[0, 0, 0], sales_features(SALES)[:, 2:5].mean(axis=0), [0, 1, 0]])


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_the_spelling_at_fit_settles_an_ambiguous_row_at_predict(tmp_path):
    encoding = restored(
        learn(
            write(tmp_path, "x;d;y\n0,5;13/01/1970;1\n2;14/01/1970;2\n"), target="y", standardize=False
        ).encoding
    )
    assert_allclose(encoding.apply(pd.DataFrame({"x": ["1,234"], "d": ["02/01/1970"]})), [[1.234, 86400]])


def test_useless_columns_are_left_out():
    frame = make_sales(60).assign(
        one=0.1, word="a", blank=None, name=[f"n{i}" for i in range(60)], id=range(60)
    )
    encoding = learn(frame, target="price").encoding
    assert [column.name for column in encoding.columns] == ["area", "change", "town", "sold"]
    assert {"Left out, constant: one, word.", "Left out, empty: blank."} <= set(encoding.notes)
    assert learn(frame, target="price", features="name", categorical="NAME").train.X.shape == (60, 60)
    with pytest.raises(InputError, match="limit of 1,000 levels"):
        learn(make_sales(1100), True, target="area", categorical="area")


def test_categories_of_numbers_match_however_they_are_typed():
    encoding = learn(
        pd.DataFrame({"zip": ["010", "9", "9"], "y": [1, 2, 3]}), target="y", categorical="zip"
    ).encoding
    assert_array_equal(encoding.apply(pd.DataFrame({"zip": [9.0, 10.0]})), [[1, 0], [0, 1]])


def test_the_rules_for_empty_cells():
    frame = SALES.assign(price=SALES.price.mask(SALES.index == 7))
    filled = learn(frame, target="price")
    assert_allclose(filled.train.X.read(), sales_features(SALES.drop(7)), atol=1e-9)
    assert "Rows dropped for having no target: 1." in filled.encoding.notes
    assert "Empty cells, filled with the mean: area (1)." in filled.encoding.notes
    dropped = learn(frame.assign(blank=None), target="price", missing="drop")
    assert_allclose(dropped.train.X.read(), sales_features(SALES.drop([3, 7])), atol=1e-9)
    with pytest.raises(InputError, match='row 4: column "area" is empty'):
        learn(frame, target="price", missing="error")


def test_weights_and_several_targets():
    train = learn(
        SALES.assign(w=SALES.index % 3 + 1), target=["price", "change"], weight="W", drop="sold,town"
    ).train
    assert train.X.shape == (40, 1)
    assert_array_equal(train.y.read(), SALES[["price", "change"]])
    assert_array_equal(train.weights.read()[:, 0], SALES.index % 3 + 1)
    with pytest.raises(InputError, match=r'column "change".*negative'):
        learn(SALES, target="price", weight="change")


@pytest.mark.parametrize(
    ("values", "labels", "decoded"),
    [
        (["b", "c", "a", "b"], None, None),
        ([True, False] * 2, None, ["true", "false"] * 2),
        ([10, 9, -1, 9], True, None),
    ],
)
def test_labels_are_sorted_codes_that_decode_again(values, labels, decoded):
    data = learn(pd.DataFrame({"x": [1.0, 3, 2, 5], "y": values}), labels, target="y")
    codes = data.train.y.read()[:, 0]
    assert_array_equal(codes, np.unique(values, return_inverse=True)[1])
    assert restored(data.encoding).target.decode(codes).tolist() == (decoded or values)


def test_an_array_of_labels():
    data = learn(np.eye(4), True, y=np.array([7, 3, 7, 5]))
    assert_array_equal(data.train.y.read()[:, 0], [2, 0, 2, 1])
    assert data.encoding.target.labels == ("3", "5", "7")


@pytest.mark.slow
def test_staged_and_sampled_rows_keep_their_order_and_leak_nothing():
    more = np.random.default_rng(0).normal(size=(50_000, 294))  # 120 MB, in about ten batches.
    frame = make_sales(len(more)).assign(price=np.arange(50_000.0)).join(pd.DataFrame(more).add_prefix("x"))
    data = learn(frame, target="price", holdout=0.2, max_rows=15_000, memory_limit=tight_limit())
    train, test = (frame.iloc[part.y.read()[:, 0].astype(int)] for part in (data.train, data.test))
    assert data.train.X.staged_bytes
    assert (len(train), len(test)) == (15_000, 10_000)
    assert train.index.is_monotonic_increasing
    assert train.index.intersection(test.index).empty
    assert 20_000 < np.mean(train.index) < 30_000
    expected = np.c_[sales_features(train), StandardScaler().fit_transform(more[train.index])]
    assert np.abs(data.train.X.read() - expected).max() < 1e-9
    assert_allclose(
        data.test.X.read(slice(5, 60), slice(1, 4)), sales_features(test, train)[5:60, 1:4], atol=1e-9
    )


@settings(max_examples=50, deadline=None, derandomize=True)
@given(n=st.integers(1, 300), cut=st.integers(0, 300), fraction=st.floats(0.01, 0.99), seed=st.integers(0, 9))
def test_the_holdout_has_its_size_whatever_the_batches(n, cut, fraction, seed):
    whole = held_out(0, n, fraction, seed)
    parts = [held_out(*span, fraction, seed) for span in ((0, min(cut, n)), (min(cut, n), n))]
    assert_array_equal(np.concatenate(parts), whole)
    assert abs(whole.sum() - n * fraction) < 2


@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), size=st.integers(1, 30))
def test_moments_keep_their_digits_far_from_zero(seed, size):
    random = np.random.default_rng(seed)
    X = random.normal(size=(30, 3)) * [1, 1e-3, 0] + [1.7e9, 0, 0.1]
    X[random.random(X.shape) < 0.2] = np.nan
    moments = Moments(3)
    for start in range(0, 30, size):
        moments.add(X[start : start + size])
    assert_allclose(moments.mean, np.nanmean(X, axis=0), rtol=1e-12)
    assert_allclose(moments.deviation, [*np.nanstd(X[:, :2], axis=0), 0], rtol=1e-6)


def test_arrays_are_standardised_in_any_container():
    X = np.random.default_rng(0).normal(5, [1, 100, 0], (20, 3))
    data = learn(X, y=X[:, 0])
    expected, encoding = StandardScaler().fit_transform(X), restored(data.encoding)
    assert_allclose(data.train.X.read(), expected)
    for Z in (X, X.tolist(), sparse.csr_array(X), pd.DataFrame(X)):
        assert_allclose(np.asarray(encoding.apply(Z)), expected)
    for Z in (da.from_array(X, (7, 2)), zarr.array(X, chunks=(6, 2))):
        assert_allclose(encoding.apply(Z).compute(), expected)
    with pytest.raises(InputError, match="rows of 3 features"):
        encoding.apply(X[:, :2])


def test_what_centring_would_spoil_is_not_centred():
    X = sparse.random_array((30, 8), density=0.3, rng=0).toarray()
    X[:, 0] = 0.1
    scaled, y = StandardScaler(with_mean=False).fit_transform(X), np.ones(30)
    assert_allclose(learn(sparse.csr_array(X), y=y).train.X.read().toarray(), scaled)
    assert_allclose(learn(X, y=y, kernel="chi2").train.X.read(), scaled)
    assert_array_equal(learn(X @ X.T, y=y, kernel="precomputed").train.X.read(), X @ X.T)


def test_a_damaged_encoding_is_an_input_error(encoding):
    with pytest.raises(InputError, match="damaged"):
        encoding_from_json({**encoding.to_json(), "columns": [{"name": "area"}]})
