import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model, metrics
from sklearn.metrics.pairwise import rbf_kernel

from bigkrr import KernelRidge, Report, load
from bigkrr.cli import main
from bigkrr.data.tables.text import BLOCK_CHARACTERS
from tests.tables import make_sales, sales_features

SALES = make_sales(60)
NEW = make_sales(25, seed=1)
REMARKS = dict.fromkeys(("remark", "reply"), "z" * (BLOCK_CHARACTERS // 40))  # NEW then takes two blocks.
EXPECTED = linear_model.Ridge(0.1).fit(sales_features(SALES), SALES.price).predict(sales_features(NEW, SALES))


def bigkrr(line, *more, status=0):
    result = CliRunner().invoke(main, [*line.split(), *more], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in line and not status else result.output


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SALES.to_csv("sales.csv", index=False)
    NEW.to_csv("new.csv", index=False)


@pytest.fixture
def _model(_folder):
    bigkrr("fit sales.csv --target Price --kernel linear --out model")


def test_fit_prints_its_choices_and_inspect_repeats_them():
    printed = bigkrr("fit sales.csv --target price --holdout 0.2 --out model")
    inspected = bigkrr("inspect model")
    for line in ("town (3 levels)", "filled with the mean: area (1)", "Training rows: 48", "dual route"):
        assert line in printed
        assert line in inspected
    assert "Held out, 12 rows: RMSE" in printed
    stored = bigkrr("inspect model --json")
    assert stored["parameters"]["gamma"] == load("model").gamma_
    assert (stored["parameters"]["alpha"], stored["parameters"]["fit_intercept"]) == (0.1, True)


def test_json_holds_the_report_and_the_flags_reach_the_solver():
    flags = "--kernel matern --gamma 0.3 --solver cg --gram zarr --tile-size 16 --tol 1e-9 --max-rows 50"
    result = bigkrr(f"fit sales.csv --target price --out model --json {flags} --kernel-params", '{"nu": 2.5}')
    assert {field.name for field in fields(Report)} <= result.keys()
    assert (result["solver"], result["gram"], result["n_samples"]) == ("cg", "zarr", 50)
    assert result["residual"] <= 1e-9
    assert (load("model").kernel_.nu, load("model").gamma_) == (2.5, 0.3)


@pytest.mark.usefixtures("_model")
def test_predictions_come_in_order_in_every_format():
    new = NEW.assign(ID=[f"{row:03}" for row in range(25)], **REMARKS)
    new.iloc[:, ::-1].to_csv("new.csv", sep=";", decimal=",")
    assert bigkrr("predict model new.csv --out p.csv --keep id --keep town --json")["n_samples"] == 25
    written = pd.read_csv("p.csv", dtype={"ID": str})
    assert list(written) == ["ID", "town", "price_pred"]
    assert written.ID[7] == "007"
    assert_allclose(written.price_pred, EXPECTED)
    for name, read in {
        "p.npy": np.load,
        "p.zarr": zarr.load,
        "p.parquet": lambda p: pd.read_parquet(p).price_pred,
    }.items():
        bigkrr(f"predict model new.csv --out {name}")
        assert_allclose(read(name), EXPECTED)


@pytest.mark.usefixtures("_model")
def test_score_skips_and_counts_rows_without_a_target():
    NEW.assign(price=NEW.price.mask(NEW.index == 0)).to_parquet("new.parquet")
    scores = bigkrr("score model new.parquet --json")
    assert (scores["n_samples"], scores["n_without_target"]) == (24, 1)
    assert_allclose(scores["rmse"], metrics.root_mean_squared_error(NEW.price[1:], EXPECTED[1:]))
    assert_allclose(scores["r2"], metrics.r2_score(NEW.price[1:], EXPECTED[1:]))


def test_arrays_and_several_targets():
    X, Y = sales_features(SALES), SALES[["price", "change"]].to_numpy()
    np.savez("data.npz", X=X, y=Y)
    np.save("Y.npy", Y)
    sparse.save_npz("X.npz", sparse.csr_array(X))
    np.savetxt("X.txt", X)
    expected = linear_model.Ridge(np.array([1, 5])).fit(X, Y).predict(X)
    for number, source in enumerate(["data.npz", "X.npz --y Y.npy"]):
        bigkrr(f"fit {source} --kernel linear --alpha 1 --alpha 5 --no-standardize --out m{number}")
        bigkrr(f"predict m{number} X.txt --out p{number}.csv")
        assert_allclose(pd.read_csv(f"p{number}.csv")[["y0_pred", "y1_pred"]], expected, rtol=1e-4, atol=1e-4)
        assert_allclose(
            bigkrr(f"score m{number} {source} --json")["r2"], metrics.r2_score(Y, expected), rtol=1e-5
        )
    np.save("Y.npy", Y[:9])
    assert "more rows than the 9" in bigkrr("score m0 X.npz --y Y.npy", status=2)


def test_an_array_with_its_target_inside():
    X = sales_features(SALES)
    np.save("both.npy", np.c_[SALES.price, X])
    np.save("X.npy", X)
    bigkrr("fit both.npy --target column0 --out model")
    bigkrr("predict model X.npy --out p.npy")
    assert_allclose(
        bigkrr("score model both.npy --json")["r2"], metrics.r2_score(SALES.price, np.load("p.npy"))
    )


def test_a_model_from_the_library_matches_columns_by_name():
    X = pd.DataFrame({"a": [1, 2, 3, 4], "b": [10, 30, 20, 50]})
    KernelRidge(alpha=1).fit(X, [1, 3, 2, 5]).save("model")
    Path("new.csv").write_text("b,a,truth\n40,2,4\n")
    bigkrr("predict model new.csv --out p.csv")
    assert_allclose(pd.read_csv("p.csv").y_pred, [3.9951791206])
    assert_allclose(bigkrr("score model new.csv --target truth --json")["mae"], 4 - 3.9951791206)
    assert "Columns: a, b." in bigkrr("inspect model")


def test_gram_and_plan():
    bigkrr("gram sales.csv --drop price --gamma 0.2 --tile-size 16 --out K.zarr")
    assert_allclose(zarr.load("K.zarr"), rbf_kernel(sales_features(SALES), gamma=0.2))
    assert bigkrr("plan sales.csv --target price --kernel linear --out model --json")["route"] == "primal"
    assert not Path("model").exists()


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit sales.csv --target prize --out m", 'no column "prize". Did you mean "price"?'),
        ("fit sales.csv --out m", "--target"),
        ("fit sales.csv --target price", "--out"),
        ("fit sales.csv --target town --loss huber --out m", "must hold numbers"),
        ("fit sales.csv --target price --alpha much --out m", "--alpha must be"),
        ("fit absent.csv --target price --out model", "--overwrite"),
        ("fit sales.csv --target price --out . --overwrite", "left as it is"),
        ("fit sales.csv --target price --out new.csv/m", "is not a folder"),
        ("gram sales.csv --out model --overwrite", "left as it is"),
        ("predict model new.csv --out new.csv --overwrite", "is the input"),
        ("predict model new.csv --out p.xlsx", "--out must end in"),
        ("predict model new.csv --out p.npy --keep town", "--keep"),
        ("predict model new.csv --out p.csv --no-header", 'no column "area"'),
        ("predict sales.csv new.csv --out p.csv", "model"),
    ],
)
def test_bad_input_exits_with_2_and_changes_nothing(line, message):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = snapshot()
    assert message in bigkrr(line, status=2)
    assert snapshot() == before


@pytest.mark.usefixtures("_model")
def test_a_late_bad_cell_leaves_earlier_predictions_whole():
    NEW.assign(town="Bodø", **REMARKS).to_csv("new.csv", index=False)
    assert 'Warning: Column "town" has 25 cell(s)' in bigkrr("predict model new.csv --out p.csv")
    before = Path("p.csv").read_bytes()
    with open("new.csv", "a") as file:
        file.write("12 EUR,1,Oslo,2024-01-01,5,a,b\n")
    assert 'new.csv, line 27: column "area"' in bigkrr(
        "predict model new.csv --out p.csv --overwrite", status=2
    )
    assert Path("p.csv").read_bytes() == before


def test_other_failures_exit_with_1():
    bigkrr("fit sales.csv --target price --solver cg --rank 0 --max-iter 1 --out m", status=1)
    assert "--workdir" in bigkrr("fit sales.csv --target price --max-time 1us --out m", status=1)
    assert not Path("m").exists()
