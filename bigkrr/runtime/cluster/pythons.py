"""Compare Pythons before any function is sent: another one's bytecode crashes the process that loads it."""

import sys
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from distributed import Client

from bigkrr.errors import ClusterError
from bigkrr.progress import Progress
from bigkrr.runtime.cluster.link import Link, WorkerLost

_checked: WeakSet[Client] = WeakSet()


def require_same_python(client: Client) -> None:
    """Of the scheduler and the workers that are there, on a client's first use."""
    if client in _checked:
        return
    link = Link(client, Progress())
    with link.explaining():
        workers = list(link.workers())
        (report,) = link.wait([client.scheduler.versions()], [])
        reasons = [_objection("the scheduler", report)]
        with suppress(WorkerLost):  # Each worker is asked again before it takes part.
            reasons += other_pythons(client, link, workers).values()
    if text := "; ".join(filter(None, reasons)):
        raise ClusterError(f"This cluster cannot run bigkrr: {text}. Use one version of Python everywhere.")
    _checked.add(client)


def other_pythons(client: Client, link: Link, workers: list[str]) -> dict[str, str]:
    """Those of the workers that have another Python, each with a sentence that says so."""

    async def ask() -> dict[str, Any]:
        return await client.scheduler.broadcast(msg={"op": "versions"}, workers=workers, on_error="ignore")

    (reports,) = link.wait([ask()], workers)
    if silent := set(workers) - reports.keys():
        raise WorkerLost(", ".join(sorted(silent)))
    return {name: reason for name in workers if (reason := _objection(f"worker {name}", reports[name]))}


def _objection(who: str, report: dict[str, Any]) -> str | None:
    theirs = ".".join(report["host"]["python"].split(".")[:2])
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    return None if theirs == ours else f"{who} has Python {theirs}, and this process {ours}"
