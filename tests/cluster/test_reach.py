"""Workers that cannot use the object store that the client uses."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
import zarr

from bigkrr import KernelRidge, Predictor
from tests import oracle
from tests.cluster.fits import X, Y, assert_right, chunk_files, fit
from tests.cluster.processes import Processes


@contextmanager
def endpoint(kind):
    """The port of a server that is down, silent, refuses the keys, or has none of the objects."""

    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(kind))

        do_HEAD = do_GET

    if kind.isdigit():
        with ThreadingHTTPServer(("127.0.0.1", 0), Refusal) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield server.server_port
            finally:
                server.shutdown()
        return
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if kind == "silent":
            ours.listen()
        yield ours.getsockname()[1]


@pytest.mark.parametrize("kind", ["down", "silent", "403", "404"])
def test_the_driver_sends_the_rows_and_the_worker_keeps_its_tiles(s3, tmp_path, monkeypatch, kind):
    keys = {"key": s3["key"], "secret": s3["secret"]}
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3["endpoint_url"]})
    rows = np.vstack([np.zeros(3), X[1:]])  # The first row reads the same from a store that lacks it.
    stored = zarr.create_array(f"s3://bucket/{tmp_path.name}/X", data=rows, storage_options=keys)
    with endpoint(kind) as port:
        theirs = {"FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}", "DASK_BIGKRR__PATIENCE": "2s"}
        with Processes(tmp_path, environment=theirs) as cluster:
            cluster.scale(1)
            workdir = f"s3://bucket/{tmp_path.name}/work"
            model = fit(stored, client=cluster.client, workdir=workdir, storage_options=keys, tile_size=300)
            assert len(chunk_files(tmp_path, "**/bigkrr-work/*/gram-*/c/*/*")) == 3
    assert_right(model, rows, Y)


@pytest.mark.parametrize("is_seen", [True, False])
def test_regions_are_shuffled_kept_and_served_through_the_store(s3, tmp_path, monkeypatch, is_seen):
    keys, url = {"key": s3["key"], "secret": s3["secret"]}, f"s3://bucket/{tmp_path.name}"
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3["endpoint_url"]})
    rows, y, new = oracle.sample(17_000)
    model = KernelRidge(0.1, kernel="abel", gamma=0.6, route="regions", region_size=100)
    expected = model.fit(rows, y).predict(new)
    with endpoint("403") as port:
        theirs = {"FSSPEC_S3_ENDPOINT_URL": s3["endpoint_url"] if is_seen else f"http://127.0.0.1:{port}"}
        with Processes(tmp_path, environment=theirs | {"DASK_BIGKRR__PATIENCE": "2s"}) as cluster:
            cluster.scale(1)
            model.set_params(client=cluster.client, workdir=f"{url}/work", storage_options=keys)
            assert model.fit(rows, y).predict(new) == pytest.approx(expected, abs=1e-9)
            assert model.fit(rows, y).report_.resumed_from == 3
            model.save(f"{url}/model")
    assert Predictor(f"{url}/model", keys).predict(new) == pytest.approx(expected, abs=1e-9)
