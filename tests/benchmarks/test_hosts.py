"""The suite `hosts`, on its own namespaces and on a given cluster."""

import json
import os

import dask.config
import psutil
import pytest

from benchmarks.__main__ import main
from benchmarks.namespaces import why_unavailable
from benchmarks.suites.hosts import NAMES, ROWS
from bigkrr.routes import ROUTES


def run_suite(folder, *flags):
    assert main(["hosts", "--size", "tiny", "--out", str(folder / "out"), *map(str, flags)]) == 0
    (text,) = (path.read_text() for path in folder.glob("out/*.json"))
    assert "://" not in text
    assert '"/' not in text
    return json.loads(text)["runs"]


def test_every_route_on_six_hosts_that_leave_nothing_behind(tmp_path):
    if why := why_unavailable():
        pytest.skip(why)
    before = set(psutil.Process().children(recursive=True))
    names = ROWS.keys() - {"direct", "tree", "auto"}  # These add half a minute, and no route.
    runs = run_suite(tmp_path, "--only", *names)
    assert set(psutil.Process().children(recursive=True)) <= before
    assert {run["case"] for run in runs} == names
    assert {run["report"]["route"] for run in runs} == set(ROUTES)
    for run in runs:
        hosts = run["hosts"]
        assert list(hosts) == ["client", "scheduler", "worker 1", "worker 2", "worker 3", "worker 4"]
        assert all(count > 0 for counts in hosts.values() for count in counts.values())
    # The network is closed, so all that one host sends arrives at another.
    sent, received = (
        sum(counts[key] for run in runs for counts in run["hosts"].values())
        for key in ("bytes_sent", "bytes_received")
    )
    assert sent == pytest.approx(received, rel=0.2)


def test_a_given_cluster_on_one_host_is_counted_once(tmp_path, client):
    flags = "--scheduler", client.scheduler.address, "--only", "primal", "--shared", tmp_path
    _, run = run_suite(tmp_path, *flags)
    ((name, counts),) = run["hosts"].items()
    assert name == "client, scheduler, worker 1, worker 2"
    assert counts["bytes_sent"] > 0
    assert 0 < run["serial_share"] < 1
    assert run["peak_bytes"] > 50e6
    assert os.listdir(tmp_path) == ["out"]


def test_a_slow_link_carries_a_fit(tmp_path, client):
    with dask.config.set({"bigkrr.send-all": False}):
        runs = run_suite(
            tmp_path, "--scheduler", client.scheduler.address, "--only", "slow-link", "auto-beijing"
        )
    assert [run["status"] for run in runs] == ["ok", "ok", "skipped"]


def test_without_the_programs_it_is_skipped_with_a_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    runs = run_suite(tmp_path)
    assert [run["status"] for run in runs] == ["skipped"] * len(NAMES)
    assert all("needs" in run["why"] for run in runs)
