"""Pairs of columns that act together."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigkrr import AutoKernelRidge, load
from bigkrr.selection.pairs import screen

PLAIN = [[index] for index in range(10)]


def test_it_finds_pairs_that_no_column_shows_alone():
    random = np.random.default_rng(0)
    X, kind = random.uniform(-1, 1, (3000, 10)), random.integers(0, 3, 3000)
    y = np.sign(X[:, 1] * X[:, 7]) + (kind - 1) * X[:, 4] + random.normal(0, 0.5, 3000)
    found = screen(np.column_stack([X, np.eye(3)[kind]]), y[:, None], [*PLAIN, [10, 11, 12]])
    assert list(found) == [((1,), (7,)), ((4,), (10, 11, 12))]
    assert sum(found.values()) == pytest.approx(1 - 0.25 / y.var(), abs=0.15)


@given(st.integers(0, 1000), st.integers(50, 1500), st.sampled_from([1.5, 30]))
def test_uneven_or_wild_noise_shows_none(seed, n, freedom):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 10))
    assert not screen(X, np.exp(X[:, :1] * X[:, 1:2] / 2) * random.standard_t(freedom, (n, 2)), PLAIN)


@pytest.mark.slow
def test_auto_gives_them_terms_and_names_them(tmp_path):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.uniform(-1, 1, (4000, 8)), columns=list("abcdefgh"))
    y = np.sin(8 * X.a * X.b) + np.sin(7 * X.c) * X.d + np.cos(6 * X.e * X.f) + random.normal(0, 0.1, 4000)
    AutoKernelRidge().fit(X[:3100], y[:3100]).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert set() < set(model.pairs_) <= {("a", "b"), ("c", "d"), ("e", "f")}  # Warps may serve the others.
    assert any(" and ".join(model.pairs_[0]) in note for note in model.notes_)
    assert model.best_score_ > max(one["score"] for one in model.trials_ if "pairs" not in one["kernel"])
    assert model.score(X[3100:], y[3100:]) > 0.95
