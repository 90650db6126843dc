"""The worker's side of a run."""

import asyncio
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import cloudpickle
from distributed import get_worker
from distributed.protocol import pickle

from bigkrr.errors import BigKRRError, ClusterError, FitInterrupted
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.budget import LEAST_ROOM, Budget
from bigkrr.runtime.machine import machine_memory, resident_bytes
from bigkrr.runtime.site import Site, SiteLost

WORKER_SHARE = 0.7  # Of a worker's own limit: Dask pauses it at 0.8.
JANITOR_SECONDS = 1.0

_sites: dict[Hashable, Site] = {}


class Forgotten(Exception):
    """The worker at this address has restarted or is closing, and no longer holds what it was sent."""


@dataclass(frozen=True)
class Sent:
    """Stands for the task's large argument with this number."""

    number: int


class Parcel:
    """A pickled value. Dask would search a plain one, load it on the scheduler, and log it if its task failed."""

    def __init__(self, value: Any) -> None:
        self._content = pickle.dumps(value)

    def open(self) -> Any:
        try:
            return pickle.loads(self._content)
        except ImportError as error:
            raise ClusterError(
                f"Worker {get_worker().address} cannot import what the fit needs: {error}. Install it there."
            ) from None


def open_site() -> Hashable:
    """The task that anchors a site: when its result is released, even by a killed client, the site is freed."""
    worker = get_worker()
    key = worker.get_current_task()
    site = Site(home=worker.local_directory)
    if _sites.setdefault(key, site) is site:
        threading.Thread(target=_close_when_released, args=(worker, key), daemon=True).start()
    return key


def execute(key: Hashable, allowance: tuple[int, int], call: Parcel, *sent: Any) -> Any:
    large = [value.open() if isinstance(value, Parcel) else value for value in sent]

    def arrived(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: arrived(item) for name, item in value.items()}
        return large[value.number] if isinstance(value, Sent) else value

    function, arguments = call.open()
    if (site := _sites.get(key)) is not None:
        site.memory, site.disk = allowance
        # A closed site interrupts its tasks, but that is no request to stop the fit.
        with suppress(SiteLost, FitInterrupted), site.running_task(), single_threaded_blas():
            return function(site, *map(arrived, arguments))
    raise Forgotten(get_worker().address)


def merge(combine: Parcel, *results: Any) -> Any:
    return reduce(combine.open(), results)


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


async def tidy(keys: list[Hashable], names: tuple[str, ...] | None) -> None:
    """Forget these names in these sites, or with `None` close them."""
    for key in keys:
        if names is None:
            await asyncio.to_thread(_close, key)
        elif site := _sites.get(key):
            await asyncio.to_thread(site.forget, *names)


def is_closing(worker: Any) -> bool:
    return worker.status.name in ("closing", "closed")


def _close_when_released(worker: Any, key: Hashable) -> None:
    def is_wanted() -> bool:
        # A released task stays on the books while a task that depends on it still runs.
        task = worker.state.tasks.get(key)
        return task is not None and task.state in ("executing", "memory")

    while key in _sites and is_wanted() and not is_closing(worker):
        time.sleep(JANITOR_SECONDS)
    _close(key)


def _close(key: Hashable) -> None:
    if site := _sites.pop(key, None):
        site.close()
