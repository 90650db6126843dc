"""Values that may save time later. Each goes with its owner, or sooner if its memory is wanted."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from bigkrr.runtime.machine import machine_memory


class Shelf:
    def __init__(self, share: float, most: int) -> None:
        """It holds so many values, in this share of the free memory. The least recently used give way."""
        self._share, self._most = share, most
        self._values: WeakKeyDictionary[Any, tuple[Any, int]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    @property
    def room(self) -> int:
        """The bytes of the largest value that it takes."""
        return int(self._share * machine_memory())

    def put(self, owner: Any, value: Any, size: int) -> None:
        if (room := self.room - size) < 0:
            return
        with self._lock:
            for count, (other, (_, taken)) in enumerate(reversed(list(self._values.items())), start=2):
                if (room := room - taken) < 0 or count > self._most:
                    del self._values[other]
            self._values[owner] = value, size

    def find(self, is_wanted: Callable[[Any], bool]) -> Any:
        """The latest such value, or `None`."""
        with self._lock:
            for owner, (value, _) in reversed(list(self._values.items())):
                if is_wanted(value):
                    self._values[owner] = self._values.pop(owner)
                    return value
        return None

    def clear(self) -> None:
        with self._lock:
            self._values.clear()


IN_CASE, ON_REQUEST = SHELVES = Shelf(1 / 16, 4), Shelf(1 / 4, 64)
