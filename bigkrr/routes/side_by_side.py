"""Independent pieces of work, such as the trials of a search, each of which one worker does whole."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar

from bigkrr.errors import warn_caller
from bigkrr.progress import Progress
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.machine import resident_bytes
from bigkrr.runtime.rounds import Call, Slot, Threads
from bigkrr.runtime.worker_cache import WorkerCache

T = TypeVar("T")
R = TypeVar("R")
ROUNDS = 4  # With those that open the workers' caches and ask for their resources.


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
        results = [function(Session(settings, None, runtime, seed, perf_counter()), item) for item in items]
    return results, [(str(one.message), one.category) for one in caught or ()]
