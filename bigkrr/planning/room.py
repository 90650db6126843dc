"""What fits, and what to say when something does not."""

from bisect import bisect_left
from collections.abc import Callable

from bigkrr.errors import BudgetError
from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.planning.settings import Settings
from bigkrr.progress import format_bytes
from bigkrr.runtime.budget import MACHINE_SHARE, format_limit, memory_limit_for
from bigkrr.runtime.machine import machine_memory
from bigkrr.storage.chunks import CHECKSUM_BYTES

USABLE = 0.85  # Of the free memory; the allocator wastes some.
LOADED_SHARE = 0.25  # Of the free memory: rows that take less are loaded.


def refusal(what: str, needed: int, free: int, advice: str = "", is_cluster: bool = False) -> BudgetError:
    """The limit that it names has room for the rows too, since a larger one may let the fit load them."""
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


def tiles_that_fit(tiling: Tiling, itemsize: int, disk: float, settings: Settings) -> int:
    size = itemsize * tiling.partition.count(0) ** 2 + CHECKSUM_BYTES
    if disk < size and settings.gram == "zarr":
        raise BudgetError(
            f'gram="zarr" needs disk for at least one tile of {format_bytes(size)}, and '
            f"{format_bytes(max(disk, 0))} is free. Free more or raise disk_limit, lower tile_size, "
            'or use gram="recompute".'
        )
    return max(min(tiling.n_tiles, int(disk // size)), 0)


def largest(low: int, high: int, is_allowed: Callable[[int], bool]) -> int:
    """The largest allowed number in [low, high], or else `low`."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not is_allowed(number))
