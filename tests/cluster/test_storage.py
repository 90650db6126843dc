"""The same answer on a shared file system, on an object store, and with nothing shared."""

import io
import logging
import os
import shutil
import subprocess
import sys
import threading

import dask.config
import fsspec
import numpy as np
import pytest
from distributed import Client

from bigkrr import Job, StorageError, Submission, load
from tests.cluster.fits import JOB, N_TILES, X, Y, assert_right, chunk_files, fit
from tests.cluster.processes import ROOT, until
from tests.cluster.s3 import SECRET
from tests.cluster.terminal import bigkrr, write_job_file

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]


def test_a_shared_file_system_gives_the_local_answer_and_serves_a_local_fit(cluster, tmp_path):
    model = fit(client=cluster.address, workdir=tmp_path)
    assert_right(model)
    np.testing.assert_allclose(model.predict(X), fit().predict(X), atol=1e-6)
    assert model.report_.tiles_computed == len(chunk_files(tmp_path)) == N_TILES
    assert fit(workdir=tmp_path, alpha=0.2).report_.tiles_reused == N_TILES


def test_a_fit_leaves_the_callers_process_and_cluster_as_they_were(cluster):
    def state():
        root = logging.getLogger()
        return dict(os.environ), dask.config.serialize(dask.config.config), root.level, list(root.handlers)

    def leftovers(dask_worker):
        return [
            *dask_worker.data,
            *(name for name in os.listdir(dask_worker.local_directory) if "bigkrr" in name),
        ]

    before = state()
    fit(client=cluster.client)
    assert state() == before
    assert cluster.client.status == "running"
    assert not any(thread.name.startswith("bigkrr") for thread in threading.enumerate())
    with pytest.raises(ValueError, match="No clients found"):
        Client.current()
    until(lambda: not any(cluster.client.run(leftovers).values()))
    names = cluster.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
    assert {"bigkrr-sweep", "bigkrr-sweep-sum", "bigkrr-factor"} <= set(names)


def test_an_object_store_holds_a_detached_job_and_shows_no_secret(cluster, s3, tmp_path, log):
    store, content = fsspec.filesystem("s3", **s3, use_listings_cache=False), io.BytesIO()
    np.savez(content, X=X, y=Y)
    store.pipe_file("bucket/data.npz", content.getvalue())
    places = {"data": "s3://bucket/data.npz", "workdir": "s3://bucket/work", "out": "s3://bucket/model"}
    keys = {
        **JOB,
        **places,
        "tile_size": 200,
        "rank": 100,
        "storage_options": s3,
        "scheduler": cluster.address,
    }
    printed = bigkrr("submit", write_job_file(tmp_path, keys), "--detach")
    submission = Submission(places["workdir"], storage_options=s3)
    assert_right(submission.result(timeout=120))
    tiles = [path for path in store.find("bucket/work") if "/gram-" in path and "/c/" in path]
    assert len(tiles) == 6

    store.rm_file(tiles[0])
    store.pipe_file(tiles[1], store.cat_file(tiles[1])[:-9])
    store.pipe_file(tiles[2], b"\x01" + store.cat_file(tiles[2])[1:-2] + b"\x01\x01")
    job = Job(**keys, overwrite=True)
    model = job.run()
    assert (model.report_.tiles_computed, model.report_.tiles_reused) == (3, 3)
    assert model.report_.resumed_from > 0
    assert_right(load(places["out"], storage_options=s3))

    with pytest.raises(StorageError) as refusal:
        fit(workdir="s3://no such bucket/work", storage_options=s3)
    stored = b"".join(store.cat("bucket", recursive=True, on_error="omit").values()).decode("latin-1")
    shown = [printed, stored, log.text, cluster.logs(), str(refusal.value)]
    shown += map(repr, (model, job, submission, submission.status()))
    assert not any(SECRET in text for text in shown)


def test_workers_that_share_nothing_with_the_client(tmp_path):
    trial = "mount -t tmpfs none /tmp && ip link add type bridge && ip link add type veth"
    if (
        not shutil.which("unshare")
        or subprocess.run([*UNSHARE, "sh", "-c", trial], capture_output=True).returncode
    ):
        pytest.skip("this machine does not allow network and mount namespaces with a bridge, or lacks `ip`")
    command = [*UNSHARE, sys.executable, "-m", "tests.cluster.apart", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "all well\n", result.stderr
