"""A table that does not fit in memory is staged, held out and encoded as a small one is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.staging import Stage
from bigkrr.data.training.sampling import Sampling
from bigkrr.runtime.budget import Budget
from tests.budgets import tight_limit
from tests.tables import learn


@pytest.fixture(scope="module")
def table():
    random, n = np.random.default_rng(0), 250_000
    frame = pd.DataFrame(random.normal(size=(n, 12)).astype("f4")).add_prefix("x")
    kind = random.integers(20, size=n)
    return frame.assign(
        x0=frame.x0.mask(kind == 3), kind=np.array(list("abcdefghijklmnopqrst"))[kind], y=kind + frame.x1
    )


@pytest.mark.parametrize("split", ["shuffled", "time"])
def test_staged_rows_are_encoded_as_those_in_memory(table, split):
    options = {"target": "y", "encode": "rich", "holdout": 0.05, "split": split}
    held, staged = learn(table, **options), learn(table, memory_limit=tight_limit(), **options)
    assert staged.train.X.staged_bytes
    assert held.train.X.in_memory
    rows = np.random.default_rng(0).integers(len(held.train.X), size=500)
    assert_allclose(staged.train.X.take(rows), held.train.X.take(rows), atol=1e-9)
    assert_array_equal(staged.train.X.take(rows), np.asarray(staged.train.X)[rows])
    assert_allclose(staged.test.X.read(), held.test.X.read(), atol=1e-9)
    assert_array_equal(staged.test.y.read(), held.test.y.read())


def test_only_the_rows_taken_are_encoded(table, monkeypatch):
    X, sizes, features = (
        learn(table, target="y", memory_limit=tight_limit()).train.X,
        [],
        TableEncoding.features,
    )

    def counted(encoding, values, *rest):
        sizes.append(len(values))
        return features(encoding, values, *rest)

    monkeypatch.setattr(TableEncoding, "features", counted)
    X.take(np.array([249_999, 0, 100_000]))
    assert sizes == [3]


def test_a_stage_stores_float32_only_where_that_is_exact():
    blocks = [np.arange(20.0).reshape(10, 2), np.arange(20.0).reshape(10, 2) / 3]
    stage = Stage(budget := Budget(), share=0)
    for order, block in enumerate(blocks):
        stage.put(order, block)
    rows = stage.finish()
    assert sum(budget.staged) == 80 + 160
    assert rows.read(slice(5)).dtype == np.float64
    assert_array_equal(rows.read(), np.vstack(blocks))


@pytest.mark.slow
def test_copies_among_millions_of_rows_are_held_out_together():
    values = np.arange(2_100_000.0) % 2_000_000
    train, test, _ = Sampling(0.1).stage_and_split([{"X": values[:, None], "y": values}], Budget(), "X")
    assert not np.isin(test.y.read(), train.y.read()).any()
    assert len(test.y) == pytest.approx(210_000, rel=0.01)
