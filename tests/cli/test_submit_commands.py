"""Job files of auto and tune, and the status that shows all that their commands print."""

import json
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bigkrr import AutoJob, FitInterrupted, Job, Submission, TuningJob, load
from bigkrr.jobs.runs import keeping_warnings
from tests.cluster.terminal import bigkrr, write_job_file

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RANDOM.normal(size=120), "town": RANDOM.choice(["Oslo", "oslo", "Bergen"], 120)})
TABLE["y"] = np.sin(TABLE.a) + (TABLE.town == "Bergen") + 0.1 * RANDOM.normal(size=120)
TABLE.loc[:1, "y"] = None  # For a warning.
COMMON = {"data": "table.csv", "target": "y", "holdout": 0.2, "workdir": "work", "out": "model"}
OWN = {
    "fit": {"alpha": 0.5},
    "auto": {"kernel": ["rbf", "abel"], "encode": "basic"},
    "tune": {"kernel": ["rbf", "linear"], "alpha": [30, 100], "gamma": [1], "cv": 2},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("table.csv", index=False)


def job_file(command, **keys):
    return write_job_file(Path.cwd(), COMMON | OWN[command], command=command, **keys)


def flags(keys):
    return [
        f"--{name}={','.join(map(str, np.atleast_1d(value)))}"
        for name, value in keys.items()
        if name != "data"
    ]


@pytest.mark.parametrize("command", OWN)
def test_a_job_file_does_what_its_command_does_and_status_repeats_it(command):
    direct = bigkrr(command, "table.csv", *flags(COMMON | OWN[command] | {"out": "direct"}), "--json")
    submitted = bigkrr("submit", job_file(command), "--json")
    assert load("model").predict(TABLE) == pytest.approx(load("direct").predict(TABLE))
    assert submitted.keys() == direct.keys()
    assert submitted["warnings"] == direct["warnings"] != []
    status = bigkrr("status", "work", "--json")
    assert (status["result"], status["warnings"]) == (submitted, submitted["warnings"])

    printed = bigkrr("submit", job_file(command, progress=False), "--overwrite").splitlines()
    assert set(printed) <= set(bigkrr("status", "work").splitlines())


@pytest.mark.slow
def test_a_detached_auto_keeps_its_result_warnings_and_plot():
    direct = bigkrr("submit", job_file("auto", kernel="rbf"), "--json")
    bigkrr("submit", job_file("auto", kernel="rbf", plot="found.svg"), "--detach", "--overwrite")
    status = bigkrr("status", "work", "--wait", "--json")
    assert status["result"].keys() == direct.keys()
    assert status["result"]["best_score"] == pytest.approx(direct["best_score"])
    assert status["warnings"] == direct["warnings"]
    assert f"Warning: {direct['warnings'][0]}" in bigkrr("status", "work")
    assert "<svg" in Path("found.svg").read_text()


def test_a_tune_that_is_detached_on_a_cluster(client):
    path = write_job_file(Path.cwd(), COMMON, command="tune", kernel="linear", alpha=[30, 100], cv=0.2)
    direct = bigkrr("submit", path, "--json")
    bigkrr("submit", path, "--detach", "--overwrite", "--scheduler", client.scheduler.address)
    result = bigkrr("status", "work", "--wait", "--json")["result"]
    assert (result["best_params"], result["warnings"]) == (direct["best_params"], direct["warnings"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("command", ["auto", "tune"])
def test_a_stopped_job_resumes_its_solve(command):
    path, updates = job_file(command, solver="cg", rank=0, kernel="rbf"), []
    whole = Job.from_file(path, workdir=None, out=None).run(updates.append)
    n_steps, steps = sum(bool((update.step or update).iteration) for update in updates), []

    def stop_near_the_end(update):
        steps.extend([update] * bool((update.step or update).iteration))
        if len(steps) == n_steps - whole.n_iter_ // 2:
            raise FitInterrupted("Enough.")

    with pytest.raises(FitInterrupted):
        Job.from_file(path).run(stop_near_the_end)
    assert Submission("work").status().state == "stopped"
    assert bigkrr("submit", path, "--json")["resumed_from"] > 0
    assert load("model").predict(TABLE) == pytest.approx(whole.predict(TABLE), abs=1e-4)


def test_a_failed_job_keeps_its_warnings_and_notes():
    printed = bigkrr("submit", job_file("fit", solver="cg", rank=0, max_iter=1, progress=False), status=1)
    assert "Warning: " in printed
    assert set(printed.splitlines()) <= set(bigkrr("status", "work").splitlines())


def test_the_files_command_sets_the_class():
    assert type(Job.from_file(job_file("auto"))) is AutoJob
    assert type(AutoJob.from_file(job_file("tune"))) is TuningJob
    plain = write_job_file(Path.cwd(), COMMON)
    assert [type(kind.from_file(plain)) for kind in (Job, AutoJob)] == [Job, AutoJob]
    assert type(Job.from_file(plain, command="tune")) is TuningJob


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"command": "tuen"}, 'job.toml: there is no command "tuen" for a job. Did you mean "tune"?'),
        ({"cv": 3}, 'fit has no key "cv". Write command = "tune".'),
        ({"command": "tune", "cv": 1}, "job.toml: --cv must be two or more folds"),
        ({"command": "auto", "alpha": 1}, "--alpha does not apply where the kernel is learnt"),
        ({"command": "auto", "plot": "found.gif"}, "--plot must be a local file"),
        ({"command": "auto", "plot": "model/found.png"}, "would hold --plot"),
    ],
)
@pytest.mark.parametrize("how", [[], ["--detach"]])
def test_mistakes_are_refused_before_any_work(keys, message, how):
    assert message in bigkrr("submit", write_job_file(Path.cwd(), COMMON, **keys), *how, status=2)
    assert not Path("work").exists()


def test_a_released_status_shows_its_result():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/version-1/work", "work")
    assert "Fitted 24 rows × 2 features" in bigkrr("status", "work")
    (stored,) = Path("work/runs").iterdir()
    assert bigkrr("status", "work", "--json")["result"] == json.loads(stored.read_text())["result"]


def test_a_later_run_in_the_process_keeps_a_warning_that_python_shows_only_once():
    with warnings.catch_warnings(record=True, action="default"):
        for _ in range(2):
            with keeping_warnings(messages := []):
                warnings.warn("Every night.", stacklevel=1)
            assert messages == ["Every night."]


def test_runs_that_overlap_in_one_process_keep_their_own_warnings():
    together = threading.Barrier(2, timeout=60)

    def run(name):
        with keeping_warnings(messages := []):
            together.wait()
            warnings.warn(name, stacklevel=1)
            together.wait()
        return messages

    hook = warnings.showwarning
    with pytest.warns(UserWarning, match="first|second") as shown, ThreadPoolExecutor() as pool:
        assert list(pool.map(run, ["first", "second"])) == [["first"], ["second"]]
    assert (len(shown), warnings.showwarning) == (2, hook)
