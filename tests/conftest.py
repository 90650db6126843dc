import os

import dask.config
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from bigkrr.runtime.connect import open_client

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Hypothesis would also draw the constants of whichever modules are loaded, so that no seed could repeat a run.
providers._get_local_constants = lambda: providers._local_constants
# The tests' data is small, and would never reach a cluster's workers.
os.environ["DASK_BIGKRR__SEND_ALL"] = "True"
dask.config.refresh()


def pytest_collection_modifyitems(items):
    """Whatever starts a cluster or a benchmark is slow."""
    for item in items:
        if item.path.parent.name in ("cluster", "benchmarks") or "client" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def client():
    """Two real worker processes on loopback. It is not the default client."""
    with open_client(workers=2) as client:
        yield client


@pytest.fixture(params=["threads", pytest.param("processes", marks=pytest.mark.slow)])
def where(request):
    """A value for `client=`."""
    return request.getfixturevalue("client") if request.param == "processes" else None
