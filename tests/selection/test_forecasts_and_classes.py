"""Learning under a split in time, and with weights on the classes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, recall_score

from bigkrr import AutoJob, AutoKernelRidgeClassifier, Job, TuningJob


def walk(n_days, seed=0):
    random = np.random.default_rng(seed)
    x, level = random.normal(size=n_days), 0.3 * random.normal(size=n_days).cumsum()
    y = 2 * x + level + 0.3 * random.normal(size=n_days)
    return pd.DataFrame({"day": pd.date_range("2020-01-01", periods=n_days), "x": x, "y": y}), level


def forecast(seed, known=320):
    """Its error beside that of the best forecast, its coverage, and its first and last widths."""
    days, level = walk(400, seed)
    job = AutoJob(days[:known], target="y", split="time", holdout=0.2)
    model, future = job.run(), days[known:]
    assert (model.report_.n_samples, job.holdout_scores["n_samples"]) == (known, 64)
    errors = model.predict(future) - future.y, 2 * future.x + level[known - 1] - future.y
    low, high = model.predict_interval(future).T
    covered = np.mean((low < future.y) & (future.y < high))
    return np.divide(*np.linalg.norm(errors, axis=1)), covered, *(high - low)[[0, -1]]


@pytest.mark.slow
def test_a_forecast_starts_from_the_newest_rows_and_its_intervals_widen():
    excess, covered, first, last = np.mean([forecast(seed) for seed in range(3)], axis=0)
    assert excess < 1.3
    assert covered > 0.9
    assert first < last / 3
    assert last == pytest.approx(2 * 1.96 * 0.3 * 80**0.5, rel=0.3)  # That of the walk after 80 days.


def test_one_lucky_path_does_not_narrow_the_intervals():
    days = walk(320)[0][["day", "y"]].assign(y=walk(320)[1])
    plain = Job(days[:300], target="y", kernel="abel", alpha=1e-3).run()
    assumed = np.ptp(plain.predict_interval(days[300:]))
    lucky = plain.predict(days[300:]) + np.linspace(0.01, 0.02, 20)
    assert np.ptp(plain.calibrate(days[300:], lucky).predict_interval(days[300:])) > 0.9 * assumed


def rare(n, seed, n_classes=2):
    random = np.random.default_rng(seed)
    labels = random.choice(n_classes, n, p=[1 - 0.1 * (n_classes - 1), *[0.1] * (n_classes - 1)])
    return random.normal(size=(n, 4)) + 1.2 * np.eye(4)[labels] * (labels > 0)[:, None], labels


@pytest.mark.parametrize(("n_classes", "is_by_row"), [(2, False), (3, False), (2, True)])
@pytest.mark.slow
def test_class_weights_hold_even_for_a_rough_kernel(n_classes, is_by_row):
    (X, labels), (Z, truth) = rare(600, 0, n_classes), rare(3000, 1, n_classes)
    model = AutoKernelRidgeClassifier(kernel="abel", class_weight=None if is_by_row else "balanced")
    model.fit(X, labels, 1 / np.bincount(labels)[labels] if is_by_row else None)
    assert recall_score(truth, model.predict(Z), average=None).min() > 0.45
    assert model.best_score_ == pytest.approx(balanced_accuracy_score(truth, model.predict(Z)), abs=0.07)
    assert model.scoring_ == ("accuracy" if is_by_row else "balanced_accuracy")


@pytest.mark.filterwarnings("ignore:The best")
def test_tune_names_its_score_too():
    X, labels = rare(300, 0)
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.array(["no", "yes"])[labels])
    job = TuningJob(frame, target="kind", kernel="rbf", class_weight="balanced")
    job.run()
    assert job.scoring == "balanced_accuracy"
