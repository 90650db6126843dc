"""One round as one Dask graph: pinned tasks, the tree that sums their results, and their arguments."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.sizeof import sizeof
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client, Future

from bigkrr.runtime.cluster import worker
from bigkrr.runtime.cluster.connection import Connection
from bigkrr.runtime.cluster.worker import Payload, Placeholder
from bigkrr.runtime.rounds import Call, unique_name

SHARED_BYTES = 1_000  # An argument this large leaves the driver once, however many calls name it.
INLINE_BYTES = 4_000_000  # What the scheduler may pass on with a round's tasks; past it, we scatter.
FAN_IN = 8


Key = tuple[str, int]
Combine = Callable[[Any, Any], Any]


class RoundGraphs:
    """Builds and submits the Dask graph of each round."""

    def __init__(self, client: Client, connection: Connection) -> None:
        self._client, self._connection = client, connection
        self._suffix = unique_name("")
        self._numbers = count(1)
        self._keepers: dict[str, Future] = {}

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
                tasks[key] = Task(key, worker.execute, cache, allowance, *_arguments(call, large))
                placement[key] = address
            wanted = list(tasks) if combine is None else [self._reduce(label, tasks, placement, combine)]
            outcomes = self._submit(tasks, placement, wanted)
            futures += outcomes
            request = self._client.gather(outcomes, asynchronous=True)
            (results,) = self._connection.wait([request], set(placement.values()))
        finally:
            for future in futures:
                future.release()  # A traceback would keep them, and their pinned tasks, alive.
        return results if combine is None else results[0]

    def close(self) -> None:
        self._keepers.clear()

    def _key(self, label: str) -> Key:
        return f"bigkrr-{label}{self._suffix}", next(self._numbers)

    def _pack(self, calls: list[Call]) -> tuple[dict[int, Payload | TaskRef], list[Future]]:
        """What stands for each large argument, by its id, and the futures of those that were scattered."""
        users: dict[int, tuple[Any, list[str]]] = {}
        for call in calls:
            for argument in call.arguments:
                for value in argument.values() if isinstance(argument, dict) else [argument]:
                    if sizeof(value) > SHARED_BYTES:
                        users.setdefault(id(value), (value, []))[1].append(call.slot.worker)
        if sum(sizeof(value) * len(addresses) for value, addresses in users.values()) <= INLINE_BYTES:
            return {identity: Payload(value) for identity, (value, _) in users.items()}, []

        # Each goes to one worker that uses it, and the others fetch it from there.
        loads: dict[str, dict[Key, Any]] = defaultdict(dict)
        references: dict[int, Payload | TaskRef] = {}
        for identity, (value, addresses) in users.items():
            key = self._key("argument")
            loads[min(addresses, key=lambda address: len(loads.get(address, ())))][key] = value
            references[identity] = TaskRef(key)
        requests = [
            self._client.scatter(values, workers=[address], asynchronous=True)
            for address, values in loads.items()
        ]
        return references, [
            future for batch in self._connection.wait(requests, loads) for future in batch.values()
        ]

    def _reduce(self, label: str, tasks: dict[Key, Any], placement: dict[Key, str], combine: Combine) -> Key:
        """Add the tasks that combine within each worker, then among neighbours, whose results overlap most."""
        by_worker = defaultdict(list)
        for key, address in placement.items():
            by_worker[address].append(key)
        groups, packed = list(by_worker.values()), Payload(combine)

        def merged(group: list[Key]) -> Key:
            key = self._key(f"{label}-sum")
            tasks[key], placement[key] = (
                Task(key, worker.merge, packed, *map(TaskRef, group)),
                placement[group[0]],
            )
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


def _arguments(call: Call, large: dict[int, Payload | TaskRef]) -> list[Payload | TaskRef]:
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
