"""A runtime runs rounds of tasks. Any round can be repeated, so a lost worker costs time only."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bigkrr.progress import Progress
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.site import Supply


class Slot(NamedTuple):
    """One thread of one worker."""

    worker: str
    thread: int


@dataclass(frozen=True)
class Call:
    """`function(site, *arguments)` on a slot's worker, once it has the supplied blocks in `needs`.

    A large argument, or a large value in a dictionary argument, leaves the driver once a round, however many
    calls name that same object.
    """

    slot: Slot
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = field(default=(), repr=False)
    needs: Sequence[tuple[str, int]] = ()


@dataclass(frozen=True)
class Resources:
    """What a fit may use. Sizes are bytes for each worker process; with threads, the driver is that process."""

    workers: int
    threads: int  # In all.
    memory: int
    disk: int
    page_cache: int  # What the system can hold of files, beyond `memory`.
    driver_memory: int
    is_cluster: bool = False
    bandwidth: float = 1.25e9  # Bytes a second on one link.

    @property
    def threads_per_worker(self) -> int:
        return -(-self.threads // self.workers)


Round = Callable[[list[Slot]], list[Call]]


class Runtime(ABC):
    def __init__(self, budget: Budget, progress: Progress) -> None:
        self.budget, self.progress = budget, progress

    @abstractmethod
    def run(self, label: str, make_calls: Round, combine: Callable[[Any, Any], Any] | None = None) -> Any:
        """The results of the calls in order, or their combination, which the workers form.

        `make_calls` gets the slots, a worker's together, and is called again if the workers change. `combine`
        must not alter its arguments.
        """

    @abstractmethod
    def resources(self, directory: str | None = None) -> Resources:
        """Measure what is free now, with disk counted at `directory`."""

    @abstractmethod
    def allow(self, memory: int, disk: int) -> None:
        """Set how much each site may keep."""

    @abstractmethod
    def provide(self, name: str, supply: Supply) -> None:
        """Let tasks `site.fetch(name, index)`."""

    @abstractmethod
    def reaches(self, supply: Supply) -> bool:
        """Whether every worker can read the supply without the driver."""

    @abstractmethod
    def forget(self, *names: str) -> None:
        """Free the supplies, notes and scratch files of these names."""

    @abstractmethod
    def close(self) -> None: ...


def unique_name(label: str) -> str:
    return f"{label}-{uuid.uuid4().hex}"
