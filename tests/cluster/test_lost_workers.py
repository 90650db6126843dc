"""Workers come and go, and the fit is right."""

import signal

import dask.config
import numpy as np
import pytest
from distributed import Status

from bigkrr import ClusterError, KernelRidge
from tests import oracle
from tests.cluster.faults import doom, kill_at_tile
from tests.cluster.fits import N_TILES, X, Y, assert_right, chunk_files, fit
from tests.cluster.processes import Processes


def test_workers_killed_in_the_factor_the_gram_build_and_cg(cluster, tmp_path, log):
    addresses = cluster.scale(4)
    victims = list(addresses)[1:]
    in_factor, in_build, in_cg = (addresses[name] for name in victims)
    doom(cluster, in_factor, "factor", 1, signal.SIGKILL)
    cluster.client.run(kill_at_tile, 5, workers=[in_build])
    doom(cluster, in_cg, "sweep", 4, signal.SIGKILL)
    model = fit(client=cluster.client, workdir=tmp_path)
    assert [cluster.workers[name].poll() for name in victims] == [-signal.SIGKILL] * 3
    assert log.text.count("repeating a round") >= 3
    assert_right(model)
    assert len(chunk_files(tmp_path)) == N_TILES


def test_a_worker_that_comes_back_at_its_address_is_sent_its_rows_again(cluster, log):
    name, address = cluster.addresses().popitem()

    def restart(update):
        if update.iteration == 2 and name in cluster.workers:
            cluster.kill(name)
            cluster.start_worker("--worker-port", address.rpartition(":")[2])
            cluster.scale(len(cluster.workers))

    assert_right(fit(client=cluster.client, progress=restart))
    assert f"CacheLost: {address}" in log.text


def test_a_worker_that_shuts_down_is_no_request_to_stop(cluster):
    name, address = cluster.addresses().popitem()
    doom(cluster, address, "sweep", 2, signal.SIGTERM)
    assert_right(fit(client=cluster.client, rank=10))
    cluster.workers[name].wait(30)


def test_a_worker_that_joins_takes_a_share(cluster):
    joined = []

    def add_a_worker(update):
        if update.iteration == 2 and not joined:
            before = cluster.addresses()
            joined.extend(set(cluster.scale(len(before) + 1).values()) - set(before.values()))

    assert_right(fit(client=cluster.client, progress=add_a_worker))
    stories = cluster.client.run(lambda dask_worker: str(dask_worker.state.log), workers=joined)
    assert "bigkrr-sweep" in stories[joined[0]]
    assert "bigkrr-project" in stories[joined[0]]  # A pass over the factor.


def test_a_worker_that_stays_paused_is_left_out(cluster, log):
    address = cluster.addresses().popitem()[1]

    def set_status(status):
        def change(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = False  # Or it would resume by itself.
            dask_worker.status = status

        cluster.client.run(change, workers=[address])

    try:
        with dask.config.set({"bigkrr.patience": "2s"}):
            model = fit(
                client=cluster.client, progress=lambda u: u.iteration == 2 and set_status(Status.paused)
            )
    finally:
        set_status(Status.running)
    assert f"WorkerLost: {address}" in log.text
    assert_right(model)


def test_losing_every_worker_and_then_the_scheduler_is_an_error_and_the_fit_resumes(tmp_path):
    def fails(kill, message):
        killed = []

        def listener(update):
            if update.residual is not None and update.iteration % 3 == 2 and not killed:
                kill()
                killed.append(update)

        with dask.config.set({"bigkrr.patience": "2s"}), pytest.raises(ClusterError, match=message):
            fit(client=cluster.address, workdir=tmp_path / "work", progress=listener)

    with Processes(tmp_path / "cluster") as cluster:
        cluster.scale(1)
        fails(lambda: cluster.scale(0), "no workers .* for 2(.0)? s")
        cluster.scale(1)
        cluster.client.close()
        fails(cluster.scheduler.kill, "scheduler does not answer")
    model = fit(workdir=tmp_path / "work")
    assert (model.report_.resumed_from, model.report_.tiles_computed) == (2, 0)
    assert_right(model)


def test_a_frozen_scheduler_is_an_error(cluster):
    def freeze(update):
        if update.iteration == 2:
            cluster.scheduler.send_signal(signal.SIGSTOP)

    try:
        with dask.config.set({"bigkrr.patience": "1s"}), pytest.raises(ClusterError, match="does not answer"):
            fit(client=cluster.client, progress=freeze)
    finally:
        cluster.scheduler.send_signal(signal.SIGCONT)


def test_the_primal_route_survives_a_killed_worker(cluster):
    rows, y = np.tile(X, (400, 10)) + np.random.default_rng(0).normal(size=(240_000, 30)), np.tile(Y, 400)
    first = min(cluster.addresses().values())
    name = next(name for name, address in cluster.addresses().items() if address == first)
    doom(cluster, first, "send", 1, signal.SIGKILL)
    model = KernelRidge(client=cluster.client).fit(rows, y)
    assert cluster.workers[name].poll() == -signal.SIGKILL
    np.testing.assert_allclose(
        model.coef_, np.linalg.solve(rows.T @ rows + np.eye(30), rows.T @ y), atol=1e-9
    )


def doom_one(cluster, label, count):
    name, address = cluster.addresses().popitem()
    doom(cluster, address, label, count, signal.SIGKILL)
    return cluster.workers[name]


@pytest.mark.parametrize("count", [2, 5])
def test_a_fit_on_centres_survives_a_killed_worker(cluster, count):
    model = KernelRidge(0.1, kernel="abel", gamma=0.6, route="centres", n_centres=200)
    expected = model.fit(X, Y).dual_coef_
    victim = doom_one(cluster, "pass", count)
    model.set_params(client=cluster.client).fit(X, Y)
    assert victim.poll() == -signal.SIGKILL
    np.testing.assert_allclose(model.dual_coef_, expected, atol=1e-7)


@pytest.mark.parametrize("label", ["shuffling", "regions"])
def test_a_fit_by_regions_survives_a_killed_worker(cluster, label):
    rows, y, new = oracle.sample(30_000)
    model = KernelRidge(0.1, kernel="abel", gamma=0.6, route="regions", region_size=60)
    expected, victim = model.fit(rows, y).predict(new), doom_one(cluster, label, 1)
    model.set_params(client=cluster.client).fit(rows, y)
    assert victim.poll() == -signal.SIGKILL
    np.testing.assert_allclose(model.predict(new), expected, atol=1e-9)
