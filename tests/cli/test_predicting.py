"""`predict` and `score` on files that are broken, empty, or saved in another way than at fit."""

import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from pyarrow import parquet
from sklearn.linear_model import Ridge

from bigkrr.cli import main
from tests.tables import make_sales, sales_features

SALES = make_sales(60)
EXPECTED = Ridge(0.1).fit(sales_features(SALES), SALES.price).predict(sales_features(SALES))
FIT = "--kernel linear --out model"


def run(line, status=0):
    result = CliRunner().invoke(main, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _model(_folder):
    SALES.to_csv("sales.csv", index=False)
    run(f"fit sales.csv --target price {FIT}")


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize("command", ["predict model part-*.csv --out p.csv", "score model part-*.csv"])
def test_broken_columns_are_counted_over_all_files_and_named_once(command):
    broken = SALES.assign(
        area=SALES.area * 1000, change=np.nan, town=SALES.town.mask(SALES.index < 2, "Bodø")
    )
    for number in range(3):
        broken.to_csv(f"part-{number}.csv", index=False)
    result = run(command)
    assert [warning.split('"')[1] for warning in result["warnings"]] == ["area", "change", "town"]
    assert result["empty_cells"] == {"area": 3, "change": 180}
    assert result["out_of_range"] == {"area": 177}
    assert result["unseen_levels"] == {"town": 6}


def test_an_array_model_names_a_broken_column():
    X = np.random.default_rng(0).normal(size=(30, 3))
    np.savez("data.npz", X=X, y=X[:, 0])
    run(f"fit data.npz {FIT}")
    X[:4, 1] = 1000
    np.save("new.npy", X)
    pd.DataFrame(X, columns=list("abc")).to_csv("new.csv")
    for name in ("new.npy", "new.csv"):
        result = run(f"predict model {name} --out {name}.csv")
        assert (result["out_of_range"], len(result["warnings"])) == ({"column1": 4}, 1)


def preamble(word):
    return "".join(f"{word} {line},sensor,on,and,well\n" for line in range(42))


BARE = SALES.to_csv(index=False, header=False)
NUMBERED = SALES.set_axis([f"column{index}" for index in range(5)], axis=1).to_csv(index=False)
NAMED = SALES.to_csv(index=False)


@pytest.mark.parametrize(
    ("flags", "fitted", "others"),
    [
        (
            "--target column4 --skip-rows 42 --no-header",
            preamble("a") + BARE,
            [preamble("b") + BARE, BARE, NUMBERED],
        ),
        ("--target column4 --skip-rows 1 --no-header", NAMED, [BARE, NUMBERED]),
        ("--target column4 --skip-rows 3 --no-header", "Log\n1,2,x,3,4\n5,6,x,7,8\n" + BARE, [BARE]),
        ("--target price --skip-rows 126", 3 * preamble("a") + NAMED, [3 * preamble("b") + NAMED, NAMED]),
        ("--target price --skip-rows 1", "Sales\n" + NAMED, [NAMED]),
        ("--target price --delimiter ~", SALES.to_csv(index=False, sep="~"), [NAMED]),
        ("--target price --encoding cp1252", NAMED.encode("cp1252"), [NAMED]),
        ("--target price --encoding utf-16", NAMED.encode("utf-16"), [NAMED]),
        (
            "--target price --thousands _",
            SALES.to_csv(index=False, float_format="{:_.2f}".format),
            [NAMED],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("--") else "",
)
def test_reading_flags_are_remembered_for_the_files_that_need_them(flags, fitted, others):
    for number, content in enumerate([fitted, *others]):
        Path(f"{number}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        if not number:
            run(f"fit 0.csv {flags} {FIT}")
        assert not run(f"predict model {number}.csv --out {number}.npy")["warnings"]
        assert_allclose(np.load(f"{number}.npy"), EXPECTED)
        assert run(f"score model {number}.csv")["n_samples"] == 60


def test_remembered_flags_skip_no_rows_of_another_table():
    Path("fitted.csv").write_text(preamble("a") + BARE)
    run(f"fit fitted.csv --target column4 --skip-rows 42 --no-header {FIT}")
    Path("named.csv").write_text(NAMED)
    assert "column0" in run("predict model named.csv --out p.csv", status=2)["error"]["message"]


def test_a_file_without_a_header_may_lack_its_target():
    SALES[["price", "area", "change", "town", "sold"]].to_csv("fitted.csv", index=False, header=False)
    run(f"fit fitted.csv --target column0 {FIT}")
    SALES.drop(columns="price").to_csv("new.csv", index=False, header=False)
    for name in ("fitted", "new"):
        run(f"predict model {name}.csv --out {name}.npy")
        assert_allclose(np.load(f"{name}.npy"), EXPECTED)


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_no_rows_give_no_predictions(suffix):
    getattr(SALES[:0], f"to_{suffix}")(f"none.{suffix}")
    assert run(f"predict model none.{suffix} --out p.csv --keep town --std")["n_samples"] == 0
    assert Path("p.csv").read_text() == "town,price_pred,price_std\n"
    run(f"predict model none.{suffix} --out p.npy")
    assert np.load("p.npy").shape == (0,)


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize("n_rows", [0, 3])
def test_kept_columns_keep_their_types(n_rows):
    keys = pa.table(
        {
            "id": [2**62 + 1, None, -7],
            "at": pa.array([1, 2, None], pa.timestamp("ns", "Europe/Oslo")),
            "code": pa.array([" 007 ", "=1", None], pa.large_string()),
            "kind": pa.array(pd.Categorical(["b", "a", None], ["c", "a", "b"], ordered=True)),
            "sum": [Decimal("1.10"), Decimal("2.00"), None],
            "raw": [b"\xff", b"", None],
            "tags": [["a"], [], None],
        }
    )
    features = pa.Table.from_pandas(SALES[:3])
    table = pa.table([*keys.columns, *features.columns], keys.column_names + features.column_names)
    parquet.write_table(table[:n_rows], "new.parquet")
    keep = f"predict model new.parquet --keep {','.join(keys.column_names)}"
    run(f"{keep} --keep-types --out p.parquet")
    written, given = (
        parquet.read_table(name, columns=keys.column_names) for name in ("p.parquet", "new.parquet")
    )
    assert written.schema == given.schema
    pd.testing.assert_frame_equal(written.to_pandas(), given.to_pandas())
    run(f"{keep} --keep-types --out p.csv")
    assert not n_rows or Path("p.csv").read_text().splitlines()[1].startswith(f"{2**62 + 1},")
    run(f"{keep} --out text.parquet")
    assert parquet.read_schema("text.parquet").field("id").type == pa.string()


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize("delimiter", [",", " "])
def test_kept_text_keeps_its_blanks(delimiter):
    keys = ["  007 ", "a  b", "two\nlines"]
    SALES[:3].assign(key=keys).to_csv("new.csv", index=False, sep=delimiter)
    run("predict model new.csv --keep key --keep-types --out p.parquet")
    assert pd.read_parquet("p.parquet").key.tolist() == keys
