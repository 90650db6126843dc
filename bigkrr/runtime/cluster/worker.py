"""The worker's side of a run: its cache, the tasks that it runs, and the memory and disk that it may use."""

import asyncio
import logging
import math
import os
import shutil
import socket
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import psutil
from distributed import get_worker, secede
from distributed.comm import get_address_host
from distributed.protocol import pickle

from bigkrr.errors import BudgetError, ClusterError, FitInterrupted, StorageError
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.budget import LEAST_ROOM, MACHINE_SHARE, Budget
from bigkrr.runtime.cluster import links
from bigkrr.runtime.machine import machine_memory, resident_bytes
from bigkrr.runtime.rounds import Mail
from bigkrr.runtime.waiting import is_in_reach
from bigkrr.runtime.worker_cache import BlockLost, WorkerCache, is_disk_full

WORKER_SHARE = 0.7  # Of a worker's own limit: Dask pauses it at 0.8.
JANITOR_SECONDS = 1.0
HOLD_SECONDS = RETRY_SECONDS = 0.2
FULL_BYTES = 100_000_000  # A disk with less room than this holds hardly a tile.

PRIVATE_FILESYSTEMS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


_caches: dict[Hashable, WorkerCache] = {}


class CacheLost(Exception):
    """The worker at this address has restarted or is closing, and no longer holds what it was sent."""


class DiskFull(Exception):
    """A task could not write what it cannot do without."""

    def __init__(self, message: str, address: str = "") -> None:
        super().__init__(message)
        self.address = address


@dataclass(frozen=True)
class Placeholder:
    """Stands for the task's large argument with this number."""

    number: int


class Payload:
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


class Delivery(NamedTuple):
    """How a worker gets its calls' mail."""

    mail: Mail
    peers: dict[str, Any]  # The workers to fetch it from, with the keys of their caches.
    relayed: list[bytes]  # What the driver has fetched from the others.


def open_cache() -> Hashable:
    """The task that opens a worker's cache. When its result is released, even by a killed client, that is freed."""
    worker = get_worker()
    key = worker.get_current_task()
    cache = WorkerCache(home=worker.local_directory)
    logging.getLogger("distributed.worker").addFilter(_is_worth_logging)
    worker.handlers["bigkrr_mail"] = give_mail
    if _caches.setdefault(key, cache) is cache:
        threading.Thread(target=_close_when_released, args=(worker, key), daemon=True).start()
    return key


def hold() -> None:
    """Run, without taking a thread, until released. An adaptive cluster retires no worker with such a task."""
    worker = get_worker()
    key = worker.get_current_task()
    secede()
    while _is_wanted(worker, key):
        time.sleep(HOLD_SECONDS)


def execute(key: Hashable, allowance: tuple[int, int], call: Payload, *sent: Any) -> Any:
    return _execute(get_worker().address, key, allowance, call, *sent)


async def execute_directly(
    key: Hashable,
    allowance: tuple[int, int],
    calls: list[Payload],
    delivery: Delivery | None,
    dask_worker: Any,
) -> list[Any]:
    """Run calls on the threads that the worker has for tasks. Returns each one's result or error."""
    if delivery is not None and (cache := _caches.get(key)) is not None:
        await _deliver(dask_worker, cache, *delivery)
    loop, work = asyncio.get_running_loop(), partial(_execute, dask_worker.address, key, allowance)
    try:
        running = [loop.run_in_executor(dask_worker.executor, work, call) for call in calls]
    except RuntimeError:  # Its threads have been shut down.
        return [CacheLost(dask_worker.address)] * len(calls)
    return await asyncio.gather(*running, return_exceptions=True)


def give_mail(key: Hashable, name: str, keys: list[Hashable]) -> bytes:
    """The mail in this worker's cache, pickled, for another worker."""
    return bytes(pickle.dumps(_caches[key].take(name, keys) if key in _caches else {}))


async def _deliver(
    worker: Any, cache: WorkerCache, mail: Mail, peers: dict[str, Any], relayed: list[bytes]
) -> None:
    """Move the mail to this cache. It tries until the mail's name is forgotten: the driver notices what is lost."""

    async def fetch(peer: str, key: Hashable) -> Any:
        """`None` if the peer has restarted, or the mail is no longer wanted."""
        with links.using((worker.address, peer)):
            while cache.notes(mail.name):
                with suppress(OSError):
                    return await worker.rpc(peer).bigkrr_mail(key=key, name=mail.name, keys=mail.keys)
                await asyncio.sleep(RETRY_SECONDS)
        return None

    fetched = await asyncio.gather(*map(fetch, peers, peers.values()))
    for content in filter(None, [*relayed, *fetched] if cache.notes(mail.name) else ()):
        for key, messages in pickle.loads(content).items():
            cache.post(mail.name, key, messages)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Dask logs each remote call, and a solve makes several in each step."""
    return record.args not in ((execute_directly.__name__,), (give_mail.__name__,))


def _execute(address: str, key: Hashable, allowance: tuple[int, int], call: Payload, *sent: Any) -> Any:
    large = [value.open() if isinstance(value, Payload) else value for value in sent]

    def arrived(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: arrived(item) for name, item in value.items()}
        return large[value.number] if isinstance(value, Placeholder) else value

    function, arguments = call.open()
    if (cache := _caches.get(key)) is not None:
        cache.memory, cache.disk = allowance
        # A closed cache interrupts its tasks, but that is no request to stop the fit.
        with (
            suppress(BlockLost, FitInterrupted),
            cache.running_task(),
            single_threaded_blas(),
            _naming_worker(address),
        ):
            return function(cache, *map(arrived, arguments))
    raise CacheLost(address)


@contextmanager
def _naming_worker(address: str) -> Iterator[None]:
    """Say in an error about a disk or a budget whose it is."""
    try:
        yield
    except (StorageError, BudgetError, OSError) as error:
        message = f"On worker {address}, host {socket.gethostname()}: {error}"
        if is_disk_full(error):
            raise DiskFull(message, address) from None
        if isinstance(error, OSError):
            raise
        raise type(error)(message) from None


def merge(combine: Payload, *results: Any) -> Any:
    return reduce(combine.open(), results)


def adopt_source(cache: WorkerCache, name: str | None, pickled: bytes, stamp: Hashable) -> bool:
    """Whether the source's storage is in reach. If so, read it here from now on, under `name`."""
    loaded = []

    def look() -> bool:
        loaded.append(cloudpickle.loads(pickled))  # Even this may connect to the store.
        return bool(loaded[0].stamp() == stamp)

    failed = cache.notes("stamps out of reach")  # Each try may take long.
    if stamp in failed or not is_in_reach(look, "the rows"):
        failed[stamp] = True
        return False
    if name is not None:
        cache.sources[name] = loaded[0]
    return True


def receive(cache: WorkerCache, blocks: dict[tuple[str, int, int, bool], Any], stale: list[str]) -> None:
    cache.forget(*stale)
    for (name, index, size, is_reused), block in blocks.items():
        cache.receive(name, index, block, size, is_reused)


async def clean_up(keys: list[Hashable], names: tuple[str, ...] | None) -> None:
    """Forget these names in these caches, or with `None` close them."""
    for key in keys:
        if names is None:
            await asyncio.to_thread(_close, key)
        elif cache := _caches.get(key):
            await asyncio.to_thread(cache.forget, *names)


def is_closing(worker: Any) -> bool:
    return worker.status.name in ("closing", "closed")


def _is_wanted(worker: Any, key: Hashable) -> bool:
    # A released task stays on the books while a task that depends on it still runs.
    task = worker.state.tasks.get(key)
    return (
        task is not None and task.state in ("executing", "long-running", "memory") and not is_closing(worker)
    )


def _close_when_released(worker: Any, key: Hashable) -> None:
    while key in _caches and _is_wanted(worker, key):
        time.sleep(JANITOR_SECONDS)
    _close(key)


def _close(key: Hashable) -> None:
    if cache := _caches.pop(key, None):
        cache.close()


@dataclass(frozen=True)
class Disk:
    """The disk under a worker's directory."""

    machine: str
    is_private: bool  # Not mounted over a network, though its machine may serve it to others.
    total: int
    free: int

    @property
    def is_full(self) -> bool:
        return self.free < FULL_BYTES

    def may_be(self, other: "Disk") -> bool:
        """Whether two workers may share this disk. Its mounts differ in name on each host, but not in size."""
        is_apart = self.is_private and other.is_private and self.machine != other.machine
        return not is_apart and math.isclose(self.total, other.total, rel_tol=1e-3)


@dataclass(frozen=True)
class Capacity:
    """The memory and disk that one worker would have if it were alone."""

    host: str
    own_memory: int  # Under its own limits.
    host_memory: int  # Under its cgroups' limits.
    machine_memory: int  # Containers with addresses of their own still share this.
    disk: Disk


def measure(cache: WorkerCache, budget: Budget, directory: str | None) -> Capacity:
    worker, memory = get_worker(), budget.free_memory()
    if limit := worker.memory_manager.memory_limit:
        memory = min(memory, max(int(WORKER_SHARE * limit) - resident_bytes(), LEAST_ROOM))
    # The directory may be the client's alone.
    disk = _disk_at(directory if directory and os.path.isdir(directory) else worker.local_directory)
    return Capacity(
        get_address_host(worker.address), memory, machine_memory(), psutil.virtual_memory().available, disk
    )


def least_share(capacities: list[Capacity], budget: Budget) -> tuple[int, int, int]:
    """The memory, disk and page cache that every worker has at once. One full disk does not limit the others."""

    def share(one: Capacity) -> tuple[int, int, int]:
        free = min(
            one.host_memory // sum(other.host == one.host for other in capacities),
            one.machine_memory // sum(other.disk.machine == one.disk.machine for other in capacities),
        )
        disk = one.disk.free // sum(one.disk.may_be(other.disk) for other in capacities)
        memory = min(one.own_memory, max(int(MACHINE_SHARE * free), LEAST_ROOM))
        return memory, disk if budget.disk_left is None else min(disk, budget.disk_left), free

    memory, disks, page_cache = zip(*map(share, capacities), strict=True)
    usable = [disk for disk, one in zip(disks, capacities, strict=True) if not one.disk.is_full]
    return min(memory), min(usable or disks), min(page_cache)


def _disk_at(directory: str) -> Disk:
    path = Path(directory).resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[above] for above in (path, *path.parents) if above in kinds), None)
    total = shutil.disk_usage(path).total
    return Disk(_machine(), kind in PRIVATE_FILESYSTEMS, total, Budget().free_disk(directory))


def _machine() -> str:
    """A name that is the same in all the containers of one machine."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()
