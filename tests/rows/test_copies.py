"""Copies of rows are found, and rows that agree by chance are not taken for them."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal
from scipy import sparse

from bigkrr.rows.copies import find_copies, row_hashes
from bigkrr.rows.sources import MemoryRows


def copies_in(X, y, coded=()):
    return find_copies(MemoryRows(X), MemoryRows(y), coded)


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
    if features == "a category":
        assert found is None  # Rows of equal features differ, so their noise shows.
    else:
        assert_array_equal(found.originals, np.arange(200))
        assert_array_equal(found.codes, source)


def test_replicates_and_lookup_tables_have_no_copies():
    random = np.random.default_rng(0)
    X = np.repeat(random.normal(size=(100, 2)), 4, axis=0)
    assert copies_in(X, random.normal(size=400)) is None
    assert copies_in(X, random.poisson(2, size=400)) is None
    levels = random.integers(40, size=1000)
    prices = random.normal(size=40)[levels]
    assert copies_in(levels[:, None], prices, [0]) is None
    assert copies_in(np.eye(40)[levels], prices) is None
    assert copies_in((levels[:, None] - 19.5) / 11.5, prices) is None
    assert len(copies_in(np.sqrt(levels[:, None]), prices).originals) == 40
    assert (
        len(copies_in(levels[:400, None], prices[:400]).originals) == 40
    )  # As numbers, they have others between them.


@pytest.mark.parametrize("share", [0.15, 0.03, 0.002])
@pytest.mark.parametrize("n_cells", [12, 400])
def test_the_zeros_of_a_rare_amount_are_no_copies(share, n_cells):
    random = np.random.default_rng(0)
    X, y = random.normal(size=n_cells)[random.integers(n_cells, size=(900, 1))], random.gamma(2, size=900)
    y *= random.random(900) < share
    found = copies_in(X, y)
    assert found is None or abs(y[found.originals].mean() / y.mean() - 1) < 0.1


def test_a_repeated_table_keeps_the_counts_of_its_own_equal_rows():
    random = np.random.default_rng(0)
    X, y = random.integers(11, size=(200, 2)), random.integers(2, size=200)
    assert_array_equal(copies_in(np.tile(X, (3, 1)), np.tile(y, 3)).codes[:200], np.arange(200))


def test_a_few_conflicts_do_not_hide_the_copies():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(150, 2)), random.integers(5, size=150)
    found = copies_in(np.vstack([X, X, X, X[:10]]), np.concatenate([y, y, y, y[:10] + 1]))
    assert len(found.originals) == 140 + 4 * 10


def test_copies_among_millions_of_rows():
    X = np.arange(2_100_000.0)[:, None]
    assert copies_in(X, X) is None
    X[-1000:] = X[:1000]
    assert_array_equal(copies_in(X, X).repeats, np.arange(len(X) - 1000, len(X)))


def test_a_table_of_several_partitions_that_is_repeated():
    random = np.random.default_rng(0)
    X, y = random.integers(100_000, size=(550_000, 1)), random.integers(2, size=550_000)
    found = copies_in(np.tile(X, (2, 1)), np.tile(y, 2))
    assert_array_equal(found.repeats, np.arange(550_000, 1_100_000))
    assert_array_equal(found.sources, np.arange(550_000))


@pytest.mark.slow
def test_the_memory_of_the_search_does_not_follow_the_rows():
    def peak(n_rows):
        X = np.arange(float(n_rows))[:, None]
        X[-1000:] = X[:1000]
        tracemalloc.start()
        assert len(copies_in(X, X).repeats) == 1000
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(8_000_000) - peak(2_000_000) < 6_000_000
