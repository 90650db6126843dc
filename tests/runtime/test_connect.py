"""Finding a cluster, and starting one."""

import socket

import dask.config
import psutil
import pytest
from distributed import Client, LocalCluster

from bigkrr import ClusterError, InputError
from bigkrr.runtime.connect import open_client
from tests.cluster.fits import assert_right, fit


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


def test_an_adaptive_cluster_without_workers_is_woken_and_a_closed_client_is_an_error():
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **loopback) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=50)
        with Client(cluster, set_as_default=False) as client, dask.config.set({"bigkrr.patience": "20s"}):
            assert_right(fit(client=client, rank=150))
    with pytest.raises(ClusterError, match="client is closed"):
        fit(client=client)
