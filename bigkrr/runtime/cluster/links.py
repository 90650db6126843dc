"""Find workers that cannot reach each other. Dask would retry a transfer between them for ever, in silence."""

import asyncio
import concurrent.futures
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from distributed import Client, get_worker

from bigkrr.errors import ClusterError

PROBE_SECONDS = 10.0
PROBE_BYTES = 20_000  # More than a jumbo frame: a link with a wrong MTU passes only small packets.

Link = tuple[str, str]  # The addresses of a worker, and of the one that it fetches from.

_in_use: list[Link] = []  # By this process, for transfers that are not Dask's own.


@contextmanager
def using(link: Link) -> Iterator[None]:
    """Have the link watched meanwhile, as those of Dask's transfers are."""
    _in_use.append(link)
    try:
        yield
    finally:
        _in_use.remove(link)


class LinkLost(ClusterError):
    """Some workers cannot reach others, though the scheduler reaches them all."""

    def __init__(self, message: str, links: Collection[Link] = ()) -> None:
        super().__init__(message)
        self.links = links


class LinkWatch:
    """Probes the links that have a transfer under way, during one long wait. A short wait costs nothing.

    It watches the links among `workers`, or with `None` all. One is lost if it fails every probe for about `seconds`.
    """

    def __init__(self, client: Client, workers: list[str] | None, seconds: float) -> None:
        self._client, self._workers = client, workers
        # One period passes before the first probe. A second probe tells a broken link from a busy worker.
        self._period = min(seconds / 4, PROBE_SECONDS)
        self._most_failures = round(seconds / self._period) - 2
        self._due = time.monotonic() + self._period
        self._failures: dict[Link, int] = {}
        self._probe: concurrent.futures.Future[set[Link]] | None = None

    def look(self) -> None:
        """Raise `LinkLost`, or else start the next probe if it is due. This never waits."""
        if self._probe is not None and self._probe.done():
            failed = set() if self._probe.exception() else self._probe.result()
            self._probe, self._failures = None, {link: self._failures.get(link, 0) + 1 for link in failed}
            if lost := sorted(link for link in failed if self._failures[link] >= self._most_failures):
                raise LinkLost(
                    f"Worker {lost[0][0]} cannot reach worker {lost[0][1]}. "
                    "Check the firewall and the MTU between them, or stop one of the two.",
                    lost,
                )
        if self._probe is None and time.monotonic() > self._due:
            self._due = time.monotonic() + self._period
            loop = cast(Any, self._client.loop).asyncio_loop
            self._probe = asyncio.run_coroutine_threadsafe(self._failed_links(_home_worker()), loop)

    async def _failed_links(self, home: str | None) -> set[Link]:
        suspects, workers = set(self._failures), self._workers
        if home is not None and workers is not None:  # A driver on a worker fetches the results itself.
            suspects, workers = suspects | {(home, other) for other in workers}, list({home, *workers})
        peers = await self._client.run(
            _silent_peers, suspects, self._period, workers=workers, on_error="ignore", asynchronous=True
        )
        # A peer that gave the scheduler no answer either is a lost worker, not a lost link.
        return {(worker, peer) for worker, silent in peers.items() for peer in silent if peer in peers}


def _home_worker() -> str | None:
    """The address of the worker in whose task this runs, if it is in one."""
    with suppress(ValueError):
        return str(get_worker().address)
    return None


async def _silent_peers(suspects: set[Link], seconds: float, dask_worker: Any) -> list[str]:
    """The workers that do not answer this one in time, among those that it fetches from and the suspects."""
    others = (b for a, b in (*suspects, *_in_use) if a == dask_worker.address)
    peers = list({*dask_worker.state.in_flight_workers, *others})
    answers = await asyncio.gather(
        *(asyncio.wait_for(dask_worker.rpc(peer).echo(data=bytes(PROBE_BYTES)), seconds) for peer in peers),
        return_exceptions=True,
    )
    return [peer for peer, answer in zip(peers, answers, strict=True) if isinstance(answer, OSError)]
