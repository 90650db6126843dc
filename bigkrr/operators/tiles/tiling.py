"""The upper triangle of the Gram matrix as square tiles along a Z curve, and each thread's stretch of that curve.

A stretch touches few row blocks, so a worker needs only a small part of each vector.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean, median

from bigkrr.rows.blocks import Partition
from bigkrr.runtime.rounds import Slot

TOLERATED_SPREAD = 1.25  # Moving a cut moves rows and tiles, so small differences are left.
LEAST_SECONDS = 0.1  # Shorter tasks say more about noise than about speed.
EVIDENCE = 2  # Uneven sweeps in a row.
SLOWEST = 0.05


Stretch = tuple[float, float]  # A run of the curve, as shares of all the work.
_Square = tuple[int, int, int]  # First row block, first column block, and side in blocks.

WHOLE: Stretch = (0.0, 1.0)


@dataclass(frozen=True)
class Tiling:
    """The tiles of the upper triangle, for a partition of the rows."""

    partition: Partition

    @classmethod
    def even(cls, n_rows: int, size: int) -> "Tiling":
        return cls(Partition.even(n_rows, size))

    @property
    def n_blocks(self) -> int:
        return len(self.partition)

    @property
    def n_tiles(self) -> int:
        return self.n_blocks * (self.n_blocks + 1) // 2

    @staticmethod
    def number(row: int, column: int) -> int:
        return column * (column + 1) // 2 + row

    def is_among(self, count: int, row: int, column: int) -> bool:
        """Whether a tile is one of `count` that are spread so evenly that every worker has its share of them."""
        return self.number(row, column) * count % self.n_tiles < count

    def tiles(self, stretch: Stretch = WHOLE) -> Iterator[tuple[int, int]]:
        """The (row block, column block) of each tile whose middle lies in the stretch."""
        for row, column, _ in self._walk(stretch, to_tiles=True):
            yield row, column

    def blocks(self, stretch: Stretch) -> list[int]:
        """The row blocks that a stretch's tiles touch, found without visiting each tile."""
        firsts = {(first, side) for *corner, side in self._walk(stretch, to_tiles=False) for first in corner}
        return sorted(
            {block for first, side in firsts for block in range(first, min(first + side, self.n_blocks))}
        )

    def _walk(self, stretch: Stretch, to_tiles: bool) -> Iterator[_Square]:
        root = (0, 0, 1 << (self.n_blocks - 1).bit_length())
        low, high = (round(share * self._work(root)) for share in stretch)
        waiting = [(root, 0)]
        while waiting:
            square, start = waiting.pop()
            row, column, side = square
            work = self._work(square)
            if work == 0 or start >= high or start + work <= low:
                continue
            if side == 1:
                if low <= start + work // 2 < high:
                    yield square
            elif not to_tiles and low <= start and start + work <= high:
                yield square
            else:
                half, end = side // 2, start + work
                for down, across in ((half, half), (half, 0), (0, half), (0, 0)):
                    quarter = (row + down, column + across, half)
                    end -= self._work(quarter)
                    waiting.append((quarter, end))

    def _work(self, square: _Square) -> int:
        """Entries of the full matrix that the square stands for."""
        row, column, side = square
        area = self.partition.count(row, side) * self.partition.count(column, side)
        return 0 if row > column else area if row == column else 2 * area


class LoadBalancer:
    """Gives each slot its stretch of the tiles: stable from sweep to sweep, and shorter on a slow worker."""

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
