"""The summary of a plan, and what every route uses to make one: assumed rates, and limits on memory."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from bigkrr.errors import BudgetError
from bigkrr.kernels.engine import Engine, engine_for
from bigkrr.kernels.kernel import Kernel
from bigkrr.progress import format_bytes, format_seconds
from bigkrr.runtime.budget import MACHINE_SHARE, format_limit, memory_limit_for
from bigkrr.runtime.machine import machine_memory

USABLE = 0.85  # Of the free memory; the allocator wastes some.
LOADED_SHARE = 0.25  # Of the free memory: rows that take less are loaded.
DISK_BYTES = 1.2e9  # A second, for one machine, past the page cache. Assumed: measuring it takes too long.
BLAS_EFFICIENCY = 0.75
DRIVER_BYTES = 2.7e8  # A second, that a driver passes on between workers. The suite `hosts` measures it.
FIXED_SECONDS = 0.002  # Checking the parameters and the data's shape.
MANY_ROWS = 1_000_000  # With more, a refusal names the limit of a near-linear method.
FEW_TARGETS = 256  # So many are always solved together.
BATCH_TARGETS = 2048  # A route is chosen as for at most so many targets.


@dataclass(frozen=True)
class Plan:
    """What a fit will do, and what it is expected to take.

    These fields are the public summary. A route that has more to decide adds its configuration in a subclass.
    """

    route: str
    solver: str
    reason: str
    n_samples: int
    n_features: int
    workers: int
    threads: int
    seconds: float
    memory: int  # Bytes in each worker process, beyond what it held before.
    disk: int = 0  # Bytes on all the workers together.
    gram: str = "none"
    precision: str = "float64"
    tile_size: int = 0
    tiles: int = 0
    stored_tiles: int = 0
    rank: int = 0  # Expected. The factor stops growing when that no longer pays.
    max_rank: int = 0
    iterations: int = 1
    limited_by: str = "arithmetic"
    is_projection: bool = False  # For rows or machines that were only described.
    n_centres: int = 0  # Expected.
    n_regions: int = 0
    # What a tree would need; what an approximation would cost, if an exact fit is long.
    alternative: str = ""
    preconditioner: str = "none"  # Or "low_rank", "vecchia" or "combined".
    held_tiles: int = 0  # Of the stored ones, those that stay in memory.
    # What every route's configuration has.
    compiled: bool = field(default=False, repr=False)  # Whether the compiled kernel loops are worth loading.
    memory_allowance: int = field(default=0, repr=False)  # Bytes that each worker may keep between tasks.
    disk_allowance: int = field(default=0, repr=False)
    busy_threads: float = field(default=math.inf, repr=False)  # In one worker, if its memory limits them.

    def engine(self, kernel: Kernel) -> Engine:
        """The float64 engine that this plan computes the kernel with."""
        return engine_for(kernel, math.inf if self.compiled else 0)

    def to_json(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(Plan) if item.repr}

    def describe(self) -> str:
        lines = {
            "data": f"{self.n_samples:,} rows, {self.n_features:,} columns",
            "cores": f"{self.threads} in {self.workers} process{'es' * (self.workers > 1)}",
            "route": self.route,
            "solver": self.solver,
        }
        lines |= self._method()
        lines["why"] = self.reason
        lines["time"] = f"about {format_seconds(self.seconds)}, limited by {self.limited_by}"
        lines["memory"] = f"{format_bytes(self.memory)} a process, beyond Python and the data already loaded"
        lines["disk"] = format_bytes(self.disk)
        if self.alternative:
            lines["or"] = self.alternative
        if self.is_projection:
            lines["note"] = (
                "This is a projection from a sample and from this machine's rates, not a measurement."
            )
        return "\n".join(f"{name:<10}{text}" for name, text in lines.items())

    def with_serial(self, seconds: float) -> Self:
        """This plan with so much more time, which the driver and the scheduler take however many workers there are."""
        limit = "the driver" if seconds > self.seconds else self.limited_by
        return replace(self, seconds=self.seconds + seconds, limited_by=limit)

    def _method(self) -> dict[str, str]:
        """The lines of `describe` that only this route has."""
        return {}


def refusal(what: str, needed: int, free: int, advice: str = "", is_cluster: bool = False) -> BudgetError:
    """The error for work that does not fit in memory. The limit that it advises leaves room to load the rows too."""
    room = max(needed / USABLE, free) / (1 - LOADED_SHARE)
    limit, where = memory_limit_for(room), ""
    if is_cluster:
        where = f", on workers and a driver that have {format_limit(limit / MACHINE_SHARE)} each"
    elif room > MACHINE_SHARE * machine_memory():
        where = f", on a machine that has {format_limit(limit / MACHINE_SHARE)} free"
    return BudgetError(
        f"{what} needs about {format_bytes(needed)} of memory, and {format_bytes(USABLE * free)} is free. "
        f"Allow {format_limit(limit)} or more with memory_limit{where}{advice}."
    )


def memory_beside_coefficients(n_coefficients: int, n_targets: int, memory: int) -> int:
    """The usable memory that is left once every target has its coefficients. Raises if there is none."""
    if (kept := 8 * n_targets * n_coefficients) > USABLE * memory:
        raise refusal(f"A model of {n_targets:,} targets", kept, memory, ", or fit fewer targets")
    return int(USABLE * memory) - kept


def largest(low: int, high: int, is_allowed: Callable[[int], bool]) -> int:
    """The largest allowed number in [low, high], or else `low`."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not is_allowed(number))
