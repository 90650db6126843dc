"""Copies of rows are found, and rows that agree by chance are not taken for them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal
from scipy import sparse

from bigkrr.rows.copies import find_copies, row_hashes
from bigkrr.rows.sources import MemoryRows


def copies_in(X, y):
    return find_copies(MemoryRows(X), MemoryRows(y))


@given(arrays(float, (30, 3), elements=st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 1e300, 5e-324])))
def test_rows_hash_alike_just_if_they_are_equal(X):
    hashes = row_hashes(MemoryRows(X))
    assert_array_equal(hashes[:, None] == hashes, (X[:, None] == X).all(axis=2))
    assert_array_equal(row_hashes(MemoryRows(sparse.csr_array(X))), hashes)


@pytest.mark.parametrize("features", ["one number", "numbers", "grades", "a category"])
@pytest.mark.parametrize("target", ["number", "class"])
def test_copies_are_traced_to_their_first_rows(features, target):
    random = np.random.default_rng(0)
    X = {
        "one number": random.normal(size=(200, 1)),
        "numbers": random.normal(size=(200, 4)),
        "grades": random.integers(5, size=(200, 12)),
        "a category": random.integers(5, size=(200, 1)),
    }[features]
    y = random.normal(size=200) if target == "number" else random.integers(2, size=200)
    source = np.append(np.arange(200), random.integers(200, size=1500))
    found = copies_in(X[source], y[source])
    if (features, target) == ("a category", "class"):
        assert found is None  # Their counts are all that such rows tell.
    else:
        assert_array_equal(found.originals, np.arange(200))
        assert_array_equal(found.codes, source)


def test_replicates_and_lookup_tables_have_no_copies():
    random = np.random.default_rng(0)
    X = np.repeat(random.normal(size=(100, 2)), 4, axis=0)
    assert copies_in(X, random.normal(size=400)) is None
    assert copies_in(X, random.poisson(2, size=400)) is None
    levels = random.integers(40, size=1000)
    for X in (levels[:, None], np.eye(40)[levels]):
        assert copies_in(X, random.normal(size=40)[levels]) is None


def test_copies_among_millions_of_rows():
    X = np.arange(2_100_000.0)[:, None]
    assert copies_in(X, X) is None
    X[-1000:] = X[:1000]
    assert_array_equal(copies_in(X, X).repeats, np.arange(len(X) - 1000, len(X)))
