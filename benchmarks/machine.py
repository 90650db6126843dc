"""What a reader needs to compare runs, without anything that names the machine."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

PACKAGES = (
    *("bigkrr", "numpy", "scipy", "numba", "dask", "distributed", "zarr"),
    *("scikit-learn", "himalaya", "dask-ml", "ferreus-rbf"),
)
BLAS_FIELDS = ("user_api", "internal_api", "version", "architecture", "threading_layer", "num_threads")
BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def describe() -> dict[str, Any]:
    import scipy.linalg  # noqa: F401  (Loads SciPy's own BLAS.)
    from threadpoolctl import threadpool_info

    return {
        "hardware": hardware(),
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in PACKAGES}},
        "blas": {
            "libraries": [{name: pool.get(name) for name in BLAS_FIELDS} for pool in threadpool_info()],
            "environment": {name: os.environ[name] for name in BLAS_VARIABLES if name in os.environ},
        },
    }


def hardware() -> dict[str, Any]:
    from dask.system import CPU_COUNT

    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "processor": processor,
        "architecture": platform.machine(),
        "system": platform.system(),
        "cores": CPU_COUNT,
        "memory_bytes": psutil.virtual_memory().total,
    }


def spare_memory() -> float:
    """The most that a peer may be expected to take."""
    from distributed.system import memory_limit  # Knows of cgroups.

    return 0.85 * min(psutil.virtual_memory().available, memory_limit())


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
