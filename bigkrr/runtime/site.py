"""What one process keeps between the tasks of a run."""

import pickle
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from bigkrr.errors import BudgetError, FitInterrupted, StorageError
from bigkrr.runtime.scratch import Scratch


class Supply(Protocol):
    """Numbered blocks that the driver can always produce again."""

    @property
    def is_reused(self) -> bool:
        """False if each block is fetched once, so that a worker need not keep it."""

    def __getitem__(self, index: int) -> Any: ...

    def stamp(self) -> Hashable | None:
        """Equal wherever the same blocks can be read without the driver; `None` if that is nowhere."""


class SiteLost(Exception):
    """A worker no longer holds what the driver sent it."""


class Site:
    """Blocks and notes, inside an allowance of memory and disk. Nothing here is the only copy."""

    def __init__(
        self, memory: int = 0, disk: int = 0, home: str | None = None, pulse: Callable[[], None] | None = None
    ) -> None:
        self.memory, self.disk = memory, disk
        self.home = home  # A worker's own directory, which outlasts the run.
        self.supplies: dict[str, Supply] = {}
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

    def forget(self, *names: str) -> None:
        for name in names:
            with self._changed:
                for table in (self._notes, self._memory_used, self._disk_used, self.supplies):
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
        """A block of a supply: read from its source where that is in reach, or else as the driver sent it."""
        if name in self.supplies:
            return self.supplies[name][index]
        block = self.notes(name).get(index)
        if block is None:
            raise SiteLost(f"block {index} of {name}")
        return pickle.loads(block.read_bytes()) if isinstance(block, Path) else block

    def receive(self, name: str, index: int, block: Any, size: int, is_reused: bool) -> None:
        if not is_reused:
            self.notes(name)[index] = block
        elif index not in self.notes(name) and not self.keep(name, index, block, size):
            self.notes(name)[index] = self._spill(name, index, block, size)

    def check(self) -> None:
        """Tasks call this between tiles, so that a run can be stopped promptly."""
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
            self.supplies.clear()
        if self._scratch is not None:
            self._scratch.close()

    def _spill(self, name: str, index: int, block: Any, size: int) -> Path:
        if not self.reserve_disk(name, size):
            raise BudgetError(
                "A worker's share of the rows fits neither in its memory nor on its disk. "
                "Raise memory_limit or disk_limit, or add workers."
            )
        path = self.scratch / name / str(index)
        try:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pickle.dumps(block, protocol=5))
        except OSError as error:
            raise StorageError(f"Cannot write {path.parent}: {error.strerror}.") from None
        return path
