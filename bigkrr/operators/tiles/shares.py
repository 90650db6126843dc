"""Each slot's stretch of the tiles: stable from sweep to sweep, and shorter on a slow worker."""

from itertools import accumulate, pairwise
from statistics import fmean, median

from bigkrr.operators.tiles.tiling import Stretch
from bigkrr.runtime.calls import Slot

TOLERATED_SPREAD = 1.25  # Moving a cut moves rows and tiles, so small differences are left.
LEAST_SECONDS = 0.1  # Shorter tasks say more about noise than about speed.
EVIDENCE = 2  # Uneven sweeps in a row.
SLOWEST = 0.05


class Shares:
    def __init__(self) -> None:
        self._speeds: dict[str, float] = {}
        self._uneven: list[dict[str, float]] = []

    def stretches(self, slots: list[Slot]) -> list[Stretch]:
        usual = fmean(self._speeds.values()) if self._speeds else 1.0
        self._speeds = {slot.worker: self._speeds.get(slot.worker, usual) for slot in slots}
        ends = list(accumulate((self._speeds[slot.worker] for slot in slots), initial=0.0))
        return list(pairwise(end / ends[-1] for end in ends))

    def observe(self, seconds: dict[str, float]) -> None:
        """Take in how long each worker's slowest task ran in one sweep."""
        slowest = max(seconds.values())
        is_even = slowest < max(TOLERATED_SPREAD * min(seconds.values()), LEAST_SECONDS)
        if is_even or set(seconds) != set(self._speeds):
            self._uneven = []
            return
        self._uneven = [sweep for sweep in self._uneven if set(sweep) == set(seconds)] + [seconds]
        if len(self._uneven) == EVIDENCE:
            # A sweep that finds a worker quick shows what it can do; one that finds it slow may be a hiccup.
            best = {
                name: min(sweep[name] / median(sweep.values()) for sweep in self._uneven) for name in seconds
            }
            speeds = {name: speed / best[name] for name, speed in self._speeds.items()}
            fastest = max(speeds.values())
            self._speeds = {name: max(speed / fastest, SLOWEST) for name, speed in speeds.items()}
            self._uneven = []
