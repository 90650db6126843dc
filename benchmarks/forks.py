"""Drivers, Dask clusters and an S3 server on loopback, as processes that start at once and may be killed."""

import asyncio
import logging
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

PATIENCE_SECONDS = 120
LOOPBACK = "127.0.0.1"
BUCKET = "bucket"
PRELOADED = ["benchmarks.suites.faults", "bigkrr.jobs.job", "bigkrr.runtime.cluster.driver", "zarr", "s3fs"]
PRELOADED += ["bigkrr.operators.tree.tree_matrix", "bigkrr.preconditioners.tree_vecchia.tree_factors"]
FORKS = multiprocessing.get_context("forkserver")


def until(condition: Callable[[], T], awaited: str) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {awaited}")
        time.sleep(0.01)
    return value


class Forks(ExitStack):
    """Ends every process that it started. The cluster and the server start when they are first used."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        FORKS.set_forkserver_preload(PRELOADED)
        self._scratch = scratch
        self._started: list[Any] = []
        self.workers: list[Any] = []
        self.callback(self._kill_all)

    def start(self, work: Callable[..., object], *arguments: Any) -> Any:
        process = FORKS.Process(target=_in_scratch, args=(self._scratch, work, *arguments))
        process.start()
        self._started = [*(other for other in self._started if other.is_alive()), process]
        return process

    @cached_property
    def scheduler(self) -> str:
        return self._serve(_scheduler)

    @cached_property
    def storage_options(self) -> dict[str, Any]:
        import fsspec

        options = {"key": "benchmark", "secret": "no-secret-at-all", "endpoint_url": self._serve(_s3_server)}
        fsspec.filesystem("s3", **options).mkdir(BUCKET)
        return options

    def replace_workers(self, count: int = 2) -> None:
        self.workers = [worker for worker in self.workers if worker.is_alive()]
        while len(self.workers) < count:
            self.workers.append(self.start(_worker, self.scheduler))

    def await_workers(self) -> None:
        self.replace_workers()

        def have_joined() -> bool:
            known = self._client.scheduler_info(n_workers=-1)["workers"].values()
            return {info["name"] for info in known} == {worker.pid for worker in self.workers}

        until(have_joined, "the workers")

    @cached_property
    def _client(self) -> Any:
        from distributed import Client

        return self.enter_context(Client(self.scheduler, set_as_default=False))

    def _serve(self, server: Callable[[Any], object]) -> str:
        receiver, sender = FORKS.Pipe(duplex=False)
        with receiver:
            with sender:
                self.start(server, sender)
            return receiver.recv()

    def _kill_all(self) -> None:
        for process in reversed(self._started):
            process.kill()
            process.join()


def _in_scratch(scratch: Path, work: Callable[..., object], *arguments: Any) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)  # A killed process leaves its files behind.
    work(*arguments)


def _scheduler(sender: Any) -> None:
    from distributed import Scheduler

    _run_node(Scheduler, lambda scheduler: sender.send(scheduler.address), port=0)


def _worker(scheduler: str) -> None:
    from distributed import Worker

    _run_node(Worker, lambda worker: None, scheduler_ip=scheduler, nthreads=1, name=os.getpid())


def _run_node(kind: Any, announce: Callable[[Any], object], **options: Any) -> None:
    async def run() -> None:
        async with kind(host=LOOPBACK, dashboard=False, dashboard_address=f"{LOOPBACK}:0", **options) as node:
            announce(node)
            await node.finished()

    logging.disable(logging.ERROR)  # Every kill fills Dask's log.
    asyncio.run(run())


def _s3_server(sender: Any) -> None:
    from moto.server import ThreadedMotoServer

    logging.disable(logging.INFO)
    server = ThreadedMotoServer(LOOPBACK, 0, verbose=False)
    server.start()
    sender.send(f"http://{LOOPBACK}:{server.get_host_and_port()[1]}")
    threading.Event().wait()
