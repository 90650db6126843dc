"""`auto`, and the commands that take over from an earlier model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.signals import SIGNALS
from bigkrr import AutoKernelRidgeClassifier, Job, KernelRidge, load
from tests import oracle
from tests.cli.running import bigkrr
from tests.tables import make_sales, sales_features

SALES = make_sales(150)
QUICK = "--kernel matern --no-progress --out model"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SALES.to_csv("sales.csv", index=False)


@pytest.mark.slow
def test_from_a_raw_file_to_predictions_and_a_picture(drawn):
    output = bigkrr("auto sales.csv --target price --holdout 0.2 --out model")
    assert all(words in output for words in ("Kernel: ", "validated R² 0.9", "Held out, 30 rows"))
    columns = bigkrr("inspect model --json --plot columns.png")["columns"]
    assert [one["name"] for one in columns[:2]] == ["area", "town"]
    assert sum(one["importance"] for one in columns) == pytest.approx(1)
    text = bigkrr("inspect model")
    assert text.index("  area ") < text.index("  town ") < text.index("  change ")
    _, area, town = drawn[0].axes
    assert np.polyfit(*area.lines[0].get_data(), 1)[0] == pytest.approx(3, rel=0.05)
    means = dict(
        zip([tick.get_text() for tick in town.get_xticklabels()], town.lines[0].get_ydata(), strict=True)
    )
    assert means["Oslo"] - means["Bergen"] == pytest.approx(400, rel=0.25)
    assert bigkrr("score model sales.csv --json")["r2"] > 0.97


def test_classes_weights_and_groups(drawn):
    SALES.assign(price=np.where(SALES.price > 4000, "$dear$", "cheap"), w=2.0).to_csv(
        "sales.csv", index=False
    )
    result = bigkrr(f"auto sales.csv --target price --weight w --groups change {QUICK} --plot a.svg --json")
    assert (result["scoring"], result["best_score"] > 0.9) == ("accuracy", True)
    assert {one["name"] for one in result["columns"]} == {"area", "town", "sold"}
    assert set(load("model").predict(SALES)) == {"$dear$", "cheap"}


def test_a_classifier_of_the_library_keeps_its_labels_in_the_commands():
    labels = np.where(SALES.price > 4000, "dear", "cheap")
    model = AutoKernelRidgeClassifier(kernel="rbf").fit(SALES.drop(columns="price"), labels)
    model.save("model")
    bigkrr("predict model sales.csv --out out.csv")
    assert pd.read_csv("out.csv").y_pred.tolist() == model.predict(SALES).tolist()


def test_arrays_with_several_targets_and_a_date_effect(drawn):
    X, Y, _ = oracle.sample(100, targets=2)
    np.savez("arrays.npz", X=100 * X, y=Y)
    assert bigkrr(f"auto arrays.npz {QUICK} --plot a.png --json")["best_score"] > 0.8
    assert [len(axes.lines) for axes in drawn[0].axes[1:]] == [2, 2, 2]
    assert 150 < drawn[0].axes[1].lines[0].get_xdata().max() < 200
    SIGNALS["timestamp"](200)[0].to_csv("times.csv", index=False)
    bigkrr(f"auto times.csv --target y {QUICK} --overwrite --plot a.png")
    assert drawn[1].axes[1].lines[0].get_xdata()[0].astype("datetime64[Y]") == np.datetime64("2022")


def test_a_map_in_blocks():
    X, y, _ = oracle.places(250)
    pd.DataFrame({"lat": X[:, 0], "lon": X[:, 1], "y": y}).to_csv("map.csv", index=False)
    result = bigkrr(
        "auto map.csv --target y --lat-lon lat,lon --split blocks --holdout 0.2 --out model --json"
    )
    assert result["holdout"]["r2"] > 0.9
    assert result["kernel"].startswith("Sphere")
    assert "in whole blocks" in " ".join(result["notes"])


def test_options_that_are_learnt_are_refused():
    assert "No such option" in bigkrr(f"auto sales.csv --target price --alpha 1 {QUICK}", status=2)


@pytest.mark.parametrize("name", ["120 levels", "skewed target", "timestamp"])
@pytest.mark.slow
def test_fit_takes_a_learnt_kernel_with_its_encoding_alpha_and_link(name):
    frame = SIGNALS[name](600)[0]
    frame.to_csv("data.csv", index=False)
    bigkrr("auto data.csv --target y --kernel rbf --out Learnt.zarr")
    bigkrr("fit data.csv --target y --kernel Learnt.zarr --out again")
    learnt, again = load("Learnt.zarr"), load("again")
    assert (again.kernel_, again.alpha) == (learnt.kernel_, learnt.alpha_)
    assert_allclose(again.predict(frame), learnt.predict(frame), rtol=0.05 if "skewed" in name else 1e-5)
    tuned = bigkrr("tune data.csv --target y --kernel Learnt.zarr --alpha 0.01,100 --out tuned --json")
    assert tuned["best_params"]["alpha"] == 0.01
    assert "Best: " in bigkrr(
        "tune data.csv --target y --kernel Learnt.zarr --alpha 0.01,100 --out tuned --overwrite"
    )


@pytest.mark.parametrize("flags", ["", "--kernel abel --alpha 0.5"])
def test_a_warm_start_keeps_the_encoding_and_the_kernel(flags):
    SALES[:100].to_csv("earlier.csv", index=False)
    bigkrr("fit earlier.csv --target price --kernel abel --alpha 0.5 --out model")
    X, gamma = sales_features(SALES, SALES[:100]), load("model").gamma_
    K = oracle.gram(X, X, "abel", gamma=gamma)
    c, b = oracle.solve(K, SALES.price, 0.5, fit_intercept=True)
    bigkrr(f"fit sales.csv --target price --warm-start model --out model --overwrite --solver cg {flags}")
    assert_allclose(load("model").predict(SALES), K @ c + b, rtol=1e-4)


def test_a_warm_start_in_a_job_file_and_of_arrays():
    X, y, Z = oracle.sample(80)
    Path("job").mkdir()
    Job(X[:50], y=y[:50], alpha=3, out="job/earlier").run()
    np.savez("job/all.npz", X=X, y=y)
    Path("job/job.toml").write_text('data = "all.npz"\nwarm_start = "earlier"\nout = "later"\n')
    bigkrr("submit job/job.toml")
    new = Z
    X, Z = ((rows - X[:50].mean(axis=0)) / X[:50].std(axis=0) for rows in (X, Z))
    gamma = load("job/earlier").gamma_
    c, b = oracle.solve(oracle.gram(X, X, "rbf", gamma=gamma), y, 3, fit_intercept=True)
    assert_allclose(load("job/later").predict(new), oracle.gram(Z, X, "rbf", gamma=gamma) @ c + b)


def test_a_warm_start_from_the_library_takes_the_columns_as_they_are():
    frame = SALES.dropna()[["change", "area", "price"]]
    earlier = KernelRidge(2.0).fit(frame[["area", "change"]][:60], frame.price[:60])
    later = Job(frame, target="price", warm_start=earlier).run()
    assert_allclose(later.coef_, KernelRidge(2.0).fit(frame[["area", "change"]], frame.price).coef_)


def test_what_a_warm_start_cannot_keep_is_said():
    bigkrr("fit sales.csv --target price --out model")
    SALES.assign(town=SALES.town.replace("Oslo", "Bodø")).to_csv("other.csv", index=False)
    assert "Encoded afresh" in bigkrr("fit other.csv --target price --warm-start model --out a")
    assert "Encoded afresh" in bigkrr("fit sales.csv --target area --warm-start model --out c")
    assert "no model at" in bigkrr("fit sales.csv --target price --warm-start none --out b", status=2)
