"""Small errands on workers, such as reading a file that only they see. They need no free thread."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed import Client

from bigkrr.errors import BigKRRError, ClusterError
from bigkrr.progress import Progress
from bigkrr.runtime.cluster.link import Link, WorkerLost
from bigkrr.runtime.cluster.versions import require_versions
from bigkrr.runtime.cluster.worker import Parcel

ATTEMPTS = 4


class Errands:
    """An errand may be repeated if a worker leaves meanwhile."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.link = Link(client, Progress())
        self._checked: set[str] = set()

    def on_one(self, errand: Callable[[], Any]) -> Any:
        return self._run(errand, 1).popitem()[1]

    def on_all(self, errand: Callable[[], Any]) -> dict[str, Any]:
        """The results by worker address."""
        return self._run(errand, None)

    def _run(self, errand: Callable[[], Any], most: int | None) -> dict[str, Any]:
        for _ in range(ATTEMPTS):
            try:
                with self.link.explaining():
                    workers = sorted(self.link.some_workers(set()))[:most]
                    if not self._checked.issuperset(workers):
                        require_versions(self._client, self.link, workers)
                        self._checked.update(workers)
                    request = self._client.run(_carry_out, Parcel(errand), workers=workers, asynchronous=True)
                    (results,) = self.link.wait([request], workers)
            except (WorkerLost, OSError) as error:
                loss = str(error)
                continue
            for address, result in results.items():
                if isinstance(result, BigKRRError):
                    raise type(result)(f"On worker {address}: {result}")
            return dict(results)
        raise ClusterError(f"The workers do not answer ({loss}). Look at their logs.")


async def _carry_out(errand: Parcel) -> Any:
    try:
        return await asyncio.to_thread(lambda: errand.open()())
    except BigKRRError as error:
        return error  # Raised, it would be logged as a fault of the worker.
