import logging

import pytest

from tests.cluster.processes import Processes
from tests.cluster.s3 import s3_server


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
