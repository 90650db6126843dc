"""Talking to a scheduler without ever waiting for ever."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Client

from bigkrr.errors import ClusterError
from bigkrr.progress import Progress, format_seconds, logger

LOOK_SECONDS = 0.5


class WorkerLost(Exception):
    """A worker that a round needs has left."""


def patience() -> float:
    """How long to wait for a scheduler or a first worker: Dask's setting `bigkrr.patience`."""
    return float(parse_timedelta(dask.config.get("bigkrr.patience", "60s")))


class Link:
    def __init__(self, client: Client, progress: Progress) -> None:
        self._client, self._progress = client, progress
        self._patience = patience()

    def workers(self) -> dict[str, int]:
        """Threads by worker address."""
        deadline = time.monotonic() + self._patience

        def look() -> None:
            if time.monotonic() > deadline or self._client.status in ("closing", "closed"):
                raise self._unreachable()

        look()
        if self._client.scheduler is None:
            raise self._unreachable()
        try:
            return dict(self._wait([self._client.nthreads(asynchronous=True)], look)[0])
        except (OSError, RuntimeError, concurrent.futures.CancelledError):
            raise self._unreachable() from None

    def some_workers(self, excluded: set[str]) -> dict[str, int]:
        """Like `workers`, but waits a while for there to be one."""
        deadline = time.monotonic() + self._patience
        while not (found := {name: count for name, count in self.workers().items() if name not in excluded}):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster has had no workers for {format_seconds(self._patience)}. Start some and run "
                    "this again; with a workdir it resumes. DASK_BIGKRR__PATIENCE=10min waits longer."
                )
            logger.debug("waiting for workers")
            self._progress.pulse()
            time.sleep(LOOK_SECONDS)
        return found

    def wait(self, requests: list[Awaitable[Any]], needed: Iterable[str] | None) -> list[Any]:
        """The answers to the client's asynchronous requests, while the needed workers stay; `None` needs any."""

        def look() -> None:
            if needed is None:
                self.some_workers(set())
            elif gone := set(needed) - set(self.workers()):
                raise WorkerLost(", ".join(sorted(gone)))

        return self._wait(requests, look)

    def attempt(self, request: Callable[[], Awaitable[Any]], seconds: float) -> None:
        """Make a request whose failure is no loss."""
        if self._client.status != "running":
            return
        try:
            self._start([request()], seconds).result(seconds + 1)
        except Exception as error:
            logger.debug("tidying up on the workers failed: %r", error)

    def _wait(self, requests: list[Awaitable[Any]], look: Callable[[], None]) -> list[Any]:
        future = self._start(requests)
        try:
            while not concurrent.futures.wait([future], LOOK_SECONDS).done:
                self._progress.pulse()
                look()
            return future.result()
        finally:
            future.cancel()

    def _start(
        self, requests: list[Awaitable[Any]], seconds: float | None = None
    ) -> concurrent.futures.Future[list[Any]]:
        async def answers() -> list[Any]:
            return await asyncio.wait_for(asyncio.gather(*requests), seconds)

        return asyncio.run_coroutine_threadsafe(answers(), self._client.loop.asyncio_loop)

    def _unreachable(self) -> ClusterError:
        return ClusterError(
            "The Dask scheduler does not answer, or the client is closed. "
            "Connect to a running cluster and run this again; with a workdir it resumes."
        )
