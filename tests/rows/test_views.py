"""Subsets of rows, which read and hold little more than they return."""

import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import RemainingRows, remaining


class RowNumbers(Rows):
    """Each row holds its number, and the reads are counted."""

    def __init__(self, n_rows):
        super().__init__((n_rows, 1), float, "X")
        self.reads = []

    def _read(self, rows, columns):
        self.reads.append(rows.stop - rows.start)
        return np.arange(rows.start, rows.stop)[:, None]


@given(st.sets(st.integers(0, 29)), st.integers(0, 30), st.integers(0, 30))
def test_remaining_rows(excluded, start, stop):
    X, excluded = np.arange(60.0).reshape(30, 2), np.array(sorted(excluded), np.intp)
    rows, expected = RemainingRows(MemoryRows(X), excluded), np.delete(X, excluded, axis=0)
    assert_array_equal(rows.read(slice(start, stop)), expected[start:stop])
    assert_array_equal(rows.take(np.arange(len(rows))[::-1]), expected[::-1])


def test_a_read_holds_nothing_for_each_excluded_row():
    excluded = np.arange(0, 30_000_000, 10)
    rows = RemainingRows(RowNumbers(30_000_000), excluded)
    tracemalloc.start()
    block = rows.read(slice(18_000_000, 18_001_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert_array_equal(block[:, 0], remaining(np.arange(18_000_000, 18_001_000), excluded))
    assert block[0, 0] == 20_000_001


def test_a_long_run_of_excluded_rows_is_not_read():
    source = RowNumbers(3_000_000)
    assert_array_equal(RemainingRows(source, np.arange(1, 2_999_999)).read()[:, 0], [0, 2_999_999])
    assert source.reads == [1, 1]


def test_taking_rows_reads_each_block_at_most_once():
    source, indices = RowNumbers(5_000_000), np.array([4_000_007, 3, 4_000_000, 3, 999_999, 1_000_000])
    assert_array_equal(source.take(indices)[:, 0], indices)
    assert source.reads == [999_997, 1, 8]
