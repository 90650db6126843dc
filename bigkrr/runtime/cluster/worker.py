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
from distributed import get_worker, secede
from distributed.protocol import pickle

from bigkrr.errors import ClusterError, FitInterrupted
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.reach import is_in_reach
from bigkrr.runtime.site import Site, SiteLost

WORKER_SHARE = 0.7  # Of a worker's own limit: Dask pauses it at 0.8.
JANITOR_SECONDS = 1.0
HOLD_SECONDS = 0.2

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


def hold() -> None:
    """Run, without taking a thread, until released. An adaptive cluster retires no worker with such a task."""
    worker = get_worker()
    key = worker.get_current_task()
    secede()
    while _is_wanted(worker, key):
        time.sleep(HOLD_SECONDS)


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


def adopt(site: Site, name: str | None, pickled: bytes, stamp: Hashable) -> bool:
    """Whether the supply's storage is in reach. If so, read it here from now on, under `name`."""
    supplies = []

    def look() -> bool:
        supplies.append(cloudpickle.loads(pickled))  # Even this may connect to the store.
        return bool(supplies[0].stamp() == stamp)

    failed = site.notes("stamps out of reach")  # Each try may take long.
    if stamp in failed or not is_in_reach(look, "the rows"):
        failed[stamp] = True
        return False
    if name is not None:
        site.supplies[name] = supplies[0]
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


def _is_wanted(worker: Any, key: Hashable) -> bool:
    # A released task stays on the books while a task that depends on it still runs.
    task = worker.state.tasks.get(key)
    return (
        task is not None and task.state in ("executing", "long-running", "memory") and not is_closing(worker)
    )


def _close_when_released(worker: Any, key: Hashable) -> None:
    while key in _sites and _is_wanted(worker, key):
        time.sleep(JANITOR_SECONDS)
    _close(key)


def _close(key: Hashable) -> None:
    if site := _sites.pop(key, None):
        site.close()
