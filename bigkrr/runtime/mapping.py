"""Calls of one function on numbered parts of some storage, each where that can be read, with the results in order."""

import math
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from bigkrr.arrays import Block
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.rounds import READ_BYTES, Call, Runtime, Slot, next_wave, unique_name
from bigkrr.runtime.worker_cache import WorkerCache

LEAST_RUNS, LONGEST_RUN = 64, 32  # Fewer results spare the driver, and more keep more threads busy.


@dataclass(frozen=True)
class Tasks:
    """The results of `function(cache, index)` as a `BlockSource`.

    So a worker that sees the storage of this `stamp` computes them, and the driver does so for any other.
    """

    function: Callable[[WorkerCache, int], Any] = field(repr=False)
    stamp: Callable[[], Hashable | None] = field(repr=False)
    is_reused = False

    def __getitem__(self, index: int) -> Any:
        return self.function(WorkerCache(), index)


def map_tasks(
    runtime: Runtime,
    phase: str | None,
    tasks: Tasks,
    count: int,
    each: int,
    in_order: bool = True,
    threads: float = math.inf,
) -> Generator[Any, None, None]:
    """The results of so many tasks, in order. Up to so many `threads` of a worker run up to `each` in a round.

    Unless they also run `in_order`, each thread has its own share of them, and most results wait for the last round.
    """
    name, waiting, n_given = unique_name("tasks"), list(range(count)), 0
    results: dict[int, Any] = {}

    def make_calls(slots: list[Slot]) -> list[Call]:
        slots = [slot for slot in slots if slot.thread < threads]
        return [
            Call(slot, _run, (name, own), [(name, index) for index in own])
            for slot, own in zip(slots, next_wave(waiting, len(slots), each, in_order), strict=False)
        ]

    runtime.provide(name, tasks)
    try:
        while waiting:
            if phase:
                runtime.progress.report(phase, 1 - len(waiting) / count)
            for own in runtime.run((phase or "reading").split()[0], make_calls):
                results |= own
            waiting = [index for index in waiting if index not in results]
            while n_given in results:
                yield results.pop(n_given)
                n_given += 1
    finally:
        runtime.forget(name)


def map_rows(
    runtime: Runtime,
    phase: str | None,
    rows: Rows,
    function: Callable[[Block], Any],
    combine: Callable[[Any, Any], Any] | None = None,
    in_order: bool = True,
    threads: float = math.inf,
) -> Generator[Any, None, None]:
    """The function's result for each of the rows' `spans`, in order; or their combination for each run of those.

    The runs follow from the size of the matrix alone, so no result depends on the workers.
    """
    own = Partition.even(len(rows), rows.block_rows())
    run = min(-(-len(own) // LEAST_RUNS), LONGEST_RUN) if combine else 1
    tasks = Tasks(partial(_of_blocks, function, combine, RowBlocks(rows, own), run), rows.stamp)
    each = max(READ_BYTES // (run * rows.block_rows() * rows.row_bytes), 1)
    return map_tasks(runtime, phase, tasks, -(-len(own) // run), each, in_order, threads)


def _of_blocks(
    function: Callable[[Block], Any],
    combine: Any,
    blocks: RowBlocks,
    run: int,
    cache: WorkerCache,
    index: int,
) -> Any:
    cache.check()
    return reduce(combine, (function(blocks[at]) for at in range(len(blocks.partition))[index * run :][:run]))


def _run(cache: WorkerCache, name: str, indices: list[int]) -> dict[int, Any]:
    if isinstance(tasks := cache.sources.get(name), Tasks):
        return {index: tasks.function(cache, index) for index in indices}
    return {index: cache.fetch(name, index) for index in indices}
