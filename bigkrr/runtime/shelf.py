"""Values that may save time later. Each goes with its owner, or sooner if its memory is wanted."""

import threading
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from bigkrr.runtime.machine import machine_memory

Parts = dict[int, int]  # The bytes of objects, by their `id`. One that several values share counts once.


class Shelved(Protocol):
    @property
    def parts(self) -> Parts: ...

    def lighter(self) -> "Shelved":
        """Without what saves the least time for its size."""


class Shelf:
    def __init__(self, share: float, most: int) -> None:
        """It holds so many values, in this share of the free memory."""
        self._share, self._most = share, most
        self._values: WeakKeyDictionary[Any, Shelved] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def room(self, offered: Shelved | None = None) -> int:
        """The bytes of the largest value that it takes. What it holds, or is `offered`, counts as free."""
        parts = self.parts() | ({} if offered is None else offered.parts)
        return int(self._share * (machine_memory() + sum(parts.values())))

    def parts(self) -> Parts:
        with self._lock:
            return {part: size for value in self._values.values() for part, size in value.parts.items()}

    def put(self, owner: Any, value: Shelved, room: int) -> None:
        """To make room, the others get lighter, the most recently used first. Then the least recently used go."""
        if sum(value.parts.values()) > room:
            return
        with self._lock:
            others, self._values[owner] = list(self._values), value
            heavy = others.copy()
            while heavy and sum(self.parts().values()) > room:
                other = heavy.pop()
                self._values[other] = self._values[other].lighter()
            while len(self._values) > self._most or sum(self.parts().values()) > room:
                del self._values[others.pop(0)]

    def find(self, is_wanted: Callable[[Any], bool]) -> Any:
        """The latest such value, or `None`."""
        with self._lock:
            for owner, value in reversed(list(self._values.items())):
                if is_wanted(value):
                    self._values[owner] = self._values.pop(owner)
                    return value
        return None

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


IN_CASE, ON_REQUEST = SHELVES = Shelf(1 / 16, 4), Shelf(1 / 4, 64)
