"""Finding a cluster, and starting one."""

import gc
import socket
import threading

import dask.config
import psutil
import pytest
from distributed import Client, LocalCluster

from bigkrr import ClusterError, InputError
from bigkrr.runtime.connect import open_client
from tests.cluster.fits import assert_right, fit
from tests.cluster.processes import until


def test_a_cluster_that_we_start_listens_on_loopback_only(client):
    workers = [psutil.Process(pid) for pid in client.run(lambda: psutil.Process().pid).values()]
    connections = [each for process in (psutil.Process(), *workers) for each in process.net_connections()]
    listening = [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN]
    assert len(listening) >= 3
    assert set(listening) == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), ("", "not a file"), ("[]", "not a file")]
)
def test_a_bad_scheduler_file_is_bad_input(tmp_path, content, message):
    if content is not None:
        (tmp_path / "dask.json").write_text(content)
    with pytest.raises(InputError, match=message), open_client(scheduler_file=tmp_path / "dask.json"):
        pass


def test_an_address_where_nothing_answers_is_an_error():
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        ours.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"Cannot connect to the scheduler at {address}"):
            fit(client=address)
        with pytest.raises(InputError, match="no user or password") as refusal:
            fit(client=address.replace("//", "//me:hush@"))
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "address",
    [
        "tcp://127.0.0.1:{closed}",
        "tcp://127.0.0.1:{mute}",
        "tls://127.0.0.1:{mute}",
        "odd://x",
        "127.0.0.1:x",
    ],
)
def test_a_failed_connection_leaves_no_thread(address):
    with (
        socket.socket() as closed,
        socket.create_server(("127.0.0.1", 0)) as mute,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        closed.bind(("127.0.0.1", 0))
        address = address.format(closed=closed.getsockname()[1], mute=mute.getsockname()[1])
        before = set(threading.enumerate())
        gc.disable()
        try:
            with pytest.raises((ClusterError, InputError)), open_client(address):
                pass
            assert set(threading.enumerate()) <= before
        finally:
            gc.enable()


def test_an_adaptive_cluster_keeps_the_workers_of_a_fit_until_its_end():
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **loopback) as cluster:
        seen = []

        def adapt_at_once(update):
            if update.iteration == 2 and not seen:
                adaptive = cluster.adapt(minimum=0, maximum=3, interval="1h", wait_count=1)
                seen.append(cluster.sync(adaptive.adapt))  # Between two rounds, all the workers look idle.
                seen.append(len(cluster.scheduler.workers))

        assert_right(fit(client=cluster.scheduler_address, progress=adapt_at_once))
        assert seen[1] == 2
        cluster.adapt(minimum=0, maximum=3, interval="50ms", wait_count=1)
        until(lambda: not cluster.scheduler.workers)


def test_an_adaptive_cluster_without_workers_is_woken_and_a_closed_client_is_an_error():
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **loopback) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=50)
        with Client(cluster, set_as_default=False) as client, dask.config.set({"bigkrr.patience": "20s"}):
            assert_right(fit(client=client, rank=150))
    with pytest.raises(ClusterError, match="client is closed"):
        fit(client=client)
