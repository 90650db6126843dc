"""What one fit has open: its cluster or threads, its progress display and its work directory.

`open_session` opens it for the caller. `side_by_side` opens one on each worker, for independent pieces of work.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from bigkrr.data.dataset import Dataset, make_dataset
from bigkrr.errors import warn_caller
from bigkrr.progress import Progress, track
from bigkrr.routes.settings import Settings
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.connect import open_client, open_runtime
from bigkrr.runtime.machine import resident_bytes
from bigkrr.runtime.rounds import Call, Resources, Runtime, Slot, Threads
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import open_workdir

T = TypeVar("T")
R = TypeVar("R")
ROUNDS = 4  # With those that open the workers' caches and ask for their resources.


@dataclass
class Session:
    """The settings, runtime and seed of one fit or prediction."""

    settings: Settings
    client: Any = field(repr=False)
    runtime: Runtime
    seed: int
    began: float

    @property
    def progress(self) -> Progress:
        return self.runtime.progress

    def seconds(self) -> float:
        return time.perf_counter() - self.began

    @cached_property
    def workdir(self) -> Folder | None:
        """The work directory, if there is one. It is created on first use."""
        location = self.settings.workdir
        return None if location is None else open_workdir(location, self.settings.storage_options)

    def lasting(self) -> "Session":
        """A copy of the session that need not be closed: what its runtime keeps goes with the last reference."""
        progress = Progress()
        progress.follow(self.progress)
        return replace(self, runtime=self.runtime.another(progress))

    def take_over(self, later: "Session") -> bool:
        """Send progress to a later session. Returns whether that has the same cluster and settings."""
        self.progress.follow(later.progress)
        return (
            later.client is self.client
            and replace(later.settings, progress=self.settings.progress) == self.settings
        )

    def warn_of_idle_settings(self) -> None:
        """Warn of the settings that were given and that a fit will not follow."""
        if "client" in self.settings.lost:
            where = "this process's threads" if self.client is None else "the active client"
            warn_caller(f"A pickle or a copy dropped this estimator's client, so it runs on {where}.")
        if self.settings.n_centres and self.settings.route != "centres":
            warn_caller('n_centres has no effect without route="centres".')

    def dataset(self, X: Any, y: Any, weights: Any) -> Dataset:
        return make_dataset(X, y, weights, self.runtime.budget, self.client, self.progress)

    def resources(self) -> Resources:
        place = self.settings.work_folder
        return self.runtime.resources(
            place.nearest_directory if place is not None and place.is_local else None
        )


@contextmanager
def open_session(settings: Settings) -> Iterator[Session]:
    """Open the cluster or threads and the progress display that the settings name."""
    began = time.perf_counter()
    with (
        track(settings.progress) as progress,
        open_client(settings.client) as client,
        open_runtime(client, settings.budget, progress) as runtime,
    ):
        yield Session(settings, client, runtime, settings.draw_seed(), began)


def is_worth_sending(session: Session, flops: float, n_bytes: int) -> bool:
    """Whether the session has a cluster, and so many operations on so much data would take longer than sending them."""
    return session.runtime.for_work(flops, n_bytes, ROUNDS).is_cluster


def side_by_side(
    session: Session, label: str, function: Callable[[Session, T], R], items: Sequence[T]
) -> list[R]:
    """`function` of each item, on a cluster. Each worker takes its items in turn, in a session of all its threads."""
    runtime, shares = session.runtime, list[range]()
    resources = runtime.resources()
    settings = replace(session.settings, client=None, progress=False, workdir=None, storage_options=None)

    def make_calls(slots: list[Slot]) -> list[Call]:
        threads = {slot.worker: slot.thread + 1 for slot in slots}
        shares[:] = [range(first, len(items), len(threads)) for first in range(len(threads))][: len(items)]
        limits = resources.memory, resources.disk, settings, session.seed
        return [
            Call(Slot(worker, 0), _in_turn, (function, [items[index] for index in share], count, *limits))
            for (worker, count), share in zip(threads.items(), shares, strict=False)
        ]

    results: dict[int, R] = {}
    answers = runtime.run(label, make_calls)
    for share, (own, caught) in zip(shares, answers, strict=True):
        results.update(zip(share, own, strict=True))
        for message, category in caught:
            warn_caller(message, category)
    return [results[index] for index in range(len(items))]


def _in_turn(
    cache: WorkerCache,
    function: Callable[[Session, Any], Any],
    items: list[Any],
    threads: int,
    memory: int,
    disk: int,
    settings: Settings,
    seed: int,
) -> tuple[list[Any], list[tuple[str, type[Warning]]]]:
    """The task that gives some items' results, and the warnings that are meant for the caller."""
    budget, progress = Budget(resident_bytes() + memory, disk), Progress(lambda _: cache.check(), False)
    with (
        closing(Threads(budget, progress, threads)) as runtime,
        warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught,
    ):
        results = [
            function(Session(settings, None, runtime, seed, time.perf_counter()), item) for item in items
        ]
    return results, [(str(one.message), one.category) for one in caught or ()]
