"""What each released version of a format stored still opens whole. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import bigkrr
from tests import oracle

# Exact in binary, so that their fingerprint is the same on every machine.
X = np.column_stack([np.arange(24) % 5, np.arange(24) / 8])
y = np.arange(24) * 7 % 11 / 4
SOLVE = {
    "alpha": 0.5,
    "kernel": "rbf",
    "gamma": 0.25,
    "solver": "cg",
    "gram": "zarr",
    "tile_size": 12,
    "rank": 3,
}
K = oracle.gram(X, X, "rbf", gamma=0.25)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures" / "version-1", tmp_path / "version-1")


def test_models(stored):
    assert_allclose(bigkrr.load(stored / "dual.zarr").predict(X), K @ oracle.solve(K, y, 0.5)[0], atol=1e-5)
    assert_allclose(bigkrr.load(stored / "primal.zarr").predict(X), Ridge(0.5).fit(X, y).predict(X))
    classifier = bigkrr.load(stored / "classifier.zarr")
    assert list(classifier.predict(X)) == list(np.where(X[:, 0] > 2, "high", "low"))


def test_a_job_file_and_its_model(stored):
    table = pd.read_csv(stored / "table.csv")
    size = table["size"].fillna(table["size"].mean())
    rows = np.column_stack(
        [(size - size.mean()) / table["size"].std(ddof=0), pd.get_dummies(table.colour)]
    ).astype(float)
    gram = oracle.gram(rows, rows, "rbf", gamma=0.25)
    c, b = oracle.solve(gram, table.price.to_numpy(), 0.05, fit_intercept=True)
    assert_allclose(bigkrr.load(stored / "table-model.zarr").predict(table), gram @ c + b)
    assert_allclose(
        bigkrr.Job.from_file(stored / "job.toml", overwrite=True).run().predict(table), gram @ c + b
    )


def test_a_work_directory_and_its_gram_store(stored):
    assert bigkrr.Submission(stored / "work").status().state == "done"
    (factor,) = (stored / "work").glob("*/factor-*")
    before = {path: path.stat().st_mtime_ns for path in factor.rglob("*")}
    model = bigkrr.KernelRidge(**SOLVE, workdir=stored / "work").fit(X, y)
    report = model.report_
    assert (report.resumed_from, report.tiles_reused, report.tiles_computed) == (2, 3, 0)
    assert {path: path.stat().st_mtime_ns for path in factor.rglob("*")} == before
    assert oracle.residual(K, y, 0.5, model.dual_coef_) <= 1e-6


def test_a_work_directory_of_version_1_keeps_its_names_for_tall_rows(stored):
    rows = np.arange(300_001.0)[:, None] % 7
    model = bigkrr.KernelRidge(kernel="rbf", gamma=0.5, route="centres", n_centres=2, workdir=stored / "work")
    model.fit(rows, rows[:, 0])
    assert (stored / "work" / "340eab7212385bbe5a2963caa80d55c1").is_dir()  # As the release names it.


@pytest.mark.parametrize("name", ["learnt", "learnt-classes", "centres", "tuned"])
def test_models_of_version_2_give_the_answers_that_their_release_gave(name):
    folder = Path(__file__).parent / "fixtures" / "version-2"
    answers, rows = json.loads((folder / "answers.json").read_text())[name], pd.read_csv(folder / "new.csv")
    model = bigkrr.load(folder / f"{name}.zarr")
    for found in (model.predict(rows), bigkrr.Predictor(folder / f"{name}.zarr").predict(rows)):
        assert found.tolist() == pytest.approx(answers["predict"])
    if "interval" in answers:
        assert_allclose(model.predict_interval(rows, 0.8), answers["interval"], rtol=1e-4)
