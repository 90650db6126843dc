"""Large imports, made quicker."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Importing makes many objects and no garbage. Searching them again and again takes a fifth of its time."""
    was_enabled, n_modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Thawed objects count as old, which spares them a search in each generation.
            if len(sys.modules) > n_modules and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
