"""A cluster of another Python is refused before it is sent any function."""

import os
import sys

import dask.dataframe as dd
import pandas as pd
import pytest

from bigkrr import ClusterError, Job
from tests.cluster.fits import X, Y, assert_right, fit
from tests.cluster.processes import Processes, until

OURS = f"this process {sys.version_info.major}.{sys.version_info.minor}"
# The process reports another Python, and dies of any function, as a real one may.
PRETEND = """
import os, distributed.versions

def dask_setup(server):
    def versions(packages=None):
        report = distributed.versions.get_versions()
        report["host"]["python"] = "3.99.1.final.0"
        return report

    server.handlers["versions"] = versions
    for name in ("run", "run_function"):
        server.handlers[name] = lambda **_: os._exit(1)
    for name in ("update-graph", "compute-task"):
        server.stream_handlers[name] = lambda **_: os._exit(1)
"""


def assert_refused(cluster, tmp_path, message):
    frame = dd.from_pandas(pd.DataFrame({"x": X[:, 0], "y": Y}), 2)
    detached = Job(X, y=Y, client=cluster.address, workdir=tmp_path / "work", out=tmp_path / "model")
    for work in (
        lambda: fit(client=cluster.client),
        lambda: fit(frame[["x"]], frame["y"], client=cluster.address),
        Job(frame, target="y", client=cluster.address).run,
        detached.submit,
    ):
        with pytest.raises(ClusterError, match=message):
            work()
    assert all(process.poll() is None for process in cluster.started)


def test_a_scheduler_and_a_worker_that_report_another_python(tmp_path):
    pretending = {f"DASK_DISTRIBUTED__{kind}__PRELOAD": repr([PRETEND]) for kind in ("SCHEDULER", "WORKER")}
    with Processes(tmp_path / "cluster", environment=pretending) as cluster:
        (worker,) = cluster.scale(1).values()
        assert_refused(cluster, tmp_path, f"the scheduler has Python 3.99, and {OURS}; worker {worker} has")


def test_a_worker_of_another_python_that_joins_later_is_left_out(cluster, log):
    odd = []

    def add_it(update):
        if update.iteration == 2 and not odd:
            odd.append(cluster.start_worker("--preload", PRETEND))
            until(lambda: odd[0] in cluster.addresses())

    try:
        assert_right(fit(client=cluster.client, progress=add_it))
        assert f"{cluster.addresses()[odd[0]]} has Python 3.99" in log.text
    finally:
        cluster.kill(odd[0])


@pytest.mark.skipif(
    "BIGKRR_TEST_PYTHON" not in os.environ, reason="needs another Python that has distributed"
)
def test_a_real_cluster_of_another_python(tmp_path):
    with Processes(tmp_path / "cluster", dask=[os.environ["BIGKRR_TEST_PYTHON"], "-m", "dask"]) as cluster:
        cluster.scale(1)
        assert_refused(cluster, tmp_path, rf"the scheduler has Python 3\.\d+, and {OURS}; worker")
