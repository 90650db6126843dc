"""An earlier model changes no answer where the new rows bring what its encoding lacks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeClassifier

from bigkrr import AutoJob, Job, KernelRidge, TuningJob, load
from bigkrr.jobs import base_models
from bigkrr.kernels import Gaussian, Periodic

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {"x": RANDOM.normal(size=120), "town": ["Oslo", "Bergen"] * 60, "z": 1.0, "blank": np.nan}
)
IS_NEW = ROWS.index >= 80
CHANGES = {
    "levels": {"town": ROWS.town.mask(IS_NEW, "Bodø")},
    "constant": {"z": np.where(IS_NEW, 2.0, 1.0)},
    "empty": {"blank": np.where(IS_NEW, ROWS.x**2, np.nan)},
    "gaps": {"z": np.where(IS_NEW, np.nan, 1.0)},
}


def grown(change):
    return ROWS.assign(**CHANGES[change], y=ROWS.x + 3 * IS_NEW)


@pytest.mark.parametrize("change", CHANGES)
def test_an_estimator_encodes_afresh(change):
    rows = grown(change)
    earlier, fresh = Job(rows[:80], target="y").run(), Job(rows, target="y").run()
    warm = earlier.set_params(warm_start=True).fit(rows, rows.y)
    assert_allclose(warm.predict(rows), fresh.predict(rows), atol=1e-5)


def test_a_start_of_another_width_is_no_start():
    X, y = RANDOM.normal(size=(30, 3)), RANDOM.normal(size=30)
    model = KernelRidge(kernel="rbf", gamma="median", warm_start=True)
    fresh = model.fit(X, y).predict(X)
    assert_allclose(model.fit(X[:, :2], y).fit(X, y).predict(X), fresh)


@pytest.mark.parametrize("option", ["warm_start", "kernel"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_job_encodes_afresh(change, option):
    rows, options = grown(change).assign(noise=RANDOM.normal(size=120)), {"drop": "noise", "alpha": 0.3}
    earlier, fresh = Job(rows[:80], target="y", **options).run(), Job(rows, target="y", **options).run()
    assert_allclose(
        Job(rows, target="y", **{option: earlier}).run().predict(rows), fresh.predict(rows), atol=1e-5
    )


def test_new_classes_and_columns_of_an_array():
    X = grown("constant")[["x", "z"]].to_numpy()
    y = np.where(IS_NEW, 2, X[:, 0] > 0)
    fresh = Job(X, y=y, loss="logistic").run()
    for part in (X[:80], X[:80, :1]):
        earlier = Job(part, y=y[:80], loss="logistic").run()
        assert_array_equal(
            Job(X, y=y, loss="logistic", warm_start=earlier).run().predict_proba(X), fresh.predict_proba(X)
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_table", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_period_keeps_its_units_in_a_fresh_encoding(is_table, is_named):
    rows = grown("constant")[["x", "z"]].assign(x=20 * ROWS.x)
    y = np.sin(rows.x.to_numpy())

    def fitted(count, is_table, **options):
        data = {"data": rows[:count].assign(y=y[:count]), "target": "y"}
        data = data if is_table else {"data": rows[:count], "y": y[:count]}
        return Job(**data, features=["x", "z"], **options).run()

    kernel = Periodic(1, 2 * np.pi).on("x") * Gaussian().on("z") if is_named else Periodic(1, 2 * np.pi)
    model = fitted(120, is_table[1], warm_start=fitted(80, is_table[0], kernel=kernel, alpha=1e-4))
    assert_allclose(model.predict(rows.assign(x=rows.x + 2 * np.pi)), y, atol=0.01)


def test_a_learnt_kernel_is_learnt_again():
    rows = grown("levels")
    later = Job(rows, target="y", kernel=AutoJob(rows[:80], target="y", kernel="rbf").run()).run()
    assert later.score(rows, rows.y) > 0.99


def test_tuned_classes_are_fitted_as_they_were_searched():
    """The base model has no intercept, so neither has the search."""
    X, y = ROWS[["x"]].to_numpy(), np.where(ROWS.x > 0.8, "high", "low")
    rows, options = ROWS[["x"]].assign(y=y), {"target": "y", "standardize": False}
    base = Job(rows, kernel="linear", intercept=False, **options).run()
    model = TuningJob(rows, kernel=base, alpha=2, **options).run()
    oracle = RidgeClassifier(2, fit_intercept=False).fit(X, y)
    assert_allclose(model.decision_function(rows), oracle.decision_function(X), atol=1e-6)


def test_each_run_reads_its_base_model_once(tmp_path, monkeypatch):
    rows, loads = grown("levels"), []
    monkeypatch.setattr(base_models, "load", lambda *arguments: loads.append(1) or load(*arguments))
    job = Job(rows, target="y", kernel=tmp_path / "base")
    for alpha in (1, 2):
        Job(rows, target="y", alpha=alpha, out=tmp_path / "base", overwrite=True).run()
        assert job.run().alpha == len(loads) == alpha
