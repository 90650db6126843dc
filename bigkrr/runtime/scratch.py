"""Temporary directories that go away with their owner, even a killed one."""

import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.config
import locket

PREFIX = "bigkrr-scratch-"
OWNER_LOCK = "owner.lock"
LOCKED_MARK = "locked"


def scratch_parent() -> str:
    """Dask's `temporary-directory` setting, or else the system's."""
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


class Scratch:
    """A directory that is removed by `close`, by garbage collection, or at exit."""

    def __init__(self, parent: str | None = None) -> None:
        base = Path(parent or scratch_parent()).absolute()
        base.mkdir(parents=True, exist_ok=True)
        _remove_orphans(base)
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=base))
        lock = locket.lock_file(str(self.path / OWNER_LOCK))
        lock.acquire()
        (self.path / LOCKED_MARK).touch()
        self.close = weakref.finalize(self, _remove, self.path, lock)


def _remove(path: Path, lock: Any) -> None:
    shutil.rmtree(path, ignore_errors=True)
    lock.release()


def _remove_orphans(base: Path) -> None:
    """Remove the directories of killed owners, whose locks the system has released."""
    for path in base.glob(f"{PREFIX}*"):
        with suppress(locket.LockError, OSError):
            if (path / LOCKED_MARK).exists():
                with locket.lock_file(str(path / OWNER_LOCK), timeout=0):
                    shutil.rmtree(path, ignore_errors=True)
