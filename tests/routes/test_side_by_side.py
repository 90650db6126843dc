"""What is sent to a cluster: no work that is quicker on the driver, and independent trials whole."""

import warnings
from contextlib import contextmanager

import dask.config
import numpy as np
import pytest
from distributed import get_task_stream
from sklearn.kernel_ridge import KernelRidge as Oracle
from sklearn.model_selection import GridSearchCV, KFold

from bigkrr import AutoKernelRidge, KernelRidge, KernelRidgeCV, PrecisionWarning
from tests import oracle


@contextmanager
def tasks_of(client, send_all=True):
    """The workers of the tasks that ran meanwhile, by their labels."""
    workers = {}
    with dask.config.set({"bigkrr.send-all": send_all}), get_task_stream(client) as stream:
        yield workers
    for task in stream.data:
        name = task["key"][0] if isinstance(task["key"], tuple) else task["key"]
        workers.setdefault(name.split("-")[1], set()).add(task["worker"])


@pytest.mark.parametrize(("kernel", "n"), [("rbf", 1500), ("linear", 200_000)])
def test_a_fit_that_is_quicker_than_sending_its_rows_stays(client, kernel, n):
    X, y, Z = oracle.sample(n)
    model = KernelRidge(0.1, kernel=kernel, gamma=0.5 if kernel == "rbf" else None, client=client)
    with tasks_of(client, send_all=False) as tasks:
        predicted = model.fit(X, y).predict(Z)
        assert model.plan(X, y).workers == 1
        assert model.plan(X, y, rows=10**7).workers == 2
    assert set(tasks) <= {"cache", "hold", "resources", "measure", "merge"}
    expected = Oracle(0.1, kernel="rbf", gamma=0.5).fit(X, y).predict(Z) if kernel == "rbf" else None
    if kernel == "linear":
        expected = Z @ np.linalg.solve(X.T @ X + 0.1 * np.eye(3), X.T @ y)
    assert predicted == pytest.approx(expected, abs=1e-5)


def test_a_grid_is_shared_out_and_scored_as_scikit_learn_does(client):
    X, y, Z = oracle.sample(900)
    folds, grid = (
        KFold(3, shuffle=True, random_state=0),
        {"alpha": [1e-3, 0.1, 10], "gamma": [0.01, 0.2, 1, 30]},
    )
    search = KernelRidgeCV(grid["alpha"], kernel="rbf", gammas=grid["gamma"], cv=folds, fit_intercept=False)
    with warnings.catch_warnings(action="ignore"):
        intervals = search.fit(X, y).predict_interval(Z)
        with tasks_of(client) as tasks:
            search.set_params(client=client).fit(X, y)
    assert len(tasks["trials"]) == 2
    peer = GridSearchCV(Oracle(kernel="rbf"), grid, cv=folds).fit(X, y)
    assert search.cv_results_["mean_test_score"] == pytest.approx(
        peer.cv_results_["mean_test_score"], abs=1e-6
    )
    assert search.predict_interval(Z) == pytest.approx(intervals, abs=1e-5)


@pytest.mark.filterwarnings("ignore:The best gamma")
def test_a_workers_warning_reaches_the_caller(client):
    X, y, _ = oracle.sample(200)
    search = KernelRidgeCV([1e-15], kernel="rbf", gammas=[1e-3, 1e3], cv=3, client=client)
    with pytest.warns(PrecisionWarning, match="singular"):
        search.search(X, y)


def test_kernels_are_learnt_and_compared_on_the_workers_with_the_same_result(client):
    random = np.random.default_rng(0)
    X = random.normal(size=(2050, 3))
    y = np.abs(X[:, 0]) * np.sin(X[:, 1]) + random.normal(size=len(X))
    here, there = (AutoKernelRidge(kernel=["matern", "abel", "rbf"], client=one) for one in (None, client))
    with tasks_of(client) as tasks:
        there.fit(X, y)
    assert len(tasks["learning"]) == len(tasks["trials"]) == 2
    assert [one["score"] for one in there.trials_] == pytest.approx(
        [one["score"] for one in here.fit(X, y).trials_], abs=1e-3
    )
    assert there.predict(X[:50]) == pytest.approx(here.predict(X[:50]), abs=1e-3)
