"""Learning where an exact fit is too dear. Small regions make a table of a few thousand rows count as large."""

import warnings

import numpy as np
import pytest

from bigkrr import AutoKernelRidge, AutoKernelRidgeClassifier, KernelRidge, load
from bigkrr.model.regions import Members

SMALL = {"route": "regions", "region_size": 200}


def rough(n, seed=0, noise=0.1):
    """Quick ripples in two of the five columns, which a few centres cannot follow."""
    random = np.random.default_rng(seed)
    X = random.random((n, 5))
    return X, np.sin(40 * X[:, 0]) * np.cos(31 * X[:, 1]) + noise * random.normal(size=n)


def rows_in(model):
    tables, width = model.model_.fit.basis.regions.tables, model.n_features_in_
    regions = (Members.of(tables.segment(index)[:-1], width).X for index in range(len(tables.sizes)))
    return np.unique(np.vstack(list(regions)), axis=0)


def test_it_learns_on_regions_and_fits_every_row(tmp_path):
    (X, y), (Z, truth) = rough(12_000), rough(3000, 1)
    with warnings.catch_warnings(action="error"):  # Regions were asked for.
        model = AutoKernelRidge(kernel="matern", **SMALL).fit(X, y)
    assert np.array_equal(rows_in(model), np.unique(X, axis=0))
    assert model.scales_[:2].min() > 10 * model.scales_[2:].max()
    assert model.feature_importances_[:2].sum() > 0.98
    assert np.std(model.predict(Z) - truth) < 0.112
    assert model.best_score_ == pytest.approx(model.score(Z, truth), abs=0.01)
    assert max(trial["regions"] or 0 for trial in model.trials_) > 40
    model.save(tmp_path / "model")
    low, high = load(tmp_path / "model").predict_interval(Z).T
    assert np.mean((low < truth) & (truth < high)) == pytest.approx(0.95, abs=0.02)
    again = KernelRidge(model.alpha_, kernel=model.kernel_, fit_intercept=True, **SMALL).fit(X, y)
    assert again.predict(Z) == pytest.approx(model.predict(Z))


@pytest.mark.slow
def test_classes_weights_and_a_skewed_target():
    (X, y), (Z, truth) = rough(5000, noise=0), rough(1000, 1, noise=0)
    weights = np.random.default_rng(0).integers(0, 3, 5000)
    classifier = AutoKernelRidgeClassifier(kernel="matern", **SMALL).fit(X, np.sign(y), weights)
    assert classifier.score(Z, np.sign(truth)) > 0.8
    assert len(rows_in(classifier)) == np.count_nonzero(weights)
    skewed = AutoKernelRidge(kernel="matern", **SMALL).fit(X, np.exp(3 * y))
    assert {trial["logarithm"] for trial in skewed.trials_} == {True, False}
    assert skewed.score(Z, np.exp(3 * truth)) > 0.9


@pytest.mark.slow
def test_a_frequent_point_counts_in_the_intervals_as_in_the_table():
    random = np.random.default_rng(0)
    X = random.random((44_000, 4)) * (random.random((44_000, 1)) > 0.2)
    y = X[:, 0] + np.where(X.any(axis=1), 0.5, 0.02) * random.normal(size=len(X))
    model = AutoKernelRidge(kernel="matern", route="regions", region_size=30).fit(X[4000:], y[4000:])
    low, high = model.predict_interval(X[:4000]).T
    assert np.mean((low < y[:4000]) & (y[:4000] < high)) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("split", ["shuffled", "time"])
def test_too_little_time_still_fits_the_newest_rows(split):
    X, y = rough(40_000)
    with pytest.warns(UserWarning, match="approximate: it fits all the rows on [0-9,]+ regions"):
        model = AutoKernelRidge(max_time=1e-3, split=split).fit(X, y)
    assert np.array_equal(rows_in(model), np.unique(X, axis=0))
    assert model.predict_interval(X[:5]).shape == (5, 2)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["regions", "centres"])
def test_unasked_it_takes_the_better_approximation_and_says_so(route):
    (X, y), (Z, truth) = rough(90_000), rough(2000, 1)
    if route == "centres":  # A slope in much noise.
        y, truth = (rows.sum(axis=1) + values for rows, values in ((X, y[::-1]), (Z, truth[::-1])))
    else:
        y, truth = (values * np.sin(40 * rows[:, 2]) for rows, values in ((X, y), (Z, truth)))
    with pytest.warns(UserWarning, match=f"would take far longer.*{route}, at an estimated distance"):
        model = AutoKernelRidge(kernel="matern", region_size=200).fit(X, y)
    assert (model.report_.route, model.report_.n_samples) == (route, 90_000)
    assert any("by regions, and" in note for note in model.notes_)
    assert model.best_score_ == pytest.approx(model.score(Z, truth), abs=0.05)


@pytest.mark.slow
def test_a_cluster_learns_the_same_model(client):
    X, y = rough(1000)
    here, there = (AutoKernelRidge(kernel="abel", client=one, **SMALL).fit(X, y) for one in (None, client))
    assert there.predict(X[:99]) == pytest.approx(here.predict(X[:99]), abs=1e-6)
