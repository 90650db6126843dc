"""The harness must not flatter bigkrr."""

import json
import os
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.gaussian_process.kernels import Matern
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import pairwise_kernels

from benchmarks import cases, demo, large_files, oracle, processes, yardsticks
from benchmarks.bench import Bench, fastest, ratio, select
from benchmarks.rivals import PEERS
from benchmarks.trials import Trial

CASE = cases.waves(600, gamma=0.2)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "results", "tiny", tmp_path)


@pytest.mark.parametrize("name", oracle.KERNELS)
def test_the_oracles_kernels_are_scikit_learns(name):
    X = CASE.load().X[:40]
    if name in ("abel", "matern"):
        expected = Matern(1 / CASE.gamma, nu=0.5 if name == "abel" else 1.5)(X, X[:7])
    else:
        expected = pairwise_kernels(X, X[:7], name, filter_params=True, gamma=CASE.gamma)
    np.testing.assert_allclose(oracle.kernel(replace(CASE, kernel=name), X, X[:7]), expected, atol=1e-12)


def test_the_residual_shows_a_wrong_answer_on_all_rows_and_on_a_sample():
    data = CASE.load()
    system = pairwise_kernels(data.X, metric="rbf", gamma=CASE.gamma) + CASE.alpha * np.eye(CASE.n)
    wrong = 0.99 * np.linalg.solve(system, data.y)
    whole, sampled = (oracle.dual_residual(CASE, data, wrong, rows) for rows in (600, 300))
    assert whole == {"residual": pytest.approx(0.01), "residual_of": "all rows"}
    assert sampled == {"residual": pytest.approx(0.01, rel=0.15), "residual_of": "a sample of 300 rows"}


def test_the_cubic_residual_shows_a_wrong_answer():
    data = CASE.load()
    K = pairwise_kernels(data.X, metric="poly", gamma=CASE.gamma)
    fitted = K @ np.linalg.solve(K + CASE.alpha * np.eye(CASE.n), data.y)
    assert oracle.cubic_residual(CASE, data, fitted)["residual"] < 1e-7
    assert oracle.cubic_residual(CASE, data, 0.99 * fitted)["residual"] == pytest.approx(0.01, rel=1e-3)


def test_a_crash_is_recorded_and_wins_nothing_and_the_series_goes_on(bench):
    doomed = Trial("dense", replace(CASE, load=partial(os._exit, 9)))
    crashed, after = bench.series([doomed, Trial("dense", CASE)])
    assert (crashed["status"], crashed["why"], after["status"]) == ("crashed", "exit status 9", "ok")
    assert fastest([crashed]) == {}
    bench.check("speed", ratio(crashed, after), least=8)
    saved = json.loads(bench.stem.with_suffix(".json").read_text())
    assert [run["status"] for run in saved["runs"]] == ["crashed", "ok"]
    assert saved["checks"][0]["met"] is None


def test_a_peer_that_is_absent_or_too_large_is_not_started(bench, monkeypatch):
    monkeypatch.setitem(PEERS, "himalaya", PEERS["himalaya"]._replace(package="no_such_package"))
    assert bench.once(Trial("himalaya", CASE))["status"] == "not installed"
    assert bench.once(Trial("dense", cases.waves(10**8)))["status"] == "cannot fit"


def test_a_forced_choice_that_has_lost_is_stopped(tmp_path):
    bench = Bench(tmp_path / "results", "tiny", tmp_path, one_process=True)
    record = bench.once(Trial("bigkrr", CASE, {"solver": "cg"}, patience=0))
    assert record["status"] == "stopped"
    assert "seconds" not in record
    assert not bench.has_failure


def test_an_errors_text_loses_its_paths_and_addresses(bench):
    why = "no /home/me/x.zarr at tcp://node1:8786, n/2"
    record = bench.add({"contender": "bigkrr", "case": "any"}, {"status": "failed", "why": why})
    assert record["why"] == "no … at … n/2"
    assert bench.has_failure


def test_memory_counts_the_whole_tree(tmp_path):
    hold = "import time; held = b'x' * 200_000_000; time.sleep(1)"
    launch = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {hold!r}])"
    with processes._started([sys.executable, "-c", launch], tmp_path, {}) as (process, watch):
        process.wait()
    assert 200e6 < watch.peaks(0, np.inf)["peak_bytes"] < 300e6


def test_an_unknown_row_is_refused():
    assert select(["a", "b-1", "b-2"], ["b-*", "a", "b-1"]) == ["b-1", "b-2", "a"]
    with pytest.raises(SystemExit, match="Choose from: a"):
        select(["a"], ["c"])


@pytest.mark.parametrize("form", ["csv", "zarr"])
def test_the_streamed_solve_is_that_of_the_written_file(form, tmp_path):
    table = large_files.Table(300)
    path = large_files.WRITERS[form](table, tmp_path)
    if form == "csv":
        frame = pd.read_csv(path)
        X, y = frame.drop(columns="y").to_numpy(), frame["y"]
    else:
        X, y = (zarr.open_group(path, mode="r")[name][:] for name in "Xy")
    expected, (coef, intercept) = Ridge(large_files.ALPHA).fit(X, y), table.solve()
    np.testing.assert_allclose([*coef, intercept], [*expected.coef_, expected.intercept_], atol=1e-9)


def test_a_long_sweep_is_scaled_and_says_so():
    assert yardsticks.sweep(CASE, CASE.load(), None, 200)["why"] == "timed on 200 rows, scaled by n²"


def test_the_demo_scores_each_step_and_leaves_nothing(tmp_path, monkeypatch, capfd):
    pd.read_csv(cases.flights_file(), nrows=400).to_csv(data := tmp_path / "few.csv.zip", index=False)
    monkeypatch.setattr(demo, "flights_file", lambda: data)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert demo.main(["--rows", "200"]) == 0
    output = capfd.readouterr().out
    assert "Fitted 200 rows" in output
    assert output.count("Held out, ") == 3
    assert list(tmp_path.iterdir()) == [data]
