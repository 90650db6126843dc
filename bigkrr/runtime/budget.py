"""How much memory and disk one process may use."""

import math
import shutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real

from dask.utils import parse_bytes

from bigkrr.arrays import release_freed_memory, share_one_heap
from bigkrr.errors import BudgetError, InputError
from bigkrr.progress import format_bytes
from bigkrr.runtime.machine import machine_memory, resident_bytes
from bigkrr.runtime.scratch import scratch_parent
from bigkrr.storage.folder import Folder

Size = int | float | str | None

MACHINE_SHARE = 0.7  # Of the free memory, when no limit is given.
DISK_SHARE = 0.8  # Of the free disk, when no limit is given.
LEAST_ROOM = 32_000_000
INTERPRETER_BYTES = 450_000_000  # At most this much of a process is Python and the libraries that we load.
LOADING_BYTES = 150_000_000  # The compiled loops, which a fit loads after its first look at the memory.

_claiming = threading.Lock()  # The threads of one computation claim disk at once.
_account: ContextVar[list[int]] = ContextVar("bigkrr-disk-account")


@contextmanager
def one_disk_account() -> Iterator[None]:
    """All the budgets that are made in here count their scratch data together, as the parts of a job must."""
    token = _account.set(_account.get([]))
    try:
        yield
    finally:
        _account.reset(token)


def parse_size(size: Size, name: str) -> int | None:
    """Bytes, from a number or a text such as "2GB"."""
    if size is None:
        return None
    try:
        if isinstance(size, bool) or not (isinstance(size, Real) or any(map(str.isdigit, str(size)))):
            raise ValueError(size)
        parsed = parse_bytes(size)
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise InputError(f'{name} must be a size such as "2GB" or "500MB", not {size!r}.') from None
    if parsed < 0:
        raise InputError(f"{name} must not be negative, but is {size!r}.")
    return parsed


def format_limit(size: float) -> str:
    """A size to advise, rounded up to two digits."""
    grain = 10 ** max(int(math.log10(max(size, 1))) - 1, 0)
    return format_bytes(math.ceil(size / grain) * grain)


def memory_limit_for(room: float) -> float:
    """The limit that leaves a fit so much, after this process has also loaded the libraries that a fit needs."""
    return max(resident_bytes(), INTERPRETER_BYTES) + LOADING_BYTES + room


@dataclass(frozen=True)
class Budget:
    """Limits for one process, in bytes. `None` leaves a limit to the machine."""

    memory_limit: int | None = None
    disk_limit: int | None = None
    # The bytes of scratch data that were claimed, and with a minus those that were released.
    staged: list[int] = field(default_factory=lambda: _account.get([]), compare=False, repr=False)

    @classmethod
    def parse(cls, memory_limit: Size = None, disk_limit: Size = None) -> "Budget":
        return cls(parse_size(memory_limit, "memory_limit"), parse_size(disk_limit, "disk_limit"))

    def free_memory(self) -> int:
        """What this process may still allocate. The limit covers the interpreter and all that it holds."""
        if self.memory_limit is not None:
            share_one_heap()
            release_freed_memory()
        used = resident_bytes()
        machine = int(MACHINE_SHARE * machine_memory())
        if self.memory_limit is None:
            return max(machine, LEAST_ROOM)
        if self.memory_limit - used >= LEAST_ROOM:
            return min(self.memory_limit - used, max(machine, LEAST_ROOM))
        limit = format_bytes(self.memory_limit)
        if self.memory_limit - INTERPRETER_BYTES < LEAST_ROOM:
            raise BudgetError(
                f"memory_limit is {limit}, but covers the whole process, which already holds "
                f"{format_bytes(used)}. Raise it to {format_limit(memory_limit_for(8 * LEAST_ROOM))} or more, "
                "or leave it unset."
            )
        warnings.warn(
            f"This process already fills its memory_limit of {limit}; bigkrr applies it to its own work only.",
            stacklevel=2,
        )
        return self.memory_limit - INTERPRETER_BYTES

    @property
    def disk_left(self) -> int | None:
        """What scratch data leaves of `disk_limit`."""
        return None if self.disk_limit is None else max(self.disk_limit - sum(self.staged), 0)

    def claim_disk(self, size: int, what: str) -> None:
        """Count scratch data that is about to be written against the disk that may be used."""
        with _claiming:
            taken, free = sum(self.staged), self.free_disk()
            self.staged.append(size)
        if size > free:
            room, is_limit = taken + free, self.disk_limit is not None and taken + size > self.disk_limit
            raise BudgetError(
                f"{what} fits neither in memory nor in the {format_bytes(room)} of disk that may be used. "
                + (
                    "Raise memory_limit or disk_limit."
                    if is_limit
                    else f"Free some space in {scratch_parent()}, or point DASK_TEMPORARY_DIRECTORY at a larger disk."
                )
            )

    def release_disk(self, size: int) -> None:
        self.staged.append(-size)

    def free_disk(self, directory: str | None = None) -> int:
        """What this process may still write under `directory`, by default the place for scratch data."""
        free = shutil.disk_usage(directory or Folder(scratch_parent()).nearest_directory).free
        left = self.disk_left
        return int(DISK_SHARE * free) if left is None else min(left, free)
