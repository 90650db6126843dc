"""Rounds on Dask's threaded scheduler, which needs no port and no `__main__` guard."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import dask.config
import dask.threaded

from bigkrr.progress import Progress
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.machine import machine_memory
from bigkrr.runtime.rounds import Call, Resources, Round, Runtime, Slot
from bigkrr.runtime.worker_cache import BlockSource, WorkerCache


class Threads(Runtime):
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
