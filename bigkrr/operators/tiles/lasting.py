"""Tiles that stay in this process's memory after a fit, for a later one on the same rows and some more."""

from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.operators.tiles.tiling import Tiling


@dataclass(frozen=True)
class TilesBequest:
    """Several may share a tile, so none is ever changed."""

    tiling: Tiling
    dtype: str
    tiles: dict[int, Matrix]  # By number, which does not change as rows are appended.

    @property
    def tile_size(self) -> int:
        return self.tiling.partition.size

    def valid_for(self, n_rows: int) -> "TilesBequest":
        """Appended rows change the last block, unless it was full."""
        n_earlier = self.tiling.partition.n_rows
        if n_rows == n_earlier:
            return self
        first_changed = Tiling.number(0, n_earlier // self.tile_size)
        return replace(self, tiles={n: tile for n, tile in self.tiles.items() if n < first_changed})

    def within(self, room: int) -> "TilesBequest":
        """Those that fit in so many bytes. They are spread evenly, so that every thread has some to make again."""
        total, count = len(self.tiles), max(room, 0) // (self.tile_size**2 * np.dtype(self.dtype).itemsize)
        picked = (n for place, n in enumerate(sorted(self.tiles)) if place * count % total < count)
        return replace(self, tiles={n: self.tiles[n] for n in picked})
