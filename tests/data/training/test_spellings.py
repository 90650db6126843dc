"""Spellings that are one level, and those that are not."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from bigkrr import InputError, Job
from tests.tables import inputs, learn, write

pytestmark = pytest.mark.filterwarnings("ignore:.*count as one level")


def rows(levels, n=120, seed=0):
    random = np.random.default_rng(seed)
    codes, x = random.integers(len(levels), size=n), random.normal(size=n)
    return pd.DataFrame({"x": x, "k": np.array(levels)[codes], "y": codes + 3 * x + random.normal(0, 0.1, n)})


def as_csv(tmp_path, frame):
    return write(tmp_path, frame.to_csv(index=False))


@pytest.mark.parametrize(
    "levels",
    [
        ["AA", "Aa", "aa"],
        ["Polish", "polish", "wax"],
        ["1.1", "1.10", "1.2"],
        ["07", "7", "8"],
        [str(10**18 + code) for code in range(3)],
        ["AS", "EU", "NA"],
        ["Cl", "K", "Na"],
        ["Full", "None", "Some"],
    ],
)
def test_what_the_target_tells_apart_stays_apart(tmp_path, levels):
    frame = rows(levels)
    data = learn(as_csv(tmp_path, frame), target="y")
    assert_array_equal(data.train.X.read()[:, 1:], pd.get_dummies(frame.k))
    assert_array_equal(data.encoding.apply(frame), data.train.X.read())
    assert_array_equal(data.encoding.apply(frame.to_dict("list")), data.train.X.read())


def test_spellings_that_only_turn_a_slope_stay_apart():
    frame = rows(["up", "UP", "flat"], 300)
    frame.y = frame.x * frame.k.map({"up": 1, "UP": -1, "flat": 0})
    assert learn(frame, target="y").encoding.columns[1].levels == ("flat", "UP", "up")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), n=st.integers(20, 400), share=st.floats(0.02, 0.6), has_labels=st.booleans())
def test_respellings_give_what_a_clean_table_gives(seed, n, share, has_labels):
    clean, random = rows(["Bergen", "Oslo", "Tromsø"], n, seed), np.random.default_rng([seed, 1])
    ways = random.choice([str.lower, str.upper, "{} ".format], n)
    messy = clean.assign(
        k=[way(k) if random.random() < share else k for way, k in zip(ways, clean.k, strict=True)]
    )
    one, other = (learn(frame, None, target="k" if has_labels else "y").train for frame in (clean, messy))
    assert_array_equal(one.X.read(), other.X.read())
    assert_array_equal(one.y.read(), other.y.read())


@pytest.mark.parametrize("classes", [["CO", "Co", "Fe"], ["CO", "Co"], ["AS", "EU", "NA"]])
def test_classes_that_the_features_tell_apart(tmp_path, classes):
    frame = rows(classes).eval("z = y - 3 * x")[["z", "k"]]
    assert_array_equal(Job(as_csv(tmp_path, frame), target="k").run().predict(frame), frame.k)


def test_a_doubt_is_refused_with_the_flags_that_settle_it(tmp_path):
    def labels(classes, **options):
        path = as_csv(tmp_path, rows(classes).drop(columns="y"))
        return learn(path, None, target="k", **options).encoding.target.labels

    with pytest.raises(InputError, match=r"--spellings merge.*--spellings keep"):
        labels(["CO", "Co", "Fe"])
    assert len(labels(["CO", "Co", "Fe"], spellings="keep")) == 3
    assert len(labels(["CO", "Co", "Fe"], spellings="merge")) == 2
    with pytest.raises(InputError, match=r"--real-values NA.*--na-values NA"):
        labels(["AS", "EU", "NA"])
    assert labels(["AS", "EU", "NA"], real_values="NA") == ("AS", "EU", "NA")
    assert labels(["AS", "EU", "NA"], na_values="NA") == ("AS", "EU")
    assert labels(["YES", "NO", "NA"]) == ("NO", "YES")
    with pytest.raises(InputError, match="--spellings"):
        inputs().training_set(rows(["CO", "Co", "Fe"]), None, needs_target=False)


def test_a_typed_source_has_its_own_nulls(tmp_path):
    rows(["NA", "cat", "null", None]).to_parquet(tmp_path / "t.parquet")
    assert learn(tmp_path / "t.parquet", None, target="k").encoding.target.labels == ("cat", "NA", "null")


def test_groups_part_symbols_and_join_respellings(tmp_path):
    frame = rows(["a", "A", "NA", "EU", "Oslo", "oslo"])
    groups = learn(as_csv(tmp_path, frame), target="y", groups="k").train.groups.read()[:, 0]
    assert_array_equal(pd.factorize(groups)[0], pd.factorize(frame.k.replace("oslo", "Oslo"))[0])
