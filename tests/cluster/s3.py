"""An S3 server on loopback: moto's, or SeaweedFS if BIGKRR_TEST_WEED names its `weed` program."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import fsspec

from tests.cluster.processes import until

KEY, SECRET = "test-access-key", "hush-7Qp2-never-shown"


@contextmanager
def s3_server(folder):
    port, *others = _free_ports(8)
    if weed := os.environ.get("BIGKRR_TEST_WEED"):
        command = _seaweedfs(weed, folder, port, others)
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}

    def has_bucket():
        assert server.poll() is None, (folder / "s3.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            fsspec.filesystem("s3", **options).mkdir("bucket")
            return True
        return False

    with open(folder / "s3.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        until(has_bucket)
        yield options
    finally:
        server.kill()
        server.wait()


def _seaweedfs(weed, folder, port, others):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = [
        f"{name}.port{kind}" for name in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    return [
        *(weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=100"),
        *(f"-{name}={number}" for name, number in zip(services, [port, *others], strict=True)),
    ]


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
