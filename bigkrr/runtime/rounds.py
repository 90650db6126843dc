"""Rounds of tasks: the `Runtime` interface, a pass over rows as a series of rounds, and the runtime on threads.

Any round can be repeated, so a lost worker costs only time.
"""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import dask.config
import dask.threaded

from bigkrr.progress import Progress
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.machine import machine_memory
from bigkrr.runtime.worker_cache import BlockSource, WorkerCache

# What is assumed where nothing has been measured.
BANDWIDTH = 1.25e9  # Bytes a second on one link.
CLUSTER_ROUND_SECONDS = 0.04
THREAD_FLOPS = 3e10  # A second, in float64.

READ_BYTES = 256_000_000  # In one task that reads its rows itself.
SENT_BYTES = 24_000_000  # In one task whose rows are sent, and wait in the worker's memory.


class Slot(NamedTuple):
    """One thread of one worker."""

    worker: str
    thread: int


class Mail(NamedTuple):
    """The messages that calls of earlier rounds have posted under a name and some keys, on any worker."""

    name: str
    keys: list[Hashable]


@dataclass(frozen=True)
class Call:
    """`function(cache, *arguments)` on a slot's worker, once it has the blocks that are named in `needs`.

    A large argument, or a large value in a dictionary argument, leaves the driver once a round, however many
    calls name that same object.
    """

    slot: Slot
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = field(default=(), repr=False)
    needs: Sequence[tuple[str, int]] = ()
    mail: Mail | None = None  # For `run_directly`: it is first moved here from the round's other workers.


@dataclass(frozen=True)
class Resources:
    """What a fit may use. Sizes are bytes for each worker process; with threads, the driver is that process."""

    workers: int
    threads: int  # In all.
    memory: int
    disk: int
    page_cache: int  # What the system can hold of files, beyond `memory`.
    driver_memory: int
    is_cluster: bool = False
    bandwidth: float = BANDWIDTH

    @property
    def threads_per_worker(self) -> int:
        return -(-self.threads // self.workers)


Round = Callable[[list[Slot]], list[Call]]


class Runtime(ABC):
    """Runs rounds of tasks, on threads or on a cluster."""

    is_cluster = False

    def __init__(self, budget: Budget, progress: Progress) -> None:
        self.budget, self.progress = budget, progress

    @property
    def local_threads(self) -> int:
        """How many threads work in this process may use."""
        return allowed_threads()

    def for_work(self, flops: float, n_bytes: int, rounds: int) -> "Runtime":
        """The runtime for work on data that this process holds: this one, or threads if sending takes longer."""
        return self

    @abstractmethod
    def another(self, progress: Progress) -> "Runtime":
        """A runtime on the same threads or workers, with caches of its own."""

    @abstractmethod
    def run(self, label: str, make_calls: Round, combine: Callable[[Any, Any], Any] | None = None) -> Any:
        """The results of the calls in order, or their combination, which the workers form.

        `make_calls` gets the slots, a worker's together, and is called again if the workers change. `combine`
        must not alter its arguments.
        """

    def run_directly(self, label: str, make_calls: Round) -> list[Any]:
        """Like `run`, in less time, for calls that share no large argument. On a cluster they are no Dask tasks."""
        return list(self.run(label, make_calls))

    @abstractmethod
    def resources(self, directory: str | None = None) -> Resources:
        """Measure what is free now, with disk counted at `directory`."""

    @abstractmethod
    def allow(self, memory: int, disk: int) -> None:
        """Set how much each cache may keep."""

    @abstractmethod
    def provide(self, name: str, source: BlockSource) -> None:
        """Let tasks `cache.fetch(name, index)`."""

    @abstractmethod
    def reaches(self, source: BlockSource) -> bool:
        """Whether every worker can read the source without the driver."""

    @abstractmethod
    def forget(self, *names: str) -> None:
        """Free the sources, notes and scratch files of these names."""

    @abstractmethod
    def close(self) -> None: ...


def unique_name(label: str) -> str:
    return f"{label}-{uuid.uuid4().hex}"


def next_wave(waiting: list[int], n_slots: int, each: int, in_order: bool) -> list[list[int]]:
    """Up to `each` of the waiting blocks for each slot: the first ones, or else the first of its share of them all.

    With shares, a worker meets the same rows in every pass, however they are cut, and finds them in its caches.
    """
    window = waiting[: each * n_slots] if in_order else waiting
    shares = Partition.even(len(window), 1).deal(min(n_slots, len(window)))
    return [window[share.start : share.stop][:each] for share in shares]


def stream(
    runtime: Runtime,
    phase: str,
    sources: Sequence[Rows | None],
    block_rows: int,
    task: Callable[..., Any],
    arguments: tuple[Any, ...],
    combine: Callable[[Any, Any], Any] | None = None,
    needs: Sequence[tuple[str, int]] = (),
    most_blocks: int = 1000,
    threads: float = math.inf,
) -> Iterator[Any]:
    """Run `task(cache, blocks, *arguments)`, where `blocks` yields one block of each source at a time.

    Yields each wave's results in the order of the rows, or their combination, which must not depend on the order.
    Up to so many `threads` of a worker take part.
    """
    partition = Partition.even(next(len(rows) for rows in sources if rows is not None), block_rows)
    named = {
        unique_name("rows"): None if rows is None else RowBlocks(rows, partition, is_reused=False)
        for rows in sources
    }
    present = {name: source for name, source in named.items() if source is not None}
    names = tuple(name if name in present else None for name in named)
    n_blocks, waiting, dealt = len(partition), list(range(len(partition))), list[list[int]]()
    each = most_blocks
    for name, source in present.items():
        runtime.provide(name, source)
        if n_blocks > 1:
            room = READ_BYTES if runtime.reaches(source) else SENT_BYTES
            each = min(each, max(room // (block_rows * source.rows.row_bytes), 1))

    def make_calls(slots: list[Slot]) -> list[Call]:
        slots = [slot for slot in slots if slot.thread < threads]
        dealt[:] = next_wave(waiting, len(slots), each, in_order=combine is None)
        return [
            Call(
                slot,
                partial(_with_blocks, task, names, assigned),
                arguments,
                [*needs, *((name, i) for name in present for i in assigned)],
            )
            for slot, assigned in zip(slots, dealt, strict=False)
        ]

    try:
        while waiting:
            runtime.progress.report(phase, 1 - len(waiting) / n_blocks)
            yield runtime.run(phase.split()[0], make_calls, combine)
            waiting = sorted(set(waiting).difference(*dealt))
    finally:
        runtime.forget(*present)


def _with_blocks(
    task: Callable[..., Any],
    names: tuple[str | None, ...],
    assigned: list[int],
    cache: WorkerCache,
    *arguments: Any,
) -> Any:
    def blocks() -> Iterator[list[Any]]:
        for index in assigned:
            cache.check()
            yield [name and cache.fetch(name, index) for name in names]

    return task(cache, blocks(), *arguments)


class Threads(Runtime):
    """Rounds on Dask's threaded scheduler, which needs no port and no `__main__` guard."""

    def __init__(self, budget: Budget, progress: Progress, count: int | None = None) -> None:
        super().__init__(budget, progress)
        count = count or dask.config.get("num_workers", None) or allowed_threads()
        self._slots = [Slot("local", thread) for thread in range(count)]
        self._cache = WorkerCache(pulse=progress.pulse)
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="bigkrr")

    def run(self, label: str, make_calls: Round, combine: Callable[[Any, Any], Any] | None = None) -> Any:
        calls = make_calls(self._slots)
        if len(calls) <= 1:
            results = [self._execute(call) for call in calls]  # Alone, it may use all of BLAS's threads.
        else:
            graph = {(f"bigkrr-{label}", i): (partial(self._execute, call),) for i, call in enumerate(calls)}
            with single_threaded_blas():
                try:
                    results = list(dask.threaded.get(graph, list(graph), pool=self._pool))
                except BaseException:
                    self.close()  # Dask returns at the first failure, and leaves the other tasks running.
                    raise
        return results if combine is None else reduce(combine, results)

    @property
    def local_threads(self) -> int:
        return len(self._slots)

    def another(self, progress: Progress) -> Runtime:
        return Threads(self.budget, progress, self.local_threads)

    def resources(self, directory: str | None = None) -> Resources:
        memory = self.budget.free_memory()
        return Resources(
            1, len(self._slots), memory, self.budget.free_disk(directory), machine_memory(), memory
        )

    def allow(self, memory: int, disk: int) -> None:
        self._cache.memory, self._cache.disk = memory, disk

    def provide(self, name: str, source: BlockSource) -> None:
        self._cache.sources[name] = source

    def reaches(self, source: BlockSource) -> bool:
        return True

    def forget(self, *names: str) -> None:
        self._cache.forget(*names)

    def close(self) -> None:
        self._cache.close()
        self._pool.shutdown()

    def _execute(self, call: Call) -> Any:
        with self._cache.running_task():
            return call.function(self._cache, *call.arguments)
