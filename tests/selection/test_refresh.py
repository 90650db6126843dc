"""A refresh keeps what an earlier `auto` learnt, and fits today's rows."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bigkrr import AutoJob, AutoKernelRidge, AutoKernelRidgeClassifier, InputError, Job, KernelRidge, load
from bigkrr.kernels import Abel, Gaussian, Laplacian, Matern
from bigkrr.kernels.kernel import Clipped, Piecewise, Warped
from bigkrr.kernels.renumbering import Origin, renumbered

EFFECTS = {"north": 0.0, "south": 2.0, "west": -1.0, "east": 4.0, "centre": -4.0}


def table(n, n_levels=3, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"size": random.lognormal(3, 1, n), "idle": random.normal(size=n)})
    frame["town"] = random.choice(list(EFFECTS)[:n_levels], n)
    return frame.assign(
        y=np.sin(np.log(frame["size"])) * 2 + frame.town.map(EFFECTS) + random.normal(0, 0.1, n)
    )


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    path = tmp_path_factory.mktemp("refresh") / "model"
    return AutoJob(table(300), target="y", kernel="matern", out=path).run(), path


def test_it_keeps_the_kernel_and_calibrates_again(earlier):
    (before, path), rows = earlier, pd.concat([table(300), table(60, seed=1)])
    model = AutoJob(rows, target="y", warm_start=path).run()
    assert_allclose(model.kernel_(model.X_fit_, model.X_fit_), before.kernel_(model.X_fit_, model.X_fit_))
    assert model.alpha_ == pytest.approx(before.alpha_)
    assert_allclose(model.feature_importances_, before.feature_importances_)
    assert (len(model.trials_), model.report_.n_samples, model.n_calibration_) == (1, 360, 360)
    exact = KernelRidge(model.alpha_, kernel=model.kernel_, fit_intercept=True).fit(model.X_fit_, rows.y)
    assert_allclose(model.predict(rows), exact.predict(model.X_fit_), atol=1e-4)


@pytest.mark.parametrize("is_job", [True, False])
def test_it_takes_in_new_levels(earlier, is_job):
    """A job standardises numbers, and an estimator does not."""
    rows, new = table(500, 5, 1), table(200, 5, 2)
    if is_job:
        model = AutoJob(rows, target="y", warm_start=earlier[1]).run()
    else:
        model = AutoKernelRidge().fit(rows.drop(columns="y"), rows.y, start=earlier[0])
    assert len(model.trials_) == 1
    assert np.sqrt(np.mean((model.predict(new) - new.y) ** 2)) < 0.2
    assert_allclose(model.scales_[0], earlier[0].scales_[0], rtol=0.3)


def in_uneven_units(n):
    X = np.random.default_rng(0).random((n, 2))
    frame = pd.DataFrame((X + 1) * [1000, 0.001], columns=["column0", "column1"])
    return frame, np.sin(6 * X[:, 0]) + X[:, 1]


WAYS = {
    "estimator": lambda X, y, start, **own: AutoKernelRidge(**own).fit(X.to_numpy(), y, start=start),
    "array": lambda X, y, start, **own: AutoJob(X.to_numpy(), y=y, warm_start=start, **own).run(),
    "table": lambda X, y, start, **own: AutoJob(X.assign(y=y), target="y", warm_start=start, **own).run(),
}


@pytest.mark.parametrize("first", WAYS)
def test_it_keeps_the_function_of_the_raw_columns_however_they_are_given(first):
    X, y = in_uneven_units(100)

    def gram(model):
        return model.kernel_(model.X_fit_, model.X_fit_)

    before = WAYS[first](X, y, None, kernel="abel")
    for way in WAYS.values():
        assert_allclose(gram(way(X, y, before)), gram(before), atol=1e-6)


def test_a_term_that_depends_on_the_units_is_refused_in_others():
    X, y = in_uneven_units(100)
    before = WAYS["array"](X, y, None, kernel="poly")
    assert len(WAYS["table"](X, y, before).trials_) == 1
    with pytest.raises(InputError, match="depends on the columns' units"):
        WAYS["estimator"](X, y, before)


@pytest.mark.parametrize(
    "route", [{"route": "centres", "n_centres": 40}, {"route": "regions", "region_size": 150}]
)
@pytest.mark.parametrize("kind", [AutoJob, Job])
def test_it_keeps_an_approximate_route(route, kind):
    before = AutoJob(table(600), target="y", kernel="abel", **route).run()
    report = kind(table(650), target="y", warm_start=before).run().report_
    assert (report.route, report.n_centres) == (route["route"], before.report_.n_centres)
    assert kind(table(650), target="y", warm_start=before, solver="auto").run().report_.route == report.route
    assert kind(table(650), target="y", warm_start=before, route="dual").run().report_.route == "dual"


def test_it_keeps_the_distance_that_centres_were_to_reach():
    before = AutoJob(table(600), target="y", kernel="rbf", route="centres", max_distance=0.02).run()
    report = AutoJob(table(2100), target="y", warm_start=before).run().report_
    assert report.distance <= 0.02
    assert report.n_centres < 1000


def test_with_no_time_it_still_has_all_the_rows(earlier):
    rows = table(7000)
    with pytest.warns(UserWarning, match="those of a fit of 500 rows"):
        model = AutoKernelRidge(max_time=1e-3).fit(rows.drop(columns="y"), rows.y, start=earlier[0])
    assert model.report_.n_samples == 7000
    assert model.score(rows.drop(columns="y"), rows.y) > 0.95


def test_classes_may_be_new():
    before, rows = (table(300, count).drop(columns="idle") for count in (2, 3))
    start = AutoKernelRidgeClassifier(kernel="abel").fit(before[["size", "y"]], before.town)
    model = AutoKernelRidgeClassifier().fit(rows[["size", "y"]], rows.town, start=start)
    assert model.predict_proba(rows[:2]).shape == (2, 3)
    assert model.best_score_ > 0.9


def test_what_cannot_be_refreshed_is_refused(earlier):
    rows = table(50)
    with pytest.raises(InputError, match="a model that auto has fitted"):
        AutoJob(rows, target="y", warm_start=Job(rows, target="y").run()).run()
    with pytest.raises(InputError, match="Leave out --kernel"):
        AutoJob(rows, target="y", warm_start=earlier[1], kernel="rbf")
    with pytest.raises(InputError, match="predicts numbers, and this target holds classes"):
        AutoKernelRidgeClassifier().fit(rows[["size"]], rows.town, start=earlier[0])
    with pytest.raises(InputError, match="needs size"):
        AutoJob(rows.drop(columns="size"), target="y", warm_start=earlier[1]).run()
    with pytest.raises(InputError, match="Give that target"):
        AutoJob(rows.rename(columns={"y": "z"}), target="z", warm_start=earlier[1]).run()
    with pytest.raises(InputError, match="has --lat-lon"):
        AutoJob(
            rows.assign(size=rows["size"] % 90), target="y", lat_lon="idle,size", warm_start=earlier[1]
        ).run()


@pytest.mark.parametrize("option", ["groups", "weight"])
def test_it_does_not_go_without_groups_or_weights(option, tmp_path):
    job = partial(AutoJob, table(100).assign(g=1 + np.arange(100) % 20), target="y")
    job(kernel="abel", out=tmp_path / "model", **{option: "g"}).run()
    with pytest.raises(InputError, match=f"was fitted with {option}"):
        job(warm_start=tmp_path / "model").run()
    assert len(job(warm_start=tmp_path / "model", **{option: "g"}).run().trials_) == 1


@pytest.mark.parametrize("change", ["no scale for promo", "logarithm no longer suits"])
def test_it_learns_anew_where_the_kernel_cannot_serve(change):
    a = np.random.default_rng(0).normal(size=200)
    rows = pd.DataFrame({"a": a, "promo": 0, "y": np.exp(1.5 * a + 0.05 * np.sin(np.arange(200)))})
    before = AutoJob(rows, target="y", kernel="matern").run()
    if "promo" in change:
        rows = rows.assign(promo=np.arange(200) % 2, y=rows.y * (1 + 3 * (np.arange(200) % 2)))
    else:
        rows.loc[0, "y"] = -1
    with pytest.warns(UserWarning, match=change):
        model = AutoJob(rows, target="y", warm_start=before).run()
    assert len(model.trials_) > 1
    assert model.best_score_ > 0.9


def test_one_hot_levels_stay_so_and_new_columns_are_named():
    def shops(count):
        shop, x = np.arange(400) % count, np.random.default_rng(0).normal(size=400)
        return pd.DataFrame({"shop": [f"s{one}" for one in shop], "x": x, "y": x + np.sin(shop)})

    before = AutoJob(shops(50), target="y", kernel="rbf").run()
    model = AutoJob(shops(51).assign(extra=np.arange(400) % 7), target="y", warm_start=before).run()
    assert "shop=s50" in model.encoding_.feature_names.features
    assert "Left out, as the earlier model was not given them: extra." in model.encoding_.notes


def test_a_released_classifier_gains_probabilities():
    folder = Path(__file__).parents[1] / "fixtures/version-2"
    before, new = load(folder / "learnt-classes.zarr"), pd.read_csv(folder / "new.csv")
    assert not hasattr(before, "predict_proba")
    model = AutoJob(folder / "table.csv", target=before.target_names_[0], warm_start=before).run()
    assert np.mean(model.classes_[model.predict_proba(new).argmax(axis=1)] == before.predict(new)) > 0.9


KERNELS = [
    Clipped(Warped(Gaussian([1, 2, 3, 0.5]) + Abel([3, 1, 2, 4]), [(1, 0.2, 0.5)], False), [(0, -0.5, 0.5)]),
    Piecewise(2 * Laplacian([1, 2, 3]), [(2, [-1, 0, 1], [0, 3, 4])]) + Abel([1, 2]).on([2, 0]),
    Warped(Matern([1, 2, 3]), [(0, 0.0, 1.0, 0.3, 2.0)]) * Gaussian([2.0]).on(1),
]


@given(st.sampled_from(KERNELS), st.permutations(range(3)), st.integers(0, 100))
def test_a_renumbered_kernel_is_the_same_function(kernel, places, seed):
    """The last feature is of a new column."""
    random = np.random.default_rng(seed)
    X, factors, shifts = random.normal(size=(6, 3)), random.uniform(0.2, 5, 3), random.normal(size=3)
    origins = [
        Origin(place, (place,), *map(float, own)) for place, *own in zip(places, factors, shifts, strict=True)
    ]
    now = np.column_stack([(X[:, places] - shifts) / factors, random.normal(size=6)])
    assert_allclose(renumbered(kernel, [*origins, Origin(None, ())], 3)(now, now), kernel(X, X), atol=1e-7)


@pytest.mark.parametrize("kernel", [Gaussian(0.3), Abel(0.3), Laplacian(0.3), Matern(0.3)])
def test_a_shared_scale_is_parted_only_for_other_units(kernel):
    X, factors = np.random.default_rng(0).normal(size=(6, 2)), [100.0, 0.5]
    moved = renumbered(kernel, [Origin(i, (i,), factor) for i, factor in enumerate(factors)], 2)
    assert_allclose(moved(X / factors, X / factors), kernel(X, X), atol=1e-7)
    assert renumbered(kernel, [Origin(0, (0,), 1.1), Origin(1, (1,))], 2) == kernel
