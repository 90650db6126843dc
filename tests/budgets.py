"""A memory limit under which data of a modest size no longer fits."""

import gc

from bigkrr.arrays import release_freed_memory
from bigkrr.runtime.machine import resident_bytes

MB = 10**6


def tight_limit():
    """It leaves 150 MB. Rows are then staged above 23 MB, and stay in their store above 38 MB."""
    gc.collect()
    release_freed_memory()
    return resident_bytes() + 150 * MB
