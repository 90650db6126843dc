"""What one process keeps between the tasks of a run: blocks in memory, and chunks on its disk or a shared one."""

import errno
import pickle
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from bigkrr.errors import BudgetError, FitInterrupted
from bigkrr.runtime.scratch import Scratch
from bigkrr.runtime.waiting import is_in_reach
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import read_mark


class BlockSource(Protocol):
    """Numbered blocks that the driver can always produce again."""

    @property
    def is_reused(self) -> bool:
        """False if each block is fetched once, so that a worker need not keep it."""

    def __getitem__(self, index: int) -> Any: ...

    def stamp(self) -> Hashable | None:
        """A value that is equal wherever the blocks can be read without the driver; `None` if that is nowhere."""


class BlockList(list[Any]):
    """A `BlockSource` whose blocks the driver holds."""

    def __init__(self, blocks: Iterable[Any] = (), is_reused: bool = True) -> None:
        super().__init__(blocks)
        self.is_reused = is_reused

    def stamp(self) -> None:
        return None


class BlockLost(Exception):
    """A worker no longer holds what the driver sent it."""


def is_disk_full(error: BaseException | None) -> bool:
    """Whether this error, or the one that it explains, is a full disk or an exhausted quota."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error is not None and error.errno in (errno.ENOSPC, errno.EDQUOT)


class WorkerCache:
    """One process's blocks and notes, within its allowance of memory and disk. Nothing here is the only copy.

    Each task gets the cache as its first argument. *Notes* are whatever tasks leave for later ones, under a name.
    """

    def __init__(
        self, memory: int = 0, disk: int = 0, home: str | None = None, pulse: Callable[[], None] | None = None
    ) -> None:
        self.memory, self.disk = memory, disk
        self.home = home  # A worker's own directory, which outlasts the run.
        self.sources: dict[str, BlockSource] = {}
        self._pulse = pulse
        self._notes: dict[str, dict[Hashable, Any]] = defaultdict(dict)
        self._memory_used: dict[str, int] = defaultdict(int)
        self._disk_used: dict[str, int] = defaultdict(int)
        self._scratch: Scratch | None = None
        self._running = 0
        self._closed = False
        self._changed = threading.Condition()

    def notes(self, name: str) -> dict[Hashable, Any]:
        with self._changed:
            return self._notes[name]

    def keep(self, name: str, key: Hashable, value: Any, size: int) -> bool:
        """Put a value in the notes of this name, if the memory allowance has room for it."""
        with self._changed:
            if sum(self._memory_used.values()) + size > self.memory:
                return False
            self._memory_used[name] += size
            self._notes[name][key] = value
            return True

    def post(self, name: str, key: Hashable, messages: dict[int, Any]) -> None:
        """Leave messages, by their senders' numbers, for a call of a later round."""
        with self._changed:
            self._notes[name].setdefault(key, {}).update(messages)

    def take(self, name: str, keys: Iterable[Hashable]) -> dict[Hashable, dict[int, Any]]:
        """Remove and return what has been posted here under these keys."""
        with self._changed:
            return {key: self._notes[name].pop(key, {}) for key in keys}

    def forget(self, *names: str) -> None:
        for name in names:
            with self._changed:
                for table in (self._notes, self._memory_used, self._disk_used, self.sources):
                    table.pop(name, None)
            if self._scratch is not None:
                shutil.rmtree(self._scratch.path / name, ignore_errors=True)

    def reserve_disk(self, name: str, size: int) -> bool:
        with self._changed:
            fits = sum(self._disk_used.values()) + size <= self.disk
            self._disk_used[name] += size * fits
            return fits

    @property
    def scratch(self) -> Path:
        with self._changed:
            self._scratch = self._scratch or Scratch(self.home)
            return self._scratch.path

    def fetch(self, name: str, index: int) -> Any:
        """A block, read from its source where that is in reach, or else as the driver sent it."""
        if name in self.sources:
            return self.sources[name][index]
        block = self.notes(name).get(index)
        if block is None:
            raise BlockLost(f"block {index} of {name}")
        return pickle.loads(block.read_bytes()) if isinstance(block, Path) else block

    def receive(self, name: str, index: int, block: Any, size: int, is_reused: bool) -> None:
        if not is_reused:
            self.notes(name)[index] = block
        elif index not in self.notes(name) and not self.keep(name, index, block, size):
            self.notes(name)[index] = self._spill(name, index, block, size)

    def sees(self, folder: Folder, read: Callable[[Folder], Any]) -> bool:
        """Whether `read` finds anything in the folder. It asks once, since an unreachable store takes long to fail."""
        known = self.notes("folders")
        if folder.location not in known:
            answer = is_in_reach(lambda: read(folder) is not None, str(folder))
            known.setdefault(folder.location, answer)  # All the worker's threads go by the first answer.
        return known[folder.location]

    def check(self) -> None:
        """Raise if the run has been stopped. Tasks call this between tiles."""
        if self._closed:
            raise FitInterrupted("The run is over.")
        if self._pulse is not None:
            self._pulse()

    @contextmanager
    def running_task(self) -> Iterator[None]:
        with self._changed:
            self._running += 1
        try:
            self.check()
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Stop the tasks, and then free everything."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: self._running == 0)
            self._notes.clear()
            self.sources.clear()
        if self._scratch is not None:
            self._scratch.close()

    def _spill(self, name: str, index: int, block: Any, size: int) -> Path:
        if not self.reserve_disk(name, size):
            raise BudgetError(
                "A worker's share of the rows fits neither in its memory nor on its disk. "
                "Raise memory_limit or disk_limit, or add workers."
            )
        path = self.scratch / name / str(index)
        with Folder(path.parent).explaining("write"):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pickle.dumps(block, protocol=5))
        return path


@dataclass(frozen=True)
class ChunkDirectory:
    """Where workers keep one set of chunks: under `name` in a work directory, or else in their scratch space."""

    name: str
    workdir: Folder | None = None

    @property
    def is_kept(self) -> bool:
        return self.workdir is not None

    @property
    def folder(self) -> Folder | None:
        """The directory as the driver sees it; `None` if it is in the workers' scratch space."""
        return None if self.workdir is None else self.workdir / self.name

    def __truediv__(self, name: str) -> "ChunkDirectory":
        return ChunkDirectory(f"{self.name}/{name}", self.workdir)

    def at(self, cache: WorkerCache) -> Folder:
        """The directory as this worker sees it. One that cannot see the work directory uses its own disk."""
        if self.workdir is None:
            return Folder(cache.scratch) / self.name
        if cache.home is None or cache.sees(self.workdir, read_mark):
            return self.workdir / self.name
        return Folder(cache.home) / "bigkrr-work" / self.name
