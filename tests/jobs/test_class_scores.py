"""The scores of classes are scikit-learn's, in any blocks and in bounded memory."""

import tracemalloc
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from bigkrr import Job, load
from bigkrr.jobs.class_scores import ClassScorer, RankSketch, curve_areas
from tests.cli.running import bigkrr

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")


def expected(actual, classes, predicted, values, are_probabilities):
    """scikit-learn's scores. An unseen label gets a column of zeros, and an absent class has no curve."""
    actual, values = np.asarray(actual), values.reshape(len(values), -1)
    columns = [(classes[1], values[:, -1])] if len(classes) == 2 else zip(classes, values.T, strict=True)
    curves = [(actual == one, column) for one, column in columns if 0 < np.mean(actual == one) < 1]
    scores = {
        "n_samples": len(actual),
        "accuracy": metrics.accuracy_score(actual, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(actual, predicted),
    }
    for name in ("roc_auc", "average_precision"):
        scores[name] = np.mean([getattr(metrics, f"{name}_score")(*c) for c in curves]) if curves else None
    if are_probabilities:
        table = pd.DataFrame(values, columns=classes).reindex(
            columns=sorted({*classes, *actual}), fill_value=0.0
        )
        scores["log_loss"] = metrics.log_loss(actual, table, labels=table.columns)
    return scores


def of_model(model, rows, actual):
    has_probabilities = hasattr(model, "predict_proba")
    values = model.predict_proba(rows) if has_probabilities else model.decision_function(rows)
    scores = expected(actual, model.classes_, model.predict(rows), values, has_probabilities)
    return scores | {"n_unseen_labels": np.sum(~np.isin(actual, model.classes_))}


def of_baseline(trained, actual):
    dummy = DummyClassifier().fit(trained, trained)
    return expected(actual, dummy.classes_, dummy.predict(actual), dummy.predict_proba(actual), True)


@given(
    n_classes=st.integers(2, 4),
    labels=st.lists(st.integers(-1, 3), min_size=1, max_size=40),
    n_blocks=st.integers(1, 4),
    scale=st.sampled_from([0, 1, 3]),
)
def test_ties_blocks_and_absent_or_unseen_classes(n_classes, labels, n_blocks, scale):
    actual, classes = np.minimum(labels, n_classes - 1), np.arange(n_classes)
    logs = log_softmax(
        scale * np.random.default_rng(0).integers(0, 3, (len(actual), n_classes)), axis=1
    ).round(12)
    scorer = ClassScorer(n_classes, has_probabilities=True)
    for rows in np.array_split(np.arange(len(actual)), min(n_blocks, len(actual))):
        scorer.add(1.0 * actual[rows, None], logs[rows])
    with pytest.warns(UserWarning, match="no training row had") if -1 in actual else nullcontext():
        scores = scorer.scores()
    assert scores.pop("n_unseen_labels") == np.sum(actual == -1)
    assert scores == pytest.approx(expected(actual, classes, logs.argmax(axis=1), np.exp(logs), True))
    assert scorer.baseline(classes + 1) == pytest.approx(of_baseline(np.repeat(classes, classes + 1), actual))


@pytest.mark.parametrize("share", [0.001, 0.5])
@pytest.mark.parametrize("order", ["random", "rising", "falling", "by class"])
def test_the_smallest_sketch_stays_close_in_any_order(share, order):
    random = np.random.default_rng(0)
    is_positive = random.random(200_000) < share
    values = random.normal(2.0 * is_positive)
    values = np.where(values < 0, 0, 1 + 1e-9 * values)  # Many ties, and a narrow range.
    keys = {"random": np.zeros(len(values)), "rising": values, "falling": -values, "by class": is_positive}
    positives, negatives = RankSketch(2000), RankSketch(2000)
    for rows in np.array_split(np.argsort(keys[order], kind="stable"), 100):
        positives.add(values[rows][is_positive[rows]])
        negatives.add(values[rows][~is_positive[rows]])
    exact = metrics.roc_auc_score(is_positive, values), metrics.average_precision_score(is_positive, values)
    assert curve_areas(positives, negatives) == pytest.approx(exact, abs=3e-3)


def test_memory_does_not_grow_with_the_rows():
    random, scorer = np.random.default_rng(0), ClassScorer(50, has_probabilities=False)
    tracemalloc.start()
    for _ in range(40):  # 160 MB of values.
        scorer.add(random.integers(0, 50, (10_000, 1)), random.random((10_000, 50)))
    scores, (_, peak) = scorer.scores(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 50e6
    assert scores["roc_auc"] == pytest.approx(0.5, abs=0.005)


def write_table(classes, n_rows=200):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(n_rows, 2)), columns=["a", "b"])
    noisy = table.a + 0.7 * random.normal(size=n_rows)
    table["kind"] = np.array(classes)[np.digitize(noisy, [0.5, 1.2][: len(classes) - 1])]
    table.to_csv("table.csv", index=False)
    return table


@pytest.mark.parametrize("classes", [("no", "yes"), ("low", "mid", "high")])
@pytest.mark.parametrize(
    "command", ["fit", "fit --loss logistic", "auto --kernel rbf --class-weight balanced"]
)
def test_the_holdout_and_score(classes, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_table(classes)
    line = f"{command} table.csv --target kind --holdout 0.25 --split ordered --out model --json"
    holdout, model = bigkrr(line)["holdout"], load("model")
    baseline, held = holdout.pop("baseline"), table[150:]
    assert holdout == pytest.approx(of_model(model, held, held.kind))
    assert baseline == pytest.approx(
        {name: value for name, value in of_baseline(table.kind[:150], held.kind).items() if name in holdout}
    )

    new = table[table.kind != "mid"].assign(kind=lambda rows: rows.kind.mask(rows.index < 5, "new"))
    pd.concat([new, table[:3].assign(kind=None)]).to_csv("new.csv", index=False)
    scores, wanted = bigkrr("score model new.csv --json"), of_model(model, new, new.kind)
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted)
    assert "no training row had" in scores["warnings"][0]
    constant = of_baseline(table.kind[:150], new.kind)
    assert scores["baseline"] == pytest.approx({name: constant[name] for name in baseline})
    printed = bigkrr("score model new.csv")
    assert f"Baseline, a constant prediction: accuracy {constant['accuracy']:.6g}" in printed
    assert f"ROC AUC {wanted['roc_auc']:.6g}, average precision" in printed
    assert ("log-loss" in printed) == hasattr(model, "predict_proba")


def test_a_holdout_under_a_time_limit_has_the_same_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_table(("low", "mid", "high"), 6000)
    keys = {"target": "kind", "loss": "logistic", "kernel": "linear", "holdout": 0.5, "split": "ordered"}
    job = Job("table.csv", **keys, max_time="1h")
    wanted = of_model(job.run(), table[3000:], table.kind[3000:])
    assert {name: job.holdout_scores[name] for name in wanted} == pytest.approx(wanted)
