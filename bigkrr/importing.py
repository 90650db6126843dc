"""Faster imports of large libraries, and the identity of the imported build of bigkrr."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LOADED = time.time()


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector during an import, which makes no garbage. That saves a fifth of its time."""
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


def build() -> str:
    """A digest of the package's sources, whatever their path and line ends.

    If one has changed since the import, the process may run a mixture, and its build equals no other's.
    """
    import hashlib
    from importlib.resources import files

    digest, is_stale, now = hashlib.sha256(), False, time.time()
    for name, source in sorted(_sources(files("bigkrr"), "")):
        digest.update(b"%s\0%s\0" % (name.encode(), b"\n".join(source.read_bytes().splitlines())))
        is_stale |= hasattr(source, "stat") and _LOADED < source.stat().st_mtime <= now
    loaded = time.strftime("%F %T", time.localtime(_LOADED))
    return digest.hexdigest()[:12] + f" (changed since it was imported at {loaded})" * is_stale


def _sources(folder: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the importable source files below a folder. Editors leave copies under other names."""
    for entry in folder.iterdir():
        if entry.name.endswith(".py") and entry.name[:-3].isidentifier():
            yield prefix + entry.name, entry
        elif entry.name.isidentifier() and entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry, f"{prefix}{entry.name}/")
