"""The worker's side of a run."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import cloudpickle
from distributed import get_worker

from bigkrr.errors import BigKRRError
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.budget import LEAST_ROOM, Budget, machine_memory, resident_bytes
from bigkrr.runtime.site import Site, SiteLost

WORKER_SHARE = 0.7  # Of a worker's own limit: Dask pauses it at 0.8.
JANITOR_SECONDS = 1.0

_sites: dict[str, Site] = {}


@dataclass(frozen=True)
class Sent:
    """Stands for the scattered value with this number."""

    number: int


@dataclass(frozen=True)
class Work:
    """A call, opaque to Dask, which would otherwise search its arguments and log them on failure."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = field(repr=False)
    allowance: tuple[int, int]


def open_site() -> str:
    """The task that anchors a site: when its result is released, even by a killed client, the site is freed."""
    worker = get_worker()
    key = worker.get_current_task()
    site = Site(home=worker.local_directory)
    if _sites.setdefault(key, site) is site:
        threading.Thread(target=_close_when_released, args=(worker, key), daemon=True).start()
    return key


def execute(key: str, work: Work, *sent: Any) -> Any:
    def arrived(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: arrived(item) for name, item in value.items()}
        return sent[value.number] if isinstance(value, Sent) else value

    site = _sites.get(key)
    if site is None:
        raise SiteLost(key)
    site.memory, site.disk = work.allowance
    with site.running_task(), single_threaded_blas():
        return work.function(site, *map(arrived, work.arguments))


def merge(combine: Callable[[Any, Any], Any], *results: Any) -> Any:
    return reduce(combine, results)


def measure(site: Site, budget: Budget, directory: str | None, neighbours: int) -> tuple[int, int, int]:
    """This worker's free memory, disk and page cache. It shares its machine with `neighbours` − 1 others."""
    memory = min(budget.free_memory(), Budget().free_memory() // neighbours)
    if limit := get_worker().memory_manager.memory_limit:
        memory = min(memory, max(int(WORKER_SHARE * limit) - resident_bytes(), LEAST_ROOM))
    try:
        disk = Budget().free_disk(directory or site.home)
    except OSError:  # The directory is the client's alone.
        disk = Budget().free_disk(site.home)
    disk //= neighbours
    return (
        memory,
        disk if budget.disk_limit is None else min(disk, budget.disk_limit),
        machine_memory() // neighbours,
    )


def adopt(site: Site, name: str | None, pickled: bytes, stamp: Hashable) -> bool:
    """Whether the supply's storage is in reach. If so, read it here from now on, under `name`."""
    try:
        supply = cloudpickle.loads(pickled)
        if supply.stamp() != stamp:
            return False
    except (OSError, ImportError, BigKRRError):
        return False
    if name is not None:
        site.supplies[name] = supply
    return True


def receive(site: Site, blocks: dict[tuple[str, int, int, bool], Any], stale: list[str]) -> None:
    site.forget(*stale)
    for (name, index, size, is_reused), block in blocks.items():
        site.receive(name, index, block, size, is_reused)


async def tidy(keys: list[str], names: tuple[str, ...] | None) -> None:
    """Forget these names in these sites, or with `None` close them."""
    for key in keys:
        if names is None:
            await asyncio.to_thread(_close, key)
        elif site := _sites.get(key):
            await asyncio.to_thread(site.forget, *names)


def _close_when_released(worker: Any, key: str) -> None:
    while key in _sites and key in worker.state.tasks and worker.status.name not in ("closing", "closed"):
        time.sleep(JANITOR_SECONDS)
    _close(key)


def _close(key: str) -> None:
    if site := _sites.pop(key, None):
        site.close()
