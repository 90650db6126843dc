"""One round as one Dask graph: pinned tasks, the tree that sums their results, and their arguments."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial, reduce
from itertools import count, groupby
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, Future

from bigkrr.progress import in_background
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.cluster import worker
from bigkrr.runtime.cluster.connection import Connection
from bigkrr.runtime.cluster.links import PROBE_SECONDS, LinkWatch
from bigkrr.runtime.cluster.worker import Payload, Placeholder
from bigkrr.runtime.rounds import Call, unique_name
from bigkrr.runtime.waiting import patience

SHARED_BYTES = 1_000  # An argument this large leaves the driver once, however many calls name it.
INLINE_BYTES = 4_000_000  # What the scheduler may pass on with a round's tasks; past it, we scatter.
FAN_IN = 8
LINK_SECONDS = 4 * PROBE_SECONDS  # Doing without a link costs little, so a round does not wait long for one.
CLEAN_UP_SECONDS = 10


Key = tuple[str, int]
Combine = Callable[[Any, Any], Any]
StandIns = dict[int, Payload | TaskRef]  # By the id of a large argument.


class RoundGraphs:
    """Builds and submits the Dask graph of each round, on one of the client's connections to the scheduler.

    An *isolated* worker exchanges nothing with the others: its arguments and results pass through the driver.
    """

    def __init__(self, client: Client, connection: Connection, isolated: set[str]) -> None:
        self._client, self._connection, self._isolated = client, connection, isolated
        self._stream = connection.stream
        self._link_seconds = min(LINK_SECONDS, patience())
        self._suffix = unique_name("")
        self._numbers = count(1)
        self._keepers: dict[str, Future] = {}

    @property
    def is_stale(self) -> bool:
        """Whether the client has lost the connection that these tasks were submitted on, and so all of them."""
        return self._connection.stream is not self._stream

    def open_cache(self, address: str) -> list[Future]:
        """The futures that keep a new cache on this worker open, and the worker in its cluster."""
        cache, hold = self._key("cache"), self._key("hold")
        tasks = {cache: Task(cache, worker.open_cache), hold: Task(hold, worker.hold)}
        return self._submit(tasks, dict.fromkeys(tasks, address), [cache, hold])

    def run(
        self,
        label: str,
        calls: list[Call],
        caches: Mapping[str, Future],
        allowance: tuple[int, int],
        combine: Combine | None,
    ) -> Any:
        if not calls:
            return []
        large, futures = self._pack(calls)
        try:
            tasks, placement = {}, {}
            for call in calls:
                key, address = self._key(label), call.slot.worker
                cache = TaskRef(caches[address].key)
                tasks[key] = Task(
                    key, worker.execute, cache, allowance, *_arguments(call, large[self._island(address)])
                )
                placement[key] = address
            wanted = list(tasks)
            if combine is not None:
                islands = [
                    list(keys) for _, keys in groupby(wanted, lambda key: self._island(placement[key]))
                ]
                wanted = [self._reduce(label, keys, tasks, placement, combine) for keys in islands]
            outcomes = self._submit(tasks, placement, wanted)
            futures += outcomes
            needed = set(placement.values())
            (results,) = self._connection.wait(
                [self._request(self._client.gather, outcomes)],
                needed,
                self.watch(needed),
            )
        finally:
            for future in futures:
                future.release()  # A traceback would keep them, and their pinned tasks, alive.
        return results if combine is None else reduce(combine, results)

    def close(self) -> None:
        self._keepers.clear()
        if self.is_stale:

            async def release() -> None:
                await self._client.run_on_scheduler(_release, self._client.id, self._suffix)

            self._connection.attempt(release, [], CLEAN_UP_SECONDS)

    def watch(self, workers: set[str]) -> LinkWatch:
        """A watch on the links among these workers, for one round."""
        return LinkWatch(self._client, sorted(workers - self._isolated), self._link_seconds)

    def _island(self, address: str) -> str | None:
        """A name that is the same for the workers that exchange data."""
        return address if address in self._isolated else None

    def _request(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The client's `gather` or `scatter`, which goes through the scheduler once a worker is isolated."""
        request = partial(method, *arguments, **options, asynchronous=True)
        # Made on a task's own thread, the request would use that worker's links, whatever `direct` says.
        return in_background(partial(request, direct=False)).result() if self._isolated else request()

    def _key(self, label: str) -> Key:
        return f"bigkrr-{label}{self._suffix}", next(self._numbers)

    def _pack(self, calls: list[Call]) -> tuple[dict[str | None, StandIns], list[Future]]:
        """What stands for the large arguments on each island, and the futures of those that were scattered."""
        users: dict[int, tuple[Any, int, list[str]]] = {}
        for call in calls:
            for argument in call.arguments:
                for value in argument.values() if isinstance(argument, dict) else [argument]:
                    if id(value) not in users:
                        users[id(value)] = value, _size(value), []
                    users[id(value)][2].append(call.slot.worker)
        users = {identity: entry for identity, entry in users.items() if entry[1] > SHARED_BYTES}
        if sum(size * len(addresses) for _, size, addresses in users.values()) <= INLINE_BYTES:
            inline: StandIns = {identity: Payload(value) for identity, (value, _, _) in users.items()}
            return defaultdict(lambda: inline), []

        # Each goes to one worker of an island that uses it, and the others fetch it from there.
        loads: dict[str, dict[Key, Any]] = defaultdict(dict)
        references: dict[str | None, StandIns] = defaultdict(dict)
        for identity, (value, _, addresses) in users.items():
            for address in sorted(addresses, key=lambda address: len(loads.get(address, ()))):
                if identity not in (known := references[self._island(address)]):
                    key = self._key("argument")
                    loads[address][key], known[identity] = value, TaskRef(key)
        requests = [
            self._request(self._client.scatter, values, workers=[address])
            for address, values in loads.items()
        ]
        return references, [
            future for batch in self._connection.wait(requests, loads) for future in batch.values()
        ]

    def _reduce(
        self, label: str, keys: list[Key], tasks: dict[Key, Any], placement: dict[Key, str], combine: Combine
    ) -> Key:
        """Add the tasks that combine within each worker, then among neighbours, whose results overlap most."""
        by_worker = defaultdict(list)
        for key in keys:
            by_worker[placement[key]].append(key)
        groups, packed = list(by_worker.values()), Payload(combine)

        def merged(group: list[Key]) -> Key:
            key = self._key(f"{label}-sum")
            tasks[key] = Task(key, worker.merge, packed, *map(TaskRef, group))
            placement[key] = placement[group[0]]
            return key

        while True:
            keys = [merged(group) if len(group) > 1 else group[0] for group in groups]
            if len(keys) == 1:
                return keys[0]
            groups = [keys[start : start + FAN_IN] for start in range(0, len(keys), FAN_IN)]

    def _submit(self, tasks: dict[Key, Any], placement: dict[Key, str], wanted: list[Key]) -> list[Future]:
        # A scheduler keeps a record of every task group for ever, and starts a new one whenever a group has
        # been empty. One idle member keeps each group in being, and so the scheduler's memory flat.
        keepers = [(group, 0) for group in {group for group, _ in tasks} - self._keepers.keys()]
        tasks = tasks | {key: DataNode(key, None) for key in keepers}
        # Strictly placed: a stolen task would find none of its blocks. `Connection.wait` notices if a worker leaves.
        layer = MaterializedLayer(tasks, {"workers": {key: [place] for key, place in placement.items()}.get})
        graph = HighLevelGraph({self._suffix: layer}, {self._suffix: set()})
        futures, kept = self._client.get(graph, [wanted, keepers], sync=False, fifo_timeout=0)
        self._keepers |= {future.key[0]: future for future in kept}
        return list(futures)


def _size(value: Any) -> int:
    """An argument's bytes. Dask's `sizeof` does not look inside dataclasses, partial functions or `Rows`."""
    if isinstance(value, MemoryRows):
        return value.nbytes
    if is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, item.name) for item in fields(value)]
    elif isinstance(value, partial):
        value = value.args
    return sum(map(_size, value)) if isinstance(value, list | tuple) else int(sizeof(value))


def _release(client: str, suffix: str, dask_scheduler: Any) -> None:
    """Release a client's tasks that have this suffix.

    If a client reconnects before the scheduler has missed it, Dask keeps its earlier tasks for ever. It releases
    only those that the new connection has asked for.
    """
    keys = [key for key in dask_scheduler.tasks if isinstance(key, tuple) and key[0].endswith(suffix)]
    dask_scheduler.client_desires_keys(keys, client)
    dask_scheduler.client_releases_keys(keys, client)


def _arguments(call: Call, large: StandIns) -> list[Payload | TaskRef]:
    """The call with placeholders for its large arguments, and then those."""
    sent: list[Payload | TaskRef] = []

    def travelling(value: Any) -> Any:
        if id(value) not in large:
            return value
        sent.append(large[id(value)])
        return Placeholder(len(sent) - 1)

    arguments = [
        {name: travelling(item) for name, item in value.items()}
        if isinstance(value, dict)
        else travelling(value)
        for value in call.arguments
    ]
    return [Payload((call.function, arguments)), *sent]
