"""Numbers such as -9999 that stand for an empty cell."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from bigkrr import AutoJob, AutoKernelRidge, InputError, Job, Predictor, load
from bigkrr.cli import main
from tests.reading import command, predicted
from tests.tables import learn, write

RANDOM = np.random.default_rng(0)
CLEAN = pd.DataFrame(RANDOM.normal(size=(60, 3)).round(3), columns=["a", "b", "y"])


def spoilt(column, value, frame=CLEAN):
    return frame.assign(**{column: frame[column].mask(frame.index == 7, value)})


@pytest.mark.parametrize("column", ["b", "y"])
@pytest.mark.parametrize("code", [-9999, -999, -999.9, 9999, 99999, 1e20, 9.96921e36, -32768, -777, -9997])
def test_a_code_is_refused_and_both_ways_out_work(tmp_path, column, code):
    path, frame = (
        write(tmp_path, spoilt(column, code).to_csv(index=False)),
        spoilt(column, code).astype("float32"),
    )
    with pytest.raises(InputError, match=f'line 9: column "{column}" holds') as caught:
        learn(path, target="y")
    absent, real = re.findall(r"-values (\S+)\.(?: |$)", str(caught.value))
    wanted = learn(spoilt(column, np.nan), target="y").train.X.read()
    for source in (path, frame):
        assert_allclose(learn(source, target="y", na_values=absent).train.X.read(), wanted, atol=1e-6)
        assert len(learn(source, target="y", real_values=real).train.X) == 60
    with pytest.raises(InputError, match=r"(?s)row 7 .*--na-values"):
        learn(frame[["a", "b"]].to_numpy(), y=frame.y.to_numpy(), holdout=0.3)


def test_an_end_of_time_is_a_code_too(tmp_path):
    frame = spoilt("t", "9999-12-31", CLEAN.assign(t=pd.date_range("2020", periods=60).astype(str)))
    with pytest.raises(InputError, match="--na-values 9999-12-31"):
        learn(frame, target="y")
    assert learn(frame, target="y", na_values="9999-12-31").encoding.empty_shares[2] > 0


@pytest.mark.parametrize(
    "values",
    [
        np.r_[np.zeros(54), 2174, 3103, 5178, 7688, 15024, 99999],
        np.r_[np.full(40, -1), RANDOM.integers(1, 400, 20)],
        np.r_[RANDOM.uniform(-2000, 2000, 59), -999],
        np.r_[RANDOM.uniform(100, 900, 59), 999],
        10.0 ** np.linspace(-39, 20, 60),
        RANDOM.pareto(0.3, 60),
    ],
)
def test_honest_extremes_pass(values):
    assert len(learn(CLEAN.assign(b=values, y=values), target="y").train.X) == 60


@pytest.mark.filterwarnings("ignore:.*is empty in")
def test_a_model_remembers_what_stands_for_an_empty_cell(tmp_path):
    model, gappy = tmp_path / "model", spoilt("b", np.nan, spoilt("a", np.nan))
    path = write(tmp_path, spoilt("b", -9999, spoilt("a", "n.d.", CLEAN.astype(object))).to_csv(index=False))
    advice = CliRunner().invoke(main, shlex.split(f"fit {path} --target y --out {model}")).output
    assert "--na-values n.d." in advice
    command("fit", path, "--target", "y", "--na-values", "-9999,n.d.", "--out", model)
    wanted, coded = Job(gappy, target="y").run().predict(gappy), gappy.fillna(-9999)
    assert_allclose(predicted(model, path).y_pred, wanted)
    for rows in (
        coded,
        coded.to_dict("list"),
        coded[["a", "b"]].to_numpy(),
        pd.read_csv(path).to_dict("records"),
    ):
        assert_allclose(Predictor(model).predict(rows), wanted)
        assert_allclose(load(model).predict(rows), wanted)


def test_score_refuses_a_code_in_the_target(tmp_path):
    Job(CLEAN, target="y", out=tmp_path / "model").run()
    words = ["score", str(tmp_path / "model"), str(write(tmp_path, spoilt("y", -9999).to_csv(index=False)))]
    assert "--na-values -9999" in CliRunner().invoke(main, words).output
    assert "59 rows" in command(*words, "--na-values", "-9999").output


@pytest.mark.parametrize(
    "container", [np.asarray, sparse.csr_array, lambda X: pd.DataFrame(X, columns=["a", "b"])]
)
def test_in_an_array_the_mean_stands_in_and_a_row_without_a_target_goes(tmp_path, container):
    X, y = spoilt("b", -9999)[["a", "b"]].to_numpy(), CLEAN.y.mask(CLEAN.index == 59, -9999).to_numpy()
    filled = np.where(X == -9999, CLEAN.b.drop([7, 59]).mean(), X)
    wanted = Job(container(filled[:59]), y=y[:59]).run().predict(filled)
    Job(container(X), y=y, na_values=-9999, out=tmp_path / "model").run()
    assert_allclose(Predictor(tmp_path / "model").predict(container(X)), wanted)
    np.save(tmp_path / "X.npy", X)
    assert_allclose(predicted(tmp_path / "model", tmp_path / "X.npy").y_pred, wanted)
    dropped = learn(container(X), y=y, na_values=[-9999], missing="drop").train.y.read()[:, 0]
    assert_array_equal(dropped, CLEAN.y.drop([7, 59]))


@pytest.mark.parametrize("code", [float(np.finfo(np.float32).min), -3.4e38])
def test_the_least_float32_in_a_target(code):
    with pytest.raises(InputError, match=r"--na-values -3\.4"):
        learn(spoilt("y", code), target="y")


def test_learning_refuses_a_code_in_an_array_too():
    with pytest.raises(InputError, match=r"(?s)row 7 .*--na-values -9999.*AutoJob"):
        AutoKernelRidge().fit(CLEAN[["a", "b"]].to_numpy(), spoilt("y", -9999).y.to_numpy())


def test_the_top_of_a_ladder_is_no_code_but_one_above_a_scale_of_grades_is():
    assert len(learn(CLEAN.assign(price=[9, 19, 49, 99, 999] * 12), target="y").train.X) == 60
    with pytest.raises(InputError, match="--na-values 999"):
        learn(CLEAN.assign(grade=[1, 2, 3, 4, 999] * 12), target="y")


def test_learning_takes_a_real_value_once_it_is_named():
    job = AutoJob(spoilt("y", 9999), target="y", kernel="linear", real_values=9999)
    assert job.run().report_.n_samples == 60
