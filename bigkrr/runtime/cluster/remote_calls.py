"""Small calls on workers, such as reading a file that only they see. They need no free thread."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed import Client

from bigkrr.errors import BigKRRError, ClusterError
from bigkrr.progress import Progress
from bigkrr.runtime.cluster.connection import Connection, WorkerLost
from bigkrr.runtime.cluster.versions import require_versions
from bigkrr.runtime.cluster.worker import Payload

ATTEMPTS = 4


class RemoteCalls:
    """Calls functions on one worker or on all. A call may be repeated if a worker leaves meanwhile."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.link = Connection(client, Progress())
        self._checked: set[str] = set()

    def on_one(self, function: Callable[[], Any]) -> Any:
        return self._run(function, 1).popitem()[1]

    def on_all(self, function: Callable[[], Any]) -> dict[str, Any]:
        """Call the function on every worker, and return the results by address."""
        return self._run(function, None)

    def _run(self, function: Callable[[], Any], most: int | None) -> dict[str, Any]:
        for _ in range(ATTEMPTS):
            try:
                with self.link.explaining():
                    workers = sorted(self.link.some_workers(set()))[:most]
                    if not self._checked.issuperset(workers):
                        require_versions(self._client, self.link, workers)
                        self._checked.update(workers)
                    request = self._client.run(_call, Payload(function), workers=workers, asynchronous=True)
                    (results,) = self.link.wait([request], workers)
            except (WorkerLost, OSError) as error:
                loss = str(error)
                continue
            for address, result in results.items():
                if isinstance(result, BigKRRError):
                    raise type(result)(f"On worker {address}: {result}")
            return dict(results)
        raise ClusterError(f"The workers do not answer ({loss}). Look at their logs.")


async def _call(function: Payload) -> Any:
    try:
        return await asyncio.to_thread(lambda: function.open()())
    except BigKRRError as error:
        return error  # Raised, it would be logged as a fault of the worker.
