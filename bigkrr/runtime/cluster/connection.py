"""Requests to a Dask scheduler, none of which waits for ever."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from distributed import Client

from bigkrr.errors import BigKRRError, ClusterError, FitInterrupted
from bigkrr.progress import Progress, format_seconds, logger
from bigkrr.runtime.cluster.links import LinkWatch
from bigkrr.runtime.rounds import unique_name
from bigkrr.runtime.waiting import how_to_wait_longer, patience

LOOK_SECONDS = 0.5
PAUSE_SECONDS = 20.0


class WorkerLost(Exception):
    """A worker that a round needs has left."""


class ConnectionLost(ClusterError):
    """The client's connection to the scheduler broke, and with it went all of the client's tasks and results."""


class Connection:
    """A client's requests, which end in an error if the scheduler, a needed worker or a link is lost."""

    def __init__(self, client: Client, progress: Progress) -> None:
        self._client, self._progress = client, progress
        self._patience = patience()
        self._is_lost = False
        self._halted: dict[str, float] = {}  # Since when each paused or retiring worker has been so.

    @property
    def stream(self) -> object:
        """The client's present connection to the scheduler: another object each time that it reconnects."""
        return self._client.scheduler_comm

    def workers(self) -> dict[str, int]:
        """Threads by worker address. One that stays paused or retiring runs no tasks, and is left out.

        It waits for a scheduler that is silent, and for a client that is reconnecting.
        """
        deadline = time.monotonic() + self._patience

        def look() -> None:
            if time.monotonic() > deadline or self._client.status in ("closing", "closed"):
                raise self._unreachable()

        async def ask() -> tuple[dict[str, int], dict[str, int]]:
            scheduler = self._client.scheduler
            if scheduler is None:
                raise self._unreachable()
            return await asyncio.gather(scheduler.ncores(), scheduler.ncores_running())

        while True:
            look()
            with suppress(OSError, RuntimeError, concurrent.futures.CancelledError):
                if self._client.status == "running":
                    ((present, running),) = self._wait([ask()], look)
                    break
            self._progress.pulse()
            time.sleep(LOOK_SECONDS)
        self._is_lost, now = False, time.monotonic()
        self._halted = {name: self._halted.get(name, now) for name in present.keys() - running.keys()}
        grace = min(PAUSE_SECONDS, self._patience)
        return {name: count for name, count in present.items() if now - self._halted.get(name, now) < grace}

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the many failures of a client that has lost its scheduler into one `ClusterError`."""
        stream = self.stream
        try:
            yield
        except BigKRRError:
            raise
        except Exception:
            if self._client.status in ("closing", "closed"):
                raise self._unreachable() from None
            if self._client.status != "running" or self.stream is not stream:
                raise ConnectionLost(
                    "The connection to the Dask scheduler broke, so this client's tasks have to be run again."
                ) from None
            raise

    def some_workers(self, excluded: set[str]) -> dict[str, int]:
        """Like `workers`, but waits a while for there to be one."""
        deadline = time.monotonic() + self._patience
        with ExitStack() as stack:
            demand = None
            while not (
                found := {name: count for name, count in self.workers().items() if name not in excluded}
            ):
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"The cluster has had no workers that can run tasks for {format_seconds(self._patience)}. "
                        f"Start some and run this again; with a workdir it resumes. {how_to_wait_longer()}"
                    )
                if demand is None:
                    logger.info("waiting for workers")
                    # An adaptive cluster starts no worker until a task waits for one.
                    demand = self._client.submit(int, key=unique_name("bigkrr-demand"))
                    stack.callback(demand.release)
                self._progress.pulse()
                time.sleep(LOOK_SECONDS)
        return found

    def wait(
        self, requests: list[Awaitable[Any]], needed: Iterable[str] | None, links: LinkWatch | None = None
    ) -> list[Any]:
        """The answers to the client's asynchronous requests, while the needed workers stay and `links` hold.

        With `None` for the workers, Dask places the tasks: they need any worker, and every link that it uses.
        """
        if needed is None:
            links = LinkWatch(self._client, None, self._patience)

        def look() -> None:
            if needed is None:
                self.some_workers(set())
            elif gone := set(needed) - set(self.workers()):
                raise WorkerLost(", ".join(sorted(gone)))
            if links is not None:
                links.look()

        with self.explaining():
            return self._wait(requests, look)

    def attempt(self, request: Callable[[], Awaitable[Any]], needed: list[str], seconds: float) -> None:
        """Make a request whose failure is no loss. It tells no progress, so it can follow a stop."""
        deadline = time.monotonic() + seconds

        def look() -> None:
            if time.monotonic() > deadline or set(needed) - set(quiet.workers()):
                raise TimeoutError

        if self._client.status != "running" or self._is_lost:
            return
        quiet = Connection(self._client, Progress())
        quiet._patience = min(seconds, self._patience)
        try:
            quiet._wait([request()], look)
        except FitInterrupted:  # From a signal handler.
            raise
        except Exception as error:
            logger.debug("tidying up on the workers failed: %r", error)

    def _wait(self, requests: list[Awaitable[Any]], look: Callable[[], None]) -> list[Any]:
        async def answers() -> list[Any]:
            return await asyncio.gather(*requests)

        # An abandoned request is left to fail by itself: cancelled, Dask's gather logs a traceback.
        future = asyncio.run_coroutine_threadsafe(answers(), cast(Any, self._client.loop).asyncio_loop)
        while not concurrent.futures.wait([future], LOOK_SECONDS).done:
            self._progress.pulse()
            look()
        return future.result()

    def _unreachable(self) -> ClusterError:
        self._is_lost = True
        if self._client.status in ("closing", "closed"):
            return ClusterError(
                "The Dask client is closed, or gave up on a scheduler that does not answer. Connect again and "
                "run this again; with a workdir it resumes. Given the scheduler's address in place of a client, "
                "bigkrr reconnects by itself."
            )
        return ClusterError(
            f"The Dask scheduler does not answer, after {format_seconds(self._patience)}. Connect to a running "
            f"cluster and run this again; with a workdir it resumes. {how_to_wait_longer()}"
        )


class OwnClient(Client):
    """The client that bigkrr opens for an address. It connects in bounded time, or leaves nothing behind.

    Dask leaves a client that fails to connect to the garbage collector, which can deadlock a later one.
    Once connected, it reconnects until it is discarded: `Connection` decides how long to wait for that.
    """

    _has_connected = False

    def start(self, **options: Any) -> None:
        try:
            super().start(**options)
        except BaseException:
            self.discard()
            raise
        self._has_connected = True

    def discard(self) -> None:
        with suppress(OSError):  # A dead scheduler must not hide the error that reported it.
            self.close(timeout=5)
        self.status = "closed"
        self._loop_runner.stop()  # `close` leaves the thread if it fails, or if nothing had begun.

    async def _start(self, *arguments: Any, **options: Any) -> Any:
        try:  # Dask's timeout does not cover a port that accepts and then says nothing.
            return await asyncio.wait_for(super()._start(*arguments, **options), 2 * self._timeout + 1)
        except TimeoutError:
            raise OSError("it does not answer") from None

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        if not self._has_connected:
            return await super()._ensure_connected(timeout)
        with suppress(asyncio.CancelledError):  # By `discard`. Dask would log a traceback.
            while self.status == "connecting":
                with suppress(OSError):
                    return await super()._ensure_connected(timeout)
                await asyncio.sleep(LOOK_SECONDS)
        return None
