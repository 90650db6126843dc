"""A plan for more rows than there are, or for a cluster that one does not have yet."""

import re
from dataclasses import dataclass, replace

from bigkrr.errors import InputError
from bigkrr.planning.measure import CLUSTER_ROUND_SECONDS
from bigkrr.planning.problem import Problem, Rates
from bigkrr.planning.settings import require_count
from bigkrr.runtime.budget import INTERPRETER_BYTES, LEAST_ROOM, Budget, Size, parse_size
from bigkrr.runtime.calls import Resources

CORE_MEMORY = 4 * 10**9
WORKER_DISK = 500 * 10**9
MOST = {"rows": 10**12, "workers": 10**5, "cores": 4096}
TASK_SECONDS = 3e-4  # What the scheduler spends on each task of a round.


@dataclass(frozen=True)
class Projection:
    """What is to be different. `None` keeps the data's rows, or this machine's cores."""

    rows: int | None = None
    workers: int | None = None
    cores: int | None = None  # In each worker.
    bandwidth: Size = None  # Bytes a second on each link.

    def __post_init__(self) -> None:
        for name, most in MOST.items():
            require_count(name, count := getattr(self, name), 1)
            if count is not None and count > most:
                raise InputError(f"A projection takes at most {most:,} {name}.")
        if self._bytes_a_second == 0:
            raise InputError("bandwidth must be more than 0 bytes a second.")

    @property
    def _bytes_a_second(self) -> float | None:
        """Networks are sold in bits."""
        if not isinstance(self.bandwidth, str):
            return parse_size(self.bandwidth, "bandwidth")
        size, in_bits = re.subn(r"(?i:bits?|bps)$", "B", self.bandwidth.strip().removesuffix("/s"))
        return (parse_size(size, "bandwidth") or 0) / (8 if in_bits or size.endswith("b") else 1)

    def problem(self, measured: Problem) -> Problem:
        return replace(measured, n_samples=self.rows or measured.n_samples, kept_layout=None, disk_taken=0)

    def resources(self, measured: Resources, budget: Budget) -> Resources:
        """The driver is taken to have as much memory as a worker."""
        if self.workers is None and self.cores is None and self.bandwidth is None:
            return measured
        workers, cores = self.workers or 1, self.cores or measured.threads_per_worker
        limit = budget.memory_limit or cores * CORE_MEMORY
        memory = max(limit - INTERPRETER_BYTES, LEAST_ROOM)
        disk = WORKER_DISK if budget.disk_limit is None else budget.disk_limit
        bandwidth = self._bytes_a_second or measured.bandwidth
        return Resources(workers, workers * cores, memory, disk, memory // 2, memory, workers > 1, bandwidth)

    def rates(self, measured: Rates, resources: Resources) -> Rates:
        """Each core is taken to be as fast as one of this machine's."""
        if not resources.is_cluster:
            return measured
        return replace(measured, round_seconds=CLUSTER_ROUND_SECONDS + TASK_SECONDS * resources.threads)
