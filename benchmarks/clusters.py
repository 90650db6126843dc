"""Clusters for the benchmarks, and where a fit's time went on one."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

PARTS = ("Gram", "factor", "sweeps", "communication")
ERRANDS = ("cache", "resources", "measure", "probe", "send", "argument")


@contextmanager
def connect(scheduler: str | None, workers: int | None) -> Iterator[Any]:
    """A client of new single-thread worker processes, or of the scheduler; with neither, `None`."""
    if scheduler is None and workers is None:
        yield None
        return
    from distributed import Client, LocalCluster

    with ExitStack() as stack:
        if workers is not None:
            stack.enter_context(patch.dict(os.environ))  # Dask leaves its BLAS settings there.
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                protocol="tcp://",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.CRITICAL,
            )
            scheduler = stack.enter_context(cluster).scheduler_address
        yield stack.enter_context(Client(scheduler, set_as_default=False))


@dataclass
class TaskTimes:
    stream: Any
    threads: int

    def split(self, seconds: float, stores_tiles: bool) -> dict[str, float]:
        """A thread's mean time in each kind of task. The rest is communication, the driver, and waiting."""
        from dask.utils import key_split

        spans = sorted(
            (span["start"], span["stop"], name.removeprefix("bigkrr-"))
            for task in self.stream.data
            if (name := key_split(task["key"])).startswith("bigkrr-")
            for span in task["startstops"]
            if span["action"] == "compute"
        )
        parts = dict.fromkeys(PARTS, 0.0)
        building = self.threads if stores_tiles else 0  # The first sweep writes the tiles.
        for start, stop, label in spans:
            if label in ERRANDS or label.endswith("-sum"):
                continue
            part = {"tiles": "Gram", "sweep": "Gram" if building > 0 else "sweeps"}.get(label, "factor")
            building -= label == "sweep"
            parts[part] += (stop - start) / self.threads
        return parts | {"communication": seconds - sum(parts.values())}


@contextmanager
def task_times(client: Any) -> Iterator[TaskTimes]:
    from distributed import get_task_stream

    with get_task_stream(client) as stream:
        yield TaskTimes(stream, sum(client.nthreads().values()))
