"""Each suite at its tiny size. Most share this process, since starting one costs more than the fits."""

import json
import shutil
import socket
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bigkrr
from benchmarks import cases
from benchmarks.__main__ import main
from benchmarks.clusters import PARTS


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Runs one, checks what all must do, and returns its runs and its figures by name."""

    def run(name, *flags, plots=0):
        out, scratch = tmp_path / "out", tmp_path / "scratch"
        scratch.mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        assert main([name, "--size", "tiny", "--out", str(out), *map(str, flags)]) == 0
        (text,) = (path.read_text() for path in out.glob("*.json"))
        results = json.loads(text)
        assert results["hardware"]["cores"] >= 1
        assert results["versions"]["numpy"] == np.__version__
        assert results["blas"]["libraries"]
        assert f'"{socket.gethostname()}"' not in text
        assert '"/' not in text
        assert "://" not in text
        assert not list(scratch.glob("bigkrr-bench-*"))
        assert [path.read_bytes()[:4] for path in out.glob("*.png")] == [b"\x89PNG"] * plots
        assert {run["status"] for run in results["runs"]} <= {"ok", "not installed", "skipped", "stopped"}
        return results["runs"], {check["name"]: check for check in results["checks"]}

    return run


@pytest.fixture
def folder(tmp_path):
    """Synthetic stand-ins for two of the real cases."""
    for name in ("protein-20k", "protein"):
        np.savez(tmp_path / f"{name}.npz", **cases.waves(300).load()._asdict())
    return tmp_path


def finished(runs):
    return [run for run in runs if run["status"] == "ok"]


def assert_answers_are_right(checks):
    answers = [check for name, check in checks.items() if "residual" in name or "relative" in name]
    assert answers
    assert [check for check in answers if not check["met"]] == []


def test_peers_and_cold_starts_agree(suite, folder):
    runs, checks = suite(
        "peers", "--one-process", "--case", folder / "protein.npz", "--kernel", "matern", "--gamma", 0.3
    )
    assert [run["contender"] for run in runs if run["status"] == "skipped"] == ["scikit-learn", "himalaya"]
    ours, dense, empty_cache, filled_cache = finished(runs)
    for run in (ours, empty_cache, filled_cache):
        assert run["residual"] < 1e-6
        assert run["test_rmse"] == pytest.approx(dense["test_rmse"], rel=1e-6)
        assert run["predicted_seconds"] > 0
    for cold in (empty_cache, filled_cache):  # These always get a new process.
        assert cold["seconds_since_launch"] > cold["seconds"]
        assert cold["peak_bytes"] > 50e6
    assert checks["dense / bigkrr, time"]["value"] == dense["seconds"] / ours["seconds"]


def test_targets(suite, folder):
    rows = [
        "protein*",
        "kernel-*-protein-20k",
        "california*",
        "sweep",
        "flights",
        "fashion",
        "primal",
        "small",
    ]
    rows += ["rough-abel-0.01", "planner-protein", "planner-primal"]
    runs, checks = suite("targets", "--one-process", "--cases", folder, "--only", *rows)
    assert_answers_are_right(checks)
    skipped = {run["case"] for run in runs if run["status"] == "skipped"}
    assert skipped == {"california", "california-stiff", "fashion"}
    errors = {}
    for run in finished(runs):
        if "test_rmse" in run:
            expected = errors.setdefault((run["case"], run["n"], run["p"], run["kernel"]), run["test_rmse"])
            assert run["test_rmse"] == pytest.approx(expected, rel=1e-3), run
    assert [name for name, check in checks.items() if check["value"] is None and "dask-ml" not in name] == []
    assert sum(name.startswith("planner") for name in checks) == 4
    assert sum("dense solve" in name for name in checks) == 4


def test_memory_through_the_command_line(suite):
    runs, checks = suite("memory", "--only", "parquet")
    assert [(run["label"], run["n"]) for run in runs] == [("fit", 1000), ("predict", 1000), ("fit", 100)]
    assert_answers_are_right(checks)
    assert checks["parquet, fit: peak GB"]["met"]
    assert checks["parquet, predict: peak GB"]["met"]


def test_memory_on_the_dual_route(suite, folder):
    runs, checks = suite(
        "memory", "--one-process", "--cases", folder, "--only", "protein*", "wide", "sparse*"
    )
    assert [run["report"]["route"] for run in runs] == ["dual"] * 5
    assert [run["report"]["tiles_computed"] > 0 for run in runs[:2]] == [True, True]
    assert_answers_are_right(checks)


def test_against_a_release_that_takes_more_memory(suite, folder):
    package = shutil.copytree(Path(bigkrr.__file__).parent, folder / "earlier/bigkrr")
    with open(package / "__init__.py", "a") as file:
        file.write("BALLAST = b'x' * 400_000_000\n")
    runs, checks = suite("targets", "--cases", folder, "--release", package.parent, "--only", "protein-20k")
    assert [run["contender"] for run in runs] == ["bigkrr", "release"]
    assert_answers_are_right(checks)
    time, memory = (check["value"] for title, check in checks.items() if "/ release" in title)
    assert time == runs[0]["seconds"] / runs[1]["seconds"]
    assert memory < 0.6


def test_faults(suite):
    scenarios = ["driver-threads-s3", "worker-cluster-local-regions", "detached-cluster-local"]
    runs, checks = suite("faults", "--only", *scenarios)
    assert [run["case"] for run in runs] == scenarios
    assert checks["of those, with the uninterrupted model"]["value"] == 3
    assert sum(check["value"] for name, check in checks.items() if "in phase" in name) == 3


def test_rows(suite):
    runs, _ = suite("rows", "--one-process", "--peers", "scikit-learn", "dense-blocked", plots=1)
    for n in (300, 600):
        recomputed, stored, *peers = (run for run in runs if run["n"] == n)
        assert (recomputed["report"]["gram"], stored["report"]["gram"]) == ("recompute", "zarr")
        assert [run["test_rmse"] for run in (stored, *peers)] == pytest.approx(
            [recomputed["test_rmse"]] * 3, rel=1e-4
        )


def test_workers_on_a_local_and_a_given_cluster(suite, client):
    runs, checks = suite("workers", "--one-process", "--scheduler", client.scheduler.address, plots=1)
    threads = sum(client.nthreads().values())
    assert [run["plan"]["threads"] for run in runs] == [1] * 3 + [threads] * 3
    assert len(checks) == 3
    for run in runs:
        assert run["residual"] < 2e-6
        assert tuple(run["split"]) == PARTS
        assert sum(run["split"].values()) == pytest.approx(run["seconds"])
        assert run["split"]["sweeps"] > 0
        assert run["split"]["factor"] > 0
        assert (run["split"]["Gram"] > 0) == ("stored" in run["label"])


def test_primal_dual(suite):
    runs, checks = suite("primal-dual", "--one-process", plots=2)
    assert_answers_are_right(checks)
    for run in runs:
        planned = "primal" if run["p"] < run["n"] else "dual"
        assert run["report"]["route"] == run["label"].replace("auto", planned)


def test_accuracy(suite):
    runs, checks = suite("accuracy", "--one-process", plots=1)
    assert {run["contender"] for run in runs} == {"bigkrr", "Nystroem", "random features"}
    assert all(run["residual"] <= run["tol"] for run in runs if run.get("label", "").startswith("tol"))
    assert checks["synthetic waves: least RMSE of bigkrr on centres / exact"]["value"] > 1
    assert checks["synthetic waves: least RMSE of Nystroem / exact"]["value"] > 1


def test_million(suite):
    (sweep, fit), checks = suite("million", "--one-process", "--rows", 2100, "--memory-limit", "8GB", plots=1)
    assert "synthetic" in fit["case"]
    assert_answers_are_right(checks)
    assert (
        checks["2,100 synthetic rows: time in float64 sweeps"]["value"] == fit["seconds"] / sweep["seconds"]
    )


def test_maps(suite, tmp_path):
    for name in ("satellite", "relief", "relief-8m"):
        np.savez(tmp_path / f"{name}.npz", **cases.clusters(300).load()._asdict())
    rows = "satellite", "relief*", "ocean", "clusters", "times", "predicting"
    runs, checks = suite("maps", "--one-process", "--cases", tmp_path, "--only", *rows)
    assert [run["case"] for run in runs if run["status"] == "skipped"] == ["ocean"]
    assert_answers_are_right({name: check for name, check in checks.items() if "ferreus" not in name})
    assert all(run["residual"] < 1e-6 for run in finished(runs))  # The peer's too, if it is installed.
    seconds = {
        run["case"]: run["seconds"] / run["n"] for run in finished(runs) if run["contender"] == "bigkrr"
    }
    assert checks["times / relief, time for a row"]["value"] == pytest.approx(
        seconds["times"] / seconds["relief"]
    )


def test_serving(suite):
    _, checks = suite("serving", "--one-process", "--only", "fresh-*", "warm-*-2", "intervals-500")
    assert_answers_are_right(checks)
    assert all(check["value"] > 0 for name, check in checks.items() if "error" not in name)


def test_centres(suite):
    runs, checks = suite("centres", "--one-process", "--only", "flights", "nystroem", "parquet", "honesty")
    assert {run["contender"] for run in finished(runs)} == {"bigkrr", "Nystroem"}
    distances = [
        check["met"] for name, check in checks.items() if "distance" in name and "median" not in name
    ]
    assert distances == [True] * 4


def test_tables(suite):
    runs, checks = suite("tables", "--only", "housing", "signal-empty*")
    assert [run["status"] for run in runs[:2]] == ["skipped", "ok"]
    assert checks["empty cells: R²"]["value"] > 0.85


def test_large(suite, folder):
    table = cases.waves(400).load()
    pd.DataFrame(table.X[:, :2], columns=["a", "b"]).assign(uwnd=table.y).to_parquet(folder / "winds.parquet")
    rows = "beijing", "winds", "exact-protein", "speed"
    runs, checks = suite("large", "--one-process", "--cases", folder, "--files", folder, "--only", *rows)
    assert [run["case"] for run in runs if run["status"] == "skipped"] == ["beijing"]
    assert checks["protein: regions / exact, test RMSE"]["value"] == pytest.approx(1, abs=0.2)
    assert [name for name, check in checks.items() if check["value"] is None and "LightGBM" not in name] == []


def test_refits(suite, folder):
    runs, checks = suite("refits", "--one-process", "--cases", folder)
    assert len(finished(runs)) == len(runs) >= 5
    assert_answers_are_right(checks)


def test_uncertainty(suite, tmp_path):
    np.savez(tmp_path / "satellite.npz", **cases.clusters(300).load()._asdict())
    _, checks = suite("uncertainty", "--one-process", "--cases", tmp_path)
    assert_answers_are_right(checks)
    assert None not in [check["value"] for check in checks.values()]
