"""The driver's side of a cluster: rounds of pinned tasks, which are repeated if they fail, and single remote calls."""

import asyncio
import concurrent.futures
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import dask.config
from dask.sizeof import sizeof
from distributed import Client, Future, KilledWorker

from bigkrr.errors import BigKRRError, ClusterError, StorageError
from bigkrr.progress import Progress, logger
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.cluster import worker
from bigkrr.runtime.cluster.connection import LOOK_SECONDS, Connection, ConnectionLost, WorkerLost
from bigkrr.runtime.cluster.graphs import CLEAN_UP_SECONDS, Combine, RoundGraphs
from bigkrr.runtime.cluster.links import LinkLost
from bigkrr.runtime.cluster.versions import incompatible_workers, require_versions
from bigkrr.runtime.cluster.worker import Delivery, Payload, least_share, measure
from bigkrr.runtime.rounds import (
    BANDWIDTH,
    CLUSTER_ROUND_SECONDS,
    THREAD_FLOPS,
    Call,
    Mail,
    Resources,
    Round,
    Runtime,
    Slot,
    Threads,
)
from bigkrr.runtime.worker_cache import BlockSource

ATTEMPTS = 6
SHIPMENT_BYTES = 32_000_000

_LOSSES = (
    WorkerLost,
    ConnectionLost,
    LinkLost,
    worker.CacheLost,
    worker.DiskFull,
    KilledWorker,
    concurrent.futures.CancelledError,
    OSError,
)

REMOTE_CALL_ATTEMPTS = 4


@dataclass
class _Member:
    """A worker that takes part, and what it has of our sources."""

    threads: int
    anchor: Future
    hold: Future
    held: set[tuple[str, int]] = field(default_factory=set)
    reads_itself: dict[str, bool] = field(default_factory=dict)
    is_open: bool = False  # Whether a task has found its cache.


class Cluster(Runtime):
    """Rounds on a `distributed` cluster: it pins tasks to workers, and sends them the blocks that they lack."""

    is_cluster = True

    def __init__(self, client: Client, budget: Budget, progress: Progress) -> None:
        super().__init__(budget, progress)
        self._client = client
        self._connection = Connection(client, progress)
        self._isolated: set[str] = set()
        self._graphs = RoundGraphs(client, self._connection, self._isolated)
        self._members: dict[str, _Member] = {}
        self._looked = -math.inf  # When the members were last compared with the scheduler's workers.
        self._refused: set[str] = set()
        self._sources: dict[str, BlockSource] = {}
        self._allowance = (0, 0)
        self._has_begun = False
        self._threads: Threads | None = None  # For work that is not worth sending.

    def for_work(self, flops: float, n_bytes: int, rounds: int) -> Runtime:
        sending = n_bytes / BANDWIDTH + rounds * CLUSTER_ROUND_SECONDS
        if dask.config.get("bigkrr.send-all", False) or flops / THREAD_FLOPS / self.local_threads > sending:
            return self
        self._threads = self._threads or Threads(self.budget, self.progress)
        return self._threads

    def another(self, progress: Progress) -> Runtime:
        return Cluster(self._client, self.budget, progress)

    def run(self, label: str, make_calls: Round, combine: Combine | None = None) -> Any:
        return self._repeat(label, make_calls, partial(self._round, combine=combine))

    def run_directly(self, label: str, make_calls: Round) -> list[Any]:
        return list(self._repeat(label, make_calls, self._direct_round))

    def _repeat(self, label: str, make_calls: Round, run: Callable[[str, list[Call]], Any]) -> Any:
        for attempt in range(ATTEMPTS):
            try:
                with self._connection.explaining():
                    calls = make_calls(self._slots())
                    self._send_blocks(calls)
                    return run(label, calls)
            except _LOSSES as error:
                if isinstance(error, worker.DiskFull) and (
                    len(self._members) == 1 or attempt == ATTEMPTS - 1
                ):
                    raise StorageError(str(error)) from None
                loss = f"{type(error).__name__}: {error}"
                logger.warning("repeating a round of %s (%s)", label, loss)
                self._avoid(error)
                time.sleep(0.2 * 2**attempt)  # Lets the scheduler learn of the loss.
        raise ClusterError(
            f"A round of {label} failed {ATTEMPTS} times in a row ({loss}). Look at the workers' logs; "
            "if they ran out of memory, set memory_limit."
        )

    def resources(self, directory: str | None = None) -> Resources:
        def make_calls(slots: list[Slot]) -> list[Call]:
            return [Call(slot, measure, (self.budget, directory)) for slot in slots if slot.thread == 0]

        capacities = self.run("resources", make_calls)
        if full := sorted({one.host for one in capacities if one.disk.is_full}):
            logger.warning("the disk is full on %s", ", ".join(full))
        memory, disk, page_cache = least_share(capacities, self.budget)
        threads = [member.threads for member in self._members.values()]
        return Resources(
            len(threads), sum(threads), memory, disk, page_cache, self.budget.free_memory(), True
        )

    def allow(self, memory: int, disk: int) -> None:
        self._allowance = memory, disk

    def provide(self, name: str, source: BlockSource) -> None:
        self._sources[name] = source

    def reaches(self, source: BlockSource) -> bool:
        if (stamp := source.stamp()) is None:
            return False
        arguments = None, cloudpickle.dumps(source), stamp
        return all(
            self.run(
                "probe",
                lambda slots: [Call(s, worker.adopt_source, arguments) for s in slots if not s.thread],
            )
        )

    def forget(self, *names: str) -> None:
        self._sources = {name: source for name, source in self._sources.items() if name not in names}
        self._clean_up(names)

    def close(self) -> None:
        if self._threads is not None:
            self._threads.close()
        self._clean_up(None)
        for member in self._members.values():
            member.hold.release()  # A traceback could keep it, and so its worker, for long.
        self._members.clear()
        self._graphs.close()

    def _avoid(self, loss: BaseException) -> None:
        """Keep the next attempt at a round from meeting the same loss."""
        if isinstance(loss, worker.CacheLost):
            self._members.pop(str(loss), None)
        elif isinstance(loss, worker.DiskFull):
            logger.warning("going on without worker %s", loss.address)
            self._refused.add(loss.address)
            self._members.pop(loss.address).hold.release()
        elif isinstance(loss, LinkLost):
            ends = {address for link in loss.links for address in link}
            logger.warning("from now on, the data of %s passes through the driver", ", ".join(sorted(ends)))
            self._isolated.update(ends)
        self._looked = -math.inf

    def _clean_up(self, names: tuple[str, ...] | None) -> None:
        if self._members:
            keys = [member.anchor.key for member in self._members.values()]
            options: dict[str, Any] = {
                "workers": list(self._members),
                "on_error": "ignore",
                "asynchronous": True,
            }
            self._connection.attempt(
                lambda: self._client.run(worker.clean_up, keys, names, **options),
                list(self._members),
                CLEAN_UP_SECONDS,
            )

    def _slots(self) -> list[Slot]:
        # Asking costs a round trip, and a round notices by itself if one of its workers has left.
        while not self._members or self._graphs.is_stale or time.monotonic() - self._looked > LOOK_SECONDS:
            present = self._connection.some_workers(self._refused)
            if self._graphs.is_stale:
                logger.warning(
                    "the client has reconnected to the scheduler, and the workers' caches are lost"
                )
                self._members.clear()
                self._graphs.close()
                self._graphs = RoundGraphs(self._client, self._connection, self._isolated)
            self._members = {name: member for name, member in self._members.items() if name in present}
            if joining := {name: present[name] for name in sorted(present) if name not in self._members}:
                self._admit(joining)
            self._looked = time.monotonic()
        return [Slot(name, i) for name, member in self._members.items() for i in range(member.threads)]

    def _admit(self, joining: dict[str, int]) -> None:
        if self._has_begun:
            refused = incompatible_workers(self._client, self._connection, list(joining))
            if refused:
                logger.warning("going on without some new workers: %s", "; ".join(refused.values()))
            self._refused.update(refused)
        else:
            require_versions(self._client, self._connection, list(joining))
            self._has_begun = True
        for name, threads in joining.items():
            if name not in self._refused:
                anchor, hold = self._graphs.open_cache(name)
                self._members[name] = _Member(threads, anchor, hold)

    def _send_blocks(self, calls: list[Call]) -> None:
        """Send each worker the blocks that it needs and can neither read itself nor has already."""
        wanted = {(call.slot.worker, *need) for call in calls for need in call.needs}
        for name in {name for _, name, _ in wanted}:
            self._probe(name, {address for address, other, _ in wanted if other == name})
        takers = defaultdict(list)
        for address, name, index in sorted(wanted):
            member = self._members[address]
            if not member.reads_itself[name] and (name, index) not in member.held:
                takers[name, index].append(address)
        stale = {
            address: {name for name, _ in takers if not self._sources[name].is_reused}
            for address in self._members
        }
        shipment: dict[str, dict[Any, Any]] = defaultdict(dict)
        size = 0
        for count, ((name, index), addresses) in enumerate(takers.items(), 1):
            block = self._sources[name][index]
            size += sizeof(block)
            for address in addresses:
                shipment[address][name, index, sizeof(block), self._sources[name].is_reused] = block
            if size >= SHIPMENT_BYTES or count == len(takers):
                self._ship(shipment, stale)
                shipment, size = defaultdict(dict), 0

    def _probe(self, name: str, addresses: set[str]) -> None:
        new = [address for address in addresses if name not in self._members[address].reads_itself]
        answers = [False] * len(new)
        if new and (stamp := self._sources[name].stamp()) is not None:
            arguments = name, cloudpickle.dumps(self._sources[name]), stamp
            answers = self._round(
                "probe", [Call(Slot(address, 0), worker.adopt_source, arguments) for address in new]
            )
        for address, answer in zip(new, answers, strict=True):
            self._members[address].reads_itself[name] = answer

    def _ship(self, shipment: dict[str, dict[Any, Any]], stale: dict[str, set[str]]) -> None:
        calls = [
            Call(Slot(address, 0), worker.receive, (blocks, list(stale.pop(address, ()))))
            for address, blocks in shipment.items()
        ]
        self._round("send", calls)
        for address, blocks in shipment.items():
            self._members[address].held.update(
                (name, index) for name, index, _, is_reused in blocks if is_reused
            )

    def _round(self, label: str, calls: list[Call], combine: Combine | None = None) -> Any:
        caches = {address: member.anchor for address, member in self._members.items()}
        results = self._graphs.run(label, calls, caches, self._allowance, combine)
        for call in calls:
            self._members[call.slot.worker].is_open = True
        return results

    def _direct_round(self, label: str, calls: list[Call]) -> Any:
        """A round of remote calls, which the scheduler only passes on. Tasks take five times as long to start."""
        if not all(self._members[call.slot.worker].is_open for call in calls):
            return self._round(label, calls)
        by_worker = defaultdict(list)
        for call in calls:
            by_worker[call.slot.worker].append(call)
        deliveries = {address: self._delivery(address, by_worker) for address in by_worker}
        requests = [
            self._request(
                address,
                worker.execute_directly,
                self._allowance,
                [Payload((call.function, call.arguments)) for call in own],
                deliveries[address],
            )
            for address, own in by_worker.items()
        ]
        links = self._graphs.watch(set(by_worker)) if any(deliveries.values()) else None
        answers = {
            k: iter(v) for one in self._connection.wait(requests, by_worker, links) for k, v in one.items()
        }
        results = [next(answers[call.slot.worker]) for call in calls]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def _delivery(self, address: str, calls: dict[str, list[Call]]) -> Delivery | None:
        """How this worker gets its mail. The driver fetches that which has an isolated worker at either end."""
        if not (own := [call.mail for call in calls[address] if call.mail]):
            return None
        mail, others = Mail(own[0].name, [key for one in own for key in one.keys]), calls.keys() - {address}
        apart = others if address in self._isolated else others & self._isolated
        requests = [self._request(other, worker.give_mail, *mail) for other in apart]
        relayed = self._connection.wait(requests, apart) if apart else []
        peers = {other: self._members[other].anchor.key for other in others - apart}
        return Delivery(mail, peers, [content for one in relayed for content in one.values()])

    def _request(self, address: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """A remote call on one worker. The function is first given the key of the cache there."""
        key = self._members[address].anchor.key
        return self._client.run(function, key, *arguments, workers=[address], asynchronous=True)


class RemoteCalls:
    """Small calls on workers, such as reading a file that only they see.

    They need no free thread. A call may be repeated if a worker leaves meanwhile.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self.connection = Connection(client, Progress())
        self._checked: set[str] = set()

    def on_one(self, function: Callable[[], Any]) -> Any:
        return self._run(function, 1).popitem()[1]

    def on_all(self, function: Callable[[], Any]) -> dict[str, Any]:
        """Call the function on every worker, and return the results by address."""
        return self._run(function, None)

    def _run(self, function: Callable[[], Any], most: int | None) -> dict[str, Any]:
        for _ in range(REMOTE_CALL_ATTEMPTS):
            try:
                with self.connection.explaining():
                    workers = sorted(self.connection.some_workers(set()))[:most]
                    if not self._checked.issuperset(workers):
                        require_versions(self._client, self.connection, workers)
                        self._checked.update(workers)
                    request = self._client.run(_call, Payload(function), workers=workers, asynchronous=True)
                    (results,) = self.connection.wait([request], workers)
            except (WorkerLost, ConnectionLost, OSError) as error:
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
