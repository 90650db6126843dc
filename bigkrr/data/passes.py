"""Passes over a job's table. They run on the workers, if those all see its files, and otherwise on threads."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix
from bigkrr.data.tables.parquet import OPEN_COLUMN_BYTES
from bigkrr.data.tables.table import Table
from bigkrr.progress import Progress
from bigkrr.rows.sources import MemoryRows, Rows, map_blocks
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.connect import new_runtime
from bigkrr.runtime.mapping import Tasks, map_rows, map_tasks
from bigkrr.runtime.rounds import Resources, Runtime
from bigkrr.runtime.worker_cache import BlockSource, WorkerCache

LEAST_BYTES = 12_000_000  # The driver reads a smaller table in the time of a few rounds.
TASK_BYTES = 128_000_000  # Of a table, for one thread in one round.
READER_BYTES = 120_000_000  # What a thread holds of a batch, in all its forms.


class Passes:
    """Runs a job's passes over a table. The workers keep what they have read until it is closed."""

    def __init__(self, budget: Budget, progress: Progress, client: Any = None) -> None:
        self.budget, self.progress = budget, progress
        self._cluster = None if client is None else new_runtime(client, budget, progress)
        self._resources: Resources | None = None
        self._lock = threading.Lock()

    @contextmanager
    def reporting_to(self, progress: Progress) -> Iterator[None]:
        """Report to this `progress` for a while only: later rounds serve a fit, which has a progress of its own."""
        self.progress.follow(progress)
        try:
            yield
        finally:
            self.progress.follow(Progress())

    def close(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster is not None:
            cluster.close()

    @property
    def has_cluster(self) -> bool:
        return self._cluster is not None

    def resources(self, on_workers: bool) -> Resources:
        """What is free now on threads, or was on the cluster before it read anything."""
        with self.runtime(on_workers) as runtime:
            if runtime is not self._cluster:
                return runtime.resources()
            self._resources = self._resources or runtime.resources()
            return self._resources

    def workers_read(self, table: Table, source: BlockSource) -> bool:
        """Whether the table is worth the cluster's rounds, and every worker sees the storage of this source."""
        cluster = self._cluster
        return cluster is not None and sum(table.section_bytes) >= LEAST_BYTES and cluster.reaches(source)

    @contextmanager
    def runtime(self, on_workers: bool) -> Iterator[Runtime]:
        """The cluster, if there is one and the work is to run `on_workers`; and otherwise threads."""
        if on_workers and self._cluster is not None:
            yield self._cluster
        else:
            with closing(new_runtime(None, self.budget, self.progress)) as threads:
                yield threads

    def map_rows(
        self,
        on_workers: bool,
        phase: str | None,
        rows: Rows,
        function: Callable[[Block], Any],
        combine: Any = None,
    ) -> Iterator[Any]:
        """The result of `function` for each block. With its first two arguments bound, this is a `BlockMap`."""
        if not on_workers and len(rows) <= rows.block_rows():
            yield from map_blocks(rows, function)
            return
        with self.runtime(on_workers) as runtime:
            yield from map_rows(
                runtime, phase, rows, function, combine, not on_workers, self._threads(on_workers)
            )

    def run(self, on_workers: bool, tasks: Tasks, count: int) -> list[Any]:
        """The results of so many tasks, in one round. Any thread of a fit may ask."""
        with self._lock, self.runtime(on_workers) as runtime:
            return list(map_tasks(runtime, None, tasks, count, count, in_order=False))

    def load(self, rows: Rows) -> Rows:
        """A copy of a dense matrix in memory, which the threads fill."""
        own = list(rows.spans())
        if len(own) == 1:
            return rows.load()
        array = np.empty(rows.shape, rows.dtype)
        tasks = Tasks(partial(_fill, array, rows, own), rows.stamp)
        with self.runtime(False) as runtime:
            list(map_tasks(runtime, None, tasks, len(own), len(own), threads=self._threads(False)))
        loaded = MemoryRows(array, rows.name)
        loaded.is_checked = True
        return loaded

    def map_pieces(
        self, on_workers: bool, phase: str, table: Table, tasks: Tasks, count: int, in_order: bool
    ) -> Generator[Any, None, None]:
        """The results of a task for each of the table's pieces, as `map_tasks` gives them."""
        threads = self._threads(on_workers, OPEN_COLUMN_BYTES * len(table.columns.names))
        each = max(TASK_BYTES * count // sum(table.section_bytes), 1)
        with self.runtime(on_workers) as runtime:
            yield from map_tasks(runtime, phase, tasks, count, each, in_order, threads)

    def _threads(self, on_workers: bool, further_bytes: int = 0) -> int:
        """How many threads of a worker have the memory to read at once."""
        return max(self.resources(on_workers).memory // (READER_BYTES + further_bytes), 1)


def _fill(array: Matrix, rows: Rows, own: list[slice], cache: WorkerCache, index: int) -> None:
    cache.check()
    array[own[index]] = rows.read(own[index])
