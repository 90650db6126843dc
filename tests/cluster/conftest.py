import logging
import uuid

import pytest

from tests.cluster.processes import Processes
from tests.cluster.s3 import s3_server
from tests.cluster.sftp import sftp_server
from tests.cluster.stores import Store


@pytest.fixture(scope="package")
def shared_processes(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield processes


@pytest.fixture
def cluster(shared_processes):
    """A scheduler with at least two workers. A test may kill workers; they are replaced for the next."""
    alive = sum(process.poll() is None for process in shared_processes.workers.values())
    shared_processes.scale(max(alive, 2))
    return shared_processes


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    """The storage options of an S3 server that has a bucket named "bucket"."""
    with s3_server(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "bigkrr")
    return caplog


@pytest.fixture(scope="package")
def sftp(tmp_path_factory):
    with sftp_server(root := tmp_path_factory.mktemp("sftp")) as (url, options):
        yield Store(url, options, root)


@pytest.fixture(params=["path", "local", "sftp", "dir", "memory", "s3"])
def store(request, tmp_path):
    name = uuid.uuid4().hex
    if request.param == "s3":
        return Store(f"s3://bucket/{name}", request.getfixturevalue("s3"), None)
    if request.param == "sftp":
        url, options, root = request.getfixturevalue("sftp")
        return Store(f"{url}/{name}", options, root / name)
    if request.param == "memory":
        return Store(f"memory://{name}", {}, None)
    if request.param == "dir":  # Needs its directories made, and cannot rename.
        return Store(f"dir://{name}", {"path": str(tmp_path), "target_protocol": "file"}, tmp_path / name)
    prefix = {"path": "", "local": "local://"}[request.param]
    return Store(f"{prefix}{tmp_path / name}", {}, tmp_path / name)
