from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_ridge, linear_model, metrics
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit, TimeSeriesSplit

from bigkrr import KernelHuberRegressor, KernelRidgeClassifier, TuningJob, load
from tests import oracle
from tests.cli.running import bigkrr

X, y, _ = oracle.sample(70)
KINDS = np.array(["$a^$", "=b", "c"])[np.digitize(y, np.quantile(y, [0.2, 0.6]))]
FEATURES = pd.DataFrame(X, columns=["u", "v", "w"])
RAW = "--features u,v,w --no-standardize --no-progress --out model"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FEATURES.assign(y=y, kind=KINDS, grade=7 * (y > np.median(y))).to_csv("data.csv", index=False)


@pytest.mark.parametrize(
    ("flags", "cv"),
    [
        ("--random-state 3", KFold(5, shuffle=True, random_state=3)),
        ("--cv 3 --split ordered", KFold(3)),
        ("--cv 3 --split time", TimeSeriesSplit(3)),
        ("--cv 0.3", ShuffleSplit(1, test_size=0.3, random_state=0)),
    ],
)
def test_tune_is_a_grid_search(flags, cv):
    grid = {"alpha": [0.01, 1], "gamma": [0.1, 2], "kernel": ["rbf", "laplacian"]}
    lists = "--alpha 0.01,1 --gammas 0.1 --gammas 2 --kernel RBF,laplacian"
    found = bigkrr(f"tune data.csv --target y {RAW} --no-intercept {lists} {flags} --json")
    theirs = GridSearchCV(kernel_ridge.KernelRidge(), grid, cv=cv).fit(X, y)
    assert_allclose(found["cv_results"]["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert found["best_params"] == theirs.best_params_
    assert theirs.best_params_.items() <= bigkrr("inspect model --json")["parameters"].items()
    assert_allclose(load("model").predict(FEATURES), theirs.predict(X))


def test_tune_without_a_grid_prints_flags_that_repeat_its_fit(drawn):
    printed = bigkrr("tune data.csv --target y --features u,v,w --out model --plot curves.png")
    flags = printed.split("Best: ")[1].split(", with")[0]
    bigkrr(f"fit data.csv --target y --features u,v,w --out again {flags}")
    assert_allclose(load("again").predict(FEATURES), load("model").predict(FEATURES), atol=1e-4)
    assert sorted(axes.get_title() for axes in drawn[0].axes) == ["abel", "laplacian", "rbf"]
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_classes_are_tuned_for_accuracy():
    job = TuningJob(
        "data.csv", target="kind", features="u,v,w", standardize=False, kernel="linear", alpha=[0.1, 99]
    )
    with pytest.warns(UserWarning, match="edge"):
        model = job.run()
    cv = KFold(5, shuffle=True, random_state=0)
    theirs = GridSearchCV(linear_model.RidgeClassifier(), {"alpha": [0.1, 99]}, cv=cv).fit(X, KINDS)
    assert_allclose(job.findings["cv_results_"]["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert_array_equal(model.predict(FEATURES), theirs.predict(X))


def test_a_text_target_means_classification(drawn):
    bigkrr(f"fit data.csv --target kind --kernel linear --class-weight balanced {RAW}")
    expected = linear_model.RidgeClassifier(0.1, class_weight="balanced").fit(X, KINDS).predict(X)
    bigkrr("predict model data.csv --out out.parquet")
    assert_array_equal(pd.read_parquet("out.parquet").kind_pred, expected)
    accuracy = bigkrr("score model data.csv --json --plot confusion.svg")["accuracy"]
    assert accuracy == load("model").score(FEATURES, KINDS) == np.mean(expected == KINDS)
    assert_array_equal(drawn[0].axes[0].images[0].get_array(), metrics.confusion_matrix(KINDS, expected))


def test_logistic_takes_numbers_as_classes_and_gives_probabilities(drawn):
    report = bigkrr(f"fit data.csv --target grade --loss logistic --kernel linear {RAW} --json")
    assert report["gradient_norm"] <= 1e-6
    theirs = linear_model.LogisticRegression(C=10, solver="newton-cg", tol=1e-10).fit(
        X, 7 * (y > np.median(y))
    )
    bigkrr("predict model data.csv --proba --out out.csv")
    written = pd.read_csv("out.csv")
    assert_array_equal(written.grade_pred, theirs.predict(X))
    assert_allclose(written[["grade_proba_0", "grade_proba_7"]], theirs.predict_proba(X), atol=1e-5)
    assert "gradient norm" in bigkrr("inspect model --plot history.pdf")
    assert_allclose(drawn[0].axes[0].lines[0].get_xydata(), load("model").history_)


def test_huber_with_a_holdout_and_a_plan(drawn):
    flags = f"data.csv --target y --loss huber --delta 0.05 --gamma 1 {RAW}"
    assert bigkrr(f"plan {flags} --json")["route"] == "dual"
    bigkrr(f"fit {flags}")
    expected = KernelHuberRegressor(0.1, delta=0.05, gamma=1).fit(X, y).predict(X)
    assert bigkrr("score model data.csv --json --plot fit.png")["r2"] == pytest.approx(
        metrics.r2_score(y, expected)
    )
    points = drawn[0].axes[0].collections[0].get_offsets()
    assert_allclose(points[points[:, 0].argsort()], np.column_stack([y, expected])[y.argsort()], atol=1e-6)


def test_a_classifier_from_the_library_predicts_its_labels():
    model = KernelRidgeClassifier().fit(FEATURES, KINDS)
    model.save("model")
    assert bigkrr("score model data.csv --target kind --json")["accuracy"] == model.score(FEATURES, KINDS)


def test_standard_deviations():
    bigkrr(f"fit data.csv --target y --gamma 0.5 --no-intercept {RAW}")
    process = GaussianProcessRegressor(RBF(1), alpha=0.1, optimizer=None).fit(X, y)
    mean, std = process.predict(X, return_std=True)
    bigkrr("predict model data.csv --std --out out.csv")
    assert_allclose(pd.read_csv("out.csv")[["y_pred", "y_std"]].T, [mean, std])
    bigkrr("predict model data.csv --scaled-std --out out.npy")
    assert_allclose(np.load("out.npy").T, [mean, std * np.sqrt(y @ process.alpha_ / len(y))])
    assert "--loss logistic" in bigkrr("predict model data.csv --proba --out other.csv", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune --target y --loss huber", "Only the squared loss"),
        ("tune --target y --cv 1", "--cv must be"),
        ("tune --target y --alpha 1,x", "--alpha must be"),
        ("tune --target y --cv 100", "cannot split"),
        ("tune --target y --plot data.csv", "--plot must be"),
        ("tune --target kind --scoring r2", "accuracy"),
        ("fit --target kind --loss huber", "must hold numbers"),
        ("fit --target y --delta 1", "--loss huber"),
        ("fit --target y --class-weight balanced", "needs classes"),
        ("fit --target y --loss logistic", "continuous"),
    ],
)
def test_bad_usage(line, message):
    assert message in bigkrr(f"{line} data.csv {RAW}", 2)
    assert not Path("model").exists()
