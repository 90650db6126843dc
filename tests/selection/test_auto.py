"""What the learning estimators find, and that what they return is the exact model of it."""

import pickle
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.utils.estimator_checks import check_estimator

from bigkrr import (
    AutoKernelRidge,
    AutoKernelRidgeClassifier,
    InputError,
    KernelRidge,
    Predictor,
    load,
)
from bigkrr.data.dataset import Dataset
from bigkrr.kernels import Gaussian, Linear
from bigkrr.rows.conversion import as_rows
from bigkrr.selection.holdouts import make_holdouts
from tests import oracle


def problem(n, p=5, noise=0.1, seed=0):
    """Only the first two columns matter, and the first matters more."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, p))
    return X, 2 * np.sin(2 * X[:, 0]) + 0.7 * X[:, 1] + noise * random.normal(size=n)


X, y = problem(200)
Z, y_new = problem(300, seed=1)


@pytest.fixture(scope="module")
def learnt():
    return AutoKernelRidge().fit(X, y)


def test_it_finds_the_columns_that_matter(learnt):
    assert learnt.score(Z, y_new) > 0.97
    assert learnt.best_score_ == pytest.approx(learnt.score(Z, y_new), abs=0.03)
    assert learnt.scales_[0] > learnt.scales_[1] > 2 * learnt.scales_[2:].max()
    variances = np.array([np.var(2 * np.sin(2 * Z[:, 0])), np.var(0.7 * Z[:, 1]), 0, 0, 0])
    assert_allclose(learnt.feature_importances_, variances / variances.sum(), atol=0.06)


def test_the_model_is_exact_for_its_kernel_and_alpha(learnt):
    c, b = oracle.solve(learnt.kernel_(X, X), y, learnt.alpha_, fit_intercept=True)
    assert_allclose(learnt.predict(Z), learnt.kernel_(Z, X) @ c + b, atol=1e-5)
    plain = KernelRidge(learnt.alpha_, kernel=learnt.kernel_, fit_intercept=True).fit(X, y)
    assert_allclose(plain.predict(Z), learnt.predict(Z), atol=1e-5)
    assert (learnt.report_.n_samples, learnt.report_.converged) == (len(X), True)


def test_saving_and_pickling(learnt, tmp_path):
    learnt.save(tmp_path / "model")
    for twin in (load(tmp_path / "model"), pickle.loads(pickle.dumps(learnt))):
        assert (twin.kernel_, twin.alpha_, twin.trials_) == (learnt.kernel_, learnt.alpha_, learnt.trials_)
        assert_array_equal(twin.feature_importances_, learnt.feature_importances_)
        assert_allclose(twin.predict(Z), learnt.predict(Z))
    assert_allclose(Predictor(tmp_path / "model").predict(Z[0]), learnt.predict(Z[:1]))


def test_units_change_nothing():
    units = np.array([1e6, 1e-5, 1, 30, 1e3])
    plain = AutoKernelRidge(kernel="abel").fit(X, y)
    scaled = AutoKernelRidge(kernel="abel").fit(X * units + 5 * units, 1e4 * y + 7, np.full(len(X), 1e3))
    assert_allclose((scaled.predict(Z * units + 5 * units) - 7) / 1e4, plain.predict(Z), atol=1e-2)
    assert_allclose(scaled.scales_, plain.scales_, rtol=0.05)


def test_rows_without_weight_teach_nothing():
    wild, weights = np.where(np.arange(len(y)) % 4, y, 1e3), 1.0 * (np.arange(len(y)) % 4 > 0)
    assert AutoKernelRidge(kernel="rbf").fit(X, wild, weights).score(Z, y_new) > 0.95


def test_a_noisy_target_gets_a_larger_alpha_than_a_clean_one():
    noise = np.random.default_rng(0).normal(size=len(y))
    model = AutoKernelRidge(kernel="rbf").fit(X, np.column_stack([y, y + 2 * noise]))
    assert model.alpha_[1] > 8 * model.alpha_[0]
    assert model.predict(Z).shape == (len(Z), 2)


def test_alpha_falls_as_far_as_exact_targets_need():
    rows, new = np.random.default_rng(0).uniform(-1, 1, (2, 300, 3))
    model = AutoKernelRidge(kernel="rbf").fit(rows, np.sin(rows.sum(axis=1)))
    assert model.alpha_ < 1e-7
    assert np.std(model.predict(new) - np.sin(new.sum(axis=1))) < 1e-3


@pytest.mark.slow
def test_a_skewed_target_stays_positive_and_keeps_its_mean():
    rows, logs = problem(500, 3, noise=0.5)
    model = AutoKernelRidge(kernel="matern").fit(rows, np.exp(logs))
    predicted = model.predict(Z[:, :3])
    assert predicted.min() > 0
    assert predicted.mean() == pytest.approx(np.exp(y_new + 0.125).mean(), rel=0.1)
    assert "logarithm" in " ".join(model.notes_)


def test_the_weights_of_a_sum_on_named_columns():
    frame, new = (pd.DataFrame(rows, columns=list("abcde")) for rows in (X, Z))
    model = AutoKernelRidge(kernel=Gaussian().on("a") + Linear().on("b") + Gaussian().on(["c", "d"])).fit(
        frame, y
    )
    wave, idle = model.kernel_.left.kernel.left, model.kernel_.right
    assert model.score(new, y_new) > 0.98
    assert idle.factor < 0.1 * wave.factor * model.kernel_.left.factor
    assert model.feature_importances_[4] == model.scales_[4] == 0


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.slow
def test_wide_rows(is_sparse):
    random = np.random.default_rng(0)
    factors = random.normal(size=(260, 2))
    rows = factors @ (random.normal(size=(2, 2100)) * (np.arange(2100) < 100))
    rows = sparse.csr_array(rows) if is_sparse else rows + 0.01 * random.normal(size=rows.shape)
    target = np.sin(factors[:, 0]) * factors[:, 1]
    model = AutoKernelRidge(kernel="rbf").fit(rows[:200], target[:200])
    assert model.score(rows[200:], target[200:]) > 0.9
    assert model.feature_importances_[:100].sum() > 0.99
    assert len(model.scales_) == 2100


@pytest.mark.slow
def test_lazy_rows_on_a_cluster_give_the_same_model(client):
    rows, target = problem(2100, 4)
    here = AutoKernelRidge(kernel="rbf").fit(rows, target)
    there = AutoKernelRidge(kernel="rbf", client=client).fit(da.from_array(rows, (700, 4)), target)
    assert_allclose(there.predict(Z[:, :4]), here.predict(Z[:, :4]), atol=1e-3)


def test_groups_keep_related_rows_out_of_the_score():
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(50), 4)
    rows, target = random.normal(size=(50, 3))[groups], random.normal(size=50)[groups]
    target += 0.1 * random.normal(size=200)
    assert AutoKernelRidge(kernel="abel").fit(rows, target).best_score_ > 0.7
    assert AutoKernelRidge(kernel="abel").fit(rows, target, groups=groups.astype(str)).best_score_ < 0.1


@pytest.mark.parametrize("n", [300, 5000])
def test_holdouts(n):
    rows = np.random.default_rng(0).random((n, 2))
    dataset = Dataset(as_rows(rows), as_rows(rows[:, 0]))
    for holdout in make_holdouts(dataset, None, "time", 0):
        assert np.delete(np.arange(n), holdout.excluded).max() < holdout.scored.min()

    def gap(split):
        held = make_holdouts(dataset, None, split, 0)[0].scored
        return np.linalg.norm(rows[held, None] - np.delete(rows, held, axis=0), axis=2).min(axis=1).mean()

    assert gap("blocks") > 1.5 * gap("shuffled")


@pytest.mark.parametrize("make", [lambda frame: frame, pa.table], ids=["pandas", "arrow"])
def test_a_raw_frame_and_text_labels(make, tmp_path):
    def raw(rows):
        columns = {
            "x": np.where(rows[:, 2] > 1.5, np.nan, rows[:, 0]),
            "side": np.where(rows[:, 1] > 0, "N", "S"),
        }
        return make(
            pd.DataFrame({"same": 1, **columns}, index=np.arange(len(rows))[::-1]).reset_index(drop=True)
        )

    def labels(rows):
        return np.array(["low", "mid", "top"])[(rows[:, 0] > 0) * 1 + (rows[:, 1] > 0)]

    model = AutoKernelRidgeClassifier(kernel="abel").fit(raw(X), labels(X))
    assert model.score(raw(Z), labels(Z)) > 0.92
    assert model.columns_.tolist() == ["same", "x", "side"]
    assert model.feature_importances_[0] == 0 < model.feature_importances_[1:].min()
    model.save(tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict(raw(Z)), model.predict(raw(Z)))
    assert Predictor(tmp_path / "model").predict({"x": 2, "side": "N"}).tolist() == ["top"]


def test_too_little_time_gives_a_model_of_all_the_rows_and_says_what_it_is():
    rows, target = problem(3000)
    with pytest.warns(UserWarning, match="only part of the search"):
        model = AutoKernelRidge(max_time=1e-3).fit(rows, target)
    assert model.score(Z, y_new) > 0.3
    assert model.report_.n_samples == 3000


@pytest.mark.slow
def test_quick_ripples_are_not_taken_for_noise():
    rows = np.random.default_rng(0).random((5000, 4))
    target = np.sin(40 * rows[:, 0]) * np.cos(31 * rows[:, 1])
    assert (
        AutoKernelRidge(kernel="matern").fit(rows[:4000], target[:4000]).score(rows[4000:], target[4000:])
        > 0.97
    )


def test_ample_time_changes_nothing():
    bounded, free = (AutoKernelRidge(kernel="rbf", max_time=seconds).fit(X, y) for seconds in (1e6, None))
    assert (bounded.kernel_, bounded.alpha_) == (free.kernel_, free.alpha_)


def test_progress_tells_the_best_score_and_the_time_left():
    updates = []
    AutoKernelRidge(kernel="rbf", progress=updates.append).fit(X, y)
    steps = [update for update in updates if update.note]
    assert steps[-1].note.startswith("best R² 0.9")
    assert all(step.seconds_left is not None for step in steps[1:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_time": 0}, "max_time"),
        ({"split": "block"}, "blocks"),
        ({"gamma": 1}, "name a kernel"),
        ({"kernel": "sigmoid"}, "positive definite"),
        ({"kernel": "precomputed"}, "cannot be learnt"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        AutoKernelRidge(**options).fit(X, y)


@pytest.mark.parametrize("kernel", ["linear", "poly", ["rbf", "cosine"]])
def test_constant_rows_and_targets(kernel):
    with warnings.catch_warnings(action="error"):
        assert_allclose(AutoKernelRidge(kernel=kernel).fit(X[:30], np.full(30, 3.0)).predict(Z), 3)
        flat = AutoKernelRidge(kernel=kernel).fit(np.ones((30, 2)), y[:30])
    assert flat.predict([[1, 1]]) == pytest.approx(y[:30].mean())


@pytest.mark.filterwarnings("ignore:The time allowed")
@pytest.mark.parametrize("kind", [AutoKernelRidge, AutoKernelRidgeClassifier])
@pytest.mark.slow
def test_check_estimator(kind):
    # Its hundreds of fits get no time to learn.
    results = check_estimator(kind(kernel="linear", max_time=1e-9), on_fail=None, on_skip=None)
    failed = [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"]
    # A repeated row says more of the noise than a weight does.
    assert [one for one in failed if "sample_weight_equivalence" not in one[0]] == []
