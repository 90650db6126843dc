"""Check that a cluster's processes can run our tasks, before one shuts down trying.

Pythons are compared first, before any function is sent: another one's bytecode crashes the process that loads it.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

from distributed import Client

from bigkrr.errors import ClusterError
from bigkrr.progress import Progress, logger
from bigkrr.runtime.cluster.connection import Connection, WorkerLost

_checked: WeakSet[Client] = WeakSet()


def require_same_python(client: Client) -> None:
    """Refuse a scheduler or workers with another Python, on a client's first use."""
    if client in _checked:
        return
    connection = Connection(client, Progress())
    with connection.explaining():
        workers = list(connection.workers())
        (report,) = connection.wait([client.scheduler.versions()], [])
        reasons = [_python_mismatch("the scheduler", report)]
        with suppress(WorkerLost):  # Each worker is asked again before it takes part.
            reasons += other_pythons(client, connection, workers).values()
    if text := "; ".join(filter(None, reasons)):
        raise ClusterError(f"This cluster cannot run bigkrr: {text}. Use one version of Python everywhere.")
    _checked.add(client)


def other_pythons(client: Client, connection: Connection, workers: list[str]) -> dict[str, str]:
    """The workers that have another Python, each with a sentence that says so."""

    async def ask() -> dict[str, Any]:
        return await client.scheduler.broadcast(msg={"op": "versions"}, workers=workers, on_error="ignore")

    (reports,) = connection.wait([ask()], workers)
    if silent := set(workers) - reports.keys():
        raise WorkerLost(", ".join(sorted(silent)))
    return {name: reason for name in workers if (reason := _python_mismatch(f"worker {name}", reports[name]))}


def _python_mismatch(who: str, report: dict[str, Any]) -> str | None:
    theirs = ".".join(report["host"]["python"].split(".")[:2])
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    return None if theirs == ours else f"{who} has Python {theirs}, and this process {ours}"


Versions = dict[str, str | None]


def require_versions(client: Client, connection: Connection, workers: list[str]) -> None:
    """Refuse a cluster whose scheduler, or one of whose workers, cannot run our tasks."""

    async def ask() -> Versions:
        return await client.run_on_scheduler(version_probe())

    require_same_python(client)
    (found,) = connection.wait([ask()], [])
    reasons = [
        incompatibility("the scheduler", found, _ours()),
        *incompatible_workers(client, connection, workers).values(),
    ]
    if text := "; ".join(filter(None, reasons)):
        raise ClusterError(
            f"This cluster cannot run bigkrr: {text}. Install the same build everywhere, and restart its processes."
        )


def incompatible_workers(client: Client, connection: Connection, workers: list[str]) -> dict[str, str]:
    """The workers that cannot take part, each with the reason."""
    refused = other_pythons(client, connection, workers)
    if alike := [name for name in workers if name not in refused]:
        (found,) = connection.wait([client.run(version_probe(), workers=alike, asynchronous=True)], alike)
        refused |= {
            name: why for name in alike if (why := incompatibility(f"worker {name}", found[name], _ours()))
        }
    return refused


@cache
def _ours() -> Versions:
    return version_probe()()


def version_probe() -> Callable[[], Versions]:
    """A function that reports a process's versions. Being local, it pickles by value and needs no bigkrr there."""

    def probe():  # type: ignore[no-untyped-def]  # noqa: ANN202  (An annotation would need this module.)
        from contextlib import suppress
        from importlib import import_module, metadata

        found = {}
        for package in ("bigkrr", "dask", "distributed", "numba", "numpy", "scipy", "zarr"):
            try:
                found[package] = (
                    import_module(package).__version__ if package == "bigkrr" else metadata.version(package)
                )
            except (ImportError, AttributeError):
                found[package] = None
        if found["bigkrr"] is not None:
            with suppress(ImportError, AttributeError):  # Release 0.1.0 names no build.
                from bigkrr.importing import build

                found["bigkrr"] += "+" + build()
        return found

    return probe


def incompatibility(who: str, theirs: Versions, ours: Versions) -> str | None:
    """Why this process cannot take part, if it cannot. Lesser differences are logged."""
    if missing := [package for package, version in theirs.items() if version is None]:
        return f"{who} lacks {', '.join(missing)}"
    if theirs["bigkrr"] != ours["bigkrr"]:
        return f"{who} has bigkrr {theirs['bigkrr']}, and this process {ours['bigkrr']}"
    for package, version in theirs.items():
        if version != ours[package]:
            logger.warning("%s has %s %s, and this process %s", who, package, version, ours[package])
    return None
