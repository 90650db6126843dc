"""submit, status and cancel, for jobs that are not detached."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bigkrr import FitInterrupted, Job, load
from bigkrr.jobs.runs import KEPT_RUNS
from tests.cluster.fits import JOB, N_TILES, X, Y, assert_right, fit
from tests.cluster.processes import BIGKRR, until
from tests.cluster.terminal import bigkrr, write_job_file


@pytest.fixture
def job_file(tmp_path):
    np.savez(tmp_path / "data.npz", X=X, y=Y)
    return write_job_file(tmp_path, JOB, data="data.npz", workdir="work", out="model")


def test_submit_runs_the_file_and_flags_replace_its_keys(job_file, tmp_path):
    report = bigkrr("submit", job_file, "--json")
    assert_right(load(tmp_path / "model"))
    status = bigkrr("status", tmp_path / "work", "--json")
    assert (status["state"], status["iteration"], status["residual"]) == (
        "done",
        report["n_iter"],
        report["residual"],
    )
    assert "already exists" in bigkrr("submit", job_file, status=2)
    assert "done" in bigkrr("cancel", tmp_path / "work")
    assert bigkrr("submit", job_file, "--overwrite", "--json")["tiles_reused"] == N_TILES


def test_a_plain_run_shows_its_progress_obeys_cancel_and_resumes(job_file, tmp_path):
    work = tmp_path / "work"

    def is_solving():
        status = list(work.glob("runs/*.json")) and bigkrr("status", work, "--json")
        return status and (status["iteration"] or 0) >= 2 and status

    with ThreadPoolExecutor() as pool:
        running = pool.submit(Job.from_file(job_file, rank=0).run, lambda u: u.iteration and time.sleep(0.1))
        status = until(is_solving)
        assert (status["state"], status["phase"]) == ("running", "solving")
        assert status["residual"] > 0
        assert status["seconds_left"] is None or status["seconds_left"] > 0
        assert "cancelled: solving, iteration" in bigkrr("cancel", work)
        with pytest.raises(FitInterrupted, match="Cancelled"):
            running.result()
    assert bigkrr("submit", job_file, "--json")["resumed_from"] >= status["iteration"]
    assert_right(load(tmp_path / "model"))


def test_status_tells_why_a_run_ended(job_file, tmp_path):
    assert "resume" in bigkrr("submit", job_file, "--max-time", "0.001", status=1)
    assert bigkrr("status", tmp_path / "work", "--json")["state"] == "stopped"
    bigkrr(
        "submit",
        write_job_file(tmp_path, JOB, data="data.npz", workdir="work", out="m", max_iter=1),
        status=1,
    )
    shown = bigkrr("status", tmp_path / "work", "--wait", status=1)
    assert shown.startswith("failed")
    assert "Raise max_iter" in shown


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (60, "dead")])
def test_a_run_on_another_machine_is_judged_by_its_heartbeat(job_file, tmp_path, age, state):
    bigkrr("submit", job_file)
    (path,) = tmp_path.glob("work/runs/*.json")
    elsewhere = {"state": "running", "machine": "node7", "time": time.time() - age}
    path.write_text(json.dumps(json.loads(path.read_text()) | elsewhere))
    path.with_name("damaged.json").write_text("{")
    assert bigkrr("status", tmp_path / "work", "--json")["state"] == state


def test_only_recent_runs_are_kept(job_file, tmp_path):
    for _ in range(KEPT_RUNS + 3):
        bigkrr("submit", job_file, "--max-time", "0.001", status=1)
    assert len(list(tmp_path.glob("work/runs/*"))) == KEPT_RUNS + 1


@pytest.mark.parametrize("command", ["status", "cancel"])
def test_a_folder_without_a_job_is_bad_input_and_is_left_alone(command, tmp_path):
    assert "does not exist" in bigkrr(command, tmp_path / "absent", status=2)
    assert "not a bigkrr work directory" in bigkrr(command, tmp_path, status=2)
    assert not list(tmp_path.iterdir())
    fit(X[:100], Y[:100], workdir=tmp_path)
    assert "No job has run" in bigkrr(command, tmp_path, status=2)


@pytest.mark.slow
def test_ctrl_c_with_worker_processes_stops_without_a_traceback(job_file, tmp_path):
    write_job_file(tmp_path, JOB, data="data.npz", workdir="work", out="model", rank=5, workers=1)
    command = [*BIGKRR, "submit", job_file]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert any("iteration" in update for update in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        rest = process.stderr.read()
    assert "Stopped by SIGINT" in rest
    assert "Traceback" not in rest
    assert bigkrr("status", tmp_path / "work", "--json")["state"] == "stopped"
    assert_right(fit(workdir=tmp_path / "work"))
