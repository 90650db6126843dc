"""What fits, and what to say when something does not."""

import math
from bisect import bisect_left
from collections.abc import Callable

from bigkrr.errors import BudgetError
from bigkrr.operators.tiles.tiling import Tiling
from bigkrr.planning.settings import Settings
from bigkrr.progress import format_bytes
from bigkrr.runtime.budget import INTERPRETER_BYTES
from bigkrr.storage.chunks import CHECKSUM_BYTES

USABLE = 0.85  # Of the free memory; the allocator wastes some.


def refusal(what: str, needed: int, free: int, advice: str = "") -> BudgetError:
    limit = format_bytes(math.ceil((needed / USABLE + INTERPRETER_BYTES) / 1e8) * 1e8)
    return BudgetError(
        f"{what} needs about {format_bytes(needed)} of memory, and {format_bytes(USABLE * free)} is free. "
        f"Allow {limit} or more with memory_limit or a larger machine{advice}."
    )


def tiles_that_fit(tiling: Tiling, itemsize: int, disk: float, settings: Settings) -> int:
    size = itemsize * tiling.partition.size**2 + CHECKSUM_BYTES
    if disk < size and settings.gram == "zarr":
        raise BudgetError(
            f'gram="zarr" needs disk for at least one tile of {format_bytes(size)}, and '
            f'{format_bytes(max(disk, 0))} is free. Raise disk_limit, lower tile_size, or use gram="recompute".'
        )
    return max(min(tiling.n_tiles, int(disk // size)), 0)


def largest(low: int, high: int, is_allowed: Callable[[int], bool]) -> int:
    """The largest allowed number in [low, high], or else `low`."""
    return low + bisect_left(range(low + 1, high + 1), True, key=lambda number: not is_allowed(number))
