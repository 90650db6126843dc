"""Workers read the files that they see, and the driver reads for those that do not."""

import pickle
import shutil
import subprocess

import fsspec
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError, Job
from tests.cli.running import bigkrr
from tests.tables import make_large_sales, sales_features

JOB = {"target": "price", "drop": ["day"], "kernel": "linear", "alpha": 2.0}
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture(scope="module")
def frame():
    return make_large_sales()


@pytest.fixture
def folder(frame, tmp_path):
    (path := tmp_path / "sales").mkdir()
    for number, start in enumerate(range(0, len(frame), 90_000)):
        frame[start : start + 90_000].to_parquet(path / f"part-{number}.parquet")
    return path


def assert_right(model, frame):
    X, y = sales_features(frame), frame.price.to_numpy()
    X -= X.mean(axis=0)
    expected = np.linalg.solve(X.T @ X + JOB["alpha"] * np.eye(X.shape[1]), X.T @ y)
    assert_allclose(model.coef_, expected, rtol=1e-6, atol=1e-6)


def received(cluster):
    """A count that rises when the driver sends blocks to a worker."""

    def count(dask_scheduler):
        tasks = dask_scheduler.task_prefixes.get("bigkrr-send")
        return 0 if tasks is None else tasks.state_counts["memory"]

    return cluster.client.run_on_scheduler(count)


def start_blind_worker(cluster, folder):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot hide a folder from a process")
    hiding = [*UNSHARE, "sh", "-c", f'mount -t tmpfs none {folder} && exec "$@"', "sh"]
    name = cluster.start_worker(prefix=hiding)
    cluster.scale(len(cluster.workers))
    return name


def test_the_workers_read_and_the_model_is_that_of_threads(cluster, folder):
    options = JOB | {"holdout": 0.2, "encode": "rich"}
    here, there = Job(folder, **options), Job(folder, **options, client=cluster.client)
    expected, model = here.run(), there.run()
    assert model.encoding_.to_json() == expected.encoding_.to_json()
    assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-6)
    assert there.holdout_scores["rmse"] == pytest.approx(here.holdout_scores["rmse"])


def test_no_row_is_sent_and_the_model_still_has_them(cluster, frame, folder):
    before = received(cluster)
    model = Job(folder, **JOB, client=cluster.client).run()
    assert received(cluster) == before
    assert_right(model, frame)
    assert_allclose(np.asarray(model.X_fit_), sales_features(frame), atol=1e-9)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(frame[:5]), model.predict(frame[:5]))


def test_the_workers_predict_and_write_parts_that_the_driver_joins(cluster, frame, folder, tmp_path):
    model, before = Job(frame[100_000:130_000], **JOB, out=tmp_path / "model").run(), received(cluster)
    bigkrr(f"predict {tmp_path}/model {folder} --out {tmp_path}/out.csv --scheduler {cluster.address}")
    assert_allclose(pd.read_csv(tmp_path / "out.csv").price_pred, model.predict(frame), rtol=1e-9, atol=1e-9)
    assert received(cluster) == before
    assert "bigkrr-predicting" in cluster.client.run_on_scheduler(
        lambda dask_scheduler: list(dask_scheduler.task_prefixes)
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out.csv", "sales"]


def test_threads_resume_what_the_workers_have_read_and_solved(cluster, folder, tmp_path):
    options = JOB | {"route": "centres", "n_centres": 8, "workdir": tmp_path / "work"}
    first, second = (Job(folder, **options, client=client).run().report_ for client in (cluster.client, None))
    assert (first.resumed_from, second.resumed_from) == (0, first.n_iter)


def test_text_in_an_object_store(cluster, frame, s3, tmp_path):
    store, before = fsspec.filesystem("s3", **s3), received(cluster)
    frame = frame[-3000:].assign(day="x" * 4500)
    for number, start in enumerate(range(0, len(frame), 1000)):
        text = frame[start : start + 1000].to_csv(index=False)
        store.pipe_file(f"bucket/{tmp_path.name}/part-{number}.csv", text.encode())
    assert_right(
        Job(f"s3://bucket/{tmp_path.name}", **JOB, storage_options=s3, client=cluster.client).run(), frame
    )
    assert received(cluster) == before


def test_another_worker_reads_the_pieces_of_one_that_is_lost(cluster, frame, folder):
    victims = list(cluster.workers)[:1]

    def kill(update):
        if update.phase == "measuring columns" and victims:
            cluster.kill(victims.pop())

    assert_right(Job(folder, **JOB, client=cluster.client).run(kill), frame)
    assert not victims


def test_a_file_that_changes_under_a_fit_is_refused(cluster, frame, folder):
    victims = list(cluster.workers)

    def change(update):
        if update.phase == "measuring columns" and victims:
            frame[:90_000].assign(change=0.0).to_parquet(folder / "part-0.parquet")
            while victims:
                cluster.kill(victims.pop())
            cluster.scale(1)

    with pytest.raises(InputError, match="have changed since the fit first read them"):
        Job(folder, **JOB, client=cluster.client).run(change)


def test_a_worker_that_does_not_see_the_files_is_sent_its_share(cluster, frame, folder):
    blind, before = [], received(cluster)

    def add(update):
        if update.phase == "measuring columns" and not blind:
            blind.append(start_blind_worker(cluster, folder))

    try:
        assert_right(Job(folder, **JOB, client=cluster.client).run(add), frame)
        assert (late := received(cluster)) > before
        assert_right(Job(folder, **JOB, client=cluster.client).run(), frame)  # Now the driver reads alone.
        assert received(cluster) > late
    finally:
        if blind:
            cluster.kill(blind[0])
