"""New rows are read as the fit's were, and each keeps its place among the predictions."""

import json

import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

from bigkrr import Job
from bigkrr.cli import main
from tests.reading import command, make_frame, predicted
from tests.tables import write

FRAME = make_frame(30)
GAPS = FRAME.index.isin([0, 4, 5, 28])
GAPPY = FRAME.mask(np.tile(GAPS[:, None], 3))


@pytest.fixture
def model(tmp_path):
    return Job(FRAME, target="y", out=tmp_path / "model").run()


@pytest.mark.parametrize("case", ["commas", "tabs", "irregular", "workbook", "files"])
def test_a_row_of_bare_separators_keeps_its_place(tmp_path, model, case):
    text = GAPPY.to_csv(index=False, sep="\t" if case == "tabs" else ",")
    lines = text.splitlines(keepends=True)
    lines[3] += "\n  \n" if case == "irregular" else "\n"
    path = write(tmp_path, "".join(lines) + lines[1] + "\n" + lines[1])
    if case == "workbook":
        GAPPY.to_excel(path := tmp_path / "t.xlsx", index=False)
    if case == "files":
        write(tmp_path, "".join(lines[:5] + lines[1:2]), "parts/1.csv")
        path = write(tmp_path, "".join(lines[:1] + lines[5:]), "parts/2.csv").parent
    found = predicted(tmp_path / "model", path, "--interval", 0.8, "--keep", "a")
    assert_allclose(found.y_pred, np.where(GAPS, np.nan, model.predict(FRAME)))
    assert_array_equal(found.isna(), np.tile(GAPS[:, None], 4))


@pytest.mark.parametrize("header", [True, False])
def test_so_does_an_empty_cell_of_a_single_column_among_classes(tmp_path, header):
    frame = pd.DataFrame({"column0": FRAME.a, "y": np.where(FRAME.a > 0, "up", "down")})
    wanted = Job(frame, target="y", out=tmp_path / "model").run().predict(frame)
    path = write(tmp_path, frame[["column0"]].mask(GAPS[:, None]).to_csv(index=False, header=header))
    assert predicted(tmp_path / "model", path).y_pred.fillna("").tolist() == list(np.where(GAPS, "", wanted))


def test_such_rows_across_the_border_of_a_block(tmp_path, model):
    path = write(tmp_path, "a,b\n1,1\n" + f"{' ' * 99},\n" * 90_000 + "1,1\n,\n")
    assert np.flatnonzero(predicted(tmp_path / "model", path).y_pred.notna()).tolist() == [0, 90_001]


def test_score_lines_such_rows_up_with_a_file_of_targets(tmp_path, model):
    np.save(tmp_path / "y.npy", model.predict(FRAME))
    path = write(tmp_path, GAPPY.to_csv(index=False))
    scores = json.loads(
        command("score", tmp_path / "model", path, "--y", tmp_path / "y.npy", "--json").stdout
    )
    assert (scores["n_samples"], scores["n_without_target"], scores["r2"]) == (26, 4, pytest.approx(1))


@pytest.mark.parametrize("zero_based", [True, False])
def test_a_model_remembers_where_libsvm_indices_start(tmp_path, zero_based):
    X, path = FRAME.to_numpy(), str(tmp_path / "t.libsvm")
    dump_svmlight_file(X, FRAME.y, path, zero_based=zero_based)
    model = Job(path, out=tmp_path / "model").run()
    dump_svmlight_file(X * [0, 1, 0], FRAME.y, path, zero_based=zero_based)
    assert_allclose(predicted(tmp_path / "model", path).y_pred, model.predict(X * [0, 1, 0]))
    dump_svmlight_file(X, FRAME.y, path, zero_based=not zero_based)
    refusal = CliRunner().invoke(main, ["score", str(tmp_path / "model"), path]).output
    statement = refusal.split('"')[1]
    write(tmp_path, f"{statement}\n{(tmp_path / 't.libsvm').read_text()}", "t.libsvm")
    assert_allclose(predicted(tmp_path / "model", path).y_pred, model.predict(X))


def test_a_model_remembers_the_delimiter_that_one_column_cannot_show(tmp_path):
    frame = FRAME[["a", "y"]].abs()
    path = write(tmp_path, frame.to_csv(index=False, sep=";", decimal=","))
    model = Job(path, target="y", out=tmp_path / "model").run()
    path = write(tmp_path, "a\n0,5\n1,25\n2,75\n")
    assert_allclose(predicted(tmp_path / "model", path).y_pred, model.predict({"a": [0.5, 1.25, 2.75]}))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "npy", "zarr"])
def test_every_format_has_the_empty_predictions(tmp_path, model, suffix):
    out = tmp_path / f"out.{suffix}"
    command("predict", tmp_path / "model", write(tmp_path, GAPPY.to_csv(index=False)), "--out", out)
    read = {"npy": np.load, "zarr": zarr.load}.get(suffix, lambda path: pd.read_csv(path).y_pred)
    assert_allclose(read(out), np.where(GAPS, np.nan, model.predict(FRAME)))
