"""The driver's side of a run: pin tasks to workers, send what they lack, and repeat a round that fails."""

import concurrent.futures
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import cloudpickle
from dask.sizeof import sizeof
from distributed import Client, Future, KilledWorker
from distributed.comm import get_address_host

from bigkrr.errors import ClusterError
from bigkrr.progress import Progress, logger
from bigkrr.runtime.base import Call, Resources, Round, Runtime, Slot, unique_name
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.cluster import worker
from bigkrr.runtime.cluster.link import Link, WorkerLost
from bigkrr.runtime.cluster.versions import Versions, objection, version_probe
from bigkrr.runtime.site import SiteLost, Supply

ATTEMPTS = 6
INLINE_BYTES = 4_000  # Larger arguments are scattered, and so leave the driver once.
SHIPMENT_BYTES = 32_000_000
FAN_IN = 8
TIDY_SECONDS = 20

_LOSSES = (WorkerLost, SiteLost, KilledWorker, concurrent.futures.CancelledError, OSError)


@dataclass
class _Member:
    """A worker that takes part, and what it has of our supplies."""

    threads: int
    anchor: Future
    held: set[tuple[str, int]] = field(default_factory=set)
    reads_itself: dict[str, bool] = field(default_factory=dict)


class Cluster(Runtime):
    def __init__(self, client: Client, budget: Budget, progress: Progress) -> None:
        super().__init__(budget, progress)
        self._client = client
        self._link = Link(client, progress)
        self._members: dict[str, _Member] = {}
        self._refused: set[str] = set()
        self._supplies: dict[str, Supply] = {}
        self._allowance = (0, 0)
        self._has_begun = False

    def run(self, label: str, make_calls: Round, combine: Callable[[Any, Any], Any] | None = None) -> Any:
        for attempt in range(ATTEMPTS):
            try:
                calls = make_calls(self._slots())
                self._supply(calls)
                return self._round(label, calls, combine)
            except _LOSSES as error:
                loss = f"{type(error).__name__}: {error}"
                logger.warning("repeating a round of %s (%s)", label, loss)
                if isinstance(error, SiteLost):
                    self._members.clear()
                time.sleep(0.2 * 2**attempt)  # Lets the scheduler learn of the loss.
        raise ClusterError(
            f"A round of {label} failed {ATTEMPTS} times in a row ({loss}). Look at the workers' logs; "
            "if they ran out of memory, set memory_limit."
        )

    def resources(self, directory: str | None = None) -> Resources:
        def make_calls(slots: list[Slot]) -> list[Call]:
            hosts = {slot: get_address_host(slot.worker) for slot in slots if slot.thread == 0}
            sharing = Counter(hosts.values())
            return [
                Call(slot, worker.measure, (self.budget, directory, sharing[hosts[slot]])) for slot in hosts
            ]

        memory, disk, page_cache = map(min, zip(*self.run("resources", make_calls), strict=True))
        threads = [member.threads for member in self._members.values()]
        return Resources(
            len(threads), sum(threads), memory, disk, page_cache, self.budget.free_memory(), True
        )

    def allow(self, memory: int, disk: int) -> None:
        self._allowance = memory, disk

    def provide(self, name: str, supply: Supply) -> None:
        self._supplies[name] = supply

    def reaches(self, supply: Supply) -> bool:
        if (stamp := supply.stamp()) is None:
            return False
        arguments = None, cloudpickle.dumps(supply), stamp
        return all(
            self.run("probe", lambda slots: [Call(s, worker.adopt, arguments) for s in slots if not s.thread])
        )

    def forget(self, *names: str) -> None:
        self._supplies = {name: supply for name, supply in self._supplies.items() if name not in names}
        self._tidy(names)

    def close(self) -> None:
        self._tidy(None)
        self._members.clear()

    def _tidy(self, names: tuple[str, ...] | None) -> None:
        if self._members:
            keys = [member.anchor.key for member in self._members.values()]
            options = {"workers": list(self._members), "on_error": "ignore", "asynchronous": True}
            self._link.attempt(lambda: self._client.run(worker.tidy, keys, names, **options), TIDY_SECONDS)

    def _slots(self) -> list[Slot]:
        while True:
            present = self._link.some_workers(self._refused)
            self._members = {name: member for name, member in self._members.items() if name in present}
            if joining := {name: present[name] for name in sorted(present) if name not in self._members}:
                self._admit(joining)
            if self._members:
                return [
                    Slot(name, i) for name, member in self._members.items() for i in range(member.threads)
                ]

    def _admit(self, joining: dict[str, int]) -> None:
        requests = [self._client.run(version_probe(), workers=list(joining), asynchronous=True)]
        if not self._has_begun:
            requests.append(self._ask_scheduler())
        versions, *of_scheduler = self._link.wait(requests, joining)
        objections = {name: objection(f"worker {name}", versions[name], _our_versions()) for name in joining}
        objections |= {"": objection("the scheduler", found, _our_versions()) for found in of_scheduler}
        reasons = "; ".join(filter(None, objections.values()))
        if reasons and not self._has_begun:
            raise ClusterError(
                f"This cluster cannot run bigkrr: {reasons}. Install the same release everywhere."
            )
        if reasons:
            logger.warning("going on without some new workers: %s", reasons)
        self._has_begun = True
        for name, threads in joining.items():
            if objections[name]:
                self._refused.add(name)
            else:
                self._members[name] = _Member(threads, self._pinned("site", name, worker.open_site))

    async def _ask_scheduler(self) -> Versions:
        return await self._client.run_on_scheduler(version_probe())

    def _supply(self, calls: list[Call]) -> None:
        """Send each worker the blocks that it needs and can neither read itself nor has already."""
        wanted = {(call.slot.worker, *need) for call in calls for need in call.needs}
        for name in {name for _, name, _ in wanted}:
            self._offer(name, {address for address, other, _ in wanted if other == name})
        takers = defaultdict(list)
        for address, name, index in sorted(wanted):
            member = self._members[address]
            if not member.reads_itself[name] and (name, index) not in member.held:
                takers[name, index].append(address)
        stale = {
            address: {name for name, _ in takers if not self._supplies[name].is_reused}
            for address in self._members
        }
        shipment: dict[str, dict[Any, Any]] = defaultdict(dict)
        size = 0
        for count, ((name, index), addresses) in enumerate(takers.items(), 1):
            block = self._supplies[name][index]
            size += sizeof(block)
            for address in addresses:
                shipment[address][name, index, sizeof(block), self._supplies[name].is_reused] = block
            if size >= SHIPMENT_BYTES or count == len(takers):
                self._ship(shipment, stale)
                shipment, size = defaultdict(dict), 0

    def _offer(self, name: str, addresses: set[str]) -> None:
        new = [address for address in addresses if name not in self._members[address].reads_itself]
        answers = [False] * len(new)
        if new and (stamp := self._supplies[name].stamp()) is not None:
            arguments = name, cloudpickle.dumps(self._supplies[name]), stamp
            answers = self._round(
                "probe", [Call(Slot(address, 0), worker.adopt, arguments) for address in new]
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

    def _round(self, label: str, calls: list[Call], combine: Callable[[Any, Any], Any] | None = None) -> Any:
        needed = {call.slot.worker for call in calls}
        scattered = self._scatter(calls)
        placed = [(call.slot.worker, self._submit(label, call, scattered)) for call in calls]
        futures = (
            [future for _, future in placed] if combine is None else [self._reduce(label, placed, combine)]
        )
        try:
            (results,) = self._link.wait([self._client.gather(futures, asynchronous=True)], needed)
        except BaseException:
            for future in (*futures, *(future for _, future in placed), *scattered.values()):
                future.release()  # A traceback would keep them, and their pinned tasks, alive.
            raise
        return results if combine is None else results[0]

    def _scatter(self, calls: list[Call]) -> dict[int, Future]:
        """Put each large argument on one worker that uses it; the others fetch it from there."""
        users: dict[int, tuple[Any, list[str]]] = {}
        for call in calls:
            for argument in call.arguments:
                for value in argument.values() if isinstance(argument, dict) else [argument]:
                    if sizeof(value) > INLINE_BYTES:
                        users.setdefault(id(value), (value, []))[1].append(call.slot.worker)
        loads: dict[str, list[Any]] = defaultdict(list)
        for value, addresses in users.values():
            loads[min(addresses, key=lambda address: len(loads.get(address, ())))].append(value)
        if not loads:
            return {}
        requests = [
            self._client.scatter(values, workers=[address], hash=False, asynchronous=True)
            for address, values in loads.items()
        ]
        futures = (future for batch in self._link.wait(requests, loads) for future in batch)
        return dict(zip((id(value) for values in loads.values() for value in values), futures, strict=True))

    def _submit(self, label: str, call: Call, scattered: dict[int, Future]) -> Future:
        sent: list[Future] = []

        def travelling(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: travelling(item) for name, item in value.items()}
            if id(value) not in scattered:
                return value
            sent.append(scattered[id(value)])
            return worker.Sent(len(sent) - 1)

        work = worker.Work(call.function, tuple(map(travelling, call.arguments)), self._allowance)
        return self._pinned(
            label, call.slot.worker, worker.execute, self._members[call.slot.worker].anchor, work, *sent
        )

    def _reduce(
        self, label: str, placed: list[tuple[str, Future]], combine: Callable[[Any, Any], Any]
    ) -> Future:
        """Combine within each worker, then among neighbouring workers, whose results overlap most."""
        by_worker = defaultdict(list)
        for address, future in placed:
            by_worker[address].append((address, future))
        groups = list(by_worker.values())
        while True:
            placed = [
                (
                    group[0][0],
                    self._pinned(f"{label}-sum", group[0][0], worker.merge, combine, *(f for _, f in group)),
                )
                if len(group) > 1
                else group[0]
                for group in groups
            ]
            if len(placed) == 1:
                return placed[0][1]
            groups = [placed[start : start + FAN_IN] for start in range(0, len(placed), FAN_IN)]

    def _pinned(self, label: str, address: str, function: Callable[..., Any], *arguments: Any) -> Future:
        # Strictly: a stolen task would find none of its blocks. `Link.wait` notices if the worker leaves.
        key = unique_name(f"bigkrr-{label}")
        return self._client.submit(function, *arguments, key=key, workers=[address], pure=False)


@cache
def _our_versions() -> Versions:
    return version_probe()()
