"""The hold-out and the folds follow --split and --groups."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_score

from bigkrr import Job
from bigkrr.cli import main

RANDOM = np.random.default_rng(0)
X = np.column_stack([np.arange(120) / 10, RANDOM.normal(size=120)])
y = np.cumsum(RANDOM.normal(size=120))
DAYS, SHOPS = np.arange(120) // 10, RANDOM.permutation(120) % 12
RAW = "data.csv --target y --features t,u --kernel rbf --gamma 0.5 --alpha 0.1 --no-intercept --out model"
ORACLE = KernelRidge(0.1, kernel="rbf", gamma=0.5)


def bigkrr(line):
    return json.loads(CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False).stdout)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, "D")
    columns = {"t": X[:, 0], "u": X[:, 1], "y": y, "day": days, "shop": [f"shop {n}" for n in SHOPS]}
    pd.DataFrame(columns).to_csv("data.csv", index=False)


@pytest.mark.parametrize("command", ["fit", "tune"])
@pytest.mark.parametrize(
    ("flags", "n_trained"),
    [("--split time", 96), ("--split ordered", 96), ("--split time --groups day", 100)],
)
def test_the_last_rows_are_held_out_and_teach_nothing(command, flags, n_trained):
    found = bigkrr(f"{command} {RAW} --holdout 0.2 {flags}")
    Z = (X - X[:n_trained].mean(axis=0)) / X[:n_trained].std(axis=0)
    predicted = ORACLE.fit(Z[:n_trained], y[:n_trained]).predict(Z[n_trained:])
    assert_allclose(found["holdout"]["r2"], r2_score(y[n_trained:], predicted), rtol=1e-5)


def trained_rows(data, **options):
    """The first feature numbers the rows."""
    return np.rint(10 * Job(data, standardize=False, **options).run().X_fit_[:, 0]).astype(int)


def test_a_sample_is_drawn_from_the_past():
    rows = trained_rows(X, y=y, holdout=0.5, split="time", max_rows=30)
    assert len(rows) == 30
    assert 40 < rows.max() < 60


@pytest.mark.parametrize("max_rows", [None, 70])
def test_whole_groups_are_held_out(max_rows):
    np.savez("data.npz", X=X, y=y, shop=SHOPS)
    options = {"holdout": 0.25, "max_rows": max_rows}
    rows = trained_rows("data.csv", target="y", drop="day", groups="shop", **options)
    assert (len(set(SHOPS[rows])), len(rows)) == (9, max_rows or 90)
    assert list(trained_rows("data.npz", groups="shop", **options)) == list(rows)
    assert list(trained_rows(X, y=y, groups=SHOPS.astype(str), **options)) == list(rows)


def test_groups_may_be_many_and_are_no_feature():
    frame = pd.DataFrame({"u": RANDOM.normal(size=40_000), "who": 2**62 + np.arange(40_000) // 2})
    job = Job(frame.assign(y=frame.u), target="y", groups="who", kernel="linear", holdout=0.1)
    assert job.run().n_features_in_ == 1
    assert job.holdout_scores["n_samples"] == 4000


def folds_of_groups(splitter, groups):
    names = pd.unique(groups)
    return [
        tuple(np.flatnonzero(np.isin(groups, names[side])) for side in fold) for fold in splitter.split(names)
    ]


@pytest.mark.parametrize(
    ("flags", "cv"),
    [
        ("--cv 3 --groups shop", folds_of_groups(KFold(3, shuffle=True, random_state=0), SHOPS)),
        ("--cv 3 --groups shop --split ordered", folds_of_groups(KFold(3), SHOPS)),
        ("--cv 4 --groups day --split time", folds_of_groups(TimeSeriesSplit(4), DAYS)),
        ("--cv 0.3 --split time", [(np.arange(84), np.arange(84, 120))]),
        ("--cv 0.3 --split time --groups day", [(np.arange(80), np.arange(80, 120))]),
    ],
)
def test_folds_follow_the_split_and_the_groups(flags, cv):
    found = bigkrr(f"tune {RAW} --no-standardize {flags}")
    assert_allclose(found["best_score"], cross_val_score(ORACLE, X, y, cv=cv).mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--groups shop --split time", "a group comes back"),
        ("--groups shop --split time --holdout 0.2", "a group comes back"),
        ("--groups shop --cv 13", "12 group(s), too few for 13 folds"),
        ("--groups u", "cannot be in --target or --features"),
        ("--groups shops", 'Did you mean "shop"'),
    ],
)
def test_groups_that_cannot_be_kept_apart_are_refused(flags, cause):
    assert cause in bigkrr(f"tune {RAW} {flags}")["error"]["message"]
