"""Detached jobs, on a cluster and in a process of their own."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest

from bigkrr import FitInterrupted, InputError, Job, Submission, load
from tests.cluster.fits import JOB, X, Y, assert_right
from tests.cluster.processes import BIGKRR, until
from tests.cluster.slow import SlowRBF
from tests.cluster.terminal import bigkrr, write_job_file


@pytest.fixture
def endless(tmp_path):
    """The keys of a job that would take minutes."""
    places = {"workdir": tmp_path / "work", "out": tmp_path / "model"}
    return {**JOB, **places, "data": X, "y": Y, "kernel": SlowRBF(0.1), "gram": "recompute"}


def test_a_job_outlives_its_client_and_the_worker_that_drives_it(cluster, tmp_path):
    np.savez(tmp_path / "data.npz", X=X, y=Y)
    path = write_job_file(tmp_path, JOB, data="data.npz", workdir="work", out="model", rank=25)
    command = [*BIGKRR, "submit", path, "--detach", "--scheduler-file", cluster.file]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"bigkrr status {tmp_path / 'work'}" in printed

    def is_solving():
        status = Submission(tmp_path / "work").status()
        return (status.iteration or 0) >= 2 and status

    first = until(is_solving)
    assert (first.state, first.phase) == ("running", "solving")
    cluster.kill(next(name for name, process in cluster.workers.items() if process.pid == first.pid))
    last = bigkrr("status", tmp_path / "work", "--wait", "--json", "--scheduler", cluster.address)
    assert (last["state"], last["run"]) == ("done", first.run)
    assert last["pid"] != first.pid
    assert last["result"]["resumed_from"] > 0
    assert last["result"]["tiles_computed"] == 0
    assert_right(load(tmp_path / "model"))
    until(lambda: not cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))


def test_a_job_moves_on_when_its_worker_shuts_down_and_can_be_cancelled(cluster, endless):
    submission = Job(**endless, client=cluster.client).submit()
    first = submission.status()
    os.kill(first.pid, signal.SIGTERM)

    def has_moved():
        status = submission.status()
        assert status.state in ("running", "dead"), status.message
        return status.pid != first.pid

    until(has_moved)
    assert submission.cancel().state == "cancelled"
    with pytest.raises(FitInterrupted, match="Submit it again"):
        submission.result()
    next(process for process in cluster.workers.values() if process.pid == first.pid).wait(60)


def test_a_local_job_is_told_from_a_dead_one_and_resumes(endless, tmp_path):
    submission = Job(**endless).submit()
    status = submission.status()
    try:
        assert status.state == "running"
        assert os.getsid(status.pid) == status.pid  # Closing the terminal does not reach it.
        assert "running" in bigkrr("status", tmp_path / "work")
    finally:
        os.kill(status.pid, signal.SIGKILL)
    assert submission.wait().state == "dead"
    assert "again to resume" in bigkrr("status", tmp_path / "work", "--wait", status=1)

    np.savez(tmp_path / "data.npz", X=X, y=Y)
    path = write_job_file(tmp_path, JOB, data="data.npz", workdir="work", out="model")
    run = bigkrr("submit", path, "--detach", "--json")["run"]
    assert_right(Submission(tmp_path / "work", run).result(timeout=60))
    assert json.loads((tmp_path / "work/runs" / f"{run}.json").read_text())["version"] == 1


def test_what_would_fail_at_once_is_refused_at_once(cluster, tmp_path):
    keys = {"data": tmp_path / "absent.csv", "target": "y", "scheduler": cluster.address}
    places = {"workdir": tmp_path / "work", "out": tmp_path / "model"}
    for name in places:
        with pytest.raises(InputError, match=f'needs "{name}"'):
            Job(**keys, **{**places, name: None}).submit()
    with pytest.raises(InputError, match=r"On worker .*absent\.csv: there is no such file"):
        Job(**keys, **places).submit()
    assert not (tmp_path / "work").exists()
