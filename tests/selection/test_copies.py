"""Copies of rows change neither what is learnt, nor the scores, nor the intervals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold

from bigkrr import AutoKernelRidge, AutoKernelRidgeClassifier, Job, KernelRidgeCV, TuningJob

pytestmark = pytest.mark.filterwarnings("ignore:The best .* edge of its grid")


def noisy(n, seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 3))
    return X, np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + 0.7 * random.normal(size=n)


(X, y), (Z, y_new) = noisy(200, 0), noisy(1000, 1)
THRICE = np.tile(np.arange(200), 3)
UNEVEN = np.append(np.arange(200), np.random.default_rng(0).integers(20, size=500))


def table(rows):
    return pd.DataFrame(X[rows], columns=list("abc")).assign(y=y[rows], id=np.arange(len(rows)))


def coverage(model, rows):
    low, high = model.predict_interval(rows).T
    return np.mean((low <= y_new) & (y_new <= high))


@pytest.mark.parametrize("rows", [THRICE, UNEVEN])
def test_learning_is_as_without_them(rows):
    plain, model = (AutoKernelRidge(kernel="abel").fit(X[own], y[own]) for own in (np.arange(200), rows))
    assert (model.alpha_, model.best_score_) == pytest.approx((plain.alpha_, plain.best_score_))
    assert_allclose(model.predict_interval(Z), plain.predict_interval(Z), rtol=1e-6)
    assert coverage(model, Z) == pytest.approx(0.95, abs=0.03)
    assert model.report_.n_samples == len(rows)
    assert f"count once: {len(rows) - 200}." in " ".join(model.notes_)


def test_classes_too():
    model = AutoKernelRidgeClassifier(kernel="abel").fit(X[THRICE], y[THRICE] > 0)
    assert model.best_score_ == pytest.approx(model.score(Z, y_new > 0), abs=0.07)


@pytest.mark.parametrize("cv", [4, KFold(4, shuffle=True, random_state=0)])
def test_a_search_keeps_them_in_one_fold(cv):
    folds = (KFold(4) if cv == 4 else cv).split(X)
    folds = [tuple(np.flatnonzero(np.isin(UNEVEN, side)) for side in fold) for fold in folds]
    peer = GridSearchCV(KernelRidge(kernel="rbf", gamma=2), {"alpha": [1e-3, 1]}, cv=folds)
    ours = KernelRidgeCV([1e-3, 1], gamma=2, cv=cv).fit(X[UNEVEN], y[UNEVEN])
    wanted = peer.fit(X[UNEVEN], y[UNEVEN]).cv_results_["mean_test_score"]
    assert_allclose(ours.cv_results_["mean_test_score"], wanted, rtol=1e-5)


def test_even_if_they_are_in_other_groups():
    model = KernelRidgeCV(cv=GroupKFold(3)).fit(X[THRICE], y[THRICE], groups=np.arange(600) // 7)
    assert model.best_score_ == pytest.approx(model.score(Z, y_new), abs=0.12)


def test_tune_scores_and_covers_honestly():
    job = TuningJob(table(THRICE), target="y")
    model, new = job.run(), pd.DataFrame(Z, columns=list("abc"))
    assert job.findings["best_score_"] == pytest.approx(model.score(new, y_new), abs=0.12)
    assert coverage(model, new) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("split", ["shuffled", "ordered", "time", "blocks"])
@pytest.mark.parametrize("source", ["table", "sparse"])
def test_a_hold_out_has_all_of_a_rows_copies_or_none(split, source):
    given = {"table": {"data": table(THRICE), "target": "y"}}.get(source)
    given = given or {"data": sparse.csr_array(X[THRICE]), "y": y[THRICE]}
    job = Job(**given, holdout=0.2, split=split, standardize=False)
    trained = sparse.csr_array(job.run().X_fit_).toarray()[:, 0]
    assert set(np.unique(trained, return_counts=True)[1]) == {3}
    assert job.holdout_scores["n_samples"] == 600 - len(trained) == pytest.approx(120, abs=30)


def test_a_copy_has_its_say_in_the_weight():
    rows, weights = np.append(np.arange(200), np.arange(50)), np.repeat([1e-3, 1, 10], [50, 150, 50])
    raised = y + 5 * (np.arange(200) < 50)
    for order in (slice(None), slice(None, None, -1)):
        model = AutoKernelRidge(kernel="linear").fit(X[rows][order], raised[rows][order], weights[order])
        assert model.predict(X).mean() > raised.mean() + 1


def test_settings_that_recur_without_noise_leave_new_ones_in_doubt():
    settings = np.random.default_rng(0).permutation(np.repeat(np.arange(11.0), 15))[:, None]
    model = AutoKernelRidge(kernel="rbf").fit(settings, 10 - settings[:, 0])
    (low, high), _ = model.predict_interval([[11], [3]])
    assert low < -1 < high
